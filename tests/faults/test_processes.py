"""A process is killed, suspended or shut down, or its clock is wrong."""

import glob
import os
import signal
import sys
import time

import psutil
import pytest
import redis

from celery_singleton_lock import LockLost
from celery_singleton_lock.store.messages import AcquireRequest, Granted, LockSpec
from celery_singleton_lock.testing import held_elsewhere
from harness.execution_log import now
from harness.process import find_executable, is_alive, wait_until

from ..conftest import every_pool, get_result
from .conftest import FAST_RETRY, LEASE


@every_pool
def test_a_frozen_worker_does_not_resume_its_body(fleet, contention, pool):
    worker = contention.start(pool)
    holder = contention.hold()
    body = psutil.Process(contention.run.pid)
    worker.signal_all(signal.SIGSTOP)
    contention.wait_for_contender()
    wait_until(lambda: not is_alive(body))  # while all the others are still frozen
    worker.signal_all(signal.SIGCONT)

    if pool == "prefork":
        assert isinstance(get_result(holder), LockLost)
        assert get_result(contention.send("holder", "k", "next")) == "next"


@every_pool
def test_a_frozen_worker_that_holds_nothing_is_unharmed(fleet, contention, pool):
    worker = contention.start(pool)
    assert get_result(contention.send("holder")) == "job"
    watchdog = worker.get_watchdog()
    others = set(worker.list_process_tree()) - {watchdog, *watchdog.children()}
    worker.signal_all(signal.SIGSTOP)
    wait_until(lambda: not is_alive(watchdog))
    worker.signal_all(signal.SIGCONT)

    assert get_result(contention.send("holder")) == "job"
    assert all(map(is_alive, others))


@pytest.mark.parametrize("how", ["SIGKILL", "hard time limit", "revoke"])
def test_a_killed_pool_process_frees_its_key_at_once_and_not_before(fleet, contention, how):
    worker = contention.start(options={"lock_ttl": 60})
    holder = contention.hold(None, "subprocess", time_limit=3 if how == "hard time limit" else None)
    body = psutil.Process(contention.run.pid)
    [subprocess] = wait_until(body.children)
    if how == "SIGKILL":
        body.kill()
    elif how == "revoke":
        holder.revoke(terminate=True)

    def has_body_exited():
        contender_runs = fleet.execution_log.list_runs("contender")
        gone = not is_alive(body)
        assert not contender_runs or (gone and not is_alive(subprocess))
        return gone and now()

    died = wait_until(has_body_exited)
    assert contention.wait_for_contender().start - died < 1
    assert worker.status == "running"


@every_pool
def test_sigterm_to_every_process_lets_the_body_finish(fleet, contention, pool):
    worker = contention.start(pool)
    holder = contention.hold()
    for process in reversed(worker.list_process_tree()):  # the main process is notified last
        process.terminate()
    contention.wait_past_lease(leases=3)

    contention.finish(holder)
    wait_until(lambda: worker.list_process_tree() == [])


def test_a_cold_shutdown_still_ends_the_body(fleet, contention):
    worker = contention.start()
    contention.hold()
    worker.kill(signal.SIGQUIT)

    contention.wait_for_contender()
    wait_until(lambda: worker.list_process_tree() == [])


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_many_short_tasks_are_never_interrupted_for_another_lease(fleet, pool):
    """Concurrently, the locks of other bodies are revoked in a loop."""
    fleet.task("job", lock_ttl=LEASE, ignore_result=True)
    [worker] = fleet.start(pool, slots=4, level="WARNING")
    fleet["job"].delay("bystander", "bystander", None)
    for n in range(1200):
        fleet["job"].delay(f"k{n}", "short")
        if n % 100 == 0:
            fleet["job"].delay("victim", "victim", 1)

    def revoke_until_done():
        fleet.locks.revoke("victim")
        is_done = len(fleet.execution_log.list_finished_runs("short")) == 1200
        return is_done and "because it was revoked" in worker.logs()

    wait_until(revoke_until_done, timeout=120)
    fleet.open_gate("bystander")
    fleet.wait_for_finish("bystander")
    assert "did not stop" not in worker.logs()


def test_a_killed_worker_frees_its_key_and_its_redelivered_task_is_not_dropped(fleet, contention):
    fleet.task("late", lock_ttl=8, lock_on_busy="drop", acks_late=True, **FAST_RETRY)
    worker = contention.start()
    contention.send("holder", "k", "holder", None, task="late")
    fleet.wait_for_start("holder")
    [message] = fleet.redis.client.hkeys("unacked")
    contention.send_contender()
    [successor] = fleet.start(queues="holder")
    # Otherwise the watchdog may release the key before it is killed.
    worker.signal_all(signal.SIGSTOP)
    worker.teardown()
    died = now()
    fleet.open_gate("holder")
    fleet.redeliver(message)

    assert contention.wait_for_contender().start - died < 8 + 1
    fleet.wait_for_finish("holder")
    assert "found its lock busy" in successor.logs()


