"""Which of several calls runs, when they are sent in different ways or their queue is slow."""

import json
import uuid
from itertools import pairwise

import pytest
from celery import Celery, shared_task
from celery.signals import before_task_publish

from celery_singleton_lock import LockedTask, LockSkipped, testing
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_run_names, list_stale_records, on_rabbitmq


def test_superseding_calls_run_although_their_queue_is_slower_than_their_sender(fleet):
    """The queue is a delay line: each message leaves it once five more have entered."""
    fleet.task("job", lock_on_busy="supersede")
    fleet.start()
    latency, results = 5, []
    for number in range(30 + latency):
        if number < 30:
            results.append(fleet["job"].apply_async(("k", str(number)), queue="slow"))
        if number >= latency:
            fleet.redis.client.rpoplpush("slow", "celery")
            get_result(results[number - latency])

    ran = list(map(int, list_run_names(fleet)))
    assert all(0 < later - earlier <= 2 * latency for earlier, later in pairwise([0, *ran]))
    assert ran[-1] == 29 and len(ran) < 10
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def test_a_call_is_not_dropped_for_one_whose_publish_then_fails(fleet):
    fleet.task("job", lock_on_busy="supersede")
    fleet.start()
    older = fleet["job"].apply_async(("k", "older"), queue="secondary")

    def deliver_older_and_fail(**_):
        fleet.redis.client.rename("secondary", "celery")
        wait_until(older.ready)
        raise SystemExit  # which Celery accepts

    before_task_publish.connect(deliver_older_and_fail)
    try:
        with pytest.raises(SystemExit):
            fleet["job"].delay("k", "newer")
    finally:
        before_task_publish.disconnect(deliver_older_and_fail)
    assert get_result(older) == "older"


def test_send_task_is_ordered_and_superseded_as_delay_is(fleet):
    fleet.task("ordered", lock_ordered=True)
    fleet.task("newest", lock_on_busy="supersede")
    fleet.task("unique", lock_unique=True)
    wait_until(fleet.is_granting)
    results = [
        fleet.app.send_task("ordered", ("k", "first")),
        fleet["ordered"].delay("k", "second"),
        fleet.app.send_task("newest", ("n", "older")),
        fleet["newest"].delay("n", "newer"),
    ]
    assert fleet["unique"].delay("u", "unique").id != fleet.app.send_task("unique", ["u"]).id
    invalid = fleet.app.send_task("ordered", kwargs={"no_such_parameter": 1})
    fleet.start("solo")

    assert [type(get_result(result)) for result in results] == [str, str, LockSkipped, str]
    assert [name for name in list_run_names(fleet) if name in ("first", "second")] == [
        "first",
        "second",
    ]
    assert isinstance(get_result(invalid), TypeError)


@pytest.mark.parametrize("is_shared", [False, True])
def test_send_task_registers_a_task_that_has_not_been_used_yet(is_shared, monkeypatch):
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
    app = Celery("lazy", set_as_current=False, broker="memory://")
    app.conf.lock_url = "memory://"
    decorator = shared_task if is_shared else app.task
    options = {"base": LockedTask, "name": "job", "lock_key": "k", "lock_ordered": True}
    # Otherwise other tests' apps would get the shared task.
    with monkeypatch.context() as patch:
        patch.setattr("celery._state._apps", set())
        decorator(bind=True, **options)(bodies.echo)
    try:
        app.send_task("task of another service")
        assert not app.finalized
        first, second = app.send_task("job", (), {}, 0), app.tasks["job"].delay()
        waiters = app.tasks["job"].lock_status().waiters
        assert [waiter.task_id for waiter in waiters] == [first.id, second.id]
    finally:
        testing.reset(app)


def test_a_call_of_unknown_order_does_not_preempt(fleet):
    fleet.task("job", lock_on_busy="preempt")
    fleet.start(queues="celery,late")
    older = fleet.foreign_app.send_task("job", ("k", "older"), queue="secondary")
    newer = fleet["job"].delay("k", "newer", None)
    fleet.wait_for_start("newer")
    fleet.redis.client.rpoplpush("secondary", "late")
    wait_until(lambda: older.state == "RETRY")
    assert not fleet.locks.status("k").holders[0].revoked
    fleet.open_gate("newer")
    assert [get_result(newer), get_result(older)] == ["newer", "older"]


