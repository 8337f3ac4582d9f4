"""Each scenario returns rows of figures. Compare them only with each other."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from harness.fleet import Fleet
from harness.process import wait_until
from harness.relay import DelayingRelay

from . import contenders, probes
from .contenders import get_task_name

MEGABYTE = "x" * 2**20


class Journal:
    """The records that the workers have written, by kind and task."""

    def __init__(self, fleet):
        (fleet.output_directory / "journal").touch()
        self._file = (fleet.output_directory / "journal").open()
        self._lines = defaultdict(list)
        self._unfinished = ""

    def __call__(self, kind, contender):
        *lines, self._unfinished = (self._unfinished + self._file.read()).split("\n")
        for line in lines:
            record_kind, name, *fields = line.split()
            self._lines[record_kind, name].append(fields)
        return self._lines[kind, get_task_name(contender)]

    def clear(self):
        self("ran", "")
        self._lines.clear()


@contextmanager
def start_fleet(pools, slots, prepare, round_trip=0):
    """Yield a fleet and its journal. `round_trip` is the latency of the locks' Redis only."""
    with tempfile.TemporaryDirectory() as output_directory, Fleet(output_directory) as fleet:
        if round_trip:
            relay = fleet.add_teardown(
                DelayingRelay(output_directory, fleet.redis.port, round_trip)
            )
            relay.ready()
            fleet.settings["lock_url"] = relay.url
        contenders.register_tasks(fleet)
        for pool in pools:
            fleet.launch(pool, slots=slots, level="WARNING", prepare=prepare)
        fleet.ready()
        yield fleet, Journal(fleet)


def send_task(fleet, contender, *args, queue=None, priority=None, **kwargs):
    # Nobody reads the results, so the sender does not subscribe to them; workers still store them.
    task = fleet[get_task_name(contender)]
    result_options = {"ignore_result": True, "headers": {"ignore_result": False}}
    return task.apply_async(args, kwargs, queue=queue, priority=priority, **result_options)


def get_cpu_seconds(*servers):
    return sum(sum(p.cpu_times()[:2]) for server in servers for p in server.list_process_tree())


def measure_uncontended(pool, names, payload=None, rounds=300, warm_up=None):
    """Measure the median time that each lock adds in the worker and the sender, alternately."""
    names = ["no lock", *names]
    sending = defaultdict(list)
    with start_fleet([pool], 1, probes.time_tasks) as (fleet, journal):
        if warm_up:
            warm_up(fleet, journal)
            journal.clear()
        for round_index in range(rounds):
            for name in random.sample(names, len(names)):
                start = time.perf_counter()
                send_task(fleet, name, f"{get_task_name(name)}{round_index}", 0, payload)
                sending[name].append(time.perf_counter() - start)
                while len(journal("duration", name)) <= round_index:
                    time.sleep(0.002)
        worker = {
            name: [float(duration) for (duration,) in journal("duration", name)] for name in names
        }

    def get_added_microseconds(times, name):
        return (statistics.median(times[name]) - statistics.median(times["no lock"])) * 1e6

    return {
        name: {
            "Added in the worker (µs)": get_added_microseconds(worker, name),
            "Added in the sender (µs)": get_added_microseconds(sending, name),
        }
        for name in names[1:]
    }


def measure_sending(names, rounds=1000):
    """Measure the median `delay()` and its script calls, with no worker. The locks alternate."""
    names = ["no lock", *names]
    times, scripts = defaultdict(list), defaultdict(int)
    with start_fleet([], 1, None) as (fleet, _):

        def count_script_calls():
            return fleet.redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]

        for name in names:  # for the connections and the scripts
            send_task(fleet, name, f"{get_task_name(name)}warm")
        for round_index in range(rounds):
            for name in random.sample(names, len(names)):
                before, start = count_script_calls(), time.perf_counter()
                send_task(fleet, name, f"{get_task_name(name)}{round_index}")
                times[name].append(time.perf_counter() - start)
                scripts[name] += count_script_calls() - before
    durations = {name: statistics.median(times[name]) * 1e6 for name in names}
    return {
        name: {
            "Time per call (µs)": durations[name],
            "Added (µs)": durations[name] - durations["no lock"],
            "Added round trips": scripts[name] / rounds,
        }
        for name in names
    }


