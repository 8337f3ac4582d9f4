"""`async with Locks(app).hold(...)` takes the same locks, and sends the same signals."""

import asyncio

import pytest

from celery_singleton_lock import LockBusy, LockConfigError, LockLost, Locks, current_lock
from celery_singleton_lock.testing import held_elsewhere, lose_lock

from ..conftest import is_granted, wait_until_async
from .test_direct import define_locked_task, record_signals


async def enter(app, keys="k", **options):
    async with Locks(app).hold(keys, **options) as lock:
        return lock.keys


def test_it_excludes_and_is_excluded_by_the_plain_form(app):
    async def main():
        async with Locks(app).hold(["b", "a"]) as lock:
            assert lock.keys == current_lock().keys == ("a", "b")
            assert not is_granted(app, "a")
        assert Locks(app).list() == []
        with held_elsewhere(app, "k"), pytest.raises(LockBusy, match="key 'k' is held"):
            await enter(app, wait=0.05)

    asyncio.run(main())


def test_either_form_reenters_the_other(app):
    async def main():
        with Locks(app).hold("k"):
            assert await enter(app) == ("k",)
        async with Locks(app).hold("k"):
            assert await enter(app) == define_locked_task(app)() == ("k",)
            assert Locks(app).status("k").locked

    asyncio.run(main())


def test_a_limit_is_reached_and_never_passed(app):
    inside, counts = set(), []

    async def share(number):
        async with Locks(app).hold("k", limit=2, wait=20):
            inside.add(number)
            counts.append(len(inside))
            await wait_until_async(lambda: 2 in counts)
            await asyncio.sleep(0.2)
            inside.remove(number)

    async def main():
        await asyncio.gather(*map(share, range(4)))

    asyncio.run(main())
    assert max(counts) == 2


@pytest.mark.parametrize("bad", [{"ttl": 0}, {"wait": -1}, {"limit": "many"}])
def test_a_bad_argument_is_named(app, bad):
    with pytest.raises(LockConfigError, match=f"{next(iter(bad))} is"):
        asyncio.run(enter(app, **bad))


def test_an_error_in_the_block_frees_the_key(app):
    async def main():
        async with Locks(app).hold("k"):
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(main())
    assert Locks(app).list() == []


def test_a_lost_lock_stops_the_block_and_leaves_its_task_uncancelled(app):
    async def main():
        bystander = asyncio.create_task(asyncio.sleep(60))
        with pytest.raises(LockLost, match="revoked"):
            async with Locks(app).hold("k", ttl=2):
                Locks(app).revoke("k")
                await asyncio.sleep(60)
        await asyncio.sleep(0.05)
        assert not bystander.done()
        assert asyncio.current_task().cancelling() == 0
        assert Locks(app).list() == []

    asyncio.run(main())


def test_it_sends_the_same_signals(app):
    async def lose():
        async with Locks(app).hold("k"):
            lose_lock()

    with held_elsewhere(app, "k"), record_signals() as denials, pytest.raises(LockBusy):
        asyncio.run(enter(app, wait=0.1))
    with record_signals() as runs:
        asyncio.run(enter(app))
        with pytest.raises(LockLost):
            asyncio.run(lose())

    [(name, denial)] = denials
    assert (name, denial.keys) == ("lock_busy", ("k",)) and denial.waited >= 0.1
    names = " ".join(name.removeprefix("lock_") for name, _ in runs)
    assert names == "acquired released acquired lost released"


def test_held_elsewhere_can_take_one_permit_of_several(app):
    async def enter():
        async with Locks(app).hold("k", limit=2):
            return len(Locks(app).status("k").holders)

    with held_elsewhere(app, "k", limit=2):
        assert asyncio.run(enter()) == 2
        with held_elsewhere(app, "k", limit=2), pytest.raises(LockBusy):
            asyncio.run(enter())
