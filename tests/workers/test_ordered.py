"""lock_ordered: the calls on a key start in the order in which they were sent."""

import multiprocessing
import signal
from collections import defaultdict

import pytest
from celery.exceptions import NotRegistered

from celery_singleton_lock import LockLost, LockUnavailable
from celery_singleton_lock.testing import held_elsewhere
from harness import app as harness_app
from harness import bodies
from harness.execution_log import now
from harness.process import wait_until

from ..conftest import get_result, list_run_names, list_stale_records

DURABLE = {"acks_late": True, "reject_on_worker_lost": True, "lock_ttl": 3}


def event(self, key, number):
    """Every 20th event fails once, and every 97th fails permanently."""
    bodies.work(self, key, str(number), 0.002)
    if number % 97 == 0:
        raise ValueError(number)
    if number % 20 == 0 and not self.request.retries:
        raise OSError(number)


def define_events(fleet, **options):
    retries = {"autoretry_for": (OSError,), "default_retry_delay": 0.05}
    fleet.task("event", event, lock_key="{key}", lock_ordered=True, **retries, **options)


def send_events(settings, tasks, keys, count):
    task = harness_app.build_app(settings, tasks).tasks["event"]
    for number in range(count):
        for key in keys:
            task.apply_async((key, number), ignore_result=True)


def order_by_key(fleet):
    order = defaultdict(list)
    for run in fleet.execution_log.list_runs():
        order[run.keys[0]].append(int(run.name))
    return order


@pytest.mark.load
def test_a_thousand_events_apply_in_order_through_retries_restarts_and_a_kill(fleet):
    # A Redis broker can lose a message that a killed worker is fetching, so all arrive first.
    define_events(fleet, **DURABLE)
    first, second, _ = fleet.start("prefork", "prefork", "gevent", slots=4, level="WARNING")
    keys = [f"k{n}" for n in range(10)]
    with multiprocessing.get_context("spawn").Pool(2) as pool, held_elsewhere(fleet.app, keys):
        shares = [(fleet.settings, fleet.tasks, share, 100) for share in (keys[:5], keys[5:])]
        pool.starmap(send_events, shares)
        wait_until(lambda: fleet.redis.client.hlen("unacked") == 1000)
        wait_until(lambda: all(status.waiting == 100 for status in fleet.locks.list()))
        wait_until(
            lambda: not any(w.expected_within for k in keys for w in fleet.locks.status(k).waiters)
        )
        first.kill(signal.SIGTERM)
        wait_until(lambda: first.status == "exited" and not fleet.redis.client.llen("celery"))
    wait_until(lambda: len(fleet.execution_log.list_runs()) > 30)
    fleet.launch(slots=4, level="WARNING")
    second.teardown()

    wait_until(lambda: len(fleet.execution_log.list_finished_runs("99")) >= 10, timeout=120)
    for order in order_by_key(fleet).values():
        assert order == sorted(order)  # a killed body runs again, at its queue position
        assert set(order) == set(range(100))
        assert all(order.count(number) >= 2 for number in (20, 40, 60, 80))
    wait_until(lambda: fleet.locks.list() == [])


def test_events_that_race_through_several_workers_keep_their_order(fleet):
    fleet.task("event", event, lock_key=get_key, lock_ordered=True)
    fleet.start("prefork", "threads", slots=4)
    results = [fleet["event"].delay(key, n) for n in range(1, 20) for key in "ab"]
    results[10].revoke()
    for result in results:
        get_result(result)

    order = order_by_key(fleet)
    assert order["b"] == list(range(1, 20))
    assert [n for n in order["a"] if n != 6] == [n for n in range(1, 20) if n != 6]
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def get_key(key):
    return key


