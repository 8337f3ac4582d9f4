"""Locks.hold and direct calls on a real Redis."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from celery_singleton_lock import LockBusy, LockLost
from celery_singleton_lock.store.clients import Address
from celery_singleton_lock.store.store import Store
from harness.process import wait_until


def test_threads_exclude_each_other(fleet):
    def add_one(_):
        with (
            fleet.locks.hold("k", wait=60) as lock,
            fleet.execution_log.record_run("hold", ["k"], lock.fencing_token, exclusive=True),
        ):
            time.sleep(0.001)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(200)))
    assert len(fleet.execution_log.list_finished_runs()) == 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_neither_inherits_nor_releases_the_lock(fleet):
    locks, status = fleet.locks, 1
    try:
        with locks.hold("k"):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                assert locks.status("k").locked
            else:
                with pytest.raises(LockBusy), locks.hold("k"):
                    pass
                with locks.hold("own"):
                    status = 0
    finally:
        if not child:
            os._exit(status)


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_lost_lock_stops_the_block(fleet, on_main_thread):
    link = fleet.start_relay(fleet.redis)
    fleet.settings["lock_url"] = link.url

    def block():
        with pytest.raises(LockLost), fleet.locks.hold("k", ttl=2):
            link.stop_forwarding()
            wait_until(lambda: False)

    if on_main_thread:
        block()
    else:
        with ThreadPoolExecutor() as pool:
            pool.submit(block).result()
    link.resume()


def test_a_direct_call_waits_through_the_first_quiet_period(fleet):
    fleet.task("job")
    assert fleet.locks.status("k").quiet_for > 1
    assert fleet["job"]() == "job"


def test_a_child_that_is_forked_while_a_thread_connects_does_not_hang(fleet):
    connecting, forked = threading.Event(), threading.Event()

    def connect_slowly():
        connecting.set()
        forked.wait()
        return redis.Redis.from_url(fleet.redis.url)

    thread = threading.Thread(target=Store(Address("slow", "{x}", connect_slowly)).open)
    thread.start()
    connecting.wait()
    child = multiprocessing.get_context("fork").Process(
        target=Store(Address("quick", "{x}", lambda: redis.Redis.from_url(fleet.redis.url))).open,
        daemon=True,
    )
    child.start()
    forked.set()
    thread.join()
    child.join(10)
    assert child.exitcode == 0
