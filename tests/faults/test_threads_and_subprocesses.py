"""The threads and subprocesses that a stopped body waits for end before its key is released."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import billiard
import psutil
import pytest
from asgiref.sync import sync_to_async
from billiard.exceptions import TimeLimitExceeded

from celery_singleton_lock import LockBusy, LockLost, Locks, testing
from harness import bodies
from harness.execution_log import ExecutionLog
from harness.process import ROOT, is_alive, wait_until

from ..conftest import get_result, is_granted, wait_until_async
from .conftest import LEASE

# Each leaves a `sleep` outside the pool process's group, which outlives its own parent.
COMMANDS = {
    "own group": (["timeout", "60", "sleep", "60"], {}),
    "own session": (["sh", "-c", "sleep 60; true"], {"start_new_session": True}),
    "orphan": (["sh", "-c", "setsid sleep 60 &"], {"stdout": subprocess.PIPE}),
}


def wait_for_a_subprocess(self, kind):
    command, options = COMMANDS[kind]
    with ExecutionLog(self.app.conf.harness_output_directory).record_run("holder", ["k"]) as seats:
        subprocess.run(command, pass_fds=seats, **options)


@pytest.mark.parametrize(
    ("kind", "stop"),
    [
        ("own group", "time_limit"),
        ("own group", "lock_max_hold"),
        ("own session", "time_limit"),
        ("own session", "lock_max_hold"),
        ("orphan", "lock_max_hold"),
    ],
)
def test_a_subprocess_that_left_the_process_group(fleet, contention, kind, stop):
    fleet.task("runs", wait_for_a_subprocess, lock_key="k", **{stop: 2})
    worker = contention.start()
    before = set(worker.list_process_tree())
    holder = contention.send("holder", kind, task="runs")
    fleet.wait_for_start("holder")
    contention.send_contender()
    started = set(worker.list_process_tree()) - before

    assert not contention.wait_for_contender().overlapped
    assert isinstance(get_result(holder), TimeLimitExceeded if stop == "time_limit" else LockLost)
    wait_until(lambda: not any(map(is_alive, started)), timeout=5)


def wait_for_a_thread(self, kind):
    def keep_writing():
        bodies.work(self, "k", "holder", None)

    if kind == "executor":
        ThreadPoolExecutor().submit(keep_writing).result()
    elif kind == "sync_to_async":
        asyncio.run(sync_to_async(keep_writing)())
    else:
        thread = threading.Thread(target=keep_writing, daemon=True)
        thread.start()
        thread.join()


def warm_up(self):
    asyncio.run(sync_to_async(int)())


@pytest.mark.parametrize(
    ("kind", "stop"),
    [("executor", "revoke"), ("sync_to_async", "revoke"), ("join", "lock_max_hold")],
)
def test_a_thread(fleet, contention, kind, stop):
    limit = {"lock_max_hold": 2} if stop == "lock_max_hold" else {}
    fleet.task("waits", wait_for_a_thread, lock_key="k", lock_ttl=LEASE, **limit)
    fleet.task("warm up", warm_up, base=None)
    worker = contention.start(slots=1)
    get_result(
        contention.send("holder", task="warm up")
    )  # so sync_to_async's thread is older than the lock
    holder = contention.send("holder", kind, task="waits")
    fleet.wait_for_start("holder")
    contention.send_contender()
    if stop == "revoke":
        fleet.locks.revoke("k")

    assert not contention.wait_for_contender().overlapped
    assert isinstance(get_result(holder), LockLost)
    assert worker.status == "running"
    assert get_result(contention.send("holder", "k", "next")) == "next"


SHARED_POOLS = ["solo", "threads", "gevent"]


SCRIPT = """
import subprocess, sys, celery, celery_singleton_lock
with celery_singleton_lock.Locks(celery.Celery(broker=sys.argv[1])).hold("its own"):
    subprocess.run(sys.argv[2], shell=True, close_fds=False)
