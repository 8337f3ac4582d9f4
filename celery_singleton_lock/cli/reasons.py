"""Descriptions of why a call is not running."""

import uuid
from collections.abc import Iterator, Sequence

from ..store.calls import CallStatus
from ..store.status import Waiter
from .output import DATE_FORMAT, WHILE_QUEUED, format_duration


def _format_call(call: CallStatus | Waiter) -> str:
    return f"{call.task_name}[{call.task_id or ''}]" if call.task_name else "Locks.hold"


def _describe_first_waiter(first_waiter: Waiter | None) -> str:
    if not first_waiter:
        return "is reserved for an earlier call"
    description = f"is reserved for {_format_call(first_waiter)}"
    if first_waiter.due_in:
        return f"{description}, whose countdown ends in {format_duration(first_waiter.due_in)}"
    return description + ", whose message no worker has" * (
        first_waiter.expected_within is not None
    )


def _describe_reason(call: CallStatus) -> str:
    time_left = format_duration(call.seconds_left or 0)
    match call.reason:
        case "running" if holder := call.holder:
            return f"it has key {call.key!r} on {holder.worker}, for {format_duration(holder.age)}"
        case "cancelled":
            return f"it was cancelled with the waiters of key {call.key!r}"
        case "countdown":
            return f"its countdown ends in {time_left}"
        case "in_broker":
            return "its keys are free"
        case "runnable":
            return "its keys are free, and it waits for a slot in its worker"
        case "paused":
            return f"key {call.key!r} is paused " + (
                f"for another {time_left}" if call.seconds_left else "until `locks resume`"
            )
        case "rate_limited":
            return f"the rate of key {call.key!r} allows it no start for at least {time_left}"
        case "quiet":
            return f"Redis is in a quiet period, and grants no key for up to {time_left}"
    return f"key {call.key!r} " + (
        f"is {call.holder}" if call.holder else _describe_first_waiter(call.first_waiter)
    )


def describe_call(call: CallStatus) -> str:
    line, waiter = _format_call(call), call.waiter
    if waiter:
        line += f" since {waiter.since:{DATE_FORMAT}}"
    if call.position:
        line += f", position {call.position}"
    line += f": {_describe_reason(call)}"
    if waiter and waiter.expected_within is not None and not waiter.due_in:
        return (
            f"{line}, and no worker has its message. Those behind it wait for it for "
            f"{format_duration(waiter.expected_within)}{WHILE_QUEUED}"
        )
    return line + ", and no worker has its message" * (call.reason == "in_broker") + "."


def describe_task_id(task_id: str, calls: Sequence[CallStatus]) -> Iterator[str]:
    if not calls:
        yield (
            f"The locks have no record of task id {task_id!r}. Its message may be in the broker, "
            "or in a worker that has no idle slot or awaits its countdown. Or it has ended."
        )
    for call in calls:
        state = call.reason if call.reason in ("running", "cancelled") else "waiting"
        yield f"{state.capitalize()}: {describe_call(call)}"


def is_uuid(text: str) -> bool:
    try:
        return str(uuid.UUID(text)) == text
    except ValueError:
        return False
