"""The throughput of a worker, and the load of idle workers on Redis."""

import statistics
import time
from collections import defaultdict

from celery_singleton_lock.store.messages import CapacityReport, CheckIn, Heartbeat
from celery_singleton_lock.store.records import replace
from celery_singleton_lock.store.scripts import MAX_HEARTBEAT_TIMEOUT
from celery_singleton_lock.task.runtime import get_runtime
from harness.process import wait_until

from .scenarios import get_cpu_seconds, send_task, start_fleet


def measure_script_microseconds(redis):
    statistics_by_command = redis.info("commandstats")
    names = "evalsha", "eval"
    return sum(statistics_by_command.get(f"cmdstat_{name}", {}).get("usec", 0) for name in names)


def measure_throughput(names, keys, round_trip=0, rounds=3):
    """Drain a queue of empty tasks, one for each of `keys`, on one worker with two processes."""
    samples = defaultdict(lambda: defaultdict(list))
    with start_fleet(["prefork"], 2, None, round_trip) as (fleet, journal):
        redis = fleet.redis.client
        for name in names * rounds:
            journal.clear()
            for key in keys:  # ahead of time, so that the sender is not what is measured
                send_task(fleet, name, key, queue="staging")
            cpu, script_time = get_cpu_seconds(*fleet.workers), measure_script_microseconds(redis)
            start = time.monotonic()
            redis.rename("staging", "celery")
            wait_until(lambda name=name: len(journal("ran", name)) >= len(keys), timeout=120)
            figures = samples[name]
            figures["Tasks per second"].append(len(keys) / (time.monotonic() - start))
            figures["Worker CPU per task (µs)"].append(
                (get_cpu_seconds(*fleet.workers) - cpu) / len(keys) * 1e6
            )
            script_time = measure_script_microseconds(redis) - script_time
            figures["Redis script time per task (µs)"].append(script_time / len(keys))
    return {
        name: {column: statistics.median(values) for column, values in figures.items()}
        for name, figures in samples.items()
    }


def measure_idle_workers(worker_count, seconds=6):
    """Make the calls of `worker_count` idle workers, at their rates, and read Redis's CPU time."""
    with start_fleet([], 1, None) as (fleet, _):
        store = get_runtime(fleet.app).manager.store
        check_ins = {f"p{n}": CheckIn(f"p{n}", 60, True) for n in range(worker_count)}

        def check_in(name):
            reply = store.check_in(check_ins[name])
            known = {"registry_version": reply.registry_version, "reclaimed_epoch": reply.epoch}
            check_ins[name] = replace(check_ins[name], **known)

        def send_heartbeat(name):
            heartbeat = Heartbeat(name, MAX_HEARTBEAT_TIMEOUT, "broker", (("task", 600),))
            store.heartbeat(replace(heartbeat, capacity=CapacityReport("app", ("q",), True, ())))

        for name in [*check_ins] * 2:  # until each has the whole registry
            check_in(name)
        calls = sorted(
            (interval * (round_index + number / worker_count), call.__name__, call, name)
            for call, interval in ((check_in, 1), (send_heartbeat, MAX_HEARTBEAT_TIMEOUT / 4))
            for round_index in range(round(seconds / interval))
            for number, name in enumerate(check_ins)
        )
        start, cpu = time.monotonic(), sum(fleet.redis.popen.cpu_times()[:2])
        for due, _, call, name in calls:
            time.sleep(max(start + due - time.monotonic(), 0))
            call(name)
        cpu = sum(fleet.redis.popen.cpu_times()[:2]) - cpu
    return {
        "Scripts per second": len(calls) // seconds,
        "Redis CPU (% of a core)": cpu / seconds * 100,
    }
