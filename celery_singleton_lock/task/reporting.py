"""Reporting the start of a body to the worker, and its ending to the lease."""

import os
from collections.abc import Collection
from contextlib import suppress

from celery import Task, states
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded

from ..errors import LockUnavailable
from ..lease.interrupts import Interrupted
from ..lease.lease import Lease
from ..store.messages import AcquireRequest
from ..watchdog.protocol import Unlocked
from .dispatch import DispatchContext
from .runtime import Runtime


def report_start(runtime: Runtime, request: AcquireRequest) -> None:
    """Report that the body of `request` starts. The main process then acknowledges its message."""
    if not request.delivery_id:
        return
    if runtime.on_body_start:
        runtime.on_body_start(request.delivery_id)
    elif not request.keys:  # with keys, the watchdog reports the start when it receives the lease
        with suppress(LockUnavailable):
            runtime.manager.get_watchdog(request.spec.ttl).send(Unlocked(request.delivery_id))


def store_started(task: Task, worker: str, task_id: str | None) -> None:
    """Store STARTED for `task_id`, for track_started.

    Celery would store it before the lock is acquired, and overwrite a duplicate's result.
    """
    metadata = {"pid": os.getpid(), "hostname": worker}
    task.backend.store_result(task_id, metadata, states.STARTED, request=task.request)


def has_state(
    task: Task, task_id: str | None, expected: Collection[str] = states.READY_STATES
) -> bool:
    """Return True if the result backend has one of the `expected` states for `task_id`."""
    try:
        return bool(task.backend.persistent and task.backend.get_state(task_id) in expected)
    except Exception:  # there is no result backend, or it is unavailable
        return False


def record_ending(
    lease: Lease | None, error: BaseException | None, dispatch: DispatchContext | None
) -> None:
    """Record on `lease`, for its release, how the body ended. `error` is None on success."""
    if lease is None or lease.ending == "unstarted":
        return
    if error is None:
        lease.ending = "finished"
        return
    if isinstance(error, Exception) and not _may_be_resent(error, dispatch):
        lease.ending = "finished"
    if isinstance(error, SystemExit) and not isinstance(error, Interrupted):
        lease.exiting = dispatch is not None
    # With autoretry_for, the time limit is the cause of a Retry.
    original: BaseException = getattr(error, "exc", error)
    is_soft_limit = isinstance(original, SoftTimeLimitExceeded)
    # On a green pool, a hard time limit or a terminate is an exception too.
    is_killed = lease.target.is_greenlet and not isinstance(error, Exception | SystemExit)
    if is_soft_limit or is_killed:
        lease.external_stop_cause = "time limit"
        lease.target.record_stop(error, original if is_soft_limit else error)


def _may_be_resent(error: Exception, dispatch: DispatchContext | None) -> bool:
    """Return True if `error` may resend the message with the same id and retry count.

    Such a message is not a duplicate.
    """
    retry = error.sig if isinstance(error, Retry) else None
    uncounted = retry and retry.options.get("retries") == (dispatch and dispatch.retries)
    return bool(uncounted) or isinstance(error, Reject | Ignore)
