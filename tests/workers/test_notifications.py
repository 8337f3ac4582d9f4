"""A waiter runs as soon as its key is free, in order, and exactly once under any fault.

Retry delays here are minutes long, so a waiter that runs in time was notified.
"""

import re
import signal
import threading

import psutil
import pytest
from celery.signals import task_postrun

from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until
from harness.relay import get_script_sha

from ..conftest import POOLS, every_pool, get_result, list_stale_records

SLOW_RETRY = {"lock_retry_delay": 500}


def enqueue_waiters(fleet, names, queue="celery", key="k", **options):
    """Send a call for each of `names`, each after the previous call is in the wait queue."""
    results = []
    for name in names:
        results.append(fleet["job"].apply_async((key, name), queue=queue, **options))
        seen = f"{results[-1].id}] found its lock busy"
        wait_until(lambda: any(seen in worker.logs() for worker in fleet.workers))  # noqa: B023
    return results


def wait_for_run_order(fleet, names):
    for name in names:
        fleet.wait_for_finish(name)
    return [run.name for run in fleet.execution_log.list_runs() if run.name in names]


@pytest.mark.parametrize("pool", [*POOLS, "eventlet"])
def test_waiters_run_in_order_and_newcomers_do_not_overtake(fleet, pool):
    fleet.task("job", **SLOW_RETRY)
    fleet.start(pool, pool)
    names = [f"waiter{n}" for n in range(20)]
    with held_elsewhere(fleet.app, "k"):
        results = enqueue_waiters(fleet, names)
    results += [fleet["job"].delay("k", "newcomer") for _ in range(5)]

    assert [get_result(result) for result in results] == names + ["newcomer"] * 5
    assert [run.name for run in fleet.execution_log.list_runs()] == names + ["newcomer"] * 5
    received = sum(worker.logs().count("] received") for worker in fleet.workers)
    assert received == len(results)
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def test_more_waiters_than_a_green_pool_prefetches_block_nothing(fleet):
    fleet.task("job", **SLOW_RETRY)
    fleet.start("gevent")
    with held_elsewhere(fleet.app, "k"):
        for _ in range(50):
            fleet["job"].delay()
        assert get_result(fleet["echo"].delay(1)) == 1


def test_waiters_are_scheduled_and_take_no_slot(fleet):
    fleet.task("job", **SLOW_RETRY)
    fleet.start(slots=1)
    inspect = fleet.app.control.inspect(limit=1, timeout=10)
    with held_elsewhere(fleet.app, "k"):
        results = enqueue_waiters(fleet, "abcdefgh")
        [scheduled] = inspect.scheduled().values()
        assert {entry["request"]["id"] for entry in scheduled} == {r.id for r in results}
        assert get_result(fleet["echo"].delay(1)) == 1
    wait_for_run_order(fleet, "abcdefgh")
    assert inspect.scheduled() == {"worker1@fleet": []}


def test_a_notified_task_goes_ahead_of_prefetched_ones(fleet):
    fleet.task("job", **SLOW_RETRY)
    [worker] = fleet.start(slots=1)
    with held_elsewhere(fleet.app, "k"):
        [notified] = enqueue_waiters(fleet, ["notified"])
        others = [fleet["plain"].delay("other", name, None) for name in ("first", "second")]
        wait_until(lambda: f"{others[1].id}] received" in worker.logs())
    inspect = fleet.app.control.inspect(limit=1, timeout=10)
    wait_until(lambda: notified.id in str(inspect.reserved()))
    assert inspect.scheduled() == {"worker1@fleet": []}
    fleet.open_gate("first")
    fleet.wait_for_finish("notified")


def test_a_lost_notification_only_delays(fleet):
    link = fleet.start_relay(fleet.redis)
    fleet.task("job", **SLOW_RETRY)
    fleet.start(lock_url=link.url)
    with held_elsewhere(fleet.app, "k"):
        enqueue_waiters(fleet, "abc")
        link.discard_replies_from(b"message")
    wait_until(lambda: link.has_discarded_replies)
    link.resume()  # that connection stays dead
    assert sorted(wait_for_run_order(fleet, "abc")) == list("abc")


