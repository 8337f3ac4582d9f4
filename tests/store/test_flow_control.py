"""Pauses, overrides, rates and the order of waiters, in the scripts on a real Redis."""

import json
import time

import pytest

from celery_singleton_lock.store import messages, scripts
from celery_singleton_lock.store.clients import Address
from celery_singleton_lock.store.messages import Granted, Reason
from celery_singleton_lock.store.records import replace
from celery_singleton_lock.store.store import Store
from harness.servers import Redis

from .flow import Calls

MUTEX = {"key": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    server.ready()
    yield server
    server.teardown()


@pytest.fixture
def calls(server, monkeypatch):
    """With no quiet period, and with a grace period that outlasts a stall of the test."""
    server.client.flushall()
    monkeypatch.setitem(scripts._SETTINGS, "GRACE_PERIOD", 60_000)
    monkeypatch.setattr(
        "celery_singleton_lock.store.store.load_script", scripts.load_script.__wrapped__
    )
    return Calls(Store(Address("test", "{test}", lambda: server.client, in_memory=True)))


def submit_for_user(calls, name):
    return calls.submit(name, {"render": 2, f"render:{name[0]}": 1}, group=name[0])


def is_notified(server, name):
    return json.loads(server.client.hget("{test}:state", f"w:{name}")).get("called", False)


def test_waiters_start_by_priority_and_then_in_order(calls):
    priorities = {"first": 0, "low": -255, "b": 0, "high": 1, "c": 0, "top": 255, "high2": 1}
    for name, priority in priorities.items():
        calls.submit(name, MUTEX, priority=priority)
    assert calls.drain() == ["top", "high", "high2", "b", "c", "low"]


def test_groups_alternate_with_each_other_and_with_ungrouped_waiters(calls):
    calls.submit("first", MUTEX)
    for name in ["a1", "a2", "a3", "b1", "b2", "c1"]:
        calls.submit(name, MUTEX, group=name[0])
    calls.submit("plain", MUTEX)
    assert calls.drain() == ["a1", "b1", "c1", "plain", "a2", "b2", "a3"]


def test_a_new_user_starts_within_one_round_of_the_backlogs(calls):
    for name in [f"{user}{index}" for user in "abc" for index in range(5)] + ["z0"]:
        submit_for_user(calls, name)
    names = calls.drain()
    assert names.index("z0") <= 3
    assert [name for name in names if name[0] == "c"] == [f"c{index}" for index in range(5)]


def test_waiters_that_the_store_has_lost_regain_their_order_from_their_tickets(calls, server):
    calls.submit("first", MUTEX)
    for name in ["a1", "a2", "a3", "b1"]:
        calls.submit(name, MUTEX, group=name[0])
    server.client.flushall()
    assert calls.drain() == ["a1", "b1", "a2", "a3"]


def test_a_paused_key_keeps_its_order_and_blocks_no_other_key(calls):
    calls.submit("running", {"shared": 1})
    calls.submit("earlier", {"shared": 1, "tenant": 1})
    calls.store.run_control("pause", key="tenant")
    assert calls.submit("later", {"shared": 1, "tenant": 1}).reason is Reason.PAUSED
    calls.release("running")
    assert isinstance(calls.submit("other", {"shared": 1}), Granted)
    assert calls.drain() == []
    calls.store.run_control("resume", key="tenant")
    assert calls.drain() == ["earlier", "later"]


def test_an_override_applies_to_waiters_but_not_to_serial_tasks(calls, server):
    for index in range(5):
        calls.submit(f"call{index}", MUTEX)
        calls.submit(f"serial{index}", {"serial": 1}, spec={"serial": True})
    for key in ("key", "serial"):
        calls.store.run_control("set_limit", key=key, limit=3)
    assert [is_notified(server, f"call{index}") for index in (1, 2, 3)] == [True, True, False]
    assert calls.start_admitted() == ["call1", "call2"]
    calls.store.run_control("set_limit", key="key")
    calls.release("call0")
    assert calls.start_admitted() == []


def test_waiters_are_notified_for_the_higher_limit_that_a_key_function_now_returns(calls, server):
    for index in range(6):
        calls.submit(f"call{index}", MUTEX)
    calls.release("call0")
    assert isinstance(calls.acquire(replace(calls.waiting["call1"], limits=(3,))), Granted)
    assert [is_notified(server, f"call{index}") for index in (2, 3, 4)] == [True, True, False]
    assert calls.acquire(calls.waiting["call2"]).reason is Reason.BUSY  # its own limit is still 1
    assert not is_notified(server, "call2")


def test_no_window_has_more_starts_than_any_of_its_rates(calls):
    rates, start_times = (("key", 5, 50), ("key", 12, 300)), []
    while len(start_times) < 40:
        request = replace(calls.build_request("call", MUTEX, rates=rates), waits=False, token="t")
        if isinstance(reply := calls.store.acquire(request)[0], Granted):
            start_times.append(reply.since)
            calls.store.release(messages.ReleaseRequest("t", ("key",), "finished"))
    for _, count, period in rates:
        assert all(b - a > period for a, b in zip(start_times, start_times[count:], strict=False))


def test_a_grant_whose_body_did_not_start_does_not_count(calls):
    rates = (("key", 1, 3_600_000),)
    for ending in ("unstarted", "finished"):
        assert isinstance(calls.submit(ending, MUTEX, rates=rates), Granted)
        calls.release(ending, ending)
    assert calls.submit("third", MUTEX, rates=rates).reason is Reason.RATE_LIMITED
    assert calls.submit("no rate", MUTEX, task="other").reason is Reason.RATE_LIMITED


def test_a_subscriber_ends_a_timed_pause_without_a_sweep(calls):
    notifications = calls.store.iter_notifications("subscriber")
    next(notifications)
    calls.store.run_control("pause", key="key")
    calls.submit("waiter", MUTEX)
    calls.store.run_control("resume", key="key")
    assert next(filter(None, notifications)).message_id == "waiter"
    calls.store.run_control("pause", key="key", duration=300)
    calls.acquire(calls.waiting["waiter"])
    deadline = time.monotonic() + 10
    while calls.waiting and not next(notifications):
        assert time.monotonic() < deadline
    notifications.close()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_stale_cached_controls_do_not_undo_a_resume_or_a_reset(calls, server, order):
    def check_in(*controls):
        return calls.store.check_in(messages.CheckIn("process", 1, True, controls=controls))

    calls.store.run_control("pause", key="key")
    calls.store.run_control("set_limit", key="key", limit=5)
    copies = check_in().controls
    calls.store.run_control("resume", key="key")
    calls.store.run_control("set_limit", key="key")
    copies += check_in().controls
    server.client.flushall()
    for index in order:
        check_in(copies[index])
    assert isinstance(calls.submit("first", MUTEX), Granted)
    assert calls.submit("second", MUTEX).reason is Reason.BUSY


@pytest.mark.parametrize(("duration", "is_free"), [(None, True), (50_000, False)])
def test_only_a_long_pause_of_a_shared_key_frees_the_stricter_keys(calls, duration, is_free):
    calls.store.run_control("pause", key="render", duration=duration)
    for name in ["a1", "a2", "b1", "a3"]:
        submit_for_user(calls, name)
    assert isinstance(calls.submit("hold", {"render:a": 1}), Granted) is is_free
    calls.store.run_control("resume", key="render")
    assert [name for name in calls.drain() if name[0] == "a"] == ["a1", "a2", "a3"]
