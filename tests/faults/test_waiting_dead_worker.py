"""A worker with waiters dies or freezes. The Redis broker alone would keep them for an hour."""

import os
import signal
import threading
import time

import pytest
from billiard.exceptions import WorkerLostError
from celery.backends.redis import RedisBackend
from celery.signals import before_task_publish, task_received

from celery_singleton_lock import LockLost
from celery_singleton_lock.signals import lock_busy
from celery_singleton_lock.task.runtime import host
from celery_singleton_lock.testing import held_elsewhere
from harness.execution_log import ExecutionLog, now
from harness.process import wait_until

from ..conftest import STATE, every_pool, get_result, list_run_names, list_stale_records

LEASE = 3
SLACK = 4  # seconds, for a busy machine


def enqueue_waiters(fleet, count):
    """Enqueue waiters and return their names, in queue order if the worker has one free slot."""
    names, ahead = [f"job{n}" for n in range(count)], fleet.locks.status("k").waiting
    for name in names:
        fleet["job"].apply_async(("k", name), ignore_result=True)
        wait_until(lambda: fleet.locks.status("k").waiting > ahead)
    wait_until(lambda: fleet.locks.status("k").waiting == ahead + count)
    return names


def redeliver_the_rest(fleet):
    """Restore unacked messages as the visibility timeout would, and wait until all are handled."""
    redis = fleet.redis.client
    fleet.redeliver(*redis.hkeys("unacked"))
    wait_until(lambda: not redis.exists("celery", "unacked"))
    assert get_result(fleet["job"].delay("k", "last")) == "last"


def kill_own_worker():
    if host.pool_pid:
        os.kill(os.getppid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("pool", "lease", "count"), [("prefork", 60, 30), ("gevent", LEASE, 250)])
def test_a_killed_workers_waiters_soon_run_once_each_and_in_order(fleet, pool, lease, count):
    fleet.task("job", lock_ttl=lease)
    [worker] = fleet.start(pool, slots=1)
    with held_elsewhere(fleet.app, "k"):
        names = enqueue_waiters(fleet, count)
        worker.teardown()
    fleet.start(pool)
    replaced = now()

    first = wait_until(fleet.execution_log.list_runs, 20, "a waiter of the dead worker to start")[0]
    assert first.start - replaced < min(10, lease) + SLACK
    wait_until(lambda: len(fleet.execution_log.list_finished_runs()) >= len(names))
    redeliver_the_rest(fleet)
    assert list_run_names(fleet) == [*names, "last"]


def send_echo_at_the_first_message(app):
    def send_echo(**_):
        task_received.disconnect(send_echo)
        app.tasks["echo"].apply_async((1,), ignore_result=True)

    task_received.connect(send_echo, weak=False)


def test_an_unrelated_task_overtakes_a_killed_workers_waiters(fleet):
    fleet.task("job", lock_ttl=LEASE)
    [worker] = fleet.start(slots=1)
    with held_elsewhere(fleet.app, "k"):
        last_id = [fleet["job"].apply_async(ignore_result=True).id for _ in range(600)][-1]
        wait_until(lambda: fleet.locks.status("k").waiting == 600, timeout=90)
        worker.teardown()
        [successor] = fleet.start(prepare=send_echo_at_the_first_message)
        successor.wait_for_output(f"{last_id}] received", timeout=90)

    log = successor.logs()
    assert log.index("Task echo") < log.index(last_id)


@pytest.mark.parametrize("policy", [{"lock_max_waiting": 1}, {"lock_unique": True}], ids=str)
def test_a_call_that_is_dropped_in_favour_of_a_killed_workers_waiter_is_served(fleet, policy):
    fleet.task("job", lock_ttl=LEASE, **policy)
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay("k", "waiter")
        wait_until(lambda: waiter.state == "RETRY")
        fleet.start()
        worker.teardown()
        early = fleet["job"].delay("k", "early")

    assert get_result(waiter, timeout=20) == "waiter"
    wait_until(early.ready)
    assert get_result(fleet["job"].delay("k", "late")) == "late"
    assert len(fleet.execution_log.list_runs("waiter")) == 1


def test_a_killed_workers_running_acks_late_task_returns_soon_after_its_lease(fleet):
    fleet.task("job", lock_ttl=LEASE, acks_late=True)
    [worker] = fleet.start()
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    fleet.start()
    worker.teardown()
    died = now()

    assert fleet.wait_for_start("holder", 2, timeout=20).start - died < LEASE + 2 + SLACK
    fleet.open_gate("holder")
    assert get_result(holder) == "holder"
    redeliver_the_rest(fleet)
    assert list_run_names(fleet) == ["holder", "holder", "last"]