def test_a_release_that_comes_before_the_denial_reply_is_not_missed(fleet):
    fleet.task(
        "job", lock_key=get_str_key, **SLOW_RETRY
    )  # with a function, a denial runs the hooks
    fleet.start(prepare=delay_denials)
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].delay()
        fleet.wait_for_start("denying")
    fleet.open_gate("denying")
    assert get_result(result) == "job"
    assert len(fleet.execution_log.list_runs("job")) == 1


def get_str_key(key):
    return str(key)


def delay_denials(app):
    def pause(**_):
        bodies.work(app.tasks["plain"], "other", "denying", None)

    task_postrun.connect(pause, weak=False)


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_the_wait_queue_advances_past_a_waiter_that_will_not_run(fleet, how):
    fleet.task("job", **SLOW_RETRY)
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        [first] = enqueue_waiters(fleet, ["first"], expires=2 if how == "expired" else None)
        enqueue_waiters(fleet, "ab")
        if how == "revoked":
            first.revoke()
        wait_until(lambda: f"as {how}" in worker.logs() or f"it {how}" in worker.logs())

    assert wait_for_run_order(fleet, "ab") == ["a", "b"]
    wait_until(lambda: first.state == "REVOKED")  # which is stored after it is logged
    assert fleet.execution_log.list_runs("first") == []


@pytest.mark.parametrize("fault", ["dead", "no free slot"])
def test_one_missed_notification_deactivates_all_of_a_workers_waiters(fleet, fault):
    fleet.task("job", **SLOW_RETRY)
    faulty_worker = fleet.launch(queues="faulty", slots=1)
    fleet.start()
    deactivated = [f"passed{n}" for n in range(40)]  # at a second each, too many for the timeout
    with held_elsewhere(fleet.app, "k"):
        enqueue_waiters(fleet, deactivated, "faulty")
        enqueue_waiters(fleet, ["behind"])
        if fault == "dead":
            faulty_worker.teardown()
        else:
            fleet["plain"].apply_async(("other", "long", None), queue="faulty")
            fleet.wait_for_start("long")
    fleet.wait_for_finish("behind", timeout=15)

    if fault == "dead":
        fleet.redeliver(*fleet.redis.client.hkeys("unacked"))
        fleet.launch(queues="faulty")
    fleet.open_gate("long")
    assert sorted(wait_for_run_order(fleet, deactivated)) == sorted(deactivated)


def test_the_wait_queue_advances_when_the_holders_machine_dies(fleet):
    fleet.task("job", lock_ttl=3, **SLOW_RETRY)
    victim = fleet.launch(queues="victim")
    fleet.start()
    fleet["job"].apply_async(("k", "holder", None), queue="victim")
    fleet.wait_for_start("holder")
    enqueue_waiters(fleet, "abc")
    victim.signal_all(signal.SIGSTOP)
    victim.teardown()
    assert wait_for_run_order(fleet, "abc") == list("abc")


def test_the_wait_queue_is_rebuilt_in_order_after_a_flush(fleet):
    fleet.task("job", **SLOW_RETRY)
    fleet.start("prefork", "prefork")
    with held_elsewhere(fleet.app, "k"):
        enqueue_waiters(fleet, "abcdef")
        fleet.redis.client.flushall()
        wait_until(lambda: fleet.locks.status("k").waiting == 6)
    assert wait_for_run_order(fleet, "abcdef") == list("abcdef")


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_draining_worker_requeues_its_waiters_at_once(fleet, pool):
    fleet.task("job", **SLOW_RETRY)
    [old] = fleet.start(pool)
    long = fleet["job"].delay("other", "long", None)
    fleet.wait_for_start("long")
    with held_elsewhere(fleet.app, "k"):
        enqueue_waiters(fleet, "abcdef")
        fleet.start()
        old.kill(signal.SIGTERM)
        old.wait_for_output("Warm shutdown")

    assert sorted(wait_for_run_order(fleet, "abcdef")) == list("abcdef")
    fleet.open_gate("long")
    assert get_result(long) == "long"
    wait_until(lambda: old.status == "exited")
    assert fleet.redis.client.llen("celery") == 0
    assert len(fleet.execution_log.list_runs()) == 7


