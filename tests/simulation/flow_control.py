"""An operator who pauses, resizes and cancels keys, and the invariants of flow control."""

import math
from dataclasses import dataclass
from itertools import permutations

from celery_singleton_lock.store.key_waiters import cancel_waiters, iter_waiters

from .invariants import Violation, list_waiters

_MAX_START_DELAY = 0.05  # seconds from a grant to its body, in a worker with no fault
_ENQUEUE_TIME = 0.15  # for a waiter to get its queue position
_OVERRIDE = 3


@dataclass
class Pause:
    key: str
    delay: float  # after the end of the previous one, or the first call
    duration: float
    is_timed: bool  # otherwise it is resumed
    sets_limit: bool  # of the key "pool", for its duration
    cancels: bool  # the waiters of its key, halfway through
    started_at: float = math.inf
    ended_at: float = math.inf


def draw_pauses(random, calls):
    keys = sorted({key for call in calls for key in call.limits})
    return [
        Pause(
            random.choice(keys),
            random.uniform(0, 0.5),
            random.choice([0.2, 1.0, 4.0]),
            random.random() < 0.5,
            random.random() < 0.3,
            random.random() < 0.3,
        )
        for _ in range(random.choice([0, 0, 0, 1, 2]))
    ]


def run_operator(kernel, store, ledger):
    """Apply `ledger.pauses` in order. Runs as a simulated thread."""
    for pause in ledger.pauses:
        kernel.sleep(pause.delay)
        kernel.log("operator", str(pause))
        if pause.sets_limit:
            ledger.overrides["pool"] = _OVERRIDE
            store.run_control("set_limit", key="pool", limit=_OVERRIDE)
        ends_at, duration = kernel.now + pause.duration, round(pause.duration * 1000)
        store.run_control("pause", key=pause.key, duration=duration if pause.is_timed else None)
        pause.started_at = kernel.now
        if pause.cancels:
            kernel.sleep(pause.duration / 2)
            waiters = list(iter_waiters(store, pause.key))
            ledger.cancelled_keys.add(pause.key)
            cancel_waiters(store, pause.key)
            for waiter in waiters:
                call = ledger.calls[waiter.task_id]
                call.cancelled_at = min(call.cancelled_at, kernel.now)
        kernel.sleep(max(ends_at - kernel.now, 0))
        pause.ended_at = ends_at
        if not pause.is_timed:
            store.run_control("resume", key=pause.key)
        if pause.sets_limit:
            store.run_control("set_limit", key="pool")


def _may_be_delayed(ledger, run):
    """Return True if a worker fault may have occurred between the grant and the start of `run`."""
    return any(
        not fault.is_data_loss and time <= run.started_at <= time + fault.duration + 2.1
        for time, fault in ledger.faults
    )


def _list_runs(ledger, key):
    runs = [run for call in ledger.calls.values() if key in call.limits for run in call.runs]
    return sorted(runs, key=lambda run: run.started_at)


def check_pauses(ledger):
    """No body starts during a pause, even across a loss of data."""
    for pause in ledger.pauses:
        for run in _list_runs(ledger, pause.key):
            is_during = pause.started_at + _MAX_START_DELAY < run.started_at < pause.ended_at
            if is_during and not _may_be_delayed(ledger, run):
                call = run.request.call
                raise Violation("pause", f"{call} started during {pause}", call)


def check_cancellations(ledger):
    """A cancelled waiter never starts. Exempt: after a loss of data, which deletes tombstones."""
    is_data_lost = any(fault.is_data_loss for _, fault in ledger.faults)
    for call in () if is_data_lost else ledger.calls.values():
        for run in call.runs:
            if run.started_at > call.cancelled_at and not _may_be_delayed(ledger, run):
                raise Violation("cancellation", f"{call} started although cancelled", call)


def check_rates(ledger):
    """No window has more starts than a rate allows. Exempt: one with a loss of data."""
    loss_times = [time for time, fault in ledger.faults if fault.is_data_loss]
    for key, count, period in {rate for call in ledger.calls.values() for rate in call.rates}:
        runs = _list_runs(ledger, key)
        runs = [run for run in runs if (key, count, period) in run.request.call.rates]
        for first, last in zip(runs, runs[count:], strict=False):
            start, end = first.started_at - _MAX_START_DELAY, last.started_at
            is_exempt = _may_be_delayed(ledger, first) or any(start < t < end for t in loss_times)
            if end - start < period / 1000 and not is_exempt:
                calls = first.request.call, last.request.call
                raise Violation("rate", f"over {count} starts on {key} in {period} ms", *calls)


def record_waiters(now, workers):
    for request in list_waiters(workers):
        request.call.waiting_since = min(request.call.waiting_since, now)
    for worker in workers:
        for message in worker.service.keeper.list_messages():
            message.request.call.lacked_slot |= worker.pool.idle_slot_count < 1


def check_overtaking(ledger):
    """With no fault, a waiter is overtaken only by a higher priority or by an earlier turn.

    So none starves within its priority. A group's turn comes when its previous call has left.
    Exempt: a waiter whose worker has had no idle slot.
    """
    calls = [call for call in ledger.calls.values() if call.runs]
    for waiter, other in permutations([] if ledger.faults else calls, 2):
        started_at, queued_at = other.runs[0].started_at, waiter.waiting_since + _ENQUEUE_TIME
        is_overtaken = queued_at < started_at < waiter.runs[0].started_at
        is_same_mutex = waiter.limits == other.limits and 1 in waiter.limits.values()
        if waiter.lacked_slot or not (is_overtaken and is_same_mutex and waiter.task is other.task):
            continue
        members = [c for c in ledger.calls.values() if waiter.group and c.group == waiter.group]
        earlier = [call for call in members if call is not waiter and call.sent_at < queued_at]
        left_at = max([c.runs[0].started_at if c.runs else math.inf for c in earlier], default=0)
        turn_at = queued_at if other in members else max(queued_at, left_at + _ENQUEUE_TIME)
        is_later = waiter.rank == other.rank and other.sent_at > turn_at
        if (is_later or waiter.rank > other.rank) and not waiter.options.supersedes:
            raise Violation("overtaking", f"{other} overtook {waiter}", waiter, other)
