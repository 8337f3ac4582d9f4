"""A locked task's `Strategy` must pass its messages to the worker, where they can wait."""

import pytest
from celery.worker import strategy
from celery_batches import Batches

from celery_singleton_lock import LockConfigError, LockedTask, Locks, testing
from harness.process import wait_until
from tests.conftest import get_result


class LockedBatches(LockedTask, Batches): ...


class BatchesFirst(Batches, LockedTask): ...


class OwnHandler(LockedTask):
    def start_strategy(self, app, consumer, **options):
        return lambda message, *_: self(*message.decode()[0])


class PartlyBatched(LockedBatches):
    def Strategy(self, task, app, consumer):
        handlers = strategy.default(task, app, consumer), super().Strategy(task, app, consumer)
        return lambda message, *args: handlers["batch" in message.headers](message, *args)


def wrap_default_strategy(task, app, consumer, **options):
    handle_message = strategy.default(task, app, consumer, **options)

    def log_and_handle(message, *args):
        consumer.app.log.get_default_logger().warning("wrapped %s", message.headers["id"])
        return handle_message(message, *args)

    return log_and_handle


class WrappedStart(LockedTask):
    def start_strategy(self, app, consumer, **options):
        return super().start_strategy(app, consumer, **options)


def flush_under_hold(self, requests):
    with Locks(self.app).hold("k", wait=60):
        for request in requests:
            self.backend.mark_as_done(request.id, request.args[0], request=request)


@pytest.mark.parametrize("base", [LockedBatches, BatchesFirst, OwnHandler, PartlyBatched])
def test_a_strategy_that_bypasses_waiting_is_rejected(app, base):
    @app.task(base=base, name="flush", shared=False)
    def flush(requests): ...

    with pytest.raises(LockConfigError, match=r"Task flush: its Strategy.*hold\(key, wait="):
        testing.validate(app)


def test_a_worker_refuses_to_start_with_locked_batches(fleet):
    fleet.task("flush", flush_under_hold, LockedBatches, flush_every=5)
    worker = fleet.launch("solo")
    wait_until(lambda: worker.status == "exited" or "worker is ready" in worker.logs())
    assert worker.popen.returncode
    assert "Task flush: its Strategy" in worker.logs()


def test_hold_in_a_batch_and_wrapped_strategies_wait_for_a_busy_key(fleet):
    fleet.task("flush", flush_under_hold, Batches, flush_every=5, flush_interval=0.2)
    fleet.task("wrapped", Strategy=f"{__name__}:wrap_default_strategy")
    fleet.task("started", base=WrappedStart, lock_key="{key}")
    [worker] = fleet.start(slots=3, worker_prefetch_multiplier=0)

    with fleet.locks.hold("k"):
        wrapped = [fleet[name].delay(name=name) for name in ("wrapped", "started")]
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
        batched = [fleet["flush"].delay(index) for index in range(10)]
        wait_until(lambda: fleet.locks.status("k").waiting > 2)

    assert [*map(get_result, wrapped + batched)] == ["wrapped", "started", *range(10)]
    assert f"wrapped {wrapped[0].id}" in worker.logs()
