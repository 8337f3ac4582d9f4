"""A fault in one lease or one process has minimal effect on the others."""

import signal
import sys
import time
from pathlib import Path

import pytest

from celery_singleton_lock import LockLost, Locks
from harness.execution_log import now
from harness.process import Process, wait_until

from ..conftest import get_result
from .conftest import LEASE


def record_start_and_sleep(self, key):
    with Path(self.app.conf.harness_output_directory, "starts").open("a") as starts:
        starts.write(".")
    time.sleep(600)


def test_fifteen_hundred_greenlets_lose_their_locks_and_the_worker_lives(fleet):
    link = fleet.start_relay(fleet.redis)
    # Bodies have 0.15 of lock_ttl to stop. That takes 0.5 s of CPU, which other tests share.
    fleet.task("nap", record_start_and_sleep, lock_key="{key}", lock_ttl=45)
    [worker] = fleet.start("gevent", slots=1600, level="ERROR", lock_url=link.url)
    (starts := fleet.output_directory / "starts").touch()
    results = [fleet["nap"].delay(f"k{n}") for n in range(1500)]
    wait_until(lambda: starts.stat().st_size == 1500, timeout=90)  # no grant is in flight
    assert len(fleet.locks.list()) == 1500
    link.stop_forwarding()

    wait_until(lambda: worker.status != "running" or all(r.ready() for r in results), timeout=90)
    assert worker.status == "running"
    assert {type(result.result) for result in results} == {LockLost}
    assert get_result(fleet["echo"].delay(1)) == 1


def hold_briefly(self):
    with Locks(self.app).hold("brief", ttl=1):
        pass


def suspend_worker(worker, seconds):
    worker.signal_all(signal.SIGSTOP)
    time.sleep(seconds)
    worker.signal_all(signal.SIGCONT)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize("short_lease", ["never taken", "finished"])
def test_a_short_stall_does_not_end_a_long_lease(fleet, contention, pool, short_lease):
    if short_lease == "never taken":
        fleet.task("brief", lock_ttl=1)
    else:
        fleet.task("brief", hold_briefly, base=None)
    worker = contention.start(pool, options={"lock_ttl": 300})
    holder = contention.hold()
    if short_lease == "finished":
        assert get_result(contention.send("holder", task="brief")) is None
    suspend_worker(worker, 1.5)

    assert get_result(contention.send("holder", "other", "other"), timeout=15) == "other"
    contention.finish(holder)


def test_a_stall_ends_only_the_lease_that_it_outlasts(fleet, contention):
    fleet.task("brief", lock_ttl=2)
    worker = contention.start(options={"lock_ttl": 300})
    holder = contention.hold()
    brief = contention.send("holder", "short", "brief", None, task="brief")
    fleet.wait_for_start("brief")
    suspend_worker(worker, 2.5)

    assert isinstance(get_result(brief), LockLost)
    assert get_result(contention.send("holder", "short", "next")) == "next"
    contention.finish(holder)


def test_the_key_of_a_holder_that_dies_with_its_watchdog_is_free_at_once(fleet, contention):
    worker = contention.start(options={"lock_ttl": 300})
    holder = contention.hold()
    worker.get_watchdog().kill()

    assert isinstance(get_result(holder), LockLost)
    fleet.wait_for_finish("contender", timeout=10)


@pytest.mark.parametrize(
    ("pool", "how"), [("threads", "nap"), ("threads", "stubborn"), ("gevent", "stubborn")]
)
def test_revoking_a_body_that_does_not_stop_never_kills_a_shared_process(
    fleet, contention, pool, how
):
    worker = contention.start(pool)
    bystander = contention.send("holder", "other", "bystander", None)
    fleet.wait_for_start("bystander")
    holder = contention.hold(2 * LEASE, how)
    fleet.locks.revoke("k")

    assert contention.wait_for_contender().start > contention.run.start + 2 * LEASE
    assert worker.status == "running"
    assert isinstance(get_result(holder), LockLost)
    fleet.open_gate("bystander")
    assert get_result(bystander) == "bystander"


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_tasks_that_die_with_a_shared_process_report_the_cause(fleet, contention, pool):
    link = fleet.start_relay(fleet.redis)
    fleet.task("long_lease", lock_ttl=300)
    fleet.task("late", base=None, acks_late=True)
    # The worker has 0.05 of lock_ttl to store the failures.
    worker = contention.start(pool, {"lock_ttl": 10}, slots=4, lock_url=link.url)
    finished = contention.send("holder", "done", "done", task="plain")
    assert get_result(finished) == "done"
    others = {
        task: contention.send("holder", task, task, None, task=task)
        for task in ("plain", "long_lease", "late")
    }
    for task in others:
        fleet.wait_for_start(task)
    holder = contention.hold(None, "stubborn")
    link.stop_forwarding()
    wait_until(lambda: worker.status == "exited")

    assert isinstance(get_result(holder, timeout=10), LockLost)
    for task in ("plain", "long_lease"):
        assert "lock" in str(get_result(others[task], timeout=10)).lower()
        assert others[task].state == "FAILURE"
    assert not others["late"].ready()  # the broker will redeliver the message
    assert fleet.app.AsyncResult(finished.id).state == "SUCCESS"
    contention.wait_for_contender()


VISITOR = """
import multiprocessing, os, sys, time
from celery import Celery
from celery_singleton_lock import Locks

def visit(url, gate):
    app = Celery()
    app.conf.lock_url = url
    with Locks(app).hold("visitor", wait=30):
        time.sleep(1.5)  # for the worker to hear of this process
    print("released")
    while not os.path.exists(gate):
        time.sleep(0.01)

if __name__ == "__main__":
    how, *where = sys.argv[1:]
    if how == "script":
        visit(*where)
    else:
        multiprocessing.get_context(how).Process(target=visit, args=where).start()
"""


@pytest.mark.parametrize(
    ("how", "exits", "pause"),
    [
        ("script", "before", 5),
        ("fork", "before", 5),
        ("spawn", "before", 5),
        ("script", "during", 15),
    ],
)
def test_a_process_that_has_exited_does_not_prolong_a_restart(fleet, how, exits, pause):
    server = fleet.start_lock_redis()
    fleet.task("job")
    fleet.start("solo")
    script = fleet.output_directory / "visitor.py"
    script.write_text(VISITOR)
    command = [sys.executable, script, how, server.url, fleet.output_directory / "exit.gate"]
    visitor = fleet.add_teardown(Process("visitor", command, fleet.output_directory))
    visitor.wait_for_output("released")
    if exits == "during":
        server.teardown()
    fleet.open_gate("exit")
    assert visitor.popen.wait(30) == 0
    server.restart()
    restarted = now()

    fleet["job"].delay()
    assert fleet.wait_for_finish("job", timeout=pause + 1).start - restarted < pause
