"""Calls without a message, base classes, signals and the test mode. No worker runs here."""

import logging
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import FrozenInstanceError

import pytest
from celery import Task
from celery.contrib.testing.worker import start_worker

from celery_singleton_lock import (
    LockBusy,
    LockedTask,
    LockError,
    LockLost,
    Locks,
    LockSkipped,
    LockUnavailable,
    current_lock,
    enable_locks,
    signals,
    testing,
)
from celery_singleton_lock.lease.interrupts import Interrupted
from celery_singleton_lock.testing import held_elsewhere, lose_lock
from harness.process import find_free_port, wait_until

CALLS = {
    "direct": lambda task: task(),
    "apply": lambda task: task.apply().get(),
    "eager": lambda task: task.delay().get(),
}


def define_locked_task(app, body=lambda: current_lock().keys, **options):
    options = {"base": LockedTask, "lock_key": "k", **options}

    @app.task(name=f"task{len(app.tasks)}", shared=False, **options)
    def task():
        return body()

    return task


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_without_a_message_is_locked(app, call):
    app.conf.task_always_eager = True
    assert call(define_locked_task(app)) == ("k",)
    with held_elsewhere(app, "k"):
        with pytest.raises(LockBusy, match="key 'k' is held"):
            call(define_locked_task(app))
        with pytest.raises(LockSkipped):
            call(define_locked_task(app, lock_on_busy="drop"))
        assert call(define_locked_task(app, lock_on_busy="drop", lock_skip_result=0)) == 0


def test_redis_down_is_not_contention(app):
    app.conf.lock_url = f"redis://:hunter2@127.0.0.1:{find_free_port()}"
    task = define_locked_task(app, lock_on_busy="drop", lock_skip_result=0)
    for call in (task, task.lock_status):
        with pytest.raises(LockUnavailable) as raised:
            call()
        assert "hunter2" not in str(raised.value)


def test_an_error_in_the_body_frees_the_key(app):
    with pytest.raises(ZeroDivisionError):
        define_locked_task(app, lambda: 1 / 0)()
    assert not Locks(app).status("k").locked


def test_another_lock_being_busy_is_the_bodys_own_error(app):
    inner = define_locked_task(app, lock_key="inner")
    outer = define_locked_task(app, lambda: inner(), lock_on_busy="drop", lock_skip_result=0)
    with held_elsewhere(app, "inner"), pytest.raises(LockBusy, match="inner"):
        outer()


def test_current_lock_outside_a_body_is_an_error():
    with pytest.raises(LockError, match="No lock is held"):
        current_lock()


class FlaskStyle(Task):
    entered = 0

    def __call__(self, *args, **kwargs):
        assert current_lock().keys == ("k",)
        self.entered += 1
        return self.run(*args, **kwargs)


class CallsSuper(Task):
    entered = 0

    def __call__(self, *args, **kwargs):
        self.entered += 1
        return super().__call__(*args, **kwargs)


class Overriding(LockedTask):
    entered = 0
    __call__ = FlaskStyle.__call__


@pytest.mark.parametrize(
    "bases",
    [
        (FlaskStyle, LockedTask),
        (LockedTask, FlaskStyle),
        (CallsSuper, LockedTask),
        (LockedTask, CallsSuper),
        (Overriding,),
    ],
)
def test_the_lock_and_another_base_class_both_apply(app, bases):
    task = define_locked_task(app, base=type("Both", bases, {}))
    assert task() == ("k",)
    with held_elsewhere(app, "k"), pytest.raises(LockBusy):
        task()
    assert task.entered == 1


def test_enable_locks_locks_only_tasks_with_a_key(app):
    app.Task = CallsSuper

    @app.task(lock_key="early", shared=False)
    def early():
        return current_lock().keys

    enable_locks(app)
    late, plain = (
        define_locked_task(app, base=None),
        define_locked_task(app, lambda: "ran", base=None, lock_key=None),
    )

    assert (early(), late(), plain()) == (("early",), ("k",), "ran")
    assert early.entered == 1
    assert not isinstance(plain, LockedTask)


def test_enable_locks_after_the_tasks_exist(app):
    task = define_locked_task(app, base=None)
    enable_locks(app)
    assert task() == ("k",)


def test_a_task_written_as_a_class(app):
    class Sync(LockedTask):
        name = "sync"
        lock_key = "account:{account_id}"

        def run(self, account_id):
            return current_lock().keys

    assert app.register_task(Sync())(account_id=4) == ("account:4",)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("error", [LockError, *LockError.__subclasses__()])
def test_errors_survive_the_result_backend(app, serializer, error):
    name = error.__name__
    app.conf.update(result_serializer=serializer, accept_content=[serializer])
    app.backend.mark_as_failure(name + serializer, error("why"))
    stored = app.AsyncResult(name + serializer).result
    assert (type(stored), str(stored)) == (error, "why")


def test_losing_the_lock_stops_the_body_past_except_exception(app):
    steps = []

    def body():
        try:
            lose_lock()
            steps.append("went on")
        except Exception:
            steps.append("swallowed")
        finally:
            steps.append("cleaned up")

    with pytest.raises(LockLost, match="could not be renewed"):
        define_locked_task(app, body, autoretry_for=(Exception,))()
    assert steps == ["cleaned up"]


