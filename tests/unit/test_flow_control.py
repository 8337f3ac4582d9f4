"""Flow control through the public interface, under memory://."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from celery_singleton_lock import (
    Limit,
    LockBusy,
    LockConfigError,
    LockedTask,
    Locks,
    LockSkipped,
    testing,
)
from celery_singleton_lock.config.rates import read_rates
from harness.process import wait_until
from tests.conftest import is_granted


def define_task(app, **options):
    @app.task(base=LockedTask, shared=False, **options)
    def call_api(tenant):
        return tenant

    return call_api


def test_a_pause_is_never_shortened_and_ends_on_time(app):
    locks = Locks(app)
    locks.pause_key("api", timedelta(hours=1))
    locks.pause_key("api", 1)
    testing.advance_clock(app, 3000)
    with pytest.raises(LockBusy, match=r"'api' is paused for another \d+"), locks.hold("api"):
        pass
    testing.advance_clock(app, 600)
    assert is_granted(app, "api")


def test_a_pause_skips_a_dropping_task_and_spares_a_running_block(app):
    task, locks = define_task(app, lock_key="api", lock_on_busy="drop"), Locks(app)
    with locks.hold("api", limit=2):
        locks.pause_key("api")
        with locks.hold("api"):
            pass
    with pytest.raises(LockSkipped, match="paused until it is resumed"):
        task("a")
    locks.resume_key("api")
    assert task("a") == "a"


def test_wait_covers_a_pause_and_a_rate(app):
    async def hold_twice():
        for _ in range(2):
            async with Locks(app).hold("api", wait=30, limit=Limit(rate="1/100ms")):
                pass

    Locks(app).pause_key("api", 0.1)
    asyncio.run(hold_twice())


def test_set_limit_and_reset_limit(app):
    with testing.held_elsewhere(app, "api"):
        Locks(app).set_limit("api", 2)
        assert is_granted(app, "api")
        Locks(app).reset_limit("api")
        assert not is_granted(app, "api")


def test_each_rate_of_a_key_binds_its_tasks_and_holds(app):
    task = define_task(app, lock_key={"api": Limit(4, rate=["2/min", "3/day"]), "api:{tenant}": 1})
    assert [task("a"), task("a")] == ["a", "a"]
    with pytest.raises(LockBusy, match="'api' has reached its rate of 2 in 60 s"):
        task("b")
    assert is_granted(app, "api:a") and not is_granted(app, "api")
    testing.advance_clock(app, 61)
    task("b")
    with pytest.raises(LockBusy, match="3 in 86400 s"):
        task("b")
    testing.advance_clock(app, timedelta(days=1, seconds=1))
    assert task("b") == "b"
    assert Locks(app).status("api:b").holders == ()


def test_lock_busy_has_the_number_of_waiters(app):
    locks, is_done = Locks(app), threading.Event()

    def wait_for_key():
        with locks.hold("api", wait=30):
            is_done.set()

    locks.pause_key("api")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait_for_key)
        wait_until(lambda: locks.status("api").waiting)
        try:
            with pytest.raises(LockBusy, match=r"\(1 waiting\)"), locks.hold("api"):
                pass
        finally:
            locks.resume_key("api")
    assert is_done.is_set()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("600/min", [(600, 60_000)]),
        (" 10 / S ", [(10, 1000)]),
        ("5/10s", [(5, 10_000)]),
        ("10,000 per day", [(10_000, 86_400_000)]),
        ("0.5/s", [(1, 2000)]),
        ((5, timedelta(seconds=10)), [(5, 10_000)]),
        (("1/s", "2/h"), [(1, 1000), (2, 3_600_000)]),
    ],
)
def test_accepted_rates(value, expected):
    assert list(read_rates("lock_rate", value)) == expected


@pytest.mark.parametrize("value", [600, "600", "0/s", "-1/s", "1/0s", "1/month", [], (True, 1)])
def test_an_invalid_rate_shows_the_accepted_forms(value):
    with pytest.raises(LockConfigError, match='"600/min"'):
        Limit(rate=value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lock_fair_by": "tenant"}, r'lock_fair_by .* Write "\{tenant\}"'),
        ({"lock_fair_by": "{user}"}, "lock_fair_by has the field"),
        ({"lock_fair_by": "all"}, "one group for every call"),
        ({"lock_fair_by": "{tenant}", "lock_ordered": True}, "Remove lock_fair_by"),
        ({"lock_fair_by": "{tenant}", "lock_on_busy": "drop"}, "remove lock_fair_by"),
        ({"lock_max_debounce": 10}, 'Add lock_on_busy="supersede"'),
        ({"lock_limit": Limit(4, rate="1/s")}, "lock_rate"),
    ],
)
def test_options_that_cannot_work_are_rejected_at_start(app, options, expected):
    define_task(app, lock_key="api", **options)
    with pytest.raises(LockConfigError, match=expected):
        testing.validate(app)
