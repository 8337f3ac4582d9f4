"""Revocation checks. Celery itself checks only when a task is about to run."""

from typing import Any

from celery.worker import state as worker_state
from kombu.utils.functional import maybe_list

Stamps = tuple[tuple[str, Any], ...]


def get_stamps(request: Any) -> Stamps:
    stamps = request.stamps or {}
    return tuple((name, stamps.get(name)) for name in request.stamped_headers or ())


def count_revocations() -> int:
    return len(worker_state.revoked) + sum(map(len, list(worker_state.revoked_stamps.values())))


def is_revoked(task_id: str | None, stamps: Stamps) -> bool:
    """Return True if `task_id` is revoked, or any value of any of `stamps` is."""
    return task_id in worker_state.revoked or any(
        value in worker_state.revoked_stamps.get(name, ())
        for name, values in stamps
        for value in maybe_list(values) or ()
    )
