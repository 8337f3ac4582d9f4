"""Flow control on several real workers."""

import itertools
import time

import pytest

from celery_singleton_lock import Limit, Locks
from harness.bodies import work
from harness.process import wait_until
from tests.conftest import get_result, list_run_names, on_rabbitmq


def pause_and_retry(self, key, name):
    """The first call named "banned" gets a 429."""
    work(self, key, name)
    if name == "banned" and not self.request.retries:
        Locks(self.app).pause_key(key, 3)
        raise self.retry(countdown=3)


def send_waiters(fleet, task, key, names, **options):
    """Send a call for each of `names`, each after the previous one waits."""
    for count, name in enumerate(names, fleet.locks.status(key).waiting + 1):
        result = fleet[task].apply_async((key, name), **options)
        wait_until(lambda: fleet.locks.status(key).waiting == count)  # noqa: B023
    return result


def list_names(fleet, key):
    return [run.name for run in fleet.execution_log.list_runs() if key in run.keys]


@pytest.mark.parametrize("broker", ["redis", pytest.param("rabbitmq", marks=on_rabbitmq)])
def test_priorities_groups_and_a_retry_wait_through_a_pause_in_order(fleet, broker, request):
    urgent, bulk = 0, 9
    if broker == "rabbitmq":
        fleet.start_lock_redis()
        fleet.settings["broker_url"], urgent, bulk = request.getfixturevalue(broker).url, 9, 0
    queue = fleet.settings["task_default_queue"] = f"flow-control-{time.time_ns()}"
    fleet.task("job", lock_max_retries=0)
    fleet.task("bulk")
    fleet.task("fair", lock_fair_by="{name[0]}")
    fleet.task("api", pause_and_retry, lock_key="{key}")
    fleet.start("prefork", "threads", queues=queue)
    for key in ("priority", "fair", "api", "no retries"):
        fleet.locks.pause_key(key)
    send_waiters(fleet, "bulk", "priority", ["bulk1", "bulk2"], priority=bulk)
    send_waiters(fleet, "bulk", "priority", ["urgent"], priority=urgent)
    send_waiters(fleet, "fair", "fair", ["a1", "a2", "a3", "b1"])
    send_waiters(fleet, "api", "api", ["banned", "second", "third"])
    result = send_waiters(fleet, "job", "no retries", ["no retries"])
    assert list_run_names(fleet) == []
    for key in ("priority", "fair", "api", "no retries"):
        fleet.locks.resume_key(key)

    wait_until(lambda: len(fleet.execution_log.list_finished_runs()) == 12)
    assert get_result(result) == "no retries"
    assert list_names(fleet, "priority") == ["urgent", "bulk1", "bulk2"]
    assert list_names(fleet, "fair") == ["a1", "b1", "a2", "a3"]
    assert list_names(fleet, "api") == ["banned", "banned", "second", "third"]
    banned, retry = fleet.execution_log.list_runs("banned")
    assert retry.start - banned.end >= 2.99


def test_a_pause_and_a_resume_outlast_a_restart_of_redis(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job")
    fleet.start("threads")
    wait_until(lambda: server.client.pubsub_channels("*:controls"))
    fleet.locks.pause_key("resumed")
    server.client.save()
    fleet.locks.resume_key("resumed")
    fleet.locks.pause_key("paused")
    send_waiters(fleet, "job", "paused", ["paused"])
    server.restart()
    assert get_result(fleet["job"].delay("resumed", "resumed")) == "resumed"
    wait_until(lambda: fleet.locks.status("paused").waiting)
    assert list_run_names(fleet) == ["resumed"]
    fleet.locks.resume_key("paused")
    fleet.wait_for_finish("paused")


def test_a_rate_and_a_debounce_limit(fleet):
    fleet.task("api", lock_key={"api": Limit(2, rate="5/500ms"), "{key}": 1})
    fleet.task("save", lock_on_busy="supersede", lock_max_debounce=0.5)
    fleet.start("prefork", "threads")
    for index in range(20):
        fleet["api"].delay(f"tenant{index % 3}", "api")
    for index in itertools.count():  # continuous edits, until two have been saved
        fleet["save"].apply_async(("document", "save"), countdown=600)
        if len(fleet.execution_log.list_finished_runs("save")) >= 2:
            break
        assert index < 600
        time.sleep(0.05)
    fleet.wait_for_finish("api", 20)
    grant_times = sorted(
        run.fence for run in fleet.execution_log.list_runs("api")
    )  # in microseconds
    assert all(b - a > 500_000 for a, b in zip(grant_times, grant_times[5:], strict=False))
