"""A deep backlog, while workers join and leave."""

import signal
import time
from contextlib import nullcontext

from harness.process import wait_until

from . import probes
from .scenarios import send_task, start_fleet

READER = "ours, shared"


def enqueue_waiters(fleet, name, count, *args, get_options=lambda index: {}):
    """Send `count` calls on the key "hot", which the caller holds, and wait until they all wait."""
    for index in range(count):
        send_task(fleet, name, "hot", *args, **get_options(index))
    wait_until(lambda: fleet.locks.status("hot").waiting == count, timeout=1800)


def measure_scale_out(name, task_count=600, seconds=0.25):
    """One 2-slot worker has the backlog, and three 4-slot workers join before it may start."""
    with start_fleet(["prefork"], 2, probes.count_messages) as (fleet, journal):
        is_locked = name == READER
        with fleet.locks.hold("hot") if is_locked else nullcontext():
            if is_locked:
                enqueue_waiters(fleet, name, task_count, seconds)
            for _ in range(3):
                fleet.launch(slots=4, level="WARNING", prepare=probes.count_messages)
            fleet.ready()
            for _ in range(0 if is_locked else task_count):
                send_task(fleet, name, "hot", seconds, queue="staging")
            start = time.monotonic()
        if not is_locked:
            fleet.redis.client.rename("staging", "celery")
        wait_until(lambda: len(journal("ran", name)) >= task_count, timeout=600)
        return {
            "Time (s)": time.monotonic() - start,
            "Messages per task": len(journal("received", name)) / task_count,
        }


def measure_shutdown(waiter_count):
    """Measure the time from SIGTERM until a worker with `waiter_count` waiters exits."""
    with start_fleet(["prefork"], 2, None) as (fleet, _), fleet.locks.hold("hot"):
        [worker] = fleet.workers
        enqueue_waiters(fleet, "ours", waiter_count)
        start = time.monotonic()
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status == "exited", timeout=600)
        return {
            "Time (s)": time.monotonic() - start,
            "Messages requeued": fleet.redis.client.llen("celery"),
        }
