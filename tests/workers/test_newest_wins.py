"""lock_on_busy="supersede" and "preempt"."""

import time

import pytest
from kombu.exceptions import EncodeError

from celery_singleton_lock import LockSkipped
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.execution_log import now
from harness.flower import Flower
from harness.process import wait_until

from ..conftest import every_pool, get_result, list_run_names, list_stale_records


def test_edits_during_a_run_give_one_more_run_with_the_last_arguments(fleet):
    fleet.task("job", lock_on_busy="supersede")
    flower = Flower(fleet)
    fleet.start("prefork", "prefork", words=["-E"])
    fleet["job"].delay("k", "running", None)
    fleet.wait_for_start("running")
    *older, last = [fleet["job"].delay("k", f"edit{n}") for n in range(20)]
    for number, edit in enumerate(older, 1):
        assert isinstance(get_result(edit), LockSkipped)
        assert any(newer.id in str(edit.result) for newer in [*older[number:], last])
    assert last.id in flower.task(older[-1], "SKIPPED")["result"]
    fleet.open_gate("running")

    assert get_result(last) == "edit19"
    assert list_run_names(fleet) == ["running", "edit19"]
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def test_a_backlog_gives_one_run(fleet):
    fleet.task("job", lock_on_busy="supersede")
    results = [fleet["job"].delay("k", f"edit{n}") for n in range(10)]
    fleet.start("solo")
    assert [type(get_result(result)) for result in results] == [LockSkipped] * 9 + [str]


def test_with_a_countdown_it_is_a_debounce(fleet):
    fleet.task("job", lock_on_busy="supersede")
    fleet.start("prefork", "prefork")
    results, due, sent = [], [], []
    for n in range(6):
        due.append(now() + 2)
        results.append(fleet["job"].apply_async(("k", f"edit{n}"), countdown=2))
        sent.append(now())
        time.sleep(0.4)
    ran = [n for n, result in enumerate(results) if not isinstance(get_result(result), LockSkipped)]
    assert list_run_names(fleet) == [f"edit{n}" for n in ran]
    assert ran[-1] == 5
    assert all(sent[n + 1] > due[n] for n in ran[:-1])  # none, unless this process has stalled


def retry_late(self, key, name):
    bodies.work(self, key, name)
    if name == "old":
        raise self.retry(queue="secondary", countdown=0)


@pytest.mark.parametrize("late", ["retry", "first delivery", "second delivery"])
def test_an_old_call_never_runs_after_a_newer_one(fleet, late):
    fleet.task("job", retry_late, lock_key="{key}", lock_on_busy="supersede")
    [worker] = fleet.start()
    redis = fleet.redis.client
    if late == "retry":
        old = fleet["job"].delay("k", "old")
    else:
        old = fleet["job"].apply_async(("k", "stale"), queue="secondary")
    wait_until(lambda: redis.llen("secondary"))
    if late == "second delivery":
        redis.lpush("celery", redis.lindex("secondary", 0))
        get_result(old)
    get_result(fleet["job"].delay("k", "new"))
    redis.rename("secondary", "celery")

    deliveries = 1 if late == "first delivery" else 2
    wait_until(lambda: worker.logs().count(f"{old.id}] received") == deliveries)
    wait_until(lambda: not redis.exists("celery", "unacked") and old.ready())
    assert list_run_names(fleet)[-1] == "new"


def test_a_call_that_cannot_be_published_supersedes_nothing(fleet):
    fleet.task("job", lock_on_busy="supersede")
    first = fleet["job"].delay()
    with pytest.raises(EncodeError):
        fleet["job"].delay(payload=object())
    fleet.start()
    assert get_result(first) == "job"


def test_other_tasks_on_the_key_are_not_superseded(fleet):
    fleet.task("job", lock_on_busy="preempt")
    fleet.task("other", lock_on_busy="preempt")
    fleet.start()
    with held_elsewhere(fleet.app, "k"):
        results = [fleet[name].delay("k", name) for name in ("job", "other")]
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
    assert [get_result(result) for result in results] == ["job", "other"]


