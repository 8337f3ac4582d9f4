"""The reason why a call is not running, from the admission check in lua/explain.lua."""

from dataclasses import dataclass
from typing import Any

from .messages import Reason, read_denial
from .status import Holder, Waiter, read_holder, read_waiter
from .store import Store


@dataclass(frozen=True, slots=True)
class CallStatus:
    """`reason` is "running", "cancelled", "countdown", "in_broker", "runnable" or a denial's."""

    task_name: str | None
    task_id: str | None
    reason: str
    key: str | None = None  # that the call holds, or that blocks the call
    position: int | None = None  # from 1, in the wait queue of `key` if it has one
    seconds_left: float | None = None  # for which `reason` applies at least, if that is known
    holder: Holder | None = None
    waiter: Waiter | None = None  # the call's own record
    first_waiter: Waiter | None = None  # of `key`, if that is another call


def explain_key(store: Store, key: str) -> list[CallStatus]:
    """Return the status of the first 20 waiters of `key`."""
    reply = store.call_script("explain", {"key": key})
    return [_read_call(stored, reply["now"]) for stored in reply["calls"]]


def explain_task_id(store: Store, task_id: str) -> list[CallStatus]:
    """Return a status for each key that `task_id` holds, and each of its messages that waits."""
    calls = {
        (stored.get("key"), stored.get("waiter", {}).get("id")): _read_call(stored, page["now"])
        for page in store.scan_script("explain", {"task_id": task_id})
        for stored in page["calls"]
    }
    return list(calls.values())


def _read_call(stored: dict[str, Any], now: int) -> CallStatus:
    if "holder" in stored:
        running = read_holder(stored["holder"], now)
        return CallStatus(
            running.task_name, running.task_id, "running", stored["key"], holder=running
        )
    if tombstone := stored.get("tombstone"):
        task_name, task_id = tombstone.get("task"), tombstone["task_id"]
        return CallStatus(task_name, task_id, "cancelled", tombstone["key"])

    waiter = read_waiter(stored["waiter"], now)
    first_waiter = read_waiter(stored["first_waiter"], now) if "first_waiter" in stored else None
    denial = read_denial(stored["denial"]) if "denial" in stored else None
    call = stored["waiter"].get("call")
    seconds_left: float | None
    if waiter.due_in:
        reason, seconds_left, denial = "countdown", waiter.due_in, None
    elif denial is None:
        reason, seconds_left = "in_broker" if call and "worker" not in call else "runnable", 0
    elif denial.reason is not Reason.BUSY:
        reason, seconds_left = denial.reason.value, denial.quiet_for or denial.blocked_for
    elif denial.holder:
        reason, seconds_left = denial.reason.value, denial.holder.cooldown_left
    else:
        reason, seconds_left = denial.reason.value, first_waiter.due_in if first_waiter else 0
    return CallStatus(
        waiter.task_name,
        waiter.task_id,
        reason,
        denial.key if denial else None,
        stored.get("position"),
        seconds_left or None,
        denial.holder if denial else None,
        waiter,
        first_waiter,
    )
