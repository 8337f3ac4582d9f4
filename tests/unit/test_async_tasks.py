"""A task whose work runs after its function has returned: a coroutine, or a generator."""

import asyncio
import inspect
from contextlib import suppress

import pytest
from celery import Task

from celery_singleton_lock import (
    LockBusy,
    LockConfigError,
    LockedTask,
    LockLost,
    Locks,
    LockSkipped,
    current_lock,
    testing,
)
from celery_singleton_lock.testing import held_elsewhere

from ..conftest import wait_until_async


def define_task(app, function, **options):
    options = {"base": LockedTask, "lock_key": "k", **options}
    return app.task(name=f"task{len(app.tasks)}", shared=False, lazy=False, **options)(function)


async def get_keys_after_sleep(seconds=0.01):
    await asyncio.sleep(seconds)
    return current_lock().keys


def test_a_call_returns_a_coroutine_that_takes_the_lock_when_it_is_awaited(app):
    coroutine = define_task(app, get_keys_after_sleep)()
    assert inspect.iscoroutine(coroutine)
    assert not Locks(app).status("k").locked
    assert asyncio.run(coroutine) == ("k",)
    assert Locks(app).list() == []


@pytest.mark.parametrize(("on_busy", "error"), [("retry", LockBusy), ("drop", LockSkipped)])
def test_a_busy_key_denies_the_await(app, on_busy, error):
    coroutine = define_task(app, get_keys_after_sleep, lock_on_busy=on_busy)()
    with held_elsewhere(app, "k"), pytest.raises(error):
        asyncio.run(coroutine)


def test_awaited_calls_on_one_loop_are_serialized(app):
    steps = []

    async def body():
        steps.append("in")
        await asyncio.sleep(0.01)
        steps.append("out")

    async def main(task):
        await asyncio.gather(*(task() for _ in range(4)))

    asyncio.run(main(define_task(app, body, lock_wait=20)))
    assert steps == ["in", "out"] * 4


@pytest.mark.parametrize(("ending", "error"), [("revoke", LockLost), ("cancel", None)])
def test_an_awaited_body_that_is_stopped_frees_its_key(app, ending, error):
    async def main():
        running = asyncio.ensure_future(define_task(app, get_keys_after_sleep, lock_ttl=60)(60))
        await wait_until_async(lambda: Locks(app).status("k").locked, timeout=5)
        Locks(app).revoke("k") if ending == "revoke" else running.cancel()
        with pytest.raises(error or asyncio.CancelledError):
            await running
        await wait_until_async(lambda: Locks(app).list() == [])  # long before its lease would end

    asyncio.run(main())


class RunsItsCoroutine(Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


class RunsWhatSuperReturns(Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(super().__call__(*args, **kwargs))


@pytest.mark.parametrize("runner", [RunsItsCoroutine, RunsWhatSuperReturns])
@pytest.mark.parametrize("locked_first", [True, False])
def test_a_base_class_that_runs_the_coroutine_still_returns_its_result(app, runner, locked_first):
    bases = (LockedTask, runner) if locked_first else (runner, LockedTask)
    task = define_task(app, get_keys_after_sleep, base=type("Both", bases, {}))
    testing.validate(app)
    assert task() == ("k",)
    with held_elsewhere(app, "k"), pytest.raises(LockBusy):
        task()


def generator(record_step):
    yield record_step()


async def async_generator(record_step):
    yield record_step()


async def coroutine(record_step):
    record_step()


@pytest.mark.parametrize("options", [{}, {"autoretry_for": (OSError,)}], ids=["bare", "wrapped"])
@pytest.mark.parametrize("function", [generator, async_generator])
def test_a_generator_task_is_rejected(app, function, options):
    task = define_task(app, function, **options)
    with pytest.raises(LockConfigError, match=f"{task.name}.*generator"):
        testing.validate(app)
    with pytest.raises(LockConfigError, match="generator"):
        task(print)


async def exhaust(lazy):
    if inspect.isawaitable(lazy):
        await lazy
    elif hasattr(lazy, "__aiter__"):
        _ = [item async for item in lazy]
    elif lazy is not None:
        list(lazy)


@pytest.mark.parametrize("lazy", [generator, async_generator, coroutine])
def test_a_lazy_result_of_a_plain_function_never_runs_without_the_lock(app, lazy):
    held = []

    def body():
        return lazy(lambda: held.append(Locks(app).status("k").locked))

    try:
        result = define_task(app, body)()
    except LockConfigError:
        assert held == []
    else:
        with suppress(LockConfigError):
            asyncio.run(exhaust(result))
        assert False not in held
    assert Locks(app).list() == []
