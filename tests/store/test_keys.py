"""Keys as Redis stores them."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pydantic
import pytest

from celery_singleton_lock import LockBusy, LockedTask, Locks, by_arguments, current_lock, testing
from harness.process import wait_until


@pytest.mark.parametrize(
    "text",
    ["}{a}{", "\0\r\n\x1b[2J", "🔒\u2028", "\ud800", "']]--\\\"", "*", "x" * 2**20],
    ids=range(7),
)
def test_any_text_is_a_safe_key(fleet, text):
    locks = Locks(fleet.app)
    with locks.hold(text) as lock:
        assert [status.key for status in locks.list()] == list(lock.keys)
        assert locks.status(text).locked
        assert not locks.status(text + "x").locked
    assert locks.list() == []


def test_calls_that_differ_in_a_secret_are_not_duplicates(fleet):
    class Login(pydantic.BaseModel):
        token: pydantic.SecretStr

    @fleet.app.task(
        base=LockedTask, lock_key=by_arguments, lock_unique=True, pydantic=True, shared=False
    )
    def fetch_inbox(login: Login): ...

    wait_until(fleet.is_granting)
    first, second, duplicate = (fetch_inbox.delay({"token": f"hunter{n}"}) for n in (2, 3, 2))
    assert duplicate.id == first.id != second.id
    assert "hunter" not in str(fleet.redis.client.hgetall("{celery-singleton-lock}:state"))


def test_hold_takes_the_keys_that_get_lock_keys_returns(fleet):
    start = datetime(2030, 1, 1, 9, tzinfo=timezone(timedelta(hours=1)))
    for index, (lock_key, value) in enumerate(
        [
            ("slot:{value}", start),
            ("price:{value}", Decimal("1.50")),
            (["b:{value}", "a:{value}"], 1),
            ({"all": 3, "one:{value}": 1}, 1),
            ("long:{value}", "é" * 300),
            ("invalid:{value}", "\ud800"),
            (by_arguments, {"start": start}),
        ]
    ):

        @fleet.app.task(base=LockedTask, lock_key=lock_key, name=f"book{index}", shared=False)
        def book(value):
            return current_lock().keys

        with fleet.locks.hold(book.get_lock_keys(value)) as lock:
            held_keys = lock.keys
        assert held_keys == book(value) == book.get_lock_keys(value=value)
        with testing.held_elsewhere(fleet.app, held_keys), pytest.raises(LockBusy):
            book(value)


def test_hold_takes_no_lock_for_a_call_that_takes_none(fleet):
    @fleet.app.task(base=LockedTask, lock_key=lambda plan: [], shared=False)
    def crawl(plan): ...

    with fleet.locks.hold(crawl.get_lock_keys("unlimited")) as lock:
        lock.check()
        assert repr(lock) == "<HeldLock (), fencing token None>"
        assert fleet.locks.list() == []
