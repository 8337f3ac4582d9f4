"""A heartbeat returns the same items again until the worker confirms them."""

import time

import pytest

from celery_singleton_lock.store.messages import AcquireRequest, Batch, Heartbeat, LockSpec
from celery_singleton_lock.store.records import replace
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until
from tests.conftest import STATE

EXPIRES_IN = 0.5


@pytest.fixture
def store(fleet):
    fleet.task("job", lock_unique=True)
    wait_until(fleet.is_granting)
    return fleet.locks._store


def test_a_dead_workers_messages_are_not_stranded_by_a_lost_reply_or_another_death(fleet, store):
    spec = LockSpec(ttl=5, limit=1, worker="dead")
    waiter = AcquireRequest(
        spec, ("k",), message_id="a", delivery_id="d", subscriber="dead", tag="tag"
    )
    store.heartbeat(Heartbeat("dead", EXPIRES_IN, "broker"))
    with held_elsewhere(fleet.app, "k"):
        store.enqueue(Batch("dead", requests=(replace(waiter, waits=True),)))
    first, second = (Heartbeat(name, EXPIRES_IN, "broker", takes=True) for name in "12")

    assert wait_until(lambda: store.heartbeat(first).tags) == ["tag"]
    assert store.heartbeat(first).tags == ["tag"]
    assert wait_until(lambda: store.heartbeat(second).tags) == ["tag"]  # once the first is overdue
    reply = store.heartbeat(replace(second, restore_count=1))
    assert (reply.tags, reply.overdue) == ([], False)


def test_one_worker_restores_all_pages_of_a_dead_worker(fleet, store):
    spec = LockSpec(ttl=5, limit=1, worker="dead")
    tags = [f"tag{index}" for index in range(101)]
    waiter = AcquireRequest(spec, ("k",), subscriber="dead", waits=True)
    waiters = tuple(replace(waiter, message_id=tag, delivery_id=tag, tag=tag) for tag in tags)
    store.heartbeat(Heartbeat("dead", EXPIRES_IN, "broker"))
    with held_elsewhere(fleet.app, "k"):
        store.enqueue(Batch("dead", requests=waiters))
    first, second = (Heartbeat(name, EXPIRES_IN, "broker", takes=True) for name in "12")

    assert wait_until(lambda: store.heartbeat(first).tags) == tags[:100]
    store.heartbeat(replace(first, expires_in=60))
    assert wait_until(lambda: (reply := store.heartbeat(second)).overdue and reply).tags == []
    assert wait_until(lambda: store.heartbeat(replace(first, restore_count=1)).tags) == tags[100:]


def test_the_message_of_an_expired_lease_is_restored_only_after_the_release_timeout(store):
    """The lease ends just before its worker is overdue. The worker may still acknowledge."""
    spec = LockSpec(ttl=2, limit=1, worker="silent", acks_late=True)
    identity = {"message_id": "a", "delivery_id": "d", "subscriber": "silent", "tag": "tag"}
    store.acquire(AcquireRequest(spec, ("k",), token="t", process="p", **identity))
    store.heartbeat(Heartbeat("silent", 3, "broker"))
    other = Heartbeat("other", EXPIRES_IN, "broker", takes=True)
    started_at = time.monotonic()

    def take_tags():
        store.status(["k"])  # which ends the lease once it has expired
        return store.heartbeat(other).tags

    assert wait_until(take_tags) == ["tag"]
    assert time.monotonic() - started_at > 3.5


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_a_republished_message_is_a_duplicate_only_if_its_worker_kept_it(
    fleet, store, is_confirmed
):
    spec = LockSpec(ttl=5, limit=1, worker="worker")
    first = AcquireRequest(spec, ("k",), message_id="a", delivery_id="1", waits=True, checksum=1)
    kept = [] if is_confirmed else [replace(first, has_duplicate=True)]
    with held_elsewhere(fleet.app, "k"):
        for request in (first, *kept, replace(first, delivery_id="2", returned_by="1")):
            store.enqueue(Batch("worker", requests=(request,)))

    assert fleet.redis.client.hexists(STATE, "c:a") is not is_confirmed


def test_a_lost_call_is_returned_until_it_is_reported_whatever_its_id(fleet, store):
    task_ids = ["ascii", "~tilde", "\u00e9cole"]
    for task_id in task_ids:
        fleet["job"].apply_async([task_id], task_id=task_id)
        assert fleet["job"].delay(task_id).id == task_id
    assert store.clear(list(store.find_missing())) == 3
    heartbeat = Heartbeat("worker", EXPIRES_IN, tasks=(("job", 600),))

    for _ in range(2):
        calls = tuple(store.heartbeat(heartbeat).lost_calls)
        assert [call.task_id for call in calls] == task_ids
    assert store.heartbeat(replace(heartbeat, reported_calls=calls)).lost_calls == []
