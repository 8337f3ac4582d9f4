"""Registering a call before it is published, for ordering, uniqueness and superseding."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from celery import Task, signals, states, uuid
from celery.result import AsyncResult

from ..celery_compat.sending import intercept_send_task
from ..errors import LockDuplicate, LockUnavailable
from ..lease.ownership import list_running_blocks
from ..store.messages import Batch, IdInUse, Merged, Registered, SendRequest, Withdrawal
from ..store.records import dumps, replace
from ..store.status import printable
from .header import (
    BEAT_HEADER,
    HEADER,
    IN_PLACE_HEADER,
    NO_HEADER,
    NONCE_HEADER,
    build_message_id,
    get_seconds_until,
)
from .pausing import keep_retry_position
from .policy import Policy, digest_call
from .reporting import has_state
from .routes import build_route, get_destination, get_priority
from .runtime import get_runtime, host
from .workflow import scope_keys_to_workflows

logger = logging.getLogger("celery_singleton_lock")

# Options of a call that must not be merged: a retry, a canvas step, or one with a chosen id.
_UNMERGEABLE_OPTIONS = ("task_id", "parent_id", "group_id", "chord", "chain", "link", "link_error")


def has_chosen_id(options: Mapping[str, Any]) -> bool:
    """Return True if the caller chose the task id in `options`, so other calls may share it.

    An id that Celery generates comes with a `reply_to`.
    """
    return bool(options.get("task_id")) and "reply_to" not in options


def create_nonce_header() -> dict[str, str]:
    return {NONCE_HEADER: os.urandom(8).hex()}


class _HeaderRouter:
    """Adds headers after routing. The `headers` option would replace those of the route."""

    def __init__(
        self,
        task: Task,
        options: Mapping[str, Any],
        build_headers: Callable[[Mapping[str, Any]], dict[str, str]],
    ) -> None:
        """`build_headers` is given the routed options."""
        self._router = options.get("router") or task.app.amqp.router
        self._build_headers = build_headers

    def route(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        options = self._router.route(*args, **kwargs)
        headers = {**(options.get("headers") or {}), **self._build_headers(options)}
        return {**options, "headers": headers}


class _MergedCall(Exception):
    """Aborts the publish of a duplicate. Its argument is the id of the existing call."""


def send_call(
    task: Task,
    args: Any,
    kwargs: Any,
    options: dict[str, Any],
    send: Callable[..., AsyncResult],
    *,
    is_by_name: bool = False,
) -> AsyncResult:
    """Publish a call of `task` with `send(**options)`, and register it if its options require that.

    A call `is_by_name` if it comes from `send_task`. It is then always published.
    """
    has_encoded_arguments = is_by_name and IN_PLACE_HEADER in (options.get("headers") or {})
    if task.app.conf.task_always_eager or has_encoded_arguments:
        return send(**options)
    policy: Policy = task._lock_policy
    is_waiting_retry = options.get("retries") and not policy.direct_call.drops
    ticket = keep_retry_position(task, options) if is_waiting_retry else None
    if policy.options.is_registered:
        # Raising in a retry, or between the steps of a canvas, would lose the task.
        must_send = is_by_name or bool(options.get("retries") or options.get("parent_id"))
        task_id = options.get("task_id") or uuid()
        request = _build_request(task, policy, args or (), kwargs or {}, str(task_id), options)
        try:
            request = _add_keys(request, policy, args or (), kwargs or {}, options)
            is_registered = bool(request.keys)
        except Exception:  # from the key function, which the worker calls again
            if not must_send:
                raise
            is_registered = bool(request.earlier)  # with the keys of the earlier message
        if is_registered:
            request = replace(request, may_merge=request.may_merge and not is_by_name)
            options = {**options, "task_id": task_id}
            return _Registration(task, request, options, must_send=must_send).send(send)
    headers = {HEADER: dumps(replace(NO_HEADER, ticket=ticket)).decode()} if ticket else {}
    if host.is_beat and policy.coalesces_periodic_calls and not policy.options.is_registered:
        with suppress(LockUnavailable):  # it is then coalesced only into a waiting call
            periodic_ticket = get_runtime(task.app).manager.store.draw_ticket()
            headers[HEADER] = dumps(replace(NO_HEADER, periodic_ticket=periodic_ticket)).decode()
    # Under "drop", being discarded as a running call's duplicate is equivalent to a drop.
    if has_chosen_id(options) and policy.options.on_busy != "drop":
        headers |= create_nonce_header()
    if headers:
        options["router"] = _HeaderRouter(task, options, lambda _: headers)
    return send(**options)


class _Registration:
    """One call that is registered in the store after it is routed, and before it is published."""

    def __init__(
        self, task: Task, request: SendRequest, options: Mapping[str, Any], *, must_send: bool
    ) -> None:
        self._task = task
        self._request = request
        self._options = options
        self._must_send = must_send or bool(request.earlier)
        self._store = get_runtime(task.app).manager.store
        self._has_contacted_store = False
        self._reply: Registered | None = None

    def send(self, publish: Callable[..., AsyncResult]) -> AsyncResult:
        router = _HeaderRouter(self._task, self._options, self._register_call)
        try:
            result = publish(**{**self._options, "router": router})
        except _MergedCall as merged:
            task_id = merged.args[0]
        except BaseException:
            if self._has_contacted_store:  # if that failed, only its reply may have been lost
                _withdraw_call(self._task, self._request)
            raise
        else:
            if self._reply and self._reply.must_confirm:
                with suppress(LockUnavailable):  # its arrival confirms it too
                    self._store.send(replace(self._request, published=self._reply.ticket))
            return result
        return _handle_duplicate(self._task, task_id)

    def _register_call(self, routed: Mapping[str, Any]) -> dict[str, str]:
        """Return the headers of the message. Raise _MergedCall if it is not to be published."""
        task, spec = self._task, self._request.spec
        destination = *get_destination(routed), get_priority(task.app, routed)
        route = build_route(task.app, task.name, *destination, spec.missing_after)
        self._request, self._has_contacted_store = replace(self._request, route=route), True
        header, headers = replace(NO_HEADER, dedup_key=self._request.dedup_key), {}
        try:
            reply = self._store.send(self._request)
            if isinstance(reply, IdInUse):
                headers = create_nonce_header()
                message_id = _get_message_id(self._request.id, self._options, headers)
                self._request = replace(self._request, message_id=message_id)
                reply = self._store.send(self._request)
            # A task that is revoked, or fails before its lock, ends before its claim or its lease.
            if isinstance(reply, Merged) and _has_ended(task, reply):
                header = replace(header, never_drop=True)
                reply = self._store.send(replace(self._request, has_ended=reply.task_id))
        except LockUnavailable:
            if spec.ordered and not self._must_send:
                raise
        else:  # otherwise it is registered on arrival; mutual exclusion is unaffected
            if isinstance(reply, Merged):
                raise _MergedCall(reply.task_id)
            if isinstance(reply, Registered):
                self._reply = reply
                header = replace(header, dedup_key=reply.dedup_key, sender_ticket=reply.ticket)
                header = replace(header, route_id=route.id, sent_at=reply.sent_at)
                if reply.due_in is not None and reply.due_in < self._request.due_in - 0.001:
                    headers["eta"] = (task.app.now() + timedelta(seconds=reply.due_in)).isoformat()
        return {**headers, HEADER: dumps(header).decode()}


def _get_message_id(
    task_id: object, given: Mapping[str, Any], headers: Mapping[str, Any] | None
) -> str:
    return build_message_id(
        {**given, "id": task_id, NONCE_HEADER: (headers or {}).get(NONCE_HEADER)}
    )


def _find_earlier_message_id(task: Task, task_id: str, given: Mapping[str, Any]) -> str | None:
    """Return the id of the message whose queue position this retry or ordered replacement takes."""
    sender, retries = task.app.current_worker_task, given.get("retries")
    replaces = given.get("replaced_task_nesting") and task._lock_policy.options.ordered
    if (retries or replaces) and sender and str(sender.request.id) == task_id:
        return build_message_id(vars(sender.request))
    if retries:
        return _get_message_id(task_id, {**given, "retries": retries - 1}, given.get("headers"))
    return None


def _build_call_token(task: Task, args: Any, kwargs: Any, given: Mapping[str, Any]) -> str | None:
    """Return a token that distinguishes this call from others with its task id, or None."""
    if has_chosen_id(given):
        return os.urandom(8).hex()
    task_id, sender = given.get("task_id"), task.app.current_worker_task
    if not task_id or given.get("retries") or (sender and sender.request.id == task_id):
        return None
    # A step of a canvas. Its id may be a caller's, or a redelivered parent may send it again.
    return digest_call([task.name, [given.get("parent_id"), args], kwargs])


def _build_request(
    task: Task, policy: Policy, args: Any, kwargs: Any, task_id: str, given: Mapping[str, Any]
) -> SendRequest:
    """Return the request for a call with the options `given`, still without its keys."""
    options = policy.options
    is_unmergeable = any(given.get(name) for name in _UNMERGEABLE_OPTIONS)
    sender, expires = task.app.current_worker_task, given.get("expires", task.expires)
    ignores_result = given.get("ignore_result")
    blocks = list_running_blocks() if options.on_busy == "preempt" else ()
    return SendRequest(
        policy.get_message_spec(),
        (),
        "",
        task_id,
        _get_message_id(task_id, given, given.get("headers")),
        earlier=_find_earlier_message_id(task, task_id, given),
        call_token=_build_call_token(task, args, kwargs, given),
        parent=str(sender.request.id) if sender else None,
        within=tuple(lease.token for block in blocks for lease in block.leases),
        due_in=get_seconds_until(given.get("countdown") or given.get("eta") or 0, task.app),
        expires_in=max(get_seconds_until(expires, task.app), 0.001) if expires else 0,
        ignores_result=bool(task.ignore_result if ignores_result is None else ignores_result),
        claims=bool(options.unique),
        may_merge=bool(options.unique) and not is_unmergeable,
        while_running=options.unique is True,
    )


def _add_keys(
    request: SendRequest, policy: Policy, args: Any, kwargs: Any, given: Mapping[str, Any]
) -> SendRequest:
    starts_workflow = policy.starts_workflows and not given.get("retries")
    nest = tuple if starts_workflow else partial(scope_keys_to_workflows, to_send=True)
    resolved = policy.resolve_keys(args, kwargs, nest)
    return replace(
        request, keys=resolved.keys, limits=resolved.limits, dedup_key=resolved.dedup_key
    )


def _has_ended(task: Task, merged: Merged) -> bool:
    final_states = {states.REVOKED} if merged.is_workflow else states.READY_STATES
    return has_state(task, merged.task_id, final_states)


def _handle_duplicate(task: Task, task_id: str) -> AsyncResult:
    reason = printable(f"{task.name}[{task_id}] is already queued or running")
    logger.info("A call was not sent, because %s.", reason)
    if task._lock_policy.options.on_duplicate == "raise":
        raise LockDuplicate(reason, task_id)
    return task.AsyncResult(task_id)


def _withdraw_call(task: Task, request: SendRequest) -> None:
    manager = get_runtime(task.app).manager
    withdrawal = Withdrawal(
        request.message_id, ends_call=True, unsent=True, call_token=request.call_token
    )
    try:
        manager.store.enqueue(Batch("", withdrawals=(withdrawal,)))
    except LockUnavailable:
        manager.subscriber.withdraw(withdrawal)  # which retries


intercept_send_task(
    partial(send_call, is_by_name=True), lambda task: hasattr(type(task), "_lock_policy")
)


def _mark_as_periodic(headers: dict[str, Any], **_: object) -> None:
    headers.setdefault(BEAT_HEADER, True)


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _on_beat_init(**_: object) -> None:
    """Celery's own scheduler marks its messages, and other schedulers do not."""
    host.is_beat = True
    signals.before_task_publish.connect(_mark_as_periodic)
