"""A lock belongs to a block of code, not to a thread."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context

import pytest

from celery_singleton_lock import LockBusy, LockLost, Locks, current_lock
from harness.process import wait_until

from ..conftest import is_granted, is_lost, wait_until_async
from .test_direct import define_locked_task


def run_in_hold(app, body, limit, wait=0):
    with Locks(app).hold("k", limit=limit, wait=wait):
        return body()


def run_in_task(app, body, limit, wait=0):
    return define_locked_task(app, body, lock_limit=limit, lock_wait=wait)()


every_outer = pytest.mark.parametrize("outer", [run_in_hold, run_in_task])
every_inner = pytest.mark.parametrize("inner", [run_in_hold, run_in_task])


@contextmanager
def share_key(app, others):
    """Other threads hold "k" with a limit of 3, until the event that this yields is set."""
    leave = threading.Event()
    with ThreadPoolExecutor(others) as pool:
        try:
            for _ in range(others):
                pool.submit(Context().run, run_in_hold, app, leave.wait, 3)
            wait_until(lambda: len(Locks(app).status("k").holders) == others)
            yield leave
        finally:
            leave.set()


@every_outer
@every_inner
@pytest.mark.parametrize("limit", [1, 2])
def test_an_inner_block_never_gets_a_weaker_lock_than_it_requested(app, outer, inner, limit):
    def body():
        started_at = time.monotonic()
        with pytest.raises(LockBusy):
            inner(app, lambda: None, limit, wait=0.1)
        assert time.monotonic() - started_at >= 0.1
        current_lock().check()

    with share_key(app, others=limit):
        outer(app, body, 3)
    assert Locks(app).list() == []


@every_outer
@every_inner
def test_a_stricter_inner_block_waits_until_it_has_the_key_alone(app, outer, inner):
    def alone():
        assert leave.is_set()
        assert not is_granted(app, "k", limit=3)

    def body():
        threading.Timer(0.1, leave.set).start()
        inner(app, alone, 1, wait=20)
        assert Locks(app).status("k").locked
        assert is_granted(app, "k", limit=3)

    with share_key(app, others=1) as leave:
        outer(app, body, 3)
    assert Locks(app).list() == []


def test_two_sharers_that_both_want_the_key_alone_are_never_both_admitted(app):
    together = threading.Barrier(2, timeout=20)

    def body():
        together.wait()
        try:
            with pytest.raises(LockBusy):
                run_in_hold(app, lambda: None, 1, wait=0.1)
        finally:
            together.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_in_hold(app, body, 2), range(2)))


def test_a_looser_inner_block_reenters_and_the_key_stays_exclusive(app):
    with Locks(app).hold("k"), Locks(app).hold("k", limit=3):
        assert not is_granted(app, "k", limit=3)


def test_of_two_child_tasks_that_do_not_wait_the_second_is_denied(app):
    async def child():
        with Locks(app).hold("k"):
            await asyncio.sleep(0.05)

    async def parent():
        with Locks(app).hold("k"):
            return await asyncio.gather(child(), child(), return_exceptions=True)

    assert [type(result) for result in asyncio.run(parent())] == [type(None), LockBusy]


def test_child_tasks_are_serialized(app):
    steps = []

    async def child():
        async with Locks(app).hold("k", wait=20):
            steps.append("in")
            await asyncio.sleep(0.01)
            async with Locks(app).hold("k"):  # within itself, a child re-enters
                steps.append("out")

    async def parent():
        async with Locks(app).hold("k"):
            await asyncio.gather(*(child() for _ in range(5)))

    asyncio.run(parent())
    assert steps == ["in", "out"] * 5


async def by_task_group(coroutine):
    async with asyncio.TaskGroup() as group:
        group.create_task(coroutine)


AWAITING = {
    "directly": asyncio.create_task,
    "wait_for": lambda coroutine: asyncio.wait_for(coroutine, 20),
    "nested": lambda coroutine: asyncio.gather(asyncio.gather(asyncio.wait_for(coroutine, 20))),
    **({"TaskGroup": by_task_group} if hasattr(asyncio, "TaskGroup") else {}),
}


@pytest.mark.parametrize("awaiting", AWAITING.values(), ids=AWAITING)
def test_a_task_that_the_block_awaits_runs_within_it(app, awaiting):
    tokens = []

    async def child():
        async with Locks(app).hold("k") as lock:
            tokens.append(lock.fencing_token)

    async def parent():
        async with Locks(app).hold("k") as lock:
            await awaiting(child())
            return lock.fencing_token

    assert [asyncio.run(parent())] == tokens


def test_a_task_that_the_block_only_started_waits_for_it(app):
    steps = []

    async def child():
        async with Locks(app).hold("k", wait=20):
            steps.append("child")

    async def parent():
        async with Locks(app).hold("k"):
            task = asyncio.create_task(child())
            await wait_until_async(lambda: Locks(app).status("k").waiting, unless=[task])
            steps.append("parent")
        await task

    asyncio.run(parent())
    assert steps == ["parent", "child"]


def test_a_thread_does_not_reenter_although_it_has_the_context(app):
    with Locks(app).hold("k"), ThreadPoolExecutor(1) as pool, pytest.raises(LockBusy):
        pool.submit(copy_context().run, run_in_hold, app, str, 1).result()


def test_tasks_of_a_loop_that_runs_inside_the_block_are_serialized(app):
    steps = []

    async def child():
        async with Locks(app).hold("k", wait=20):
            steps.append("in")
            await asyncio.sleep(0.01)
            steps.append("out")

    async def children():
        await asyncio.gather(child(), child(), child())

    with Locks(app).hold("k"):
        asyncio.run(children())
    assert steps == ["in", "out"] * 3


def test_the_key_stays_held_until_a_child_task_that_outlives_its_parent_has_left(app):
    async def child(leave):
        async with Locks(app).hold("k"):
            await leave.wait()

    async def failing():
        raise ValueError

    async def parent():
        leave = asyncio.Event()
        with pytest.raises(ValueError):
            async with Locks(app).hold("k"):
                await asyncio.gather(task := asyncio.create_task(child(leave)), failing())
        assert not is_granted(app, "k")
        leave.set()
        await task
        assert is_granted(app, "k")

    asyncio.run(parent())


@contextmanager
def by_decorator(app):
    with Locks(app).hold("k", ttl=2) as lock:
        yield lock


class ByClass:
    def __init__(self, app):
        self.app, self.stack = app, ExitStack()

    def __enter__(self):
        return self.stack.enter_context(by_decorator(self.app))

    def __exit__(self, *error):
        return self.stack.__exit__(*error)


@pytest.mark.parametrize("wrapper", [by_decorator, ByClass, "ExitStack"])
def test_a_wrapped_block_is_reentered_and_interrupted(app, wrapper):
    def push(stack):
        stack.enter_context(Locks(app).hold("k", ttl=2))

    with (
        pytest.raises(LockLost),
        ExitStack() if wrapper == "ExitStack" else wrapper(app) as entered,
    ):
        if wrapper == "ExitStack":
            push(entered)
        run_in_hold(app, lambda: Locks(app).revoke("k"), 1)
        wait_until(lambda: False)
    assert Locks(app).list() == []


def test_a_child_that_starts_after_its_parent_has_left_takes_a_lock_of_its_own(app):
    with Locks(app).hold("k") as parent:
        context = copy_context()
    token = context.run(run_in_hold, app, lambda: current_lock().fencing_token, 1)
    assert token > parent.fencing_token


def dependency(app):
    with Locks(app).hold("k", ttl=2) as lock:
        yield lock


def enter_manually(app):
    """Return two functions: one enters the block, and the other exits it."""
    block = Locks(app).hold("k", ttl=2)
    return block.__enter__, lambda: block.__exit__(None, None, None)


def enter_by_generator(app):
    generator = dependency(app)
    return generator.__next__, lambda: next(generator, None)


every_detached_block = pytest.mark.parametrize("detached", [enter_manually, enter_by_generator])


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@every_detached_block
def test_an_unrelated_task_on_the_same_pool_thread_does_not_reenter(app, pool, detached):
    enter, leave = detached(app)
    pool.submit(enter).result()
    try:
        for unrelated_task in (
            detached(app)[0],
            lambda: run_in_hold(app, str, 1),
            define_locked_task(app),
        ):
            with pytest.raises(LockBusy):
                pool.submit(unrelated_task).result()
    finally:
        pool.submit(leave).result()
    assert Locks(app).list() == []


@every_detached_block
def test_a_block_may_be_left_on_another_thread(app, pool, detached):
    enter, leave = detached(app)
    pool.submit(copy_context().run, enter).result()
    leave()
    assert Locks(app).list() == []


@every_detached_block
@pytest.mark.parametrize("context", [copy_context, None], ids=["copied context", "bare"])
def test_revoking_a_block_that_is_on_no_stack_touches_no_unrelated_task(
    app, pool, detached, context
):
    def call(function):
        return pool.submit(context().run, function) if context else pool.submit(function)

    enter, leave = detached(app)
    lock, done = call(enter).result(), threading.Event()
    unrelated_task = call(lambda: wait_until(done.is_set))
    try:
        Locks(app).revoke("k")
        wait_until(lambda: unrelated_task.done() or is_lost(lock))
    finally:
        done.set()

    assert unrelated_task.exception() is None
    assert isinstance(call(leave).exception(), LockLost)
    assert Locks(app).list() == []


def test_revoking_a_suspended_generator_does_not_interrupt_its_consumer(app):
    generator = dependency(app)
    lock = next(generator)
    Locks(app).revoke("k")
    wait_until(lambda: is_lost(lock))
    with pytest.raises(LockLost):
        next(generator)