"""


def use_a_shell(self, how):
    output_directory = self.app.conf.harness_output_directory
    sleep = f"sh -c 'trap \"\" TERM; touch {output_directory}/sleeping; sleep 60'"
    with ExecutionLog(output_directory).record_run("holder", ["k"]) as seats:
        options = {"shell": True, "stdout": subprocess.PIPE, "pass_fds": seats}
        if how == "read":
            shell = subprocess.Popen(f"{sleep} & while echo; do sleep 0.05; done", **options)
            for _ in shell.stdout:
                pass
        elif how == "fork":
            process = billiard.Process(target=os.system, args=[sleep])
            process.start(), process.join()
        elif how == "script":  # which takes a lock of its own
            command = [sys.executable, "-c", SCRIPT, self.app.conf.broker_url, sleep]
            subprocess.Popen(command, pass_fds=seats, start_new_session=True).wait()
        else:
            subprocess.run(f"setsid {sleep} &" if how == "orphan" else f"{sleep} | cat", **options)


def run_a_program(self):
    gate = Path(self.app.conf.harness_output_directory, "bystander.gate")
    program = subprocess.Popen(["sh", "-c", f"until [ -e {gate} ]; do sleep 0.05; done"])
    bodies.work(self, "unrelated", "bystander")
    return program.wait()


@pytest.mark.parametrize(
    ("pool", "how", "stop"),
    [
        *((pool, "orphan", "kill") for pool in SHARED_POOLS),
        *((pool, how, "revoke") for pool in ("threads", "gevent") for how in ("read", "run")),
        ("solo", "orphan", "revoke"),
        ("threads", "fork", "revoke"),
        ("prefork", "script", "revoke"),
    ],
)
def test_a_subprocess_ends_first_and_that_of_another_task_continues(
    fleet, contention, pool, how, stop
):
    fleet.task("shell", use_a_shell, lock_key="k")
    fleet.task("bystander", run_a_program, base=None)
    worker = contention.start(pool)
    holder = contention.send("holder", how, task="shell")
    wait_until((fleet.output_directory / "sleeping").exists)
    contention.send_contender()
    if stop == "kill":
        worker.kill()
        assert not contention.wait_for_contender().overlapped
        return
    bystander = contention.send("holder", task="bystander")
    if pool != "solo":
        fleet.wait_for_finish("bystander")
    fleet.locks.revoke("k")

    assert not fleet.wait_for_finish("contender").overlapped  # long before the program would end
    assert isinstance(get_result(holder), LockLost)
    fleet.open_gate("bystander")
    assert get_result(bystander) == 0


def wait_for_two(self, kind):
    """The body is waiting for the first subprocess. The second would overlap with a contender."""
    work = partial(bodies.work, self, seconds=None)
    calls = [partial(work, "other", "first"), partial(work, "k", "holder")]
    if kind == "the joined one":
        calls.reverse()
    if kind == "greenlets":
        import gevent

        greenlets = [gevent.spawn(call) for call in calls]
        gevent.joinall(greenlets)
    elif kind == "shutdown":
        with ThreadPoolExecutor(2) as executor:
            executor.submit(calls[0]), executor.submit(calls[1])
    elif kind == "futures":
        executor = ThreadPoolExecutor()
        futures = [executor.submit(call) for call in calls]
        for future in futures:
            future.result()
    else:
        threads = [threading.Thread(target=call, daemon=True) for call in calls]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize(
    ("pool", "kind"),
    [
        *(("solo", kind) for kind in ("threads", "the joined one", "futures", "shutdown")),
        ("threads", "futures"),
        ("gevent", "threads"),
    ],
)
def test_the_key_is_kept_for_threads_on_the_other_pools(fleet, contention, pool, kind):
    fleet.task("waits", wait_for_two, lock_key="k")
    worker = contention.start(pool)
    holder = contention.send("holder", kind, task="waits")
    fleet.wait_for_start("first"), fleet.wait_for_start("holder")
    contention.send_contender()
    fleet.locks.revoke("k")
    worker.wait_for_output("because it was revoked")
    contention.wait_past_lease(leases=0.2)
    fleet.open_gate("first")
    contention.wait_past_lease(leases=0.2)
    fleet.open_gate("holder")

    assert not contention.wait_for_contender().overlapped
    assert isinstance(get_result(holder), LockLost)


def test_greenlets_are_killed(fleet, contention):
    fleet.task("waits", wait_for_two, lock_key="k")
    contention.start("gevent")
    holder = contention.send("holder", "greenlets", task="waits")
    fleet.wait_for_start("holder")
    contention.send_contender()
    fleet.locks.revoke("k")

    assert not contention.wait_for_contender().overlapped
    assert isinstance(get_result(holder), LockLost)
    assert fleet.wait_for_start("holder").ending == "GreenletExit"


@pytest.mark.parametrize("how", ["await", "gather"])
def test_the_key_of_an_async_block_is_kept_for_its_thread(fleet, how):
    started, gate = threading.Event(), threading.Event()

    def work():
        started.set()
        gate.wait(60)

    async def hold():
        async with fleet.locks.hold("k", ttl=10):
            job = asyncio.to_thread(work)
            await (job if how == "await" else asyncio.gather(job))

    async def run_scenario():
        holder = asyncio.create_task(hold())
        await wait_until_async(started.is_set)
        fleet.locks.revoke("k")
        try:
            with pytest.raises(LockBusy):
                async with fleet.locks.hold("k", wait=2.5):
                    pass
        finally:
            gate.set()
        with pytest.raises(LockLost):
            await holder
        async with fleet.locks.hold("k"):
            pass

    asyncio.run(run_scenario())


def test_a_future_that_other_work_shares_is_waited_for_and_not_cancelled(app):
    shared, stopped = Future(), threading.Event()
    cache = {"this": shared, "other": Future()}

    def hold():
        with Locks(app).hold("k", ttl=5):
            try:
                cache["this"].result()
            finally:
                stopped.set()

    def revoke():
        wait_until(lambda: Locks(app).status("k").locked and shared._condition._waiters)
        Locks(app).revoke("k")
        stopped.wait(10)
        was_free = is_granted(app, "k", wait=0.5)
        for future in cache.values():
            future.set_result(None)  # which raises if it was cancelled
        return was_free

    with ThreadPoolExecutor(1) as executor:
        was_free = executor.submit(revoke)
        with pytest.raises(LockLost):
            hold()
    assert not was_free.result()


def test_the_search_of_a_bodys_variables_does_not_read_a_long_list(app):
    checked_classes = []

    class Counted(type):
        def __subclasscheck__(cls, subclass):
            checked_classes.append(subclass)
            return False

    with pytest.MonkeyPatch.context() as patch, pytest.raises(LockLost), Locks(app).hold("k"):
        patch.setattr(psutil, "Popen", Counted("Popen", (), {}))
        rows = [0.5] * 100_000
        testing.lose_lock(rows)
    assert 0 < checked_classes.count(float) < 1000


def reference_current_process(self):
    process = multiprocessing.current_process()
    bodies.work(self, "k", "holder", None)
    return process.name


def test_a_variable_that_is_the_current_process_does_not_stop_the_worker(fleet):
    fleet.task("names", reference_current_process, lock_key="k")
    fleet.start("solo")
    holder = fleet["names"].delay()
    fleet.wait_for_start("holder")
    fleet.locks.revoke("k")

    assert isinstance(get_result(holder), LockLost)
    assert get_result(fleet["echo"].delay("next")) == "next"


def revoke_for_contender(fleet, contention, pool, body):
    fleet.task("stopped", body, lock_key="k")
    contention.start(pool)
    holder = contention.send("holder", task="stopped")
    fleet.wait_for_start("holder")
    contention.send_contender()
    fleet.locks.revoke("k")

    assert isinstance(get_result(holder), LockLost)
    assert not contention.wait_for_contender().overlapped


def map_over_greenlets(self):
    import gevent.pool

    pool = gevent.pool.Pool(1)
    for _ in pool.imap_unordered(lambda _: bodies.work(self, "k", "holder", None), range(3)):
        pass


def test_a_stopped_gevent_imap_starts_no_more_jobs(fleet, contention):
    revoke_for_contender(fleet, contention, "gevent", map_over_greenlets)
    assert len(fleet.execution_log.list_runs("holder")) == 1


@pytest.mark.parametrize("stop", ["time_limit", "terminate"])
@pytest.mark.parametrize(("body", "how"), [(use_a_shell, "script"), (wait_for_two, "greenlets")])
def test_celery_stops_a_gevent_body_with_what_it_waits_for(fleet, contention, stop, body, how):
    fleet.task("waits", body, lock_key="k", time_limit=4 if stop == "time_limit" else None)
    fleet.task("bystander", run_a_program, base=None)
    contention.start("gevent")
    holder = contention.send("holder", how, task="waits")
    fleet.wait_for_start("holder")
    bystander = contention.send("holder", task="bystander")
    fleet.wait_for_finish("bystander")
    contention.send_contender()
    if stop == "terminate":
        holder.revoke(terminate=True)

    assert not fleet.wait_for_finish("contender").overlapped
    fleet.open_gate("bystander")
    assert get_result(bystander) == 0


FORKED = """
import os, subprocess, sys, time, celery
from celery_singleton_lock import LockLost, Locks, testing
locks = Locks(celery.Celery(broker=sys.argv[1]))
with locks.hold("migrate", wait=10):
    pass