def test_on_lost_continue_runs_until_the_body_checks(app):
    assert (
        define_locked_task(app, lambda: lose_lock() or "went on", lock_on_lost="continue")()
        == "went on"
    )
    with pytest.raises(LockLost):
        define_locked_task(
            app, lambda: lose_lock() or current_lock().check(), lock_on_lost="continue"
        )()


@contextmanager
def record_signals():
    events = []

    def record(signal, sender, event, **_):
        events.append((signal.name, event))

    def fail(**_):
        raise RuntimeError("a broken receiver")

    all_signals = [getattr(signals, name) for name in signals.__all__[1:]]
    for signal in all_signals:
        signal.connect(fail)
        signal.connect(record)
    yield events
    for signal in all_signals:
        signal.disconnect(fail)
        signal.disconnect(record)


def test_signals_carry_one_frozen_record_and_a_failing_receiver_changes_nothing(app):
    sleeper = define_locked_task(app, lambda: time.sleep(0.05))
    with held_elsewhere(app, "k"), record_signals() as denials:
        with pytest.raises(LockBusy):
            define_locked_task(app, lock_wait=0.1)()
        with pytest.raises(LockSkipped):
            define_locked_task(app, lock_on_busy="drop")()
    with record_signals() as runs:
        sleeper()
        with pytest.raises(LockLost):
            define_locked_task(app, lambda: lose_lock())()

    assert [name for name, _ in denials] == ["lock_busy", "lock_skipped"]
    assert denials[0][1].waited >= 0.1 and denials[0][1].holder.age >= 0.1
    assert [name.removeprefix("lock_") for name, _ in runs] == [
        *("acquired", "released"),
        *("acquired", "lost", "released"),
    ]
    released = runs[1][1]
    assert (released.keys, released.task_name) == (("k",), sleeper.name)
    assert released.held >= 0.05
    with pytest.raises(FrozenInstanceError):
        released.held = 0


def test_a_skip_is_logged_as_routine_with_no_raw_control_characters(app, caplog):
    caplog.set_level(logging.INFO)
    with held_elsewhere(app, "a\n\x1b[2Jb"), pytest.raises(LockSkipped):
        define_locked_task(app, lock_key="a\n\x1b[2Jb", lock_on_busy="drop")()
    [record] = [r for r in caplog.records if r.name == "celery_singleton_lock"]
    assert record.levelname == "INFO"
    assert record.message.isprintable() and r"'a\n\x1b[2Jb' is held by" in record.message


def test_reset_clears_locks_and_settings(app):
    task = define_locked_task(
        app, lambda: Locks(app).status("k").holders[0].lease_left, lock_min_hold=60
    )
    assert task() > 50
    with pytest.raises(LockBusy, match="cooling down"):
        task()
    app.conf.lock_ttl = "5"
    testing.reset(app)
    assert task() <= 5


def test_an_embedded_worker_waits_is_notified_and_is_never_killed(app):
    app.conf.broker_transport_options = {"polling_interval": 0.02}
    ignored_interrupt = threading.Event()

    def outlast_the_lease():
        try:
            Locks(app).revoke("s")
            wait_until(lambda: False)
        except Interrupted:
            ignored_interrupt.set()
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            with suppress(Interrupted):
                time.sleep(0.01)

    task, lost = (
        define_locked_task(app),
        define_locked_task(app, outlast_the_lease, lock_key="s", lock_ttl=1),
    )
    with start_worker(app, perform_ping_check=False):
        with held_elsewhere(app, "k"):
            result = task.delay()
            wait_until(lambda: result.state == "RETRY")
        assert result.get(timeout=30, interval=0.02) == ["k"]
        with pytest.raises(LockLost, match="revoked"):
            lost.delay().get(timeout=30, interval=0.02)
    assert ignored_interrupt.is_set()


def test_an_embedded_worker_registers_its_first_locked_task_by_a_reload(app):
    app.conf.broker_transport_options = {"polling_interval": 0.02}
    with start_worker(app, perform_ping_check=False) as worker:
        task = define_locked_task(app, lazy=False)
        worker.reload()
        with held_elsewhere(app, "k"):
            result = task.delay()
            wait_until(lambda: result.state == "RETRY", timeout=10)
        assert result.get(timeout=30, interval=0.02) == ["k"]


def test_reset_empties_a_broker_that_is_in_memory(app):
    define_locked_task(app, lock_ordered=True).delay()
    testing.reset(app)
    assert app.control.purge() == 0


def test_a_call_from_an_error_callback_or_a_map_item_is_an_ordinary_direct_call(app):
    class Direct(Task):
        def __call__(self, *args, **kwargs):  # as Flask's, it leaves no frame of Celery's
            return self.run(*args, **kwargs)

    inner, errors = define_locked_task(app, lock_on_busy="drop"), []

    @app.task(base=Direct, shared=False)
    def outer(*args):
        try:
            inner()
        except LockSkipped as error:
            errors.append(error)

    with held_elsewhere(app, "k"):
        outer.map([1]).apply()
        define_locked_task(app, lambda: 1 / 0, lock_key="other").apply(link_error=outer.s())
    assert len(errors) == 2
