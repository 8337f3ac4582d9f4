"""`async with Locks(app).hold(...)` on a real Redis: wait queue, event loop, cancellation."""

import asyncio
import threading
import time
from contextlib import contextmanager

import pytest

from celery_singleton_lock import LockBusy
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import wait_until_async


@pytest.fixture
def link(fleet):
    link = fleet.start_relay(fleet.redis)
    fleet.settings["lock_url"] = link.url
    wait_until(fleet.is_granting)
    yield link
    link.resume()


async def acquire_key(fleet, name="async", key="k", inside=None, wait=60):
    async with fleet.locks.hold(key, wait=wait, ttl=300) as lock:
        with fleet.execution_log.record_run(name, [key], lock.fencing_token, exclusive=True):
            await (inside() if inside else asyncio.sleep(0))


async def enqueue_waiter(fleet, *waiters):
    expected = fleet.locks.status("k").waiting + len(waiters)
    tasks = list(map(asyncio.ensure_future, waiters))
    await wait_until_async(lambda: fleet.locks.status("k").waiting == expected, unless=tasks)
    return tasks


async def cancel(task, times=1):
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    [ending] = await asyncio.gather(task, return_exceptions=True)
    assert ending is None or isinstance(ending, asyncio.CancelledError), repr(ending)


async def check_nothing_stranded(fleet):
    """Check that nothing is stranded. Leases last 300 s, so none expires during a test."""
    await wait_until_async(lambda: fleet.locks.list() == [], timeout=5)
    await acquire_key(fleet, "afterwards", wait=2)


def test_both_forms_share_one_wait_queue(fleet):
    def plain(name):
        with fleet.locks.hold("k", wait=60), fleet.execution_log.record_run(name, ["k"]):
            pass

    async def main():
        tasks = []
        with held_elsewhere(fleet.app, "k"):
            for name in "abcd":
                waiter = (
                    asyncio.to_thread(plain, name) if name in "bd" else acquire_key(fleet, name)
                )
                tasks += await enqueue_waiter(fleet, waiter)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert [run.name for run in fleet.execution_log.list_runs()] == list("abcd")


def test_waiters_take_no_thread_and_no_connection_each(fleet):
    def used():
        return threading.active_count() + len(fleet.redis.client.client_list())

    async def main():
        with held_elsewhere(fleet.app, "k"):
            tasks = await enqueue_waiter(fleet, acquire_key(fleet))
            with_one = used()
            tasks += await enqueue_waiter(fleet, *(acquire_key(fleet) for _ in range(300)))
            assert used() - with_one < 80
            await asyncio.wait_for(asyncio.to_thread(int), 10)  # the loop's own pool is free
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert len(fleet.execution_log.list_finished_runs()) == 301


@contextmanager
def count_intervals():
    """Provide a list that grows every 20 ms: a clock that stops while the process is stalled."""
    intervals, done = [], threading.Event()

    def append_periodically():
        while not done.wait(0.02):
            intervals.append(None)

    thread = threading.Thread(target=append_periodically)
    thread.start()
    try:
        yield intervals
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("during", ["the first acquire", "a later acquire", "the release"])
def test_a_silent_redis_never_blocks_the_event_loop(fleet, link, during):
    async def stop_forwarding():
        link.stop_forwarding()

    async def main():
        if during == "a later acquire":
            await acquire_key(fleet)
        if during != "the release":
            link.stop_forwarding()
        task = asyncio.create_task(
            acquire_key(fleet, inside=during == "the release" and stop_forwarding)
        )
        end = time.monotonic() + 1
        with count_intervals() as intervals:
            while time.monotonic() < end:
                before = len(intervals)
                await asyncio.sleep(0.02)
                assert len(intervals) - before < 25
        link.resume()
        await task
        await check_nothing_stranded(fleet)

    asyncio.run(main())


def test_cancelling_at_any_moment_strands_nothing(fleet):
    async def main():
        await acquire_key(fleet)
        started_at = time.monotonic()
        await acquire_key(fleet)
        whole = time.monotonic() - started_at
        for step in range(150):
            task = asyncio.create_task(acquire_key(fleet, key=f"k{step}"))
            due = time.monotonic() + whole * step / 100
            while time.monotonic() < due and not task.done():
                await asyncio.sleep(0)
                time.sleep(0)  # let other threads have the GIL
            await cancel(task, times=1 + step % 3)
        await check_nothing_stranded(fleet)

    asyncio.run(main())


@pytest.mark.parametrize("pending_request", ["acquire", "release"])
def test_cancelling_while_redis_has_not_replied_strands_nothing(fleet, link, pending_request):
    async def stop_forwarding():
        link.stop_forwarding()

    async def main():
        await acquire_key(fleet)
        if pending_request == "acquire":
            link.stop_forwarding()
        task = asyncio.create_task(
            acquire_key(fleet, inside=pending_request == "release" and stop_forwarding)
        )
        await asyncio.sleep(0.2)  # a silent relay does not report the request that it buffers
        asyncio.get_running_loop().call_later(0.1, link.resume)
        await cancel(task, times=2)
        await asyncio.sleep(0.2)  # for that request to arrive late
        await check_nothing_stranded(fleet)

    asyncio.run(main())


@pytest.mark.parametrize("when", ["in line", "as its turn comes"])
def test_a_cancelled_waiter_gives_its_position_to_the_next(fleet, when):
    async def main():
        with held_elsewhere(fleet.app, "k"):
            [first] = await enqueue_waiter(fleet, acquire_key(fleet, "first"))
            [second] = await enqueue_waiter(fleet, acquire_key(fleet, "second"))
            if when == "in line":
                await cancel(first)
                await wait_until_async(lambda: fleet.locks.status("k").waiting == 1, timeout=5)
        await cancel(first)
        await asyncio.wait_for(second, 5)
        await check_nothing_stranded(fleet)

    asyncio.run(main())


def test_a_waiter_that_times_out_leaves_the_wait_queue(fleet):
    wait_until(fleet.is_granting)
    with held_elsewhere(fleet.app, "k"):
        with pytest.raises(LockBusy):
            asyncio.run(acquire_key(fleet, wait=0.2))
        wait_until(lambda: fleet.locks.status("k").waiting == 0, timeout=5)


def test_a_loop_that_ends_with_a_holder_and_waiters_strands_nothing(fleet):
    async def main():
        holder = asyncio.create_task(acquire_key(fleet, inside=asyncio.Event().wait))
        await wait_until_async(fleet.execution_log.list_runs, unless=[holder])
        return holder, await enqueue_waiter(fleet, acquire_key(fleet), acquire_key(fleet))

    asyncio.run(main())
    asyncio.run(check_nothing_stranded(fleet))
