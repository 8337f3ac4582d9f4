"""Celery's hooks fire once for a task that waits, when the task runs."""

import time

import pytest
from celery import signals

from celery_singleton_lock import LockedTask
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until
from tests.conftest import get_result, is_granted


class HookedTask(LockedTask):
    def before_start(self, task_id, args, kwargs):
        self.app.backend.client.rpush(f"hooks {task_id}", "before_start")
        if kwargs.get("name") == "fails":
            raise ValueError("before_start")
        if kwargs.get("name") == "moves":
            kwargs["key"] = "moved"
        if kwargs.get("name") == "slow":
            time.sleep(2.5)


def record_prerun(app):
    def record(task_id, **_):
        app.backend.client.rpush(f"hooks {task_id}", "task_prerun")

    signals.task_prerun.connect(record, weak=False)


def test_a_slow_hook_does_not_let_a_rate_be_exceeded(fleet):
    fleet.task("job", base=HookedTask, lock_key="k", lock_limit=2, lock_rate="1/2s")
    fleet.start()
    results = [fleet["job"].delay(name=name) for name in ("slow", "fast")]
    assert [*map(get_result, results)] == ["slow", "fast"]
    first, second = fleet.execution_log.list_runs()
    assert second.start - first.start > 1  # both would start 2 to 2.5 s after the first grant


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_hooks_run_once_and_cannot_strand_or_mistake_a_key(fleet, pool):
    fleet.task("job", base=HookedTask, lock_key="{key}", lock_ttl=4)
    [worker] = fleet.start(pool, prepare=record_prerun)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay("k")
        wait_until(lambda: waiter.state == "RETRY")
    assert get_result(waiter) == "job"
    assert fleet.redis.client.lrange(f"hooks {waiter.id}", 0, -1) == ["task_prerun", "before_start"]
    assert "ignored" not in worker.logs()

    assert isinstance(get_result(fleet["job"].delay(key="a", name="fails")), ValueError)
    wait_until(lambda: is_granted(fleet.app, "a"))

    with held_elsewhere(fleet.app, "moved"):
        moved = fleet["job"].delay(key="b", name="moves")
        wait_until(lambda: moved.state == "RETRY")
        assert is_granted(fleet.app, "b")
    assert get_result(moved) == "moves"

    assert get_result(fleet["job"].delay(key="c", name="slow")) == "slow"  # past half of its lease
