"""The worker's Request class for a locked task's message."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded, WorkerLostError
from celery.worker.request import Request
from kombu import Message

from ..celery_compat.requests import (
    RecallableJob,
    call_before_success,
    clear_eta,
    get_request_fields,
    remove_header,
    replace_tracer,
)
from ..celery_compat.tasks import is_replacement
from ..celery_compat.tracing import UnstoredError, build_exception_info
from ..errors import LockBusy, LockConfigError, LockLost, LockUnavailable
from ..store import clock
from ..store.history import Outcome
from ..store.messages import AcquireRequest, Denied, MemberEvent, Reason
from ..task import shutdown
from ..task.decision import Action
from ..task.dispatch import PROPERTY, Deferred
from ..task.early_acquire import acquire_and_trace
from ..task.header import BEAT_HEADER, HEADER, build_message_id, read_header
from ..task.policy import Policy
from ..task.runtime import get_runtime
from ..watchdog.protocol import INVOLUNTARY_CAUSES

_OUTCOMES: list[tuple[type, Outcome]] = [
    (Retry, "retry"),
    (Ignore, "ignored"),
    (Reject, "ignored"),
    (LockLost, "lost"),
]


class RequestListener(Protocol):
    """The receiver of a LockedRequest's events. Any thread may call it."""

    def on_call_fetched(self, request: LockedRequest) -> None:
        """`request` is the message of a registered call, and may not be due yet."""

    def on_accepted(self, request: LockedRequest) -> None: ...

    def on_deferred(self, request: LockedRequest, deferred: Deferred) -> None: ...

    def on_finished(
        self, request: LockedRequest, outcome: Outcome, *, withdraws: bool, has_run: bool
    ) -> None: ...

    def settle_message(self, message: Message, call: Callable[[], None]) -> None:
        """Run `call`, which acknowledges or rejects `message`."""

    def report_failure(
        self, request: LockedRequest, error: Exception, exception_info: ExceptionInfo
    ) -> None:
        """Store `error`, which the result backend has not accepted."""


