"""`async def` tasks, on workers whose pool is celery-aio-pool."""

import asyncio

import pytest

from celery_singleton_lock import LockLost, LockSkipped, current_lock
from harness.execution_log import ExecutionLog
from harness.process import wait_until

from ..conftest import get_result

AIO = {"env": {"CELERY_CUSTOM_WORKER_POOL": "celery_aio_pool.pool:AsyncIOPool"}}


async def work(self, name, seconds=0):
    with ExecutionLog(self.app.conf.harness_output_directory).record_run(name, ["k"]):
        await asyncio.sleep(seconds)
        return current_lock().keys


@pytest.fixture
def holder(fleet):
    fleet.task("job", work, lock_key="k", lock_ttl=3)
    fleet.task("drop", work, lock_key="k", lock_on_busy="drop")
    fleet.launch("custom", queues="holder", **AIO)
    fleet.start("custom", **AIO)

    def start(seconds):
        result = fleet["job"].apply_async(("holder", seconds), queue="holder")
        fleet.wait_for_start("holder")
        assert fleet.locks.status("k").locked
        return result

    return start


def test_the_lock_covers_the_awaited_work(fleet, holder):
    first = holder(4)
    assert isinstance(get_result(fleet["drop"].delay("dropped")), LockSkipped)
    waiter = fleet["job"].delay("waiter")
    wait_until(lambda: waiter.state == "RETRY")

    assert get_result(first) == get_result(waiter) == ["k"]


def test_revoking_stops_the_coroutine_and_spares_the_worker(fleet, holder):
    first = holder(600)
    fleet.locks.revoke("k")

    assert isinstance(get_result(first), LockLost)
    assert get_result(fleet["job"].apply_async(("next",), queue="holder")) == ["k"]
