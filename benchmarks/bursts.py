"""Contended keys: tasks are sent at once, while an unrelated task is sent every 50 ms."""

import itertools
import random
import statistics
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from harness.process import wait_until

from . import contenders, probes
from .scenarios import send_task, start_fleet


class Run(NamedTuple):
    start: float
    end: float
    key: str
    id: str


def generate_zipf_keys(keys, tasks):
    """Return `tasks` keys by Zipf's law: the nth of `keys` gets 1/n of the first's traffic."""
    ranks = range(1, keys + 1)
    return random.Random(1).choices([f"k{n}" for n in ranks], [1 / n for n in ranks], k=tasks)


@contextmanager
def start_burst_fleet(pool="prefork", workers=2, slots=4, round_trip=0):
    """Start a fleet that all contenders share, and yield `measure_burst` bound to it."""
    with start_fleet([pool] * workers, slots, probes.count_messages, round_trip) as (
        fleet,
        journal,
    ):
        yield partial(measure_burst, fleet, journal, workers * (1 if pool == "solo" else slots))


def measure_burst(
    fleet,
    journal,
    slots,
    name,
    keys,
    seconds=0.02,
    payload=None,
    limit=1,
    held=False,
    get_options=lambda index: {},
):
    """Send a task for each entry of `keys`. If `held`, all wait before the measurement starts."""
    journal.clear()
    for n in range(4 * slots):  # so that every process has made its connections
        send_task(fleet, name, f"warm{n}", 0.02)
    wait_until(lambda: len(journal("ran", name)) == 4 * slots)
    journal.clear()

    def send_all():
        for index, key in enumerate(keys):
            send_task(fleet, name, key, seconds, payload, **get_options(index))

    if held:
        with hold_keys(fleet, name, keys):
            send_all()
    with send_unrelated_tasks(fleet, journal):
        if not held:
            send_all()
        wait_until(lambda: len(journal("ran", name)) >= len(keys), timeout=600)

    runs = sorted(Run(float(a), float(b), key, id) for key, _, a, b, id in journal("ran", name))
    waits = sorted(float(start) - float(sent) for _, sent, start, *_ in journal("ran", "no lock"))
    received, runs_by_key = journal("received", name), defaultdict(list)
    for run in runs:
        runs_by_key[run.key].append(run)
    # The lower bound is set by the busiest key, or by the number of slots.
    minimum_time = max(
        sum_body_time(runs) / slots,
        *(sum_body_time(key_runs) / limit for key_runs in runs_by_key.values()),
    )
    gaps = [
        b.start - a.end
        for key_runs in runs_by_key.values()
        for a, b in itertools.pairwise(key_runs)
    ]
    return {
        "Total time ÷ body time": (max(run.end for run in runs) - runs[0].start) / minimum_time,
        "Handover (ms)": statistics.median(gaps) * 1000 if limit == 1 else None,
        "Messages per task": len(received) / len(keys),
        "Unrelated wait (ms)": statistics.median(waits) * 1000,
        "Unrelated wait, p95 (ms)": waits[len(waits) * 95 // 100] * 1000,
        "Started out of order": count_out_of_order(runs, received),
    }


@contextmanager
def hold_keys(fleet, name, keys):
    """Hold `keys` with the lock `name`. With this library, wait until every task is a waiter."""
    ours = name.startswith("ours")
    block = contenders.get_context_managers(fleet.app)[
        "ours, Locks.hold" if ours else f"{name}, with"
    ]
    with ExitStack() as holds:
        for key in set(keys):
            holds.enter_context(block(key))
        yield
        if ours:
            wait_until(lambda: sum(status.waiting for status in fleet.locks.list()) == len(keys))


@contextmanager
def send_unrelated_tasks(fleet, journal):
    done, sent = threading.Event(), []

    def send_periodically():
        while not done.wait(0.05):
            sent.append(send_task(fleet, "no lock", "unrelated", sent=time.monotonic()))

    sender = threading.Thread(target=send_periodically)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
    wait_until(lambda: len(journal("ran", "no lock")) >= len(sent))


def sum_body_time(runs):
    return sum(run.end - run.start for run in runs)


def count_out_of_order(runs, received):
    """Count the runs that overtook a task on their key that their worker received earlier."""
    unseen, latest_start, count = {run.id: run for run in runs}, defaultdict(float), 0
    for id, worker in received:
        if run := unseen.pop(id, None):  # only its first delivery
            worker_and_key = worker, run.key
            count += run.start < latest_start[worker_and_key]
            latest_start[worker_and_key] = max(latest_start[worker_and_key], run.start)
    return count
