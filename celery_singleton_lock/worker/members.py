"""Reporting to the store which workflow members a worker has, and when each has ended.

A member ends here and not in the pool, because this process may still send its error callbacks.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from celery.utils.imports import symbol_by_name
from celery.worker import state as worker_state
from celery.worker.request import Request

from ..celery_compat.consumers import create_strategy
from ..celery_compat.requests import call_before_success, remove_header, replace_tracer
from ..store.messages import MemberEvent, MemberUpdate
from ..task import workflow
from ..task.base import LockedTask
from ..task.header import read_header
from ..task.member import MemberDelivery, trace_member
from ..task.policy import build_member_policy
from ..task.workflow import MemberHeader, Membership
from .request import build_locked_request_class
from .revoked import count_revocations, get_stamps, is_revoked
from .routes import MARKER_TASK
from .service import LockService

_NO_HEADER = MemberHeader("", ())


class Members:
    def __init__(self, consumer: Any, get_service: Callable[[], LockService]) -> None:
        self.get_service = get_service
        self.requests: WeakSet[MemberRequest] = WeakSet()
        self._consumer = consumer
        self._timer_entry: Any = None

    def extend_strategy(self, task: Any, strategy: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `strategy` to give members and roots their own request class.

        Any other message of `task` costs one header lookup.
        """
        policy = getattr(task, "_lock_policy", None)
        is_root = bool(policy and policy.options.scope == "workflow")
        member_strategy = None

        def handle(message: Any, *args: Any) -> Any:
            nonlocal member_strategy
            if task.name == MARKER_TASK and (marker := read_header(message.headers)).route_id:
                self.get_service().routes.record_fetch(marker.route_id, marker.sent_at)
            if not (is_root or workflow.HEADER in message.headers):
                return strategy(message, *args)
            if member_strategy is None:
                request_class = self._build_request_class(task, is_root=is_root)
                member_strategy = create_strategy(self._consumer, task, request_class)
            self._timer_entry = self._timer_entry or self._consumer.timer.call_repeatedly(
                0.5, self._end_revoked_members
            )
            return member_strategy(message, *args)

        return handle

    def _build_request_class(self, task: Any, *, is_root: bool) -> type:
        base = symbol_by_name(task.Request)
        # The poller takes no lease. Any other member must be able to wait during an outage.
        is_plain_member = not isinstance(task, LockedTask) and task.name != workflow.POLLER
        if is_plain_member:
            base = build_locked_request_class(base, self.get_service(), build_member_policy(task))
        attributes = {"members": self, "is_root": is_root, "is_plain_member": is_plain_member}
        return type(base.__name__, (MemberRequest, base), attributes)

    def _end_revoked_members(self) -> None:
        """End the revoked members that are not due. Celery would check each only at its eta."""
        for request in list(self.requests) if count_revocations() else ():
            is_undue = request.eta and request not in worker_state.reserved_requests
            if (
                is_undue
                and is_revoked(request.id, get_stamps(request))
                and not getattr(request, "lock_delivery_id", None)
            ):
                request.revoked()

    def requeue_unstarted(self) -> None:
        """Report the unstarted members as returned: closing the connection requeues them."""
        if self._timer_entry:
            self._timer_entry.cancel()
        self._timer_entry = None
        for request in list(self.requests):
            if not (request.time_start or getattr(request, "lock_delivery_id", None)):
                request.update_membership("returned")


class MemberRequest(Request):
    members: Members
    is_root: bool
    is_plain_member: bool
    _next_workflow: str | None = None
    _is_requeued = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        call_before_success(cls, MemberRequest._before_member_success)
        replace_tracer(cls, MemberRequest._choose_member_tracer)

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.member_header = workflow.read_member_header(message.headers) or _NO_HEADER
        remove_header(self, workflow.HEADER)
        if self.is_plain_member and self.member_header.member:
            # An error callback, for one, may be sent twice with one task id, and runs twice.
            self.lock_message_id = self.member_header.member
        self.members.requests.add(self)
        self.update_membership("fetched")
        for route_id in self.member_header.route_ids:
            routes = self.members.get_service().routes
            routes.record_fetch(route_id, self.member_header.sent_at)

    def _choose_member_tracer(self, _default: object) -> tuple[Any, ...]:
        self._next_workflow = os.urandom(8).hex() if self.is_root else None
        return trace_member, MemberDelivery(self.member_header, self._next_workflow)

    def update_membership(self, event: MemberEvent) -> None:
        subscriber, header = self.members.get_service().subscriber, self.member_header
        label, polls = workflow.format_label(self.type, self.id), self.type == workflow.POLLER
        # The store cannot distinguish two deliveries in one worker.
        has_other_delivery = event == "discarded" and any(
            other is not self and other.member_header == header
            for other in list(self.members.requests)
        )
        for owner in () if has_other_delivery else header.workflows:
            subscriber.update(
                MemberUpdate(owner.id, header.member, event, label, subscriber.name, 0, polls)
            )
        if event != "fetched":
            self.members.requests.discard(self)
            self._end_as_root()

    def _end_as_root(self) -> None:
        """End the root member of any workflow that this message started. A rerun starts another."""
        started, self._next_workflow = self._next_workflow, None
        if started:
            self.members.get_service().subscriber.update(
                MemberUpdate(started, workflow.ROOT, "ended")
            )

    @contextmanager
    def enter_workflows(self) -> Iterator[None]:
        """Error callbacks that are sent in this block are members too."""
        workflows, root = self.member_header.workflows, getattr(self, "lock_acquire_request", None)
        if self._next_workflow and root and root.keys:
            workflows += (workflow.build_workflow(root, self._next_workflow),)
        queue_update = self.members.get_service().subscriber.update
        with workflow.use_membership(Membership(self.app, workflows, queue_update=queue_update)):
            yield

    def _before_member_success(self, outcome: Any) -> None:
        if not (isinstance(outcome, tuple) and outcome[0]):  # a failure goes on to on_failure
            self.update_membership("ended")

    def reject(self, requeue: bool = False) -> None:
        self._is_requeued = self._is_requeued or (requeue and not self.acknowledged)
        super().reject(requeue=requeue)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        try:
            with self.enter_workflows():
                super().on_failure(exc_info, *args, **kwargs)
        finally:
            if getattr(self, "lock_was_deferred", False):
                self._end_as_root()
            else:
                will_be_redelivered = self._is_requeued or not self.acknowledged
                self.update_membership("returned" if will_be_redelivered else "ended")

    def on_timeout(self, soft: bool, timeout: float) -> None:
        with self.enter_workflows():
            super().on_timeout(soft, timeout)
        if not soft:
            self.update_membership("returned" if self._is_requeued else "ended")

    def revoked(self) -> bool:
        with self.enter_workflows():
            revoked = bool(super().revoked())
        if revoked:
            self.update_membership("ended")
        return revoked
