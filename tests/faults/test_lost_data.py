"""Redis loses the lock data."""

import signal
from contextlib import suppress

import pytest
import redis
from celery.signals import task_prerun

from celery_singleton_lock import LockBusy, LockUnavailable, testing
from harness import bodies
from harness.execution_log import now
from harness.process import wait_until
from harness.relay import get_script_sha

from ..conftest import get_result
from .conftest import LEASE


def test_an_empty_restart_disturbs_no_holder_and_other_keys_resume_soon(fleet, contention):
    server = fleet.start_lock_redis()
    contention.start(options={"lock_ttl": 60})
    holder = contention.hold()
    server.restart()
    restarted = now()

    assert get_result(contention.send("contender", "other", "other")) == "other"
    assert fleet.wait_for_finish("other").start - restarted < 5
    contention.wait_past_lease(leases=0.5)
    contention.finish(holder)


@pytest.mark.parametrize("acl", ["+@all", "-info"])
def test_a_restart_from_a_stale_snapshot(fleet, contention, acl):
    server = fleet.start_lock_redis("--user", "default", "on", "nopass", "~*", "&*", "+@all", acl)
    contention.start(options={"lock_ttl": 60})
    contention.send("holder", "old", "old", None)
    fleet.wait_for_start("old")
    server.client.save()  # has "old", which is released below, and lacks "k"
    fleet.open_gate("old")
    fleet.wait_for_finish("old")
    holder = contention.hold()
    server.restart()

    assert get_result(contention.send("contender", "old", "after"), timeout=20) == "after"
    contention.finish(holder)


def pause_before_acquiring(app):
    def pause(task, args, **_):
        if "acquiring" in args:
            bodies.work(task, "pause", "pause", None)

    task_prerun.connect(pause, weak=False)


def test_a_restart_of_the_broker_loses_no_task_that_was_acquiring_or_waiting(fleet, contention):
    fleet.task("drop", lock_on_busy="drop")
    fleet.task("slow_retry", lock_retry_delay=500)
    worker = contention.start(options={"lock_ttl": 60}, prepare=pause_before_acquiring)
    contention.send("holder", "k", "holder", None)
    fleet.wait_for_start("holder")
    contention.send("contender", "k", "contender", task="slow_retry")
    wait_until(lambda: "found its lock busy" in contention.contender_worker.logs())
    contention.send("holder", "other", "acquiring", task="drop")
    fleet.wait_for_start("pause")
    wait_until(lambda: fleet.redis.client.hlen("unacked") == 2)

    fleet.redis.teardown()
    fleet.open_gate("pause")
    wait_until(lambda: "Connection to broker lost" in worker.logs(), timeout=60)
    fleet.redis.restart()

    fleet.wait_for_finish("acquiring", timeout=60)
    fleet.open_gate("holder")
    assert contention.wait_for_contender().start > fleet.wait_for_finish("holder").end


def test_a_silent_server_is_replaced_by_an_empty_one(fleet):
    """The holder's old and new connections hang until a process with no cached state acquires."""
    link, successor = fleet.start_relay(fleet.start_redis()), fleet.start_redis()
    fleet.task("job")
    fleet.settings["lock_url"] = link.url
    [worker] = fleet.start()
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    link.discard_replies_from(b"")
    wait_until(lambda: "Locks are paused" in worker.logs())
    connections = link.connections
    wait_until(lambda: link.connections > connections)  # a call that will hang has just begun
    link.has_discarded_replies = False
    wait_until(lambda: link.has_discarded_replies)
    link.move_to(successor.port)
    testing.reset(fleet.app)  # which drops this process's own connections

    with pytest.raises((LockBusy, LockUnavailable)), fleet.locks.hold("k"):
        pass
    fleet.open_gate("holder")
    assert get_result(holder) == "holder"


@pytest.mark.parametrize("command", ["FLUSHALL", "SCRIPT FLUSH"])
def test_a_flush(fleet, contention, command):
    server = fleet.start_lock_redis()
    contention.start()
    holder = contention.hold()
    server.client.execute_command(command)
    contention.wait_past_lease()
    contention.finish(holder)


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "noeviction"])
def test_memory_pressure(fleet, contention, policy):
    server = fleet.start_lock_redis("--maxmemory-policy", policy).client
    contention.start()
    holder = contention.hold()
    for n in range(200):
        server.set(f"padding{n}", "x" * 10_000, ex=600)
    server.config_set("maxmemory", 1)
    # No write fits now, so raise maxmemory once the locks are evicted.
    if policy == "allkeys-lru":
        wait_until(lambda: server.info("stats")["evicted_keys"] > 200)
        server.config_set("maxmemory", "3mb")
        for n in range(2000):
            with suppress(redis.OutOfMemoryError):
                server.set(f"padding{n}", "x" * 10_000)
    contention.wait_past_lease()

    assert fleet.execution_log.list_runs("contender") == []
    fleet.open_gate("holder")
    assert get_result(holder) == "holder"
    assert holder.id not in [each.task_id for each in fleet.locks.status("k").holders]
    server.config_set("maxmemory", 0)
    contention.wait_for_contender()


def test_the_quiet_period_waits_for_a_slow_app_with_a_longer_lease(fleet, contention):
    """At first only the contender's app, whose own lease is short, detects the restart."""
    server = fleet.start_lock_redis()
    link = fleet.start_relay(server)
    fleet.task("job", lock_ttl=60)
    fleet.launch(queues="holder", lock_url=link.url)
    fleet.ready()
    holder = contention.send("holder", "k", "holder", None)
    contention.run = fleet.wait_for_start("holder")
    fleet.task("job", lock_ttl=LEASE, lock_retry_delay=0.1, lock_retry_delay_max=0.1)
    contention.contender_worker = fleet.launch("solo", queues="contender")
    fleet.ready()
    contention.send_contender()

    link.stop_forwarding()
    server.restart()
    contention.wait_past_lease(leases=2)
    assert fleet.locks.status("k").quiet_for > 30
    link.resume()

    assert get_result(contention.send("contender", "other", "other"), timeout=15) == "other"
    contention.finish(holder)


def test_the_quiet_period_does_not_wait_for_a_worker_that_left(fleet, contention):
    server = fleet.start_lock_redis()
    worker = contention.start(options={"lock_ttl": 60})
    worker.kill(signal.SIGTERM)
    wait_until(lambda: worker.list_process_tree() == [])
    # The contender reads the watchdog registry at its next heartbeat.
    with server.client.monitor() as monitor:
        commands = (entry["command"] for entry in monitor.listen())
        assert any(get_script_sha("check_in").decode() in command for command in commands)
    server.client.flushall()

    assert get_result(contention.send("contender"), timeout=15) == "job"
