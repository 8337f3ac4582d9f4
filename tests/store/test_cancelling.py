"""Locks.cancel_waiters and Locks.iter_waiters, on requests that a worker would make."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_singleton_lock import LockBusy, LockConfigError, LockedTask, Locks
from celery_singleton_lock.store.messages import (
    AcquireRequest,
    Batch,
    Granted,
    LockSpec,
    Reason,
    Withdrawal,
)
from celery_singleton_lock.store.records import replace
from harness.process import wait_until


def create_task(app, **options):
    @app.task(base=LockedTask, name="job", shared=False, lock_key="k", **options)
    def job():
        pass

    return job


def create_request(name, keys=("k",), task="task", **fields):
    spec = LockSpec(ttl=600, limit=1, worker="w", task=task)
    names = dict.fromkeys(["id", "message_id", "delivery_id", "token"], name)
    return AcquireRequest(spec, keys, dedup_key="job", process="p", waits=True, **names, **fields)


def enqueue_requests(store, requests):
    return store.enqueue(Batch("subscriber", True, True, tuple(requests))).denials


def test_every_waiter_is_listed_once_and_cancelled_across_pages(fleet):
    wait_until(fleet.is_granting)
    locks, store = fleet.locks, fleet.locks._store
    store.acquire(create_request("holder", ("k", "user")))
    queued = [create_request(f"queued{index}") for index in range(150)]
    blocked_elsewhere = create_request("elsewhere", ("k", "user"), limits=(3, 1))
    other_task, other_key = create_request("other", task="other"), create_request("u", ("user",))
    requests = [*queued, other_task, blocked_elsewhere, other_key]
    enqueue_requests(store, requests)

    assert [waiter.task_id for waiter in locks.iter_waiters("k")] == [r.id for r in requests[:-1]]
    assert locks.cancel_waiters("k", "task") == 151
    assert locks.cancel_waiters("k", "task") == 0
    assert [waiter.task_id for waiter in locks.iter_waiters("k")] == ["other"]
    reasons = [denial.reason for denial in enqueue_requests(store, requests)]
    assert reasons == [Reason.CANCELLED] * 150 + [Reason.BUSY, Reason.CANCELLED, Reason.BUSY]
    assert not locks.status("k").holders[0].revoked


def test_cancelling_on_a_paused_key_leaves_no_index_entry_of_a_group(app):
    store = Locks(app)._store
    Locks(app).pause_key("k")
    requests = [create_request(f"w{index}", group=f"g{index % 2}") for index in range(10)]
    enqueue_requests(store, requests)

    assert Locks(app).cancel_waiters("k") == 10
    assert Locks(app).status("k").waiting == 0


def test_a_redelivered_message_stays_cancelled_but_a_new_call_with_its_id_runs(app):
    store, waiter = Locks(app)._store, create_request("waiter", checksum=1)
    with Locks(app).hold("k"):
        enqueue_requests(store, [waiter])
        assert Locks(app).cancel_waiters("k") == 1
    assert store.acquire(replace(waiter, ticket="1" * 16))[0].reason is Reason.CANCELLED
    store.enqueue(Batch("subscriber", withdrawals=(Withdrawal("waiter", ends_call=True),)))

    redelivered = replace(waiter, delivery_id="second", redelivered=True)
    assert store.acquire(redelivered)[0].reason is Reason.CANCELLED
    assert isinstance(store.acquire(replace(redelivered, checksum=2))[0], Granted)


def test_a_cancelled_call_no_longer_claims_or_blocks_its_key(app):
    task = create_task(app, lock_unique=True, lock_ordered=True)
    cancelled = task.delay()
    assert Locks(app).cancel_waiters("k", task) == 1
    with Locks(app).hold("k"):
        assert task.delay().id != cancelled.id


def test_a_blocked_hold_raises(app):
    def wait_for_key():
        with Locks(app).hold("k", wait=60):
            pass

    with ThreadPoolExecutor(1) as pool:
        Locks(app)._store.acquire(create_request("holder"))
        blocked = pool.submit(wait_for_key)
        wait_until(lambda: Locks(app).cancel_waiters("k"))
        with pytest.raises(LockBusy, match="the waiters of key 'k' were cancelled"):
            blocked.result(30)


@pytest.mark.parametrize("task", ["", 7, print])
def test_an_invalid_task_is_rejected(app, task):
    with pytest.raises(LockConfigError, match="task must be a task, a task's name or None"):
        Locks(app).cancel_waiters("k", task)
