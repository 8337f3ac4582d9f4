"""Task states and events that the main process reports, because the pool does not."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app.task import Context
from celery.utils.dispatch import Signal
from celery.worker.request import Request

from ..celery_compat.requests import get_request_context, get_request_fields
from ..errors import LockLost, LockSkipped
from ..store.messages import Denied, LostCall
from ..store.status import printable
from ..task.events import LockEvents, build_denial_error, describe_denial
from ..task.monitoring import close_check_in
from ..task.runtime import host
from .background import JobThread
from .brokers.keeper import MessageKeeper
from .failures import Failure, read_state
from .loop import ConsumerLoop, PostEvent
from .postmortem import store_before_death
from .request import LockedRequest
from .scheduler import commands, events
from .state_writer import StateWrite, StateWriter, close_django_connections, describe_failure

logger = logging.getLogger("celery_singleton_lock")


class Reporter:
    """Writes states on a thread, because a backend may hang. All else runs on the consumer loop."""

    def __init__(
        self,
        consumer: Any,
        keeper: MessageKeeper,
        loop: ConsumerLoop,
        post: PostEvent,
        gate: AbstractContextManager[None],
    ) -> None:
        self.thread = JobThread("lock-reports", gate)
        self._consumer = consumer
        self._keeper = keeper
        self._loop = loop
        self._post = post
        self._writer = StateWriter(self.thread)
        self._unstored_failures: set[Failure] = set()  # whose messages are not redelivered
        self._has_retry_failed = False

    # The scheduler's commands

    def announce_busy(self, command: commands.AnnounceBusy) -> None:
        self._loop.call(partial(self._create_events(command).busy, command.denial))

    def announce_skip(self, command: commands.AnnounceSkip) -> None:
        reason = _explain_drop(command.denial)
        holder = command.denial.holder if command.denial else None
        self._loop.call(partial(self._create_events(command).skipped, reason, holder))

    def discard_duplicate(self, command: commands.DiscardMessage) -> None:
        def acknowledge(request: LockedRequest) -> None:
            log_format = "Task %s has run. Ignoring its duplicate delivery."
            logger.info(log_format, printable(str(request.id)))
            request.update_membership("discarded")
            request.acknowledge()

        self._keeper.take_and_forget(command.delivery_id, acknowledge)

    def revoke_task(self, command: commands.RevokeTask) -> None:
        def revoke(request: LockedRequest) -> None:
            try:
                request.revoked()
            finally:  # which does nothing if Celery has stored the state and acknowledged it
                request.reject(requeue=True)

        self._keeper.take_and_forget(command.delivery_id, revoke)

    def drop_task(self, command: commands.DropTask) -> None:
        self._keeper.take_and_forget(command.delivery_id, partial(self._store_drop, command.denial))

    def store_retry(self, command: commands.StoreRetry) -> None:
        def read_context() -> None:
            context = None
            try:
                context = self._keeper.read_context(command.delivery_id)
            finally:  # the scheduler stores no other RETRY until it has a reply
                self.thread.submit(partial(self._store_retry, command, context))

        self._loop.call(read_context)

    # The other adapters' reports

    def report_failure(
        self, request: LockedRequest, error: Exception, exception_info: ExceptionInfo
    ) -> None:
        """Store `error` for `request`, after Celery has failed to. Then send `task_failure`."""
        failure = Failure.from_request(request, error)

        def finish_failure() -> None:
            self._unstored_failures.discard(failure)
            call = {"task_id": request.id, "args": request.args, "kwargs": request.kwargs}
            cause = {"exception": error, "traceback": error.__traceback__, "einfo": exception_info}
            _send_signal(signals.task_failure, request, **call, **cause)

        self._unstored_failures.add(failure)
        self._submit_failure(request.task, failure, finish_failure, request.enter_workflows)

    def report_lost_call(self, call: LostCall) -> None:
        """Store LockLost for `call`, for callers that wait for its result."""
        cause = "its worker died" if call.started else "no worker got its message in time"
        logger.warning("Task %s is lost: %s.", printable(f"{call.task}[{call.task_id}]"), cause)
        task = self._consumer.app.tasks[call.task]
        if _stores_errors(task) or call.was_merged_into:
            failure = Failure(
                task.name, Context(id=call.task_id), LockLost(f"It is lost: {cause}.")
            )
            self._unstored_failures.add(failure)
            self._submit_failure(task, failure, partial(self._unstored_failures.discard, failure))

    def store_deaths(self, requests: Iterable[Request], reason: str) -> None:
        """Store LockLost for those of `requests` that are not redelivered after the kill."""
        error = LockLost(f"It died with its worker. {reason}")
        failures = [Failure.from_request(r, error) for r in requests if not r.task.acks_late]
        store_before_death(self._consumer.app, failures, list(self._unstored_failures))

    def store_remaining_failures(self) -> None:
        """Have another process store the failures that a shutdown would otherwise discard."""
        if self._unstored_failures and host.is_worker:
            store_before_death(self._consumer.app, [], list(self._unstored_failures))

    def _submit_failure(
        self,
        task: Task,
        failure: Failure,
        on_end: Callable[[], None],
        enter_workflows: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        def store(backend: Any) -> None:
            with enter_workflows():
                failure.store(backend)

        subject = failure.state, task.name, failure.context.id
        self._writer.submit(StateWrite(*subject, lambda: task.backend, store, on_end))

    def _create_events(self, command: commands.AnnounceBusy | commands.AnnounceSkip) -> LockEvents:
        task = self._consumer.app.tasks[command.request.spec.task]
        return LockEvents(command.request, task, command.waited)

    def _store_drop(self, denial: Denied | None, request: LockedRequest) -> None:
        """Store REVOKED, the one state with which get(), chains and chords all end at once."""
        reason = _explain_drop(denial)

        def finish_drop() -> None:
            with suppress(Exception):
                close_check_in(get_request_fields(request))
            # Flower searches the field `result`.
            self._send_event(request.task, "task-skipped", request.id, result=reason)
            if denial is None:
                fields = {"terminated": False, "signum": None, "expired": True}
                _send_signal(
                    signals.task_revoked, request, request=get_request_context(request), **fields
                )
            request.update_membership("ended")
            request.acknowledge()

        error = LockSkipped(reason)
        failure = Failure.from_request(request, error, state=states.REVOKED, is_delayed=False)
        self._submit_failure(request.task, failure, finish_drop, request.enter_workflows)

    def _store_retry(self, command: commands.StoreRetry, context: Context | None) -> None:
        task, error = (
            self._consumer.app.tasks[command.task_name],
            build_denial_error(command.denial),
        )
        try:
            if context and _stores_errors(task, vars(context).get("ignore_result")):
                _store_retry_unless_ended(task.backend, context, error)
            self._has_retry_failed = False
        except Exception as write_error:
            close_django_connections()
            if context and not self._has_retry_failed:
                description = describe_failure(states.RETRY, task.name, context.id, write_error)
                logger.warning("%s. Retrying in 1 s.", description)
            self._has_retry_failed = True
        if context and command.sends_event:
            self._send_event(
                task, "task-retried", context.id, exception=repr(error), traceback=None
            )
        self._post(events.RetryStored(is_stored=not self._has_retry_failed))

    def _send_event(self, task: Task, kind: str, task_id: str, **fields: Any) -> None:
        dispatcher = self._consumer.event_dispatcher
        if dispatcher and dispatcher.enabled and task.send_events:
            self._loop.call(partial(dispatcher.send, kind, uuid=task_id, **fields))


def _store_retry_unless_ended(backend: Any, context: Context, error: Exception) -> None:
    """Store RETRY, unless another delivery has ended the task since its denial."""
    if read_state(backend, context.id)[0] not in states.READY_STATES:
        backend.mark_as_retry(context.id, error, request=context)


def _explain_drop(denial: Denied | None) -> str:
    return describe_denial(denial) if denial else "it expired while it waited for its lock"


def _send_signal(signal: Signal, celery_request: LockedRequest, /, **fields: Any) -> None:
    with celery_request.enter_workflows():
        signal.send(sender=celery_request.task, **fields)
    close_django_connections()  # that its receivers have opened


def _stores_errors(task: Task, call_ignores_result: bool | None = None) -> bool:
    ignores = task.ignore_result if call_ignores_result is None else call_ignores_result
    return bool(task.store_errors_even_if_ignored or not ignores)
