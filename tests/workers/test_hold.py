"""Locks.hold beside a worker, and inside one."""

import re

import pytest

from celery_singleton_lock import Locks
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result


def test_it_takes_the_same_lock_as_tasks_and_is_renewed(fleet):
    fleet.task("job", lock_retry_delay=0.1, lock_retry_delay_max=0.1)
    [worker] = fleet.start()
    with fleet.locks.hold("k", ttl=2):
        result = fleet["job"].delay()
        wait_until(
            lambda: any(float(age) >= 4 for age in re.findall(r"for ([\d.]+) s", worker.logs()))
        )
        assert fleet.execution_log.list_runs() == []
    assert get_result(result) == "job"


def hold_in_a_plain_task(self):
    with Locks(self.app).hold("k", ttl=2):
        return bodies.work(self, "k", "holder", 5, "gil")


@pytest.mark.parametrize("other_tasks_are_locked", [True, False])
def test_inside_a_worker_it_has_the_watchdogs_protection(fleet, other_tasks_are_locked):
    fleet.task("holds", hold_in_a_plain_task, base=None)
    if other_tasks_are_locked:
        fleet.task("job", lock_ttl=300)
    fleet.start()
    result = fleet["holds"].delay()
    fleet.wait_for_start("holder")
    with fleet.locks.hold("k", wait=30), fleet.execution_log.record_run("contender", ["k"]):
        assert get_result(result) == "holder"
