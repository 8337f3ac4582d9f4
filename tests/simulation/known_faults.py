"""Faults of the product that are not fixed yet. Each is a violation, not an exemption.

A run reports them apart from other violations, so that they do not hide a new one. Delete its
branch here with the fix of its fault.
"""

import math

DEAD_ORDERED_CALL = "dead ordered call"

_RECORDING_TIME = 0.1  # seconds for the main process to write an execution record


def is_run_unrecorded(call):
    """Return True if the previous run of `call` could not get an execution record in time.

    Unless a duplicate is known by the release, only the main process writes that record. It
    cannot while it reconnects, stalls or is cut off from Redis, or once it is killed.
    """
    previous, current = call.runs[-2:]
    worker = previous.request.worker
    times = previous.request.finished_at, worker.loss_detected_at, worker.main_process.stalled_until
    is_too_recent = max(times) > current.started_at - _RECORDING_TIME
    has_lost_packets = worker.link.last_loss_at > previous.ended_at
    was_prevented = is_too_recent or has_lost_packets or worker.was_killed
    return previous.ending == "returned" and was_prevented


def classify_repeated_run(call):
    """Return the name of the known fault that has made `call` run again, or None."""
    return "unrecorded run" if is_run_unrecorded(call) else None


def classify_outcome(call):
    """Return the name of the known fault that has failed `call` without a run, or None."""
    if call.runs or call.reason != "LockLost":
        return None
    # The scheduler drops an expired call that has no record in the store. The pool fails it.
    if call.options.ordered and call.expires_in < math.inf and call.delivery_count > 1:
        return "expired call fails"
    return None


def classify_idle_key(ledger, lock_server, waiters):
    """Return the name of the known fault that keeps a key of `waiters` idle, or None."""
    # Under lock_on_lost="retry", an ordered call that died with its worker keeps its position for
    # lock_missing_after, although its message was acknowledged.
    for call in ledger.calls.values():
        request = call.runs[-1].request if call.runs else None
        is_dead = request and request.worker.was_killed and request.acknowledged
        if is_dead and call.options.ordered and call.options.on_lost == "retry":
            return DEAD_ORDERED_CALL
    return classify_waiters(lock_server, waiters)


def classify_waiters(lock_server, waiters):
    """Return the name of the known fault for which one of `waiters` is not notified, or None."""
    # A message has one record. The delivery that lost it to a duplicate is not notified when that
    # one leaves, so it waits for its retry delay.
    records = lock_server.read_records()
    for request in waiters:
        record = records.get(f"w:{request.lock_message_id}", "")
        if request.call.delivery_count > 1 and f'"{request.lock_delivery_id}"' not in record:
            return "displaced waiter"
    return None
