"""Signals and log lines about one acquire request, and the description of a denial."""

import logging
from typing import Any

from celery import Task
from celery.utils.dispatch import Signal

from .. import signals
from ..errors import LockBusy, LockError, LockUnavailable
from ..lease.lease import Lease
from ..store import clock
from ..store.messages import AcquireRequest, Denied, Reason
from ..store.status import Holder, printable
from .monitoring import annotate_span, has_spans

logger = logging.getLogger("celery_singleton_lock")

# Waits and skips are routine, so they are not errors.
_LOG_LINES = {
    signals.lock_busy: (logging.INFO, "%s found its lock busy: %s"),
    signals.lock_skipped: (logging.INFO, "%s is skipped: %s"),
    signals.lock_lost: (logging.WARNING, "%s has ended. %s"),
}


def describe_denial(denial: Denied) -> str:
    match denial.reason:
        case Reason.UNAVAILABLE:
            return denial.error
        case Reason.QUIET:
            return (
                "Redis is new, or has restarted or lost data. It grants no lock for up to "
                f"{denial.quiet_for:.1f} s, while running tasks reclaim theirs."
            )
        case Reason.DIED:
            return "Its worker died while it ran. Without acks_late, it is not run again."
        case Reason.MISSED:
            return (
                "Its message was missing for lock_missing_after, and a later call has started on "
                "its key. Or the call has already ended."
            )
        case Reason.SUPERSEDED:
            return printable(f"it is superseded by {denial.other or 'a newer call'}")
        case Reason.CANCELLED:
            return f"the waiters of key {denial.key!r} were cancelled"
        case Reason.COALESCED:
            return printable(f"this periodic call is coalesced into {denial.other}")
        case Reason.PAUSED if denial.blocked_for is None:
            return f"key {denial.key!r} is paused until it is resumed"
        case Reason.PAUSED:
            return f"key {denial.key!r} is paused for another {denial.blocked_for:.1f} s"
        case Reason.RATE_LIMITED if denial.rate:
            return (
                f"key {denial.key!r} has reached its rate of {denial.rate[0]} in "
                f"{denial.rate[1]:.10g} s, for at least another {denial.blocked_for:.1f} s"
            )
    if denial.reason is Reason.FULL and not denial.holder:
        return f"key {denial.key!r} is not available, and its wait queue is full"
    description = f"key {denial.key!r} is {denial.holder or 'reserved for an earlier call'}"
    return (
        f"{description}, and its wait queue is full"
        if denial.reason is Reason.FULL
        else description
    )


def build_denial_error(denial: Denied) -> LockError:
    if denial.is_outage:
        return LockUnavailable(describe_denial(denial))
    return LockBusy(describe_denial(denial) + format_waiter_count(denial))


def format_waiter_count(denial: Denied) -> str:
    return f" ({denial.waiter_count} waiting)" if denial.waiter_count else ""


class LockEvents:
    def __init__(
        self, request: AcquireRequest, task: Task | None = None, waited: float = 0
    ) -> None:
        self._request = request
        self._task = task
        self._requested_at = self._acquired_at = clock.now() - waited

    def on_acquired(self) -> None:
        self._acquired_at = clock.now()
        if signals.lock_acquired.receivers:
            self._send(signals.lock_acquired, waited=self._acquired_at - self._requested_at)

    def on_released(self, lease: Lease) -> None:
        if lease.target.cause or signals.lock_released.receivers:
            times = {
                "waited": self._acquired_at - self._requested_at,
                "held": clock.now() - self._acquired_at,
            }
            if lease.target.cause and lease.target.cause != "preempted":
                self._send(signals.lock_lost, str(lease.build_loss_error()), **times)
            self._send(signals.lock_released, "", **times)

    def annotate(self, outcome: str) -> None:
        """Record `outcome` on the span of the task's own message."""
        if has_spans():
            started = self._acquired_at if self._acquired_at > self._requested_at else clock.now()
            annotate_span(self._request.keys, started - self._requested_at, outcome)

    def on_denied(self, denial: Denied) -> BaseException:
        self.busy(denial)
        return build_denial_error(denial)

    def busy(self, denial: Denied) -> None:
        if not denial.is_outage:
            waited = clock.now() - self._requested_at
            self._send(
                signals.lock_busy, describe_denial(denial), holder=denial.holder, waited=waited
            )

    def skipped(self, reason: str, holder: Holder | None = None) -> None:
        self._send(
            signals.lock_skipped, reason, holder=holder, waited=clock.now() - self._requested_at
        )

    def _send(self, signal: Signal, reason: str = "", **details: Any) -> None:
        keys, name, task_id = self._request.keys, self._request.spec.task, self._request.id
        if signal in _LOG_LINES:
            level, template = _LOG_LINES[signal]
            label = f"Task {name}[{task_id or ''}]" if name else "Locks.hold"
            logger.log(level, template, printable(label), reason)
        if signal.receivers:
            event = signals.LockEvent(
                keys=keys, task_name=name, task_id=task_id, reason=reason, **details
            )
            signal.send(sender=self._task, event=event)