def measure_direct_calls(names, rounds=2000):
    """Measure the median microseconds that each lock adds to a call outside a worker."""
    with start_fleet([], 1, None) as (fleet, _):
        calls = {name: fleet[get_task_name(name)] for name in ["no lock", *names]}
        context_managers = contenders.get_context_managers(fleet.app)

        def wrap_in_lock(block):
            def call(key):
                with block(key):
                    calls["no lock"](key)

            return call

        calls |= {name: wrap_in_lock(block) for name, block in context_managers.items()}
        times = defaultdict(list)
        for round_index in range(rounds):
            for number, (name, call) in enumerate(calls.items()):
                start = time.perf_counter()
                call(f"{number}:{round_index}")
                times[name].append(time.perf_counter() - start)
    base = statistics.median(times.pop("no lock"))
    return {
        name: {"Time per lock (µs)": (statistics.median(durations) - base) * 1e6}
        for name, durations in times.items()
    }


def measure_drops(names, tasks=600, rounds=3):
    """Measure the workers' and Redis's time for a task whose key is held. The locks alternate."""
    names = ["no lock", *names]
    durations, cpu_times = defaultdict(list), defaultdict(list)
    with start_fleet(["prefork"] * 2, 4, None) as (fleet, _), fleet.locks.hold("hot"):
        redis, servers = fleet.redis.client, [fleet.redis, *fleet.workers]

        def count_results():
            return redis.info("keyspace")["db0"]["expires"]

        def measure(name):
            for _ in range(tasks):  # ahead of time, so that the sender is not what is measured
                send_task(fleet, name, "hot", queue="staging")
            expected_count, cpu, start = (
                count_results() + tasks,
                get_cpu_seconds(*servers),
                time.monotonic(),
            )
            redis.rename("staging", "celery")
            wait_until(
                lambda: not redis.exists("celery", "unacked") and count_results() >= expected_count,
                120,
            )
            durations[name].append((time.monotonic() - start) / tasks * 1000)
            cpu_times[name].append((get_cpu_seconds(*servers) - cpu) / tasks * 1000)

        for name in names * rounds:
            measure(name)
    cpu = {name: statistics.median(cpu_times[name]) for name in names}
    return {
        name: {
            "Time per task (ms)": statistics.median(durations[name]),
            "CPU per task (ms)": cpu[name],
            "CPU ÷ CPU with no lock": cpu[name] / cpu["no lock"],
        }
        for name in names
    }


def measure_wait_queue(waiters, keys):
    """Measure `waiters` tasks that are each denied once, and run when `keys` keys are freed."""
    with start_fleet(["prefork"] * 2, 4, probes.count_messages) as (fleet, journal):
        redis, names = fleet.redis.client, [f"k{n}" for n in range(keys)]

        def get_worker_memory():
            return sum(worker.popen.memory_info().rss for worker in fleet.workers)

        def get_script_time():
            stats = redis.info("commandstats")["cmdstat_evalsha"]
            return stats["usec"]

        def are_all_waiting():
            if len(journal("received", "ours")) < waiters:
                return False  # so that polling adds little to the script time
            if keys == 1:
                return fleet.locks.status(names[0]).waiting == waiters
            return sum(status.waiting for status in fleet.locks.list()) == waiters

        before = get_worker_memory(), redis.info("memory")["used_memory"], get_script_time()
        with ExitStack() as holds:
            for start in range(0, keys, 100):
                holds.enter_context(fleet.locks.hold(names[start : start + 100]))
            started = time.monotonic()
            for n in range(waiters):
                send_task(fleet, "ours", names[n % keys])
            wait_until(are_all_waiting, timeout=1800)
            enqueued_at = time.monotonic()
            grown = get_worker_memory() - before[0], redis.info("memory")["used_memory"] - before[1]
        wait_until(lambda: len(journal("ran", "ours")) == waiters, timeout=900)
        drained = time.monotonic()
        scripts = get_script_time() - before[2]
        wait_until(lambda: not fleet.locks.list())
        return {
            "Time to enqueue (ms)": (enqueued_at - started) / waiters * 1000,
            "Time to run (ms)": (drained - enqueued_at) / waiters * 1000,
            "Messages per task": len(journal("received", "ours")) / waiters,
            "Redis script time per task (µs)": scripts / waiters,
            "Worker memory (KB)": grown[0] / waiters / 1024,
            "Redis memory (KB)": grown[1] / waiters / 1024,
        }
