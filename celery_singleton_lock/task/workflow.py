"""lock_scope="workflow": each task that a workflow's task sends becomes a member."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

import msgspec
from celery import Celery, Task, signals

from ..errors import LockUnavailable
from ..lease.frames import get_current_task
from ..lease.ownership import WITHIN_WORKFLOW, list_enclosing_blocks
from ..store.messages import AcquireRequest, Batch, MemberUpdate
from ..store.records import Record, dumps, replace
from ..store.status import printable
from .header import IN_PLACE_HEADER, Timestamp, decode_header, get_seconds_until
from .inheritance import propagate_to_threads
from .routes import build_route
from .runtime import get_runtime

logger = logging.getLogger("celery_singleton_lock")

HEADER = "singleton_workflows"
ROOT = "root"  # the member that starts a workflow
POLLER = "celery.chord_unlock"


class Workflow(Record, frozen=True):
    id: str
    keys: tuple[str, ...]
    limits: tuple[int, ...]
    ttl: Annotated[float, msgspec.Meta(ge=1, le=300)]
    missing_after: Annotated[float, msgspec.Meta(ge=1, lt=1e9)]
    task_id: str  # of its root

    def __post_init__(self) -> None:
        if not 0 < len(self.keys) == len(self.limits):
            raise ValueError("each key needs a limit")


class MemberHeader(Record, frozen=True):
    """A message is in several workflows if the root of one is a member of another."""

    member: str
    workflows: tuple[Workflow, ...]
    route_ids: tuple[str, ...] = ()  # one for each workflow
    sent_at: Timestamp = 0


def read_member_header(headers: Mapping[str, Any]) -> MemberHeader | None:
    return decode_header(headers.get(HEADER), MemberHeader)


def _identify_caller() -> tuple[int, object]:
    return threading.get_ident(), get_current_task()


@dataclass
class Membership:
    """The workflows that the running task sends members of."""

    app: Celery
    workflows: tuple[Workflow, ...]
    next_workflow: str | None = None  # the id for a workflow that this task starts
    unpublished: dict[str, list[MemberUpdate]] = field(default_factory=dict)  # by task id
    has_ended: bool = False
    # For the main process, which must not block. It is the queue that reports the member's end.
    queue_update: Callable[[MemberUpdate], None] | None = None
    owner: tuple[int, object] = field(default_factory=_identify_caller)


_membership: ContextVar[Membership | None] = ContextVar("workflows", default=None)
# Like `_membership`, but inherited by the body's threads, which may only send members.
_senders: ContextVar[Membership | None] = ContextVar("workflows_of_sender", default=None)


def _get_sender_membership() -> Membership | None:
    membership = _senders.get()
    return None if membership is None or membership.has_ended else membership


@contextmanager
def use_membership(membership: Membership | None) -> Iterator[None]:
    # Not on import: a receiver would slow every publish of an app that has no workflows.
    _connect_signals()
    previous = _membership.get(), _senders.get()  # no token: a coroutine may end in another context
    _membership.set(membership)
    _senders.set(membership)
    try:
        yield
    finally:
        _membership.set(previous[0])
        _senders.set(previous[1])
        if membership:
            membership.has_ended = True
        while membership and membership.unpublished:
            for update in membership.unpublished.popitem()[1]:  # its publish has failed
                get_runtime(membership.app).manager.subscriber.update(
                    replace(update, event="ended")
                )


@contextmanager
def detached() -> Iterator[None]:
    """Tasks that are sent in this block are not members of the running task's workflow."""
    with use_membership(None):
        yield


def scope_keys_to_workflows(keys: tuple[str, ...], *, to_send: bool = False) -> tuple[str, ...]:
    """Scope each of `keys` that an enclosing workflow holds to that workflow.

    Members that lock such a key then exclude only each other.
    """
    membership = _get_sender_membership() if to_send else _membership.get()
    if membership is None:
        return keys
    workflows = membership.workflows
    if not to_send and (membership.has_ended or membership.owner != _identify_caller()):
        # A copy of the context, which can outlive the workflow unless a member's block awaits it.
        leases = (lease for block in list_enclosing_blocks() for lease in block.leases)
        held = {lease.request.workflow for lease in leases}
        workflows = tuple(workflow for workflow in workflows if workflow.id in held)
    owners = {key: workflow.id for workflow in workflows for key in workflow.keys}
    return tuple(f"{key}{WITHIN_WORKFLOW}{owners[key]}" if key in owners else key for key in keys)