def test_a_registered_call_that_is_published_twice_runs_once(fleet):
    fleet.task("job", lock_ordered=True)
    [worker] = fleet.start()
    result = fleet["job"].apply_async(("k", "job", None), queue="secondary")
    message = json.loads(fleet.redis.client.rpop("secondary"))
    for _ in range(2):  # as kombu's publish retry does
        message["properties"]["delivery_tag"] = str(uuid.uuid4())
        fleet.redis.client.lpush("celery", json.dumps(message))
    worker.wait_for_output("found its lock busy")
    fleet.open_gate("job")
    worker.wait_for_output("Ignoring its duplicate")
    assert [get_result(result)] == list_run_names(fleet) == ["job"]


def test_a_call_from_another_service_supersedes_only_calls_that_are_known_to_be_older(fleet):
    fleet.task("job", lock_on_busy="supersede")
    wait_until(fleet.is_granting)
    send_foreign = fleet.foreign_app.send_task
    older, newer = send_foreign("job", ("k", "older")), fleet["job"].delay("k", "newer")
    fleet.start("solo")
    assert [get_result(older), get_result(newer)] == list_run_names(fleet) == ["older", "newer"]

    with held_elsewhere(fleet.app, "k"):
        first = fleet["job"].delay("k", "first")
        second, last = (send_foreign("job", ("k", name)) for name in ("second", "last"))
        assert [type(get_result(first)), type(get_result(second))] == [LockSkipped] * 2
    assert get_result(last) == "last"

    with held_elsewhere(fleet.app, "k"):
        queued = fleet["job"].apply_async(("k", "queued"), queue="secondary")
        foreign = send_foreign("job", ("k", "foreign"))
        wait_until(lambda: foreign.state == "RETRY")
        newest = fleet["job"].delay("k", "newest")
        fleet.redis.client.rpoplpush("secondary", "celery")
        assert [type(get_result(queued)), type(get_result(foreign))] == [LockSkipped] * 2
    assert get_result(newest) == "newest"
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


@pytest.mark.parametrize("broker", ["redis", pytest.param("rabbitmq", marks=on_rabbitmq)])
def test_equal_calls_by_name_with_one_id_all_run(fleet, request, broker):
    queue = fleet.settings["task_default_queue"] = uuid.uuid4().hex
    if broker == "rabbitmq":
        fleet.settings["broker_url"] = request.getfixturevalue("rabbitmq").url
    fleet.task("job", lock_retry_delay=0.5, lock_retry_delay_max=0.5)
    [worker] = fleet.start(queues=queue)
    for app, name in ((fleet.app, "known"), (fleet.foreign_app, "foreign")):
        for _ in range(3):
            app.send_task("job", (name, name, None), task_id=name)
        wait_until(lambda name=name: worker.logs().count(f"[{name}] found its lock busy") >= 2)
        fleet.open_gate(name)
        fleet.wait_for_finish(name, 3)


@on_rabbitmq
def test_a_waiter_is_not_taken_for_an_ended_call_with_its_id_after_a_reconnect(fleet, rabbitmq):
    link, queue = fleet.start_relay(rabbitmq), uuid.uuid4().hex
    fleet.settings |= {"broker_url": rabbitmq.url, "task_default_queue": queue}
    fleet.task("job")
    fleet.start(queues=queue, broker_url=rabbitmq.url.replace(str(rabbitmq.port), str(link.port)))
    assert get_result(fleet["job"].apply_async(("k", "ended"), task_id="sync-7")) == "ended"
    with held_elsewhere(fleet.app, "k"):
        fleet["job"].apply_async(("k", "waiter"), task_id="sync-7")
        wait_until(lambda: fleet.locks.status("k").waiting)
        link.drop_connections()
        assert get_result(fleet["echo"].delay("reconnected")) == "reconnected"
    fleet.wait_for_finish("waiter")


@pytest.mark.parametrize("on_busy", ["retry", "drop"])
def test_a_unique_call_that_is_sent_after_a_terminate_runs(fleet, on_busy):
    fleet.task("job", lock_unique=True, lock_on_busy=on_busy)
    [worker] = fleet.start()
    revoked = fleet["job"].delay("k", "revoked", None)
    fleet.wait_for_start("revoked")
    # Otherwise the worker would release the key just after the state is stored.
    worker.get_watchdog().suspend()
    revoked.revoke(terminate=True, signal="SIGKILL")
    wait_until(lambda: revoked.state == "REVOKED")
    again = fleet["job"].delay("k", "again")
    worker.get_watchdog().resume()
    assert get_result(again) == "again"


def test_unique_with_no_key_compares_the_arguments(fleet):
    fleet.task("job", lock_unique=True, lock_key=None)
    first, other = fleet["job"].delay("k", "a"), fleet["job"].delay("k", "b")
    assert fleet["job"].delay(name="a").id == first.id != other.id
    fleet.start()
    assert [get_result(first), get_result(other)] == ["a", "b"]
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])
