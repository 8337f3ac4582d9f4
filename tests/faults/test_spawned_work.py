"""A stopped body's own threads and subprocesses end before its key is free, and no others do."""

import multiprocessing
import os
import queue
import resource
import signal
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import billiard
import psutil
import pytest
from billiard.exceptions import TimeLimitExceeded
from celery.exceptions import SoftTimeLimitExceeded

from celery_singleton_lock import LockLost, Locks
from harness import bodies
from harness.execution_log import ExecutionLog
from harness.process import ROOT, is_alive, wait_until

from ..conftest import get_result


def get_pid(self):
    return os.getpid()


def write_for(output_directory, seconds):
    with ExecutionLog(output_directory).record_run("holder" if seconds else "warm-up", ["k"]):
        time.sleep(seconds)


@cache
def get_shared_pool(kind):
    return multiprocessing.Pool(1) if kind == "shared pool" else ProcessPoolExecutor(1)


def use_multiprocessing(self, kind, seconds):
    arguments = self.app.conf.harness_output_directory, seconds
    if kind in ("process", "billiard"):  # a prefork process cannot use `multiprocessing`
        context = billiard.get_context("forkserver") if kind == "billiard" else multiprocessing
        process = context.Process(target=write_for, args=arguments)
        process.start(), process.join()
    elif kind == "unreferenced process":
        multiprocessing.Process(target=write_for, args=arguments).start()
        time.sleep(seconds)
    elif kind == "own pool":
        multiprocessing.Pool(1).starmap(write_for, [arguments] * 3, chunksize=1)
    elif kind == "shared pool":
        get_shared_pool(kind).apply(write_for, arguments)
    else:
        get_shared_pool(kind).submit(write_for, *arguments).result()


@pytest.mark.parametrize(
    ("pool", "kind", "stop"),
    [
        *((pool, "process", "kill") for pool in ("solo", "threads", "gevent")),
        *((pool, "process", "revoke") for pool in ("threads", "gevent")),
        *(("prefork", "billiard", stop) for stop in ("kill", "revoke")),
        ("solo", "unreferenced process", "revoke"),
        ("solo", "own pool", "revoke"),
        ("solo", "shared pool", "revoke"),
        ("threads", "shared executor", "kill"),
    ],
)
def test_a_fork_server_child_of_a_second_task_ends_first(fleet, contention, pool, kind, stop):
    fleet.task("forks", use_multiprocessing, lock_key="k")
    fleet.task("pid", get_pid, base=None)
    contention.start(pool, slots=1)
    holder_pid = get_result(contention.send("holder", task="pid"))
    first_kind = "process" if kind in ("unreferenced process", "own pool") else kind
    assert get_result(contention.send("holder", first_kind, 0, task="forks")) is None
    holder = contention.send("holder", kind, 5 if kind == "shared pool" else 600, task="forks")
    child = psutil.Process(fleet.wait_for_start("holder").pid)
    contention.send_contender()
    if stop == "kill":
        os.kill(holder_pid, signal.SIGKILL)
    else:
        fleet.locks.revoke("k")
        assert isinstance(get_result(holder), LockLost)

    assert not fleet.wait_for_finish("contender").overlapped
    assert is_alive(child) == (kind == "shared pool")


def start_idle_threads(self):
    """Start threads typical of client libraries: a poll loop, a queue consumer and a sleep loop."""
    jobs = queue.Queue()
    server = socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler)
    for target, arguments in (
        (server.serve_forever, ()),
        (lambda: jobs.get(), ()),
        (time.sleep, [600]),
    ):
        threading.Thread(target=target, args=arguments, daemon=True).start()


def exceed_soft_limit(self, thread_kind):
    if thread_kind == "working":
        threading.Thread(target=bodies.work, args=[self, "k", "holder", None], daemon=True).start()
    else:
        start_idle_threads(self)
    if thread_kind == "idle, in a wait":
        threading.Event().wait()
    time.sleep(600)


def test_a_soft_time_limit_kills_the_process_only_for_a_working_thread(fleet, contention):
    fleet.task("slow", exceed_soft_limit, lock_key="k", soft_time_limit=1)
    fleet.task("pid", get_pid, base=None)
    contention.start(slots=1)
    pid = get_result(contention.send("holder", task="pid"))
    for thread_kind in "idle", "idle, in a wait":
        error = get_result(contention.send("holder", thread_kind, task="slow"))
        assert isinstance(error, SoftTimeLimitExceeded)
    assert get_result(contention.send("holder", task="pid")) == pid

    contention.send("holder", "working", task="slow")
    fleet.wait_for_start("holder")
    contention.send("contender", "k", "contender")
    assert not contention.wait_for_contender().overlapped
    assert get_result(contention.send("holder", task="pid")) != pid