def build_root_request(request: AcquireRequest) -> AcquireRequest:
    """Return `request` as the root of a new workflow.

    A retry of the root, or a call from within its workflow, is returned unchanged.
    """
    if not request.keys or any(WITHIN_WORKFLOW in key for key in request.keys):
        return request
    membership = _membership.get()
    workflow = membership.next_workflow if membership and request.delivery_id else None
    return replace(
        request, workflow=workflow or os.urandom(8).hex(), member=ROOT, ends_with_body=not workflow
    )


def build_workflow(root: AcquireRequest, workflow_id: str) -> Workflow:
    limits, spec = tuple(map(root.get_limit, root.keys)), root.spec
    return Workflow(workflow_id, root.keys, limits, spec.ttl, spec.missing_after, str(root.id))


def join_as_root(app: Celery, root: AcquireRequest) -> ExitStack:
    """Make the tasks that are sent from now on members of the workflow of `root`.

    In a direct call, that lasts until the returned stack is closed.
    """
    membership, stack = _get_sender_membership(), ExitStack()
    workflows = (
        *(membership.workflows if membership else ()),
        build_workflow(root, str(root.workflow)),
    )
    if membership and not root.ends_with_body:
        membership.workflows = workflows
    else:
        stack.enter_context(use_membership(Membership(app, workflows)))
    return stack


def select_workflows(
    workflows: tuple[Workflow, ...], task: Task | None, task_id: object, args: Any, kwargs: Any
) -> tuple[Workflow, ...]:
    """Return those of `workflows` that a call of `task` is a member of.

    A new call of a workflow task on a workflow's key starts the next workflow instead.
    """
    policy = getattr(task, "_lock_policy", None)
    if not (policy and policy.options.scope == "workflow"):
        return workflows
    try:
        keys = set(policy.options.key(args, kwargs))
    except Exception:  # the call raises the same error when it runs
        return workflows
    return tuple(w for w in workflows if w.task_id == str(task_id) or keys.isdisjoint(w.keys))


def format_label(task_name: str, task_id: object) -> str:
    return f"{task_name}[{task_id}]"


def _add_member(
    headers: dict[str, Any],
    body: Any,
    exchange: Any,
    routing_key: str,
    properties: Mapping[str, Any],
    **_: object,
) -> None:
    membership = _get_sender_membership()
    if membership is None or "task" not in headers:
        return
    app, name, task_id = membership.app, headers["task"], headers["id"]
    workflows = select_workflows(membership.workflows, app.tasks.get(name), task_id, *body[:2])
    if not workflows:
        return
    header = MemberHeader(os.urandom(8).hex(), workflows)
    headers[HEADER] = dumps(header).decode()  # first, in case a time limit interrupts the rest
    eta = None if IN_PLACE_HEADER in headers else headers.get("eta")  # see in_place.py
    due_in, label = get_seconds_until(eta or 0, app), format_label(name, task_id)
    destination = exchange, routing_key, properties.get("priority")
    routes = [build_route(app, name, *destination, each.missing_after) for each in workflows]
    updates = membership.unpublished[str(task_id)] = [
        MemberUpdate(workflow.id, header.member, "sent", label, None, due_in, name == POLLER, route)
        for workflow, route in zip(workflows, routes, strict=True)
    ]
    # Add the member before the publish, or the workflow could end without it.
    deadline = time.monotonic() + min(workflow.ttl for workflow in workflows)
    while time.monotonic() < deadline:
        try:
            reply = get_runtime(app).manager.store.enqueue(Batch("", members=tuple(updates)))
        except LockUnavailable:
            if membership.queue_update:
                for update in updates:
                    membership.queue_update(update)
                return
            time.sleep(0.25)
        else:
            header = replace(header, route_ids=tuple(r.id for r in routes), sent_at=reply.now)
            headers[HEADER] = dumps(header).decode()
            return
    logger.warning("Redis is unavailable, so the workflow may end before %s.", printable(label))


def _on_published(headers: dict[str, Any], **_: object) -> None:
    if membership := _get_sender_membership():
        membership.unpublished.pop(str(headers.get("id")), None)


@cache
def _connect_signals() -> None:
    propagate_to_threads(_senders)
    signals.before_task_publish.connect(_add_member)
    signals.after_task_publish.connect(_on_published)