def start_and_die(self, key):
    """So early that an acknowledgement which does not precede the body has no time to follow."""
    execution_log = ExecutionLog(self.app.conf.harness_output_directory)
    with execution_log.record_run("fatal", [key]):
        if len(execution_log.list_runs("fatal")) == 1:
            kill_own_worker()


@every_pool
def test_a_started_body_without_acks_late_is_not_restored_with_the_waiters(fleet, pool):
    fleet.task("job", lock_ttl=LEASE)
    fleet.task("fatal", start_and_die, lock_key="{key}", lock_ttl=LEASE)
    [worker] = fleet.start(pool, slots=1)
    with held_elsewhere(fleet.app, "k"):
        fleet["fatal"].delay("k")
        wait_until(lambda: fleet.locks.status("k").waiting)
        names = enqueue_waiters(fleet, 5)
    wait_until(lambda: worker.status == "exited")
    worker.teardown()
    fleet.start(pool)

    fleet.wait_for_finish(names[-1], timeout=20)
    redeliver_the_rest(fleet)
    assert list_run_names(fleet) == ["fatal", *names, "last"]


@pytest.mark.parametrize("acks_late", [False, True])
@pytest.mark.parametrize("thaws", ["while they wait", "after they ran"])
def test_a_frozen_workers_waiters_are_restored_and_still_run_once(fleet, thaws, acks_late):
    eagerly = {"lock_retry_delay": 1, "lock_retry_delay_max": 1}
    fleet.task("job", lock_ttl=LEASE, acks_late=acks_late, **eagerly)
    [frozen] = fleet.start(queues="celery,frozen", slots=1)
    with held_elsewhere(fleet.app, "k"):
        names = enqueue_waiters(fleet, 10)
        frozen.signal_all(signal.SIGSTOP)
        [successor] = fleet.start()
        wait_until(
            lambda: successor.logs().count("] received") >= len(names), 20, "them to be restored"
        )
        if thaws == "while they wait":
            frozen.signal_all(signal.SIGCONT)
            assert get_result(fleet["echo"].apply_async((1,), queue="frozen", countdown=1.5)) == 1
    wait_until(lambda: len(fleet.execution_log.list_finished_runs()) >= len(names))
    frozen.signal_all(signal.SIGCONT)

    # By then, each duplicate in the resumed worker is due, and is ahead in the wait queue.
    assert (
        get_result(fleet["job"].apply_async(("k", "late"), queue="frozen", countdown=2)) == "late"
    )
    wait_until(lambda: fleet.locks.status("k").waiting == 0)
    assert sorted(list_run_names(fleet)) == sorted([*names, "late"])


def exit_at_first_denial(app):
    def kill_worker_after_delay(**_):
        time.sleep(0.5)  # for an acknowledgement, if the main process means to send one
        kill_own_worker()

    lock_busy.connect(kill_worker_after_delay, weak=False)
    before_task_publish.connect(kill_worker_after_delay, weak=False)


def test_a_worker_that_is_killed_in_the_middle_of_a_denial_loses_no_task(fleet):
    fleet.task("job", lock_ttl=LEASE)
    [worker] = fleet.start(prepare=exit_at_first_denial)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay()
        wait_until(lambda: worker.status == "exited")
        worker.teardown()
        assert fleet.redis.client.exists("celery", "unacked"), "the broker no longer has the task"
    fleet.redeliver(*fleet.redis.client.hkeys("unacked"))
    fleet.start()

    assert get_result(waiter) == "job"
    redeliver_the_rest(fleet)
    assert list_run_names(fleet) == ["job", "last"]


def connect_slowly_on_threads(app):
    """kombu holds a lock that all its cached properties share while it makes a backend's client."""
    create = RedisBackend._create_client

    def create_slowly(backend, **params):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(2)
        return create(backend, **params)

    RedisBackend._create_client = create_slowly


def test_a_process_that_is_forked_while_a_lost_body_is_sent_again_does_not_hang(fleet):
    fleet.task("job", lock_ttl=LEASE, lock_on_lost="retry", lock_retry_delay=0.1)
    [worker] = fleet.start(prepare=connect_slowly_on_threads)
    for round_index in range(3):
        # With two bodies killed at once, a process is forked while the first is being republished.
        names = [f"job{round_index}{half}" for half in "ab"]
        results = [fleet["job"].delay(name, name, None) for name in names]
        for name in names:
            fleet.wait_for_start(name)
        worker.get_watchdog().kill()
        for name in names:
            fleet.wait_for_start(name, 2, timeout=20)
        for name in names:
            fleet.open_gate(name)
        assert [get_result(result, timeout=20) for result in results] == names