class LockedRequest(Request):
    """Defers the acknowledgement and task-started until the lock is acquired.

    Celery sends both as soon as the pool accepts a task.
    """

    lock_listener: RequestListener
    task_policy: Policy
    expires: Any
    is_plain_member = False  # a member of a workflow that has no lock of its own
    lock_delivery_id = ""  # once it is due, and the scheduler has it
    lock_acquire_request: AcquireRequest | None = None  # of its last dispatch
    lock_job: RecallableJob | None = None  # of its last dispatch, on threads or greenlets
    lock_is_in_pool = False  # or in the queue for a slot
    lock_was_deferred = False  # by its last dispatch
    lock_is_applied = False  # Celery has passed it from its own queue to the pool
    lock_is_written = False  # to a pool process, when the consumer stopped
    _defers_ack = _defers_event = _has_started = _was_cancelled = _was_requeued = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        call_before_success(cls, LockedRequest._before_success)
        replace_tracer(cls, LockedRequest._choose_tracer)

    def __init__(self, message: Message, **kwargs: Any) -> None:
        settle = partial(self.lock_listener.settle_message, message)
        kwargs["on_ack"] = lambda *_: settle(message.ack)
        kwargs["on_reject"] = lambda _log, _errors, requeue: settle(
            partial(message.reject, requeue)
        )
        super().__init__(message, **kwargs)
        self.lock_fetched_at = clock.now()  # a broker's timeout includes the wait for an eta
        self.lock_header = header = read_header(message.headers)
        fields = get_request_fields(self)
        remove_header(self, HEADER)
        self.lock_message_id = build_message_id(
            fields, is_registered=self.task_policy.options.is_registered
        )
        self.lock_is_periodic = bool(fields.get(BEAT_HEADER)) and not fields.get("retries")
        if header.sender_ticket and not kwargs.get("is_unpacked"):
            self.lock_listener.on_call_fetched(self)
        if header.delay:
            clear_eta(self)
        self.lock_expires = self.expires
        if header.since or header.delay or self.delivery_info["redelivered"]:
            self.expires = None  # it ends as a drop; Celery would leave its chain PENDING

    def _choose_tracer(self, default: object) -> tuple[object, ...]:
        context = get_request_fields(self)["properties"].get(PROPERTY)
        has_keys = context and context.request.keys and not context.skips
        is_early = has_keys and self.task_policy.acquires_before_hooks
        return (acquire_and_trace, default) if is_early else (default,)

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        self.lock_listener.on_accepted(self)
        self._defers_ack, self._defers_event = not self.task.acks_late, True
        try:
            super().on_accepted(*args, **kwargs)
        finally:
            self._defers_ack = self._defers_event = False

    def acknowledge(self) -> None:
        if self._defers_ack:
            self._defers_ack = False
        else:
            super().acknowledge()

    def send_event(self, type: str, **fields: Any) -> None:
        if not (self._defers_event and type == "task-started"):
            super().send_event(type, **fields)

    def reject(self, requeue: bool = False) -> None:
        self._was_requeued = self._was_requeued or (requeue and not self.acknowledged)
        super().reject(requeue=requeue)

    @property
    def lock_will_be_redelivered(self) -> bool:
        """True if the broker will redeliver this message."""
        return self._was_requeued or (self._was_cancelled and not self.acknowledged)

    # A member of a workflow overrides these two.

    def enter_workflows(self) -> AbstractContextManager[None]:
        return nullcontext()

    def update_membership(self, event: MemberEvent) -> None:
        pass

    def lock_report_start(self) -> None:
        if not self._has_started:
            self._has_started = True
            if not self.task.acks_late:
                super().acknowledge()
            super().send_event("task-started")

    def lock_reset_dispatch(self) -> None:
        """Reset the state of the last dispatch, so that the request can be dispatched again."""
        self.time_start = self.worker_pid = self.expires = None
        self._has_started = self.lock_is_written = self.lock_is_in_pool = False
        self.lock_is_applied = False

    def revoked(self) -> bool:
        revoked = bool(super().revoked())
        if revoked:
            self.lock_listener.on_finished(self, "revoked", withdraws=True, has_run=False)
        return revoked

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self._was_cancelled = True
        shutdown.set_draining(False)  # the pool process must not ignore this SIGTERM
        super().cancel(*args, **kwargs)

    def _before_success(self, outcome: Any) -> None:
        if not (isinstance(outcome, tuple) and outcome[0]):  # a failure goes on to on_failure
            self.lock_report_start()
            self.lock_listener.on_finished(self, "success", withdraws=False, has_run=True)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self.lock_report_start()
        try:
            super().on_timeout(soft, timeout)
        finally:
            if not soft:
                self.lock_listener.on_finished(self, "failure", withdraws=True, has_run=True)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        error = exc_info.exception
        if isinstance(error, ExceptionWithTraceback):
            error = error.exc
        is_unstored, lost = isinstance(error, UnstoredError), None
        if is_unstored:
            error = error.args[0]
        elif isinstance(error, WorkerLostError) and (lost := self._find_watchdog_kill_error()):
            error = lost
        self.lock_was_deferred = isinstance(error, Deferred)
        if isinstance(error, Deferred):
            self.lock_listener.on_deferred(self, error)
            return
        if not self._was_cancelled:  # if cancelled, an unacknowledged message is requeued
            self.lock_report_start()
        try:
            if is_unstored:
                self._report_failure_later(error)
            elif lost:
                self._report_failure(error)
            else:
                super().on_failure(exc_info, *args, **kwargs)
        finally:  # it may have failed before its acquire request. A retry keeps its position.
            self.lock_listener.on_finished(
                self,
                _classify_error(error),
                withdraws=not isinstance(error, Retry),
                has_run=not isinstance(error, LockBusy | LockUnavailable | LockConfigError),
            )

    def _report_failure(self, error: Exception) -> None:
        try:
            super().on_failure(build_exception_info(error))
        except Exception:  # the result backend is unavailable
            self._report_failure_later(error)

    def _report_failure_later(self, error: Exception) -> None:
        exception_info = build_exception_info(error)
        super().on_failure(exception_info, return_ok=True)  # does not use the result backend
        if not self.lock_will_be_redelivered:
            self.lock_listener.report_failure(self, error, exception_info)

    def _find_watchdog_kill_error(self) -> Exception | None:
        watchdog = get_runtime(self.app).watchdog
        if not (watchdog and self.time_start and self.worker_pid):
            return None
        killed = watchdog.find_kill(self.worker_pid, self.time_start)
        if killed and killed.cause == "preempted":
            return Deferred(denial=Denied(Reason.SUPERSEDED), action=Action.DROP)
        if (
            killed
            and self.task_policy.options.on_lost == "retry"
            and killed.cause in INVOLUNTARY_CAUSES
        ):
            return Deferred()
        if killed and killed.cause == "time limit":  # its body had left threads running
            return SoftTimeLimitExceeded(killed.description)
        return killed and LockLost(killed.description)


def build_locked_request_class(base: type, listener: RequestListener, policy: Policy) -> type:
    attributes = {"lock_listener": listener, "task_policy": policy}
    return type(base.__name__, (LockedRequest, base), attributes)


def _classify_error(error: BaseException) -> Outcome:
    if is_replacement(error):
        return "replaced"
    return next((name for kind, name in _OUTCOMES if isinstance(error, kind)), "failure")