def test_different_keys_run_concurrently(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.start()
    for key in "ab":
        fleet["job"].delay(key, "held", None)
    fleet.wait_for_start("held", 2)


def test_a_purged_message_holds_its_key_for_a_while_and_show_says_so(fleet, locks):
    fleet.task("job", lock_ordered=True, lock_missing_after=5)
    # Its queue position outlasts a slow start of the command.
    fleet.task("delayed", lock_ordered=True)
    fleet.start()
    sent = now()
    late = fleet["job"].apply_async(("k", "late"), queue="nobody")
    deliver_late = fleet.purge("nobody")
    behind = fleet["job"].delay("k", "behind")
    delayed = fleet["delayed"].apply_async(("other", "delayed"), queue="secondary")
    shown = locks("show", "other")
    assert f"delayed[{delayed.id}]" in shown and "no worker has its message" in shown
    fleet.redis.client.rename("secondary", "celery")
    assert get_result(delayed) == "delayed"

    assert get_result(behind) == "behind"
    assert 4.9 < fleet.wait_for_start("behind").start - sent < 12
    deliver_late()
    assert isinstance(get_result(late), LockLost) and "lock_missing_after" in str(late.result)
    assert fleet.execution_log.list_runs("late") == []
    wait_until(
        lambda: set(list_stale_records(fleet.redis.client)) == {"m:k"}
    )  # which lasts seven days


def test_a_late_message_runs_if_its_task_allows_it(fleet):
    fleet.task("job", lock_ordered=True, lock_missing_after=1, lock_on_lost="retry")
    fleet.start()
    late = fleet["job"].apply_async(("k", "late"), queue="nobody")
    deliver_late = fleet.purge("nobody")
    assert get_result(fleet["job"].delay("k", "behind")) == "behind"
    deliver_late()
    assert get_result(late) == "late"


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_call_keeps_its_position_for_as_long_as_a_live_worker_has_it(fleet, pool):
    fleet.task("job", lock_ordered=True, lock_missing_after=2)  # each must arrive within this
    fleet.start(pool, slots=1)
    fleet.start(queues="other")
    with held_elsewhere(fleet.app, "k"):
        first = fleet["job"].delay("k", "first")
        wait_until(lambda: first.state == "RETRY")
        fleet["plain"].delay("other", "long", 4)
        fleet.wait_for_start("long")
        second = fleet["job"].apply_async(("k", "second"), queue="other")

    assert (get_result(first), get_result(second)) == ("first", "second")
    assert [run.name for run in fleet.execution_log.list_runs()] == ["long", "first", "second"]


@pytest.mark.parametrize("outcome", ["revoked", "expired", "given up on"])
def test_a_call_that_will_never_run_lets_the_next_go(fleet, outcome):
    fleet.task("job", lock_ordered=True)
    fleet.start()
    options = {"revoked": {"countdown": 500}, "expired": {"queue": "nobody", "expires": 1}}
    first = fleet["job"].apply_async(**options.get(outcome, {"queue": "nobody"}))
    behind = fleet["job"].delay("k", "behind")
    wait_until(lambda: behind.state != "PENDING")
    if outcome == "revoked":
        first.revoke()
    elif outcome == "given up on":
        fleet.locks.revoke("k")
    assert get_result(behind) == "behind"


def test_a_call_from_a_process_that_lacks_the_task_takes_its_position_on_arrival(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.start()
    with held_elsewhere(fleet.app, "k"):
        fleet["job"].delay("k", "registered")
        unregistered = fleet.foreign_app.send_task("job", ("k", "unregistered"))
    assert get_result(unregistered) == "unregistered"
    assert [run.name for run in fleet.execution_log.list_runs()] == ["registered", "unregistered"]


def test_waiters_keep_their_order_through_a_data_loss(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job", lock_ordered=True)
    fleet.start("prefork", "prefork")
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay("k", str(n)) for n in range(10)]
        wait_until(lambda: all(result.state == "RETRY" for result in results))
        server.client.flushall()
    assert [get_result(result) for result in results] == [
        run.name for run in fleet.execution_log.list_runs()
    ]


def test_a_call_that_cannot_be_registered_is_not_sent(fleet):
    fleet.start_lock_redis().teardown()
    fleet.task("job", lock_ordered=True)
    with pytest.raises(LockUnavailable):
        fleet["job"].delay()
    assert fleet.redis.client.llen("celery") == 0


def replace_self(self, key):
    bodies.work(self, key, "first", None)
    return self.replace(self.app.tasks["job"].s(key, "replacement"))


def test_a_replacement_keeps_the_position(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.task("replaces", replace_self, lock_key="{key}", lock_ordered=True)
    fleet.start()
    fleet["replaces"].delay("k")
    fleet.wait_for_start("first")
    later = fleet["job"].delay("k", "later")
    fleet.open_gate("first")

    assert get_result(later) == "later"
    assert list_run_names(fleet) == ["first", "replacement", "later"]


def unregister_new_task(app):
    del app.tasks["new"]


def send_new_task(self):
    self.app.send_task("new")


def test_a_task_that_the_worker_does_not_know_blocks_no_wait_queue_and_no_workflow(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.task("new", lock_ordered=True)
    fleet.task("root", send_new_task, lock_key="import", lock_scope="workflow")
    fleet.start(prepare=unregister_new_task)

    assert isinstance(get_result(fleet["new"].delay()), NotRegistered)
    assert get_result(fleet["job"].delay()) == "job"
    assert get_result(fleet["root"].delay()) is None
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def test_the_replacement_of_a_superseded_call_is_not_superseded(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.task("replaces", replace_self, lock_key="{key}", lock_on_busy="supersede")
    fleet.start()
    first = fleet["replaces"].delay("k")
    fleet.wait_for_start("first")
    fleet["replaces"].apply_async(["k"], countdown=500)
    fleet.open_gate("first")
    assert get_result(first) == "replacement"


def test_a_duplicate_that_another_worker_does_not_know_leaves_the_call_its_position(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.task("new", lock_ordered=True)
    fleet.launch()
    fleet.start(queues="older", prepare=unregister_new_task)
    redis = fleet.redis.client
    with held_elsewhere(fleet.app, "k"):
        call = fleet["new"].apply_async(("k", "call"), queue="secondary")
        redis.lpush("celery", redis.lindex("secondary", 0))
        wait_until(lambda: call.state == "RETRY")
        redis.rename("secondary", "older")
        # A worker reports in order, so this one's end shows that the duplicate's is reported.
        fleet["new"].apply_async(["marker"], queue="older")
        wait_until(lambda: not fleet.locks.status("marker").waiting)
    fleet.wait_for_finish("call")
