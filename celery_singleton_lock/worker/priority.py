"""Celery's `priority`, as the wait queue orders it."""

from typing import Any

from .request import LockedRequest

_MAX_PRIORITY = 255  # AMQP's


def read_priority(request: LockedRequest, consumer: Any) -> int:
    """Return the priority of `request` relative to the app's default, which `hold` also uses."""
    priority = request.delivery_info.get("priority")
    if priority is None or request.task_policy.options.ordered:
        return 0
    difference = _clamp_priority(priority) - _clamp_priority(request.app.conf.task_default_priority)
    is_reversed = difference and consumer.conninfo.transport.driver_type == "redis"
    return -difference if is_reversed else difference


def _clamp_priority(priority: Any) -> int:
    try:
        return min(max(int(priority or 0), 0), _MAX_PRIORITY)
    except TypeError, ValueError, OverflowError:
        return 0