def test_killing_only_the_main_process_frees_the_key_at_once(contention):
    worker = contention.start(options={"lock_ttl": 300})
    contention.hold(None, "subprocess")
    worker.kill()

    contention.wait_for_contender()
    wait_until(lambda: worker.list_process_tree() == [])


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_killed_watchdog_takes_its_holders_with_it_and_restarts(contention, pool):
    worker = contention.start(pool)
    holder = contention.hold(None, "subprocess" if pool == "prefork" else "sleep")
    worker.get_watchdog().kill()
    contention.wait_for_contender()

    if pool == "prefork":
        assert "watchdog died" in str(get_result(holder))
        assert get_result(contention.send("holder", "k", "next", LEASE * 1.5)) == "next"
    else:
        wait_until(lambda: worker.list_process_tree() == [])


def test_a_killed_watchdog_spares_a_task_that_is_only_acquiring(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job")
    [worker] = fleet.start(slots=1)
    assert get_result(fleet["job"].delay("other")) == "job"
    watchdog = worker.get_watchdog()
    with held_elsewhere(fleet.app, "k"):
        server.client.client_pause(1200)
        result = fleet["job"].delay()
        time.sleep(0.5)  # its acquire is then waiting for Redis
        watchdog.kill()
        wait_until(lambda: fleet.locks.status("k").waiting or result.ready())
    assert get_result(result) == "job"


def make_unreliable_client():
    """Make the watchdog's connections raise a non-Redis exception while a flag file exists."""

    class Connection(redis.Connection):
        def send_packed_command(self, *args, **kwargs):
            if sys.argv[0] == "-c" and os.path.exists(os.environ["BREAK"]):
                os.remove(os.environ["BREAK"])
                raise RuntimeError("a bug")
            super().send_packed_command(*args, **kwargs)

    return redis.from_url(os.environ["LOCKS"], connection_class=Connection)


def test_a_watchdog_that_raises_continues(fleet, contention):
    env = {"LOCKS": fleet.redis.url, "BREAK": str(fleet.output_directory / "break")}
    worker = contention.start(env=env, lock_client_factory=f"{__name__}.make_unreliable_client")
    holder = contention.hold()
    (fleet.output_directory / "break").touch()
    wait_until(lambda: "RuntimeError: a bug" in worker.logs())
    contention.wait_past_lease()
    contention.finish(holder)


def fake_wall_clock(**settings):
    [library] = glob.glob("/usr/lib/*/faketime/libfaketime.so.1")
    # libc's malloc goes ahead of Redis's jemalloc, with which libfaketime deadlocks.
    env = {"LD_PRELOAD": f"{library} libc.so.6", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    return env | {"FAKETIME_FORCE_MONOTONIC_FIX": "0"} | settings


def start_redis_whose_clock_jumps(fleet):
    offset = fleet.output_directory / "offset"
    offset.write_text("+0000")
    env = fake_wall_clock(FAKETIME_TIMESTAMP_FILE=str(offset), FAKETIME_NO_CACHE="1")
    server = fleet.start_redis(env=env)
    fleet.settings["lock_url"] = server.url

    def set_clock_offset(seconds):
        with offset.open("r+") as file:  # never empty
            file.write(f"+{seconds:04}")
        before = time.time()
        assert server.client.time() >= divmod((before + seconds - 0.01) * 1e6, 1e6)

    return set_clock_offset


def test_a_jump_of_redis_clock_that_resembles_a_pause_does_not_end_the_shortest_lease(fleet):
    set_clock_offset = start_redis_whose_clock_jumps(fleet)
    wait_until(fleet.is_granting)
    store = fleet.locks._store  # no watchdog renews this lease, so no renewal hides its end
    request = AcquireRequest(LockSpec(ttl=1, limit=1, worker="w"), ("k",), token="t", process="p")
    requested_at = now()
    assert isinstance(store.acquire(request)[0], Granted)
    set_clock_offset(1.1)
    assert fleet.locks.status("k").locked or now() - requested_at > 0.9


def test_redis_clock_jumps_an_hour_forward(fleet, contention):
    set_clock_offset = start_redis_whose_clock_jumps(fleet)
    contention.start(options={"lock_ttl": 60})
    holder = contention.hold()

    set_clock_offset(3600)
    contention.wait_past_lease(leases=1)
    contention.finish(holder)


@pytest.mark.parametrize(
    ("who", "offset"), [("holder", "+1h"), ("holder", "-1h"), ("contender", "+1h")]
)
def test_a_wall_clock_that_is_an_hour_off(contention, who, offset):
    env = fake_wall_clock(FAKETIME=offset)
    contention.start(**({"env": env} if who == "holder" else {"contender_settings": {"env": env}}))
    holder = contention.hold()
    contention.wait_past_lease()
    contention.finish(holder)


def test_a_shared_pool_refuses_to_be_process_one(fleet):
    fleet.task("job")
    container = [find_executable("unshare"), "--user", "--map-root-user", "--pid", "--fork"]
    worker = fleet.launch("threads", before=container)
    wait_until(lambda: worker.status == "exited")
    assert "docker run --init" in worker.logs()