@pytest.mark.parametrize("outage", ["a dropped connection", "a refused one"])
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_waiters_outlive_the_broker_connection(fleet, pool, outage):
    link = fleet.start_relay(fleet.redis)
    fleet.task("job", **SLOW_RETRY)
    [worker] = fleet.start(pool, broker_url=link.url, lock_url=fleet.redis.url)
    with held_elsewhere(fleet.app, "k"):
        enqueue_waiters(fleet, "abc")
        wait_until(lambda: fleet.redis.client.hlen("unacked") == 3)
        link.refuse_connections()
        wait_until(lambda: "Connection to broker lost" in worker.logs())
        if outage == "a refused one":
            wait_until(lambda: "Cannot connect" in worker.logs())
        link.resume()
        assert get_result(fleet["echo"].delay(1)) == 1

    assert wait_for_run_order(fleet, "abc") == list("abc")
    wait_until(lambda: fleet.redis.client.hlen("unacked") == fleet.redis.client.llen("celery") == 0)
    assert len(fleet.execution_log.list_runs()) == 3


def test_waiters_starve_nothing_under_an_eta_task_limit(fleet):
    fleet.task("job", lock_max_retries=1, **SLOW_RETRY)
    fleet.start(worker_eta_task_limit=10)
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay() for _ in range(40)]
        wait_until(lambda: fleet.locks.status("k").waiting == 40)
        for n in range(3):
            assert get_result(fleet["echo"].delay(n)) == n

    assert [get_result(result) for result in results] == ["job"] * 40
    assert len(fleet.execution_log.list_runs()) == 40


def test_a_blocked_caller_is_notified_by_the_release_and_does_not_poll(fleet):
    link = fleet.start_relay(fleet.redis)
    fleet.settings["lock_url"] = link.url
    wait_until(fleet.is_granting)

    def wait_and_hold():
        with fleet.locks.hold("k", wait=60):
            held.set()

    held = threading.Event()
    with held_elsewhere(fleet.app, "k"):
        link.requests = []
        waiter = threading.Thread(target=wait_and_hold)
        waiter.start()
        wait_until(
            lambda: sum(get_script_sha("enqueue") in request for request in link.requests) >= 3
        )
    assert held.wait(2)
    waiter.join()
    assert sum(get_script_sha("acquire") in request for request in link.requests) == 2


@every_pool
def test_an_uncontended_task_costs_two_round_trips_and_makes_nothing(fleet, pool):
    link = fleet.start_relay(fleet.redis)
    fleet.task("job")
    [worker] = fleet.start(pool, slots=1, lock_url=link.url)
    process = psutil.Process(get_result(fleet["job"].delay()) and fleet.wait_for_start("job").pid)
    link.requests = []
    connections, threads = link.connections, process.num_threads()
    for n in range(50):
        get_result(fleet["job"].delay(f"k{n}"))
        get_result(fleet["plain"].delay())

    calls = re.findall(rb"EVALSHA\r\n\$40\r\n(\w+)", b"".join(link.requests))
    background = [
        get_script_sha(script) for script in ("check_in", "renew", "heartbeat", "history")
    ]
    calls = [call for call in calls if call not in background]
    assert calls == [get_script_sha("acquire"), get_script_sha("release")] * 50
    assert process.num_threads() == threads
    # Only the watchdog may connect, as it does when the reply to a check-in is late.
    new = link.accepted[connections:]
    wait_until(lambda: all(get_script_sha("check_in") in connection.sent for connection in new))
    assert worker.status == "running"


@pytest.mark.load
def test_a_thousand_leases_are_renewed_in_short_scripts(fleet):
    link = fleet.start_relay(fleet.redis)
    fleet.task("nap", sleep_in_body, lock_key="{key}", ignore_result=True)
    fleet.start("gevent", slots=1000, level="WARNING", lock_url=link.url)
    for n in range(1000):
        fleet["nap"].delay(f"k{n}")
    wait_until(lambda: len(fleet.locks.list()) == 1000, timeout=60)

    link.requests = []

    def list_script_sizes():
        """Return script sizes by check-in. A late one overlaps the next, on another connection."""
        return [
            [script.count(b'"spec"') for script in check_in.split(get_script_sha("renew"))[1:]]
            for connection in link.accepted
            for check_in in connection.sent.split(get_script_sha("check_in"))[:-1]
        ]

    wait_until(lambda: [100] * 10 in list_script_sizes())  # the first may lack the newest leases
    assert max(size for sizes in list_script_sizes() for size in sizes) == 100


def sleep_in_body(self, key):
    threading.Event().wait()
