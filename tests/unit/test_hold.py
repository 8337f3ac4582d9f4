"""Locks.hold, for views and scripts."""

import asyncio
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from celery_singleton_lock import LockBusy, LockConfigError, LockLost, Locks, current_lock, testing
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until


def test_it_is_reentrant_key_by_key(app):
    locks = Locks(app)
    with locks.hold("a") as outer:
        with Locks(app).hold("a") as again:
            assert again.fencing_token == outer.fencing_token
        with locks.hold(["b", "a"]) as wider:
            assert current_lock().keys == ("a", "b")
            assert wider.fencing_token > outer.fencing_token
        assert [status.key for status in locks.list()] == ["a"]
        assert current_lock().keys == ("a",)
    assert locks.list() == []


def test_asyncio_tasks_on_one_thread_exclude_each_other(app):
    async def view():
        with Locks(app).hold("k"):
            await asyncio.sleep(0.05)

    async def both():
        return await asyncio.gather(view(), view(), return_exceptions=True)

    assert [type(result) for result in asyncio.run(both())] == [type(None), LockBusy]


def test_a_lost_lock_stops_only_its_own_asyncio_task(app):
    async def view():
        with Locks(app).hold("k", ttl=2):
            Locks(app).revoke("k")
            await asyncio.sleep(60)

    async def bystander():
        while Locks(app).status("k").locked:
            await asyncio.sleep(0)

    async def both():
        return await asyncio.gather(view(), bystander(), return_exceptions=True)

    assert [type(result) for result in asyncio.run(both())] == [LockLost, type(None)]


def test_a_block_that_starves_its_watchdog_does_not_succeed(app):
    with pytest.raises(LockLost), Locks(app).hold("k", ttl=1):
        ctypes.PyDLL(None).usleep(1_100_000)


def test_losing_an_outer_lock_unwinds_through_an_inner_one(app):
    locks, caught = Locks(app), []
    with pytest.raises(LockLost, match="'outer'"), locks.hold("outer", ttl=2):
        try:
            with locks.hold("inner", ttl=2):
                locks.revoke("outer")
                wait_until(lambda: False)
        except LockLost as inner:
            caught.append(inner)
    assert caught == []
    assert locks.list() == []


def test_losing_an_inner_lock_leaves_the_outer_block_running(app):
    locks = Locks(app)
    with locks.hold("outer", ttl=2) as outer:
        with pytest.raises(LockLost, match="'inner'"), locks.hold("inner", ttl=2):
            locks.revoke("inner")
            wait_until(lambda: False)
        outer.check()
        assert [status.key for status in locks.list()] == ["outer"]


def test_losing_both_locks_stops_the_outer_block_too(app):
    locks = Locks(app)
    with (
        ThreadPoolExecutor(1) as operator,
        pytest.raises(LockLost, match="'outer'"),
        locks.hold("outer", ttl=2),
    ):
        with suppress(LockLost), locks.hold("inner", ttl=2):
            # On this thread, the first interrupt could come before the second revoke.
            operator.submit(lambda: (locks.revoke("inner"), locks.revoke("outer")))
            wait_until(lambda: False)
        wait_until(lambda: False)
    assert locks.list() == []


def test_a_limit_and_bad_arguments(app):
    locks = Locks(app)
    with held_elsewhere(app, "k"), pytest.raises(LockBusy), locks.hold("k", limit=2):
        pass
    for bad in ({"ttl": 0}, {"wait": -1}, {"limit": "many"}):
        with pytest.raises(LockConfigError, match=f"{next(iter(bad))} is"), locks.hold("k", **bad):
            pass


def test_reset_ends_the_threads(app):
    before = set(threading.enumerate())
    with held_elsewhere(app, "k"), pytest.raises(LockBusy), Locks(app).hold("k", wait=0.05):
        pass
    testing.reset(app)
    wait_until(lambda: set(threading.enumerate()) <= before)