def start_subprocess(self):
    return subprocess.Popen(["sleep", "600"]).pid


@pytest.mark.parametrize(
    ("limit", "expected"),
    [("soft_time_limit", SoftTimeLimitExceeded), ("time_limit", TimeLimitExceeded)],
)
def test_a_time_limit_spares_the_subprocess_of_an_earlier_task(fleet, limit, expected):
    fleet.task("job")
    fleet.task("unlocked", start_subprocess, base=None)
    fleet.task("locked", start_subprocess, lock_key="k")
    fleet.start(slots=1)
    assert get_result(fleet["job"].delay()) == "job"
    starters = ["locked", "unlocked"] if limit == "soft_time_limit" else ["unlocked"]
    earlier = [psutil.Process(get_result(fleet[name].delay())) for name in starters]
    holder = fleet["job"].apply_async(("k", "holder", None, "subprocess"), **{limit: 1})

    assert isinstance(get_result(holder), expected)
    assert get_result(fleet["job"].delay("k", "next")) == "next"  # the fleet checks for an overlap
    assert all(map(is_alive, earlier))


@pytest.mark.parametrize("state", ["idle", "holding"])
def test_sigkill_to_the_process_group_kills_every_subprocess(fleet, state):
    fleet.task("job")
    fleet.task("unlocked", start_subprocess, base=None)
    fleet.task("locked", start_subprocess, lock_key="k")
    [worker] = fleet.start(slots=1)
    pids = [get_result(fleet[name].delay()) for name in ("locked", "unlocked")]
    assert os.getpgid(pids[1]) == worker.pid  # so every other signal to the group reaches it too
    if state == "holding":
        fleet["job"].delay("k", "holder", None, "subprocess")
        wait_until(lambda: len(psutil.Process(fleet.wait_for_start("holder").pid).children()) == 3)
    processes = worker.list_process_tree()
    os.killpg(worker.pid, signal.SIGKILL)

    wait_until(lambda: not any(map(is_alive, processes)), timeout=10)


def test_a_warm_shutdown_spares_the_subprocess_of_a_finished_task(fleet):
    fleet.task("locked", start_subprocess, lock_key="k")
    [worker] = fleet.start(slots=1)
    survivor = psutil.Process(get_result(fleet["locked"].delay()))
    worker.kill(signal.SIGTERM)

    wait_until(lambda: set(worker.list_process_tree()) <= {survivor})
    assert is_alive(survivor)


# As sitecustomize, it reaches the watchdog too. Python reports the kernel's EPERM as ValueError.
REFUSE_LIMITS = """
import resource

def set_limit(limit, values, original=resource.setrlimit):
    if limit in {refused}:
        raise ValueError("not allowed to raise maximum limit")
    original(limit, values)

resource.setrlimit = set_limit
"""
RLIMIT_LOCKS = 10


def start_orphan(self):
    with ExecutionLog(self.app.conf.harness_output_directory).record_run("holder", ["k"]) as seats:
        subprocess.run("sleep 600 &", shell=True, pass_fds=seats)
        subprocess.run(["setsid", "sleep", "600"], pass_fds=seats)


def hold_key(self):
    with Locks(self.app).hold("other") as lock:
        return list(lock.keys)


@pytest.mark.parametrize(
    ("pool", "refused", "stop"),
    [
        ("solo", [RLIMIT_LOCKS], "kill"),
        ("prefork", [RLIMIT_LOCKS, resource.RLIMIT_RSS], "revoke"),
    ],
    ids=["gVisor", "no settable limit"],
)
def test_locks_work_where_resource_limits_cannot_be_set(fleet, contention, pool, refused, stop):
    (fleet.output_directory / "sitecustomize.py").write_text(REFUSE_LIMITS.format(refused=refused))
    fleet.task("orphan", start_orphan, lock_key="k")
    fleet.task("hold", hold_key, base=None)
    fleet.task("unlocked", start_subprocess, base=None)
    python_path = os.pathsep.join([str(fleet.output_directory), str(ROOT)])
    worker = contention.start(pool, slots=1, env={"PYTHONPATH": python_path})
    earlier = psutil.Process(get_result(contention.send("holder", task="unlocked")))
    assert get_result(contention.send("holder", task="hold")) == ["other"]
    contention.send("holder", task="orphan")
    fleet.wait_for_start("holder")
    wait_until(lambda: [each.name() for each in worker.list_process_tree()].count("sleep") == 3)
    contention.send_contender()
    if stop == "kill":
        worker.kill()
    else:
        fleet.locks.revoke("k")

    assert not contention.wait_for_contender().overlapped
    assert is_alive(earlier)
