"""Running a member of a workflow: any task, under a lease on the workflow's keys."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from celery import Task

from ..celery_compat.tasks import get_traced_task, rebuild_tracer, trace_task
from ..errors import LockLost
from ..lease.acquiring import WaitPolicy
from ..lease.block import Block
from ..lease.lease import Lease
from ..store.messages import AcquireRequest, Denied, LockSpec, MemberUpdate, Reason
from ..store.records import Record, replace
from .base import LockedTask
from .decision import Action, DenialContext, decide_action
from .dispatch import Deferred, DispatchContext, peek_dispatch_context, take_dispatch_context
from .events import build_denial_error, describe_denial
from .reporting import record_ending, report_start, store_started
from .runtime import get_runtime, host
from .shutdown import sigterm_shield
from .workflow import (
    POLLER,
    MemberHeader,
    Membership,
    Workflow,
    select_workflows,
    use_membership,
)


class MemberDelivery(Record, frozen=True):
    header: MemberHeader
    next_workflow: str | None  # if its task starts workflows


_pending: ContextVar[list[tuple[Task, MemberHeader, Membership]] | None] = ContextVar(
    "pending_member", default=None
)
_wrap_lock = threading.Lock()


def trace_member(member_delivery: MemberDelivery, name: str, *args: Any) -> Any:
    """Wrap Celery's tracer for the task `name`, including its sending of callbacks and chain."""
    task = get_traced_task(name)
    membership = Membership(
        task.app, member_delivery.header.workflows, member_delivery.next_workflow
    )
    takes_leases = name != POLLER and bool(membership.workflows or not isinstance(task, LockedTask))
    if takes_leases and "_runs_members" not in vars(type(task)):
        with _wrap_lock:
            if "_runs_members" not in vars(type(task)):
                _wrap_call(task)
    pending = [(task, member_delivery.header, membership)] if takes_leases else None
    with _pending.set(pending), use_membership(membership):
        return trace_task(task, name, *args)


def _wrap_call(task: Task) -> None:
    """Wrap the `__call__` of `task` in member leases. Tasks that are never members skip this."""
    call = type(task).__call__
    tracks_started, task.track_started = task.track_started, False  # see store_started()

    def start(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        if tracks_started and not (request.called_directly or request.is_eager):
            own = vars(request).get("ignore_result")
            if not (self.ignore_result if own is None else own):
                store_started(self, request.hostname, request.id)
        return call(self, *args, **kwargs)

    def __call__(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        pending = _pending.get()
        if not (pending and pending[0][0] is self):
            return start(self, *args, **kwargs)
        _, header, membership = pending.pop()
        _leave_earlier_workflows(self, header, membership, args, kwargs)
        body = partial(start, self, *args, **kwargs)
        # The innermost lease represents the message, unless the task takes its own lock.
        is_innermost = not isinstance(self, LockedTask)
        dispatch = take_dispatch_context(self) if is_innermost else peek_dispatch_context(self)
        for workflow in membership.workflows:
            member = _Member(self, workflow, header, dispatch, is_innermost=is_innermost)
            body, is_innermost = partial(member.run, body), False
        if is_innermost and dispatch:  # its header could not be read
            report_start(get_runtime(self.app), dispatch.request)
        return body()

    __call__.own = getattr(call, "own", None)  # type: ignore[attr-defined]
    type(task).__call__ = __call__
    rebuild_tracer(task)
    type(task)._runs_members = True  # last, or another thread's member could run with no lease


def _leave_earlier_workflows(
    task: Task, header: MemberHeader, membership: Membership, args: Any, kwargs: Any
) -> None:
    """Leave each workflow whose successor this call starts. The sender could not detect that."""
    membership.workflows = select_workflows(header.workflows, task, task.request.id, args, kwargs)
    for workflow in set(header.workflows) - set(membership.workflows):
        update = MemberUpdate(workflow.id, header.member, "ended")
        get_runtime(task.app).manager.subscriber.update(update)


@lru_cache
def _build_spec(workflow: Workflow, task: Task, worker: str) -> LockSpec:
    return LockSpec(
        ttl=workflow.ttl,
        limit=1,
        worker=worker,
        task=task.name,
        missing_after=workflow.missing_after,
        acks_late=bool(task.acks_late),
        at_most_once=not task.acks_late,
        outside_worker=not host.is_worker,
    )


class _Member:
    """One call under a lease on one workflow's keys. The lease sends no signals."""

    def __init__(
        self,
        task: Task,
        workflow: Workflow,
        header: MemberHeader,
        dispatch: DispatchContext | None,
        *,
        is_innermost: bool,
    ) -> None:
        self._runtime = get_runtime(task.app)
        self._dispatch = dispatch
        self._denial_context = dispatch.denial_context if dispatch else DenialContext(drops=False)
        spec = _build_spec(workflow, task, host.name)
        request = AcquireRequest(spec, (), id=str(task.request.id))
        if dispatch and is_innermost:
            request = replace(dispatch.request, spec=spec, waits=False)
            if self._denial_context.broadcast:  # each worker runs it
                request = replace(request, message_id=None)
            if spec.at_most_once:  # only the deaths of locked tasks are reported
                request = replace(request, subscriber=None)
        elif dispatch and not self._denial_context.broadcast:
            request = replace(request, message=dispatch.request)
        self._request = replace(
            request,
            keys=workflow.keys,
            limits=workflow.limits,
            workflow=workflow.id,
            member=header.member,
            member_sent_at=header.sent_at,
        )

    def run(self, body: Callable[[], Any]) -> Any:
        with sigterm_shield, self._create_block(), self:
            result = body()
            if not inspect.iscoroutine(result):
                return result
            if self._lock.lease:
                self._lock.lease.ending = "unstarted"
        return self._await(result)

    async def _await(self, coroutine: Any) -> Any:
        try:
            async with self._create_block():
                with self:
                    return await coroutine
        finally:
            coroutine.close()

    def _create_block(self) -> Block:
        wait_policy = WaitPolicy(
            waits_through_quiet=self._denial_context.broadcast or not self._dispatch
        )
        manager, frame = self._runtime.manager, sys._getframe(1)
        self._lock = Block(manager, self._request, wait_policy, self, frame)
        return self._lock

    def __enter__(self) -> None:
        report_start(self._runtime, self._request)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        record_ending(self._lock.lease, error, self._dispatch)

    # The observer methods of Block.

    def on_acquired(self) -> None:
        pass

    def on_released(self, lease: Lease) -> None:
        pass

    def on_denied(self, denial: Denied) -> BaseException:
        action = decide_action(denial.reason, self._denial_context)
        if action is not Action.FAIL:
            return Deferred(None, denial, action)
        if denial.reason is Reason.MISSED:
            return LockLost(f"Its workflow has lost its lock on {denial.key!r}, so it did not run.")
        return build_denial_error(denial) if denial.is_outage else LockLost(describe_denial(denial))
