"""Calls that Celery makes in place: the items of a map, and most error callbacks.

Such a call has no message to wait with. It makes one acquire attempt, and if that is denied, it is
sent as a message with `IN_PLACE_HEADER`. `errbacks.py` and `maps.py` build those messages.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

from celery import Celery, Task, signals
from celery.utils.saferepr import saferepr
from kombu.exceptions import DecodeError, EncodeError
from kombu.serialization import dumps, loads

from ..celery_compat.requests import clear_eta, get_request_fields
from ..config.options import UNSET
from .decision import DenialContext
from .header import BEAT_HEADER, IN_PLACE_HEADER
from .policy import Policy

_EAGER_WAIT = 1  # seconds
# Earlier versions cannot read these messages. Their workers leave one unacknowledged until its eta,
# and so return it to the broker when they stop. Workers of this version ignore that eta.
_EARLIER_WORKER_DELAY = timedelta(days=1)
# Prefixes of the headers that describe one message, and must not be copied to another.
_UNINHERITED_HEADERS = ("singleton_", BEAT_HEADER, "sentry-monitor")


class MessageKind(StrEnum):
    """The values of `IN_PLACE_HEADER`."""

    ERRBACK = "errback"  # its first two arguments are an encoded request and exception
    CALL = "call"  # a map's item, or an immutable error callback
    MAP_CONTINUATION = "map"


def take_message_kind(request: Any) -> str | None:
    """Pop `IN_PLACE_HEADER` from `request`, which celery-aio-pool reuses for later calls."""
    kind: str | None = vars(request).pop(IN_PLACE_HEADER, None)
    return kind


def can_send_message(app: Celery, request: Any) -> bool:
    return not (app.conf.task_always_eager or request.is_eager)


def derive_policy(policy: Policy, **options: Any) -> Policy:
    """Copy `policy` with `options` changed, and with None as the default `lock_skip_result`."""
    if policy.options.skip_result is UNSET:
        options["skip_result"] = None
    derived = copy.copy(policy)
    derived.options = dataclasses.replace(policy.options, **options)
    return derived


def derive_attempt_policy(policy: Policy, *, can_send: bool) -> Policy:
    """Return the policy of an in-place call. If `can_send`, it raises Deferred and never waits."""
    wait, drops = policy.options.wait, policy.direct_call.drops
    if not can_send:
        return derive_policy(policy, wait=wait or (0 if drops else _EAGER_WAIT))
    derived = derive_policy(policy, wait=0)  # lock_wait applies to the message
    derived.direct_call = DenialContext(drops=drops and not wait, has_message=True)
    return derived


@contextmanager
def push_request(task: Task, **fields: Any) -> Iterator[None]:
    """Give `task` a copy of its request with `fields` changed, and without `IN_PLACE_HEADER`."""
    # The body may pass its headers to other messages. Tracers copy the eta among them.
    headers = {
        k: v for k, v in (task.request.headers or {}).items() if k not in (IN_PLACE_HEADER, "eta")
    }
    task.push_request(headers=headers, **fields)
    try:
        yield
    finally:
        task.pop_request()


def build_send_options(task: Task, request: Any, kind: MessageKind) -> dict[str, Any]:
    """Return the options for a message to `task`, which was called in place for `request`."""
    # The request of a chord's error callback has no delivery_info, and no real headers.
    inherited = request.as_execution_options()["headers"] if request.delivery_info else {}
    headers = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(_UNINHERITED_HEADERS)
    }
    eta = (datetime.now(UTC) + _EARLIER_WORKER_DELAY).isoformat()
    options = {
        "headers": {**headers, IN_PLACE_HEADER: kind.value, "eta": eta},
        "parent_id": request.id,
    }
    delivery_info = request.delivery_info or {}
    if queue := _select_queue(task, delivery_info):
        options["queue"] = queue
    if (priority := delivery_info.get("priority")) is not None:
        options["priority"] = priority
    return options


def _select_queue(task: Task, delivery_info: Mapping[str, Any]) -> str | None:
    """Return a queue of this worker. The route of `task` may have no consumer."""
    routing_key: str | None = delivery_info.get("routing_key")
    if routing_key and not delivery_info.get("exchange"):
        return routing_key
    queues = [
        queue
        for queue in task.app.amqp.queues.consume_from.values()
        if not (queue.exchange and queue.exchange.type == "fanout")
    ]
    preferred = [queue for queue in queues if queue.routing_key == routing_key]
    return next((queue.name for queue in preferred or queues), None)


def select_serializer(task: Task, payload: object) -> str:
    """Return the serializer of `task`, or pickle if the app accepts and needs it for `payload`."""
    conf = task.app.conf
    accepts_pickle = not {"pickle", "application/x-python-serialize"}.isdisjoint(
        conf.accept_content
    )
    uses_pickle = "pickle" in (conf.task_serializer, conf.result_serializer)
    if accepts_pickle and (uses_pickle or not _is_serializable(payload, task.serializer)):
        return "pickle"
    return str(task.serializer)


def make_serializable(value: Any, serializer: str, max_depth: int = 10) -> Any:
    """Return `value`, with each part that `serializer` rejects replaced by its repr."""
    if _is_serializable(value, serializer):
        return value
    if max_depth and isinstance(value, Mapping):
        return {str(k): make_serializable(v, serializer, max_depth - 1) for k, v in value.items()}
    if max_depth and isinstance(value, list | tuple):
        return [make_serializable(item, serializer, max_depth - 1) for item in value]
    return saferepr(value)


def _is_serializable(value: object, serializer: str) -> bool:
    """Decode `value` too: many exceptions can be pickled, and not unpickled."""
    try:
        content_type, content_encoding, data = dumps([value], serializer)
        loads(data, content_type, content_encoding, force=True)
    except EncodeError, DecodeError:
        return False
    return True


@signals.task_received.connect  # type: ignore[untyped-decorator]
def _prepare_request(request: Any, **_: object) -> None:
    """Clear the eta of a message with `IN_PLACE_HEADER`, and set the policy for its worker."""
    if IN_PLACE_HEADER not in get_request_fields(request):
        return
    clear_eta(request)
    if policy := getattr(request, "task_policy", None):
        key = copy.copy(policy.options.key)
        key.runs_user_code = True  # only the pool decodes the arguments, so it resolves the keys
        request.task_policy = derive_policy(policy, key=key)