@every_pool
def test_a_preempted_run_stops_as_a_drop_before_the_new_one_starts(fleet, pool):
    fleet.task("job", lock_on_busy="preempt", lock_ttl=3)
    worker = fleet.launch(pool, queues="old")
    fleet.start()
    old = fleet["job"].apply_async(("k", "old", None), queue="old")
    run = fleet.wait_for_start("old")
    new = fleet["job"].delay("k", "new")

    assert isinstance(get_result(old), LockSkipped) and new.id in str(old.result)
    assert get_result(new) == "new"
    assert fleet.wait_for_start("new").start > run.end and run.ending == "Interrupted"
    assert not [
        line for line in worker.logs().splitlines() if "ERROR" in line or "WARNING/" in line
    ]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_only_a_process_of_its_own_is_killed_for_a_newer_call(fleet, pool):
    fleet.task("job", lock_on_busy="preempt", lock_ttl=2)
    [worker] = fleet.start(pool)
    old = fleet["job"].delay("k", "old", 4, "stubborn")
    run = fleet.wait_for_start("old")

    assert get_result(fleet["job"].delay("k", "new")) == "new"
    assert isinstance(get_result(old), LockSkipped)
    assert fleet.execution_log.list_runs() and run.ending == (
        None if pool == "prefork" else "finished"
    )
    assert worker.status == "running"


@pytest.mark.parametrize("on_lost", ["fail", "retry"])
def test_an_old_calls_second_delivery_does_not_run_after_a_newer_call(fleet, on_lost):
    fleet.task("job", lock_on_busy="supersede", lock_on_lost=on_lost, acks_late=True)
    [worker] = fleet.start()
    redis = fleet.redis.client
    old = fleet["job"].apply_async(("k", "old"), queue="secondary")
    redis.lpush("celery", redis.lindex("secondary", 0))
    assert get_result(old) == "old"
    assert get_result(fleet["job"].delay("k", "new")) == "new"

    redis.rename("secondary", "celery")
    wait_until(lambda: worker.logs().count(f"{old.id}] received") == 2)
    wait_until(lambda: not redis.exists("celery", "unacked"))
    assert get_result(fleet["job"].delay("k", "last")) == "last"
    assert list_run_names(fleet) == ["old", "new", "last"]


def test_a_call_preempts_as_it_is_sent_unless_it_is_delayed_or_cannot_be_published(fleet):
    fleet.task("job", lock_on_busy="preempt")
    fleet.start("solo")  # which fetches nothing while a body runs
    old = fleet["job"].delay("k", "old", None)
    fleet.wait_for_start("old")
    with pytest.raises(EncodeError):
        fleet["job"].delay(payload=object())
    fleet["job"].apply_async(("k", "delayed"), countdown=500)
    assert not fleet.locks.status("k").holders[0].revoked

    assert get_result(fleet["job"].delay("k", "new")) == "new"
    assert isinstance(get_result(old), LockSkipped)


def send_the_next_run(self, name):
    if name == "first":
        self.delay("next")
    return bodies.work(self, "k", name, None)


def test_an_older_message_does_not_preempt_a_direct_call(fleet):
    fleet.task("job", lock_on_busy="preempt")
    fleet.task("calls it", call_directly, base=None)
    fleet.start()
    older = fleet["job"].apply_async(("k", "older"), queue="secondary")
    newer = fleet["calls it"].delay("k", "newer", None)
    fleet.wait_for_start("newer")
    fleet.redis.client.rename("secondary", "celery")
    wait_until(lambda: fleet.locks.status("k").waiting)
    fleet.open_gate("newer")
    assert [get_result(newer), get_result(older)] == ["newer", "older"]


def call_directly(self, *args):
    return self.app.tasks["job"](*args)


@pytest.mark.parametrize("task", ["job", "calls it"])
def test_only_a_bodys_own_next_run_does_not_preempt_it(fleet, task):
    fleet.task("job", send_the_next_run, lock_key="k", lock_on_busy="preempt")
    fleet.task("calls it", call_directly, base=None)
    fleet.start()
    old = fleet[task].delay("old")
    fleet.wait_for_start("old")
    fleet["job"].delay("new")
    assert isinstance(get_result(old), LockSkipped)
    fleet.open_gate("new"), fleet.wait_for_finish("new")
    wait_until(lambda: not fleet.locks.status("k").locked)

    first = fleet[task].delay("first")
    fleet.wait_for_start("first")
    wait_until(lambda: fleet.locks.status("k").waiting)
    assert not fleet.locks.status("k").holders[0].revoked
    fleet.open_gate("first"), fleet.open_gate("next")

    assert get_result(first) == "first"
    fleet.wait_for_finish("next")
