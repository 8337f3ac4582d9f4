"""The idempotency that each script's header documents, as needed after a lost reply."""

import pytest

from celery_singleton_lock.store import messages
from celery_singleton_lock.store.messages import AcquireRequest, LockSpec
from celery_singleton_lock.store.records import dumps, replace

from . import test_model

redis = test_model.redis  # the fixture that replaces the scripts' clock
SPEC = LockSpec(ttl=60, limit=1, worker="w", task="task", missing_after=10)
ROUTE = messages.Route("route", ("queue",), 10, "app", "task", "", "queue")


@pytest.fixture
def machine(redis):
    machine = test_model.WorkflowModel(redis)  # which starts after the first quiet period
    yield machine
    machine.redis.close()


def advance_clock(machine, milliseconds):
    machine.now += milliseconds
    machine.set_environment()


def create_request(name, spec=SPEC, **fields):
    names = dict.fromkeys(["id", "message_id", "delivery_id", "token"], name)
    return AcquireRequest(
        spec, ("key",), dedup_key="job", process="p", waits=True, **names, **fields
    )


def test_acquire_enqueue_renew_and_release_take_effect_once(machine):
    store, first, second = machine.store, create_request("first"), create_request("second")
    grant, _ = store.acquire(first)
    assert store.acquire(first) == (grant, b"")
    batch = messages.Batch("subscriber", True, True, (second,))
    assert store.acquire(second) == store.acquire(second)
    assert store.enqueue(batch) == store.enqueue(batch)

    check_in = messages.CheckIn("p", 60, True, (messages.Renewal(first, grant),))
    assert replace(store.check_in(check_in), counter="") == replace(
        store.check_in(check_in), counter=""
    )
    [status] = store.status(["key"])
    assert (len(status.holders), len(status.waiters)) == (1, 1)

    release = messages.ReleaseRequest("first", ("key",), "finished")
    store.release(release)
    store.acquire(second)
    store.release(release)
    assert [holder.task_id for holder in store.status(["key"])[0].holders] == ["second"]


def test_send_and_clear_take_effect_once(machine):
    spec = replace(SPEC, is_registered=True, ordered=True)
    request = messages.SendRequest(spec, ("key",), "job", "id", "message")
    assert machine.store.send(request) == machine.store.send(request)
    missing = list(machine.store.find_missing())
    assert [machine.store.clear(missing), machine.store.clear(missing)] == [1, 0]


def test_history_counts_a_report_once(machine):
    stats = {"task": "task", "counts": {"acquired": 1}, "last": {}, "load": {}}
    for _ in range(2):
        machine.store.add_history("worker", 1, 60, [stats])
    assert dumps(stats["counts"]) in machine.redis.hget(test_model.STORED[0], "s:task")


def test_heartbeat_returns_messages_until_confirmed_and_probes_after_their_timeout(machine):
    store, heartbeat = machine.store, messages.Heartbeat("live", 1, "broker")
    store.heartbeat(messages.Heartbeat("dead", 0.1, "broker"))
    store.acquire(create_request("holder"))
    store.acquire(create_request("waiter", subscriber="dead", tag="tag"))
    store.send(messages.SendRequest(SPEC, ("other",), "job", "id", "message", route=ROUTE))

    probe_counts = []
    for elapsed in (0, 999, 2, 0, 999, 2):
        advance_clock(machine, elapsed)
        probe_counts.append(len(store.heartbeat(heartbeat).probes))
    assert probe_counts == [0, 0, 1, 0, 0, 1]

    restoring = replace(heartbeat, takes=True)
    assert store.heartbeat(restoring).tags == store.heartbeat(restoring).tags == ["tag"]
    assert store.heartbeat(replace(restoring, restore_count=1)).tags == []


def test_a_superseded_call_stays_superseded_until_it_is_withdrawn(machine):
    spec = replace(SPEC, is_registered=True, supersedes=True, fails_if_missed=True)
    older = create_request("older", spec, fetch=messages.FetchPosition("stream", 1))
    newer = create_request("newer", spec, fetch=messages.FetchPosition("stream", 2))
    machine.store.acquire(create_request("holder"))
    for request in (older, newer):
        machine.store.acquire(request)

    reasons = [machine.store.acquire(older)[0].reason for _ in range(2)]
    assert reasons == [messages.Reason.SUPERSEDED] * 2

    withdrawal = messages.Withdrawal("older", "older", ends_call=True)
    machine.store.enqueue(messages.Batch("subscriber", withdrawals=(withdrawal,)))
    assert not machine.redis.hexists(test_model.STORED[0], "w:older")


@pytest.mark.parametrize(
    ("ending", "redelivery", "expected"),
    [
        ("finished", {"redelivered": True}, messages.Reason.DONE),
        ("died", {"has_duplicate": True}, messages.Reason.DIED),
    ],
)
def test_a_waiter_that_was_never_acknowledged_does_not_run_again(
    machine, ending, redelivery, expected
):
    waiter = create_request("waiter", replace(SPEC, at_most_once=True), ticket="1" * 16)
    machine.store.acquire(waiter)
    machine.store.release(messages.ReleaseRequest("waiter", ("key",), ending))

    duplicate = replace(waiter, delivery_id="other", token="other", ticket=None, **redelivery)
    assert machine.store.acquire(duplicate)[0].reason is expected
