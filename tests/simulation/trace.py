"""Formats a short trace of a failed run."""

import traceback

from celery_singleton_lock.worker.scheduler import commands, events

from .invariants import Violation
from .kernel import START_TIME

_OMITTED = commands.StoreHistory, commands.UpdateWaiter, commands.AnnounceBusy
_OMITTED += commands.AnnounceSkip, commands.CancelReservation, commands.RemoveWaiter
_OMITTED += events.HistoryRequested, events.PoolAccepted, events.RetryStored


def format_trace(simulation, call_ids=()):
    """Return the lines about `call_ids` and about no call, or all lines if it is empty."""
    lines, delivery_calls = [], {}
    for time, source, record in simulation.kernel.trace:
        if not isinstance(record, str):
            parts = [
                _describe(part, delivery_calls) for part in record if type(part) not in _OMITTED
            ]
            record = " > ".join(part for part in parts if _is_relevant(part, call_ids))
        if record not in ("", "TimerTicked") and _is_relevant(record, call_ids):
            lines.append(f"{time:8.3f} {source:8} {record}")
    return lines


def format_failure(simulation, error, line_count=40):
    """With `line_count` 0, the trace is complete, and the store's records follow it."""
    is_violation = isinstance(error, Violation)
    lines = format_trace(simulation, error.call_ids if is_violation and line_count else ())
    cause = str(error) if is_violation else "".join(traceback.format_exception(error))
    broker = "Redis" if simulation.broker.is_redis else "RabbitMQ"
    faults = ", ".join(fault.kind for _, fault in simulation.ledger.faults) or "no fault"
    time = simulation.kernel.now - START_TIME
    heading = f"Seed {simulation.seed} ({broker}; {faults}) at {time:.3f} s: {cause}"
    if not line_count:
        records = simulation.lock_server.read_records().items()
        lines += sorted(f"{field} {value}" for field, value in records)
    return "\n".join([heading, *lines[-line_count:]])


def _is_relevant(text, call_ids):
    return not call_ids or "call" not in text or any(call_id in text for call_id in call_ids)


def _describe(record, delivery_calls):
    """`delivery_calls` maps each delivery id that has been seen to its call's id."""
    words = [type(record).__name__]
    if request := getattr(record, "request", None):
        delivery_calls[request.delivery_id] = request.id
        words.append(request.id)
        words += [name for name in ("redelivered", "has_duplicate") if getattr(request, name)]
    elif withdrawal := getattr(record, "withdrawal", None):
        words.append(withdrawal.message_id)
        words += [n for n in ("has_run", "ends_call", "is_requeued") if getattr(withdrawal, n)]
    elif delivery_id := getattr(record, "delivery_id", None):
        words.append(delivery_calls.get(delivery_id, delivery_id))
    if denial := getattr(record, "denial", None):
        words.append(denial.reason.value)
    return " ".join(words)