if os.fork():  # as gunicorn --preload does
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

def view(older):
    try:
        with locks.hold("k"):
            newer = subprocess.Popen(["sleep", "30"])
            testing.lose_lock()
    except LockLost:
        print(older.poll(), newer.wait())
    older.kill()

older = subprocess.Popen(["sleep", "30"])
time.sleep(0.05)
view(older)
"""


def test_in_a_fork_only_a_subprocess_that_is_newer_than_the_lease_is_killed(fleet):
    command = [sys.executable, "-c", FORKED, fleet.redis.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=ROOT)
    assert done.stdout == "None -9\n", done.stderr


def queue_many_jobs(self):
    with ThreadPoolExecutor(1) as executor:
        futures = [executor.submit(bodies.work, self, "k", "holder", 0.3) for _ in range(200)]
        for future in futures:
            future.result()


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_jobs_that_have_not_started_are_cancelled(fleet, contention, pool):
    revoke_for_contender(fleet, contention, pool, queue_many_jobs)
    assert len(fleet.execution_log.list_runs("holder")) < 100


def wait_for_ever(self):
    wait([Future()])


def test_a_gevent_time_limit_is_not_delayed_by_a_future(fleet):
    fleet.task("waits", wait_for_ever, lock_key="k", time_limit=4)
    fleet.start("gevent")
    assert isinstance(get_result(fleet["waits"].delay()), TimeLimitExceeded)