# The first is declared dead after 3 s. The second's release times out after its lease has ended.
@pytest.mark.parametrize(("lease", "ends_after"), [(15, 5), (2, 0.8)])
def test_a_cut_off_workers_task_that_ends_within_its_lease_is_not_restored(
    fleet, lease, ends_after
):
    link = fleet.start_relay(fleet.redis)
    fleet.task("job", lock_ttl=lease, acks_late=True)
    fleet.start(lock_url=link.url)
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    fleet.start()
    link.stop_forwarding()
    time.sleep(ends_after)

    fleet.open_gate("holder")
    # On a busy machine, the short lease may interrupt the body just before it ends.
    assert get_result(holder) == "holder" or lease == 2
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    assert sum(worker.logs().count("] received") for worker in fleet.workers) == 1


def test_a_task_that_dies_with_its_worker_fails_and_no_other_is_touched(fleet):
    fleet.task("job", lock_ttl=LEASE, lock_missing_after=1)
    victim = fleet.launch(queues="victim")
    [survivor] = fleet.start()
    with_its_process = fleet["job"].delay("a", "with its process", None)
    with_its_worker = fleet["job"].apply_async(("b", "with its worker", None), queue="victim")
    resent = fleet["job"].apply_async(("c", "first use", None), queue="victim")
    os.kill(fleet.wait_for_start("with its process").pid, signal.SIGKILL)
    fleet.wait_for_start("with its worker"), fleet.wait_for_start("first use")
    wait_until(lambda: not fleet.redis.client.hlen("unacked"))
    victim.teardown()
    fleet["job"].apply_async(("c", "second use", None), task_id=resent.id)

    assert isinstance(get_result(with_its_worker), LockLost)
    assert isinstance(get_result(with_its_process), WorkerLostError)
    wait_until(
        lambda: not any(name.startswith("d") for name in list_stale_records(fleet.redis.client))
    )
    assert survivor.logs().count(" is lost: ") == 1
    fleet.open_gate("second use")
    assert get_result(resent) == "second use"


def test_a_restored_waiter_that_has_run_does_not_run_again_after_a_data_loss(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job", lock_ttl=LEASE)
    [frozen] = fleet.start("solo")
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].delay()
        wait_until(lambda: result.state == "RETRY")
        [other] = fleet.start("solo")
        frozen.kill(signal.SIGSTOP)  # its watchdog keeps running
        other.wait_for_output(f"{result.id}] received")
        wait_until(lambda: fleet.locks.status("k").waiting)
        server.client.flushall()  # one loss while it waits, and one after it has run
        wait_until(fleet.is_granting)
    assert get_result(result) == "job"
    server.client.flushall()
    wait_until(fleet.is_granting)
    frozen.kill(signal.SIGCONT)

    wait_until(
        lambda: "Ignoring its duplicate" in frozen.logs() or fleet.execution_log.list_runs()[1:]
    )
    assert len(fleet.execution_log.list_runs()) == 1


def test_a_new_use_of_a_task_id_is_not_taken_for_one_that_has_run_before_a_data_loss(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job", lock_ttl=LEASE)
    [worker] = fleet.start("solo")
    with held_elsewhere(fleet.app, "k"):
        first = fleet["job"].delay("k", "first")
        wait_until(lambda: first.state == "RETRY")
    get_result(first)
    with held_elsewhere(fleet.app, "k"):
        fleet["job"].apply_async(("k", "second"), task_id=first.id)
        wait_until(lambda: fleet.locks.status("k").waiting)
        server.client.flushall()
        wait_until(lambda: server.client.hexists(STATE, f"n:{first.id}/0/0"))
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status == "exited")
    fleet.start("solo")
    assert fleet.wait_for_finish("second")


def test_a_worker_that_spells_the_broker_differently_restores_them_too(fleet):
    fleet.task("job")
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        names = enqueue_waiters(fleet, 2)
        wait_until(lambda: fleet.redis.client.exists("celery-singleton-lock"))
        worker.teardown()
    fleet.start(broker_url=fleet.start_relay(fleet.redis).url)
    assert [fleet.wait_for_finish(name).name for name in names] == names
