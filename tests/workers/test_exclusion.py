"""Mutual exclusion, on real workers."""

import time
from pathlib import Path

import pytest

from celery_singleton_lock import LockSkipped
from harness.execution_log import count_max_concurrent
from harness.process import wait_until

from ..conftest import POOLS, get_result


def add_one(self, file):
    counter = Path(self.app.conf.harness_output_directory) / file
    value = int(counter.read_text())
    time.sleep(0.001)
    with counter.open("r+") as out:
        out.write(f"{value + 1:8}")
    with counter.with_suffix(".done").open("a") as done:
        done.write(".")


@pytest.mark.parametrize("locked", [True, pytest.param(False, marks=pytest.mark.load)])
def test_a_thousand_increments(fleet, locked):
    options = {"lock_key": "counter"} if locked else {"base": None}
    fleet.task("add", add_one, ignore_result=True, **options)
    fleet.start("prefork", "prefork", slots=4)
    counter, done = fleet.output_directory / "counter", fleet.output_directory / "counter.done"
    counter.write_text(f"{0:8}")
    done.touch()

    for _ in range(1000):
        fleet["add"].delay("counter")
    wait_until(lambda: done.stat().st_size == 1000, timeout=120)

    assert (int(counter.read_text()) == 1000) == locked


def test_other_keys_run_concurrently(fleet):
    fleet.task("job")
    fleet.start("prefork", "prefork", slots=3)  # one worker may fetch them all
    results = [fleet["job"].delay(key, "held", None) for key in ("a", "b", "c", "a")]
    fleet.wait_for_start("held", 3)
    fleet.open_gate("held")

    assert [get_result(result) for result in results] == ["held"] * 4
    assert count_max_concurrent(fleet.execution_log.list_runs()) == 3


@pytest.mark.parametrize(
    ("pool", "how"),
    [("prefork", "sleep"), ("gevent", "spin"), ("eventlet", "gil"), *((p, "gil") for p in POOLS)],
)
def test_a_body_of_three_leases_keeps_its_lock(fleet, pool, how):
    fleet.task("job", lock_ttl=2, lock_retry_delay=0.1, lock_retry_delay_max=0.1)
    fleet.launch(pool, queues="holder")
    fleet.start("solo")
    holder = fleet["job"].apply_async(("k", "holder", 6, how), queue="holder")
    fleet.wait_for_start("holder")
    contender = fleet["job"].delay("k", "contender")

    assert (get_result(holder), get_result(contender)) == ("holder", "contender")
    first, second = fleet.execution_log.list_runs()
    assert first.start + 6 <= first.end <= second.start


def test_beat_faster_than_its_job_leaves_no_overlap_and_no_backlog(fleet):
    fleet.task("report", lock_key=None, lock_on_busy="drop")
    [worker] = fleet.start(slots=4)
    schedule = {"periodic": {"task": "report", "schedule": 0.1, "args": ["k", "report", 1]}}
    beat = fleet.start_celery(
        "beat", "beat", "-s", fleet.output_directory / "schedule", beat_schedule=schedule
    )
    fleet.wait_for_finish("report", 3)
    beat.teardown()
    runs_when_beat_stopped = len(fleet.execution_log.list_runs())

    inspect = fleet.app.control.inspect(limit=1, timeout=10)
    assert get_result(fleet["echo"].delay(1)) == 1  # so the last periodic call has arrived
    idle = {"worker1@fleet": []}
    wait_until(lambda: inspect.scheduled() == inspect.reserved() == inspect.active() == idle)
    assert fleet.redis.client.llen("celery") == 0
    assert len(fleet.execution_log.list_runs()) <= runs_when_beat_stopped + 1
    assert worker.logs().count("is skipped: key 'report' is held by report[") >= 10


def test_send_task_is_locked_as_delay_is(fleet):
    fleet.task("job", lock_on_busy="drop")
    fleet.start()
    fleet.app.send_task("job", ("k", "holder", None))
    fleet.wait_for_start("holder")

    with pytest.raises(LockSkipped, match="key 'k' is held by job"):
        fleet.app.send_task("job", kwargs={"key": "k"}).get(timeout=30)


def test_a_restarted_worker_respects_a_lock_that_was_taken_before(fleet, celery_setup):
    fleet.task("job")
    fleet.start("solo")
    assert celery_setup.ready()
    with fleet.locks.hold("k"):
        celery_setup.worker.restart()
        result = celery_setup.app.tasks["job"].delay()
        wait_until(lambda: result.state == "RETRY")
        assert fleet.execution_log.list_runs() == []
    celery_setup.worker.assert_log_exists(f"[{result.id}] succeeded")
