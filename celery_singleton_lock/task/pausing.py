"""A body that pauses its own key and then retries keeps its queue position."""

import weakref
from typing import Any

from celery import Task

from ..lease.lease import Lease
from ..lease.ownership import list_running_blocks
from .header import get_seconds_until

# The longest pause, in seconds, that the body of each lease has set on one of its keys.
_pause_durations: weakref.WeakKeyDictionary[Lease, float] = weakref.WeakKeyDictionary()


def _list_message_leases() -> list[Lease]:
    leases = (lease for block in list_running_blocks() for lease in block.leases)
    return [lease for lease in leases if lease.request.delivery_id]


def record_pause(key: str, duration: float) -> None:
    for lease in _list_message_leases():
        if key in lease.request.keys:
            _pause_durations[lease] = max(duration, _pause_durations.get(lease, 0))


def keep_retry_position(task: Task, options: dict[str, Any]) -> str | None:
    """Return the ticket for the retry that is sent with `options`, if its body paused its key.

    A countdown that the pause covers is removed from `options`. With it, the retry would arrive
    just after the first waiter had started.
    """
    for lease in _list_message_leases() if _pause_durations else ():
        if lease in _pause_durations and lease.request.id == str(options.get("task_id")):
            delay = get_seconds_until(options.get("countdown") or options.get("eta") or 0, task.app)
            if delay <= _pause_durations[lease]:
                options.update(countdown=None, eta=None)
            # A fencing token is below the ticket of each call that waited for its holder.
            return lease.request.ticket or str(lease.fencing_token)
    return None
