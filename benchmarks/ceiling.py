"""The capacity of one Redis."""

import multiprocessing
import os
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

from celery_singleton_lock.cli.metrics import LockCollector
from celery_singleton_lock.store.messages import AcquireRequest, LockSpec
from celery_singleton_lock.task.runtime import get_runtime
from harness import app
from harness.process import wait_until

from . import contenders
from .scenarios import get_cpu_seconds, send_task, start_fleet

_UNRENEWED = LockSpec(ttl=300, limit=1, worker="w")


def _lock_and_unlock(settings, name, start, end):
    block, count = contenders.get_context_managers(app.build_app(settings, {}))[name], 0
    with block(f"{os.getpid()}:warm"):
        time.sleep(max(start - time.monotonic(), 0))
    while time.monotonic() < end:
        with block(f"{os.getpid()}:{count}"):
            count += 1
    return count


def measure_lock_rates(processes=4, seconds=2):
    """Yield each lock's rate. The clients limit it, so Redis's own is derived from CPU time."""
    spawn = multiprocessing.get_context("spawn")
    with start_fleet([], 1, None) as (fleet, _), ProcessPoolExecutor(processes, spawn) as pool:

        def count_locks(name, seconds):
            start = time.monotonic() + 0.3
            call = _lock_and_unlock, fleet.settings, name, start, start + seconds
            return sum(future.result() for future in [pool.submit(*call) for _ in range(processes)])

        names = list(contenders.get_context_managers(fleet.app))
        count_locks(names[0], 3)  # for the processes to start
        for name in names:
            before = get_cpu_seconds(fleet.redis)
            locks = count_locks(name, seconds)
            cpu_per_lock = (get_cpu_seconds(fleet.redis) - before) / locks
            figures = {
                "Locks per second": locks / seconds,
                "Redis CPU per lock (µs)": cpu_per_lock * 1e6,
            }
            yield name, figures | {"Locks per second on a whole core": 1 / cpu_per_lock}


class ScriptLog:
    def __init__(self, fleet):
        self._redis = contenders.get_client(fleet.app)  # redis-py cannot parse a decoded SLOWLOG
        self._redis.config_set("slowlog-log-slower-than", 50, "slowlog-max-len", 10**6)
        self._redis.slowlog_reset()

    def pop_max_duration_ms(self):
        """Return the longest script duration since the previous call, in milliseconds."""
        entries, _ = self._redis.pipeline().slowlog_get(10**6).slowlog_reset().execute()
        scripts = [e for e in entries if e["command"].upper().startswith(b"EVAL")]
        return max((entry["duration"] for entry in scripts), default=0) / 1000


def measure_longest_scripts(task, keys):
    """Measure the longest script while one worker holds all of `keys` at once."""
    with start_fleet(["gevent"], len(keys), None) as (fleet, journal):
        script_log = ScriptLog(fleet)
        for key in keys:
            send_task(fleet, task, key)
        wait_until(lambda: len(journal("holds", task)) == len(keys), timeout=300)
        figures = {"Acquire (ms)": script_log.pop_max_duration_ms()}
        time.sleep(3)  # a watchdog renews every second
        figures["Renew (ms)"] = script_log.pop_max_duration_ms()
        (fleet.output_directory / "release").touch()
        wait_until(lambda: time.sleep(0.5) or not fleet.locks.status(keys[-1]).locked, timeout=300)
        time.sleep(1)  # the bodies poll for the file once a second
        return figures | {"Release (ms)": script_log.pop_max_duration_ms()}


def measure_commands(keys):
    """Time each command, without Python's start-up, while `keys` keys are held."""
    with start_fleet(["prefork"], 1, None) as (fleet, _):
        store = get_runtime(fleet.app).manager.store
        send_task(fleet, "ours", "for its history")
        wait_until(lambda: store.read_fleet_history().tasks)
        for start in range(0, keys, 100):
            names = tuple(f"k{n}" for n in range(start, start + 100))
            store.acquire(AcquireRequest(_UNRENEWED, names, token=names[0], process="p"))
        commands = {
            "`metrics` (ms)": lambda: list(LockCollector(store, []).collect()),
            "`show KEY` (ms)": lambda: fleet.locks.status("k1"),
            "`show --task` (ms)": lambda: store.list_keys_in_use("ours"),
            "`list` (ms)": fleet.locks.list,
            "`clear` (ms)": store.find_missing,
        }
        figures = {name: timeit.repeat(run, number=1, repeat=2) for name, run in commands.items()}
        return {name: min(durations) * 1000 for name, durations in figures.items()}
