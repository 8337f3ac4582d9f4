"""The worker's `Request` objects."""

import pickle
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from celery.concurrency import thread
from celery.worker.request import Request
from kombu import Message

from .tracing import run_tracer


def get_request_fields(request: Any) -> dict[str, Any]:
    """Return the dict from which the pool builds `task.request`. Changes reach the pool."""
    fields: dict[str, Any] = request.request_dict
    return fields


def remove_header(request: Any, name: str) -> None:
    """Remove the header `name` from `request`, so that the body and its retries do not get it."""
    fields = request.request_dict
    fields.pop(name, None)
    if isinstance(nested := fields.get("headers"), dict):  # where tracers copy them
        fields["headers"] = {other: value for other, value in nested.items() if other != name}


def get_request_context(request: Any) -> Any:
    """Return the `task.request` of `request`, in the main process."""
    return request._context


def clear_eta(request: Any) -> None:
    request._eta = None


def call_before_success(request_class: type, callback: Callable[[Any, Any], None]) -> None:
    """Call `callback(request, outcome)` before the `on_success` of `request_class`.

    Celery derives a class from each task's request class, whose `on_success` never calls its
    parent's.
    """
    if on_success := vars(request_class).get("on_success"):

        def call_both(request: Any, outcome: Any, **options: Any) -> Any:
            callback(request, outcome)
            return on_success(request, outcome, **options)

        request_class.on_success = call_both  # type: ignore[attr-defined]


class RecallableJob:
    """A job for a pool that runs in this process. Once recalled, it takes a slot only to return."""

    def __init__(self) -> None:
        self._claim = threading.Lock()  # taken by its start or by its recall
        self._has_started = False

    def recall(self) -> bool:
        """Cancel the job unless it has started. Return True if it will never start."""
        return self._claim.acquire(blocking=False)

    def submit(self, pool: Any, target: Callable[..., Any], **options: Any) -> Any:
        def guard(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: function(*args, **kwargs) if self._has_started else None

        def start(*args: Any) -> None:
            self._has_started = self._claim.acquire(blocking=False)
            guard(options["accept_callback"])(*args)

        callbacks = {"accept_callback": start, "callback": guard(options["callback"])}
        return pool.apply_async(guard(target), **options | callbacks)


def replace_tracer(request_class: type, tracer: Callable[[Any, Any], tuple[Any, ...]]) -> None:
    """Make the pool call another function with the tracer's arguments, through run_tracer().

    `tracer(request, default_tracer)` returns that function, and arguments to prepend.
    """

    def execute_using_pool(request: Any, pool: Any, **options: Any) -> Any:
        def apply_async(default: object, args: tuple[Any, ...], **pool_options: Any) -> Any:
            prefix, request.lock_is_applied = tracer(request, default), True
            if not (pool.is_green or isinstance(pool, thread.TaskPool)):
                return pool.apply_async(run_tracer, args=(*prefix, *args), **pool_options)
            job = request.lock_job = RecallableJob()
            return job.submit(pool, run_tracer, args=(*prefix, *args), **pool_options)

        # Unlike the derived class's, this method uses the pool that it is given.
        proxy = SimpleNamespace(apply_async=apply_async)
        return Request.execute_using_pool(request, proxy, **options)

    if "execute_using_pool" in vars(request_class):
        request_class.execute_using_pool = execute_using_pool  # type: ignore[attr-defined]


_MESSAGE_ATTRIBUTES = "body", "headers", "properties", "delivery_info"


def pack(request: Any) -> tuple[bytes, bytes]:
    """Serialize the fields and the message of `request`, for unpack()."""
    excluded_fields = "args", "kwargs", "properties"
    fields = {
        name: value for name, value in request.request_dict.items() if name not in excluded_fields
    }
    return pickle.dumps(fields), pickle.dumps(
        [getattr(request.message, n) for n in _MESSAGE_ATTRIBUTES]
    )


def clear_message(message: Message) -> None:
    """Clear the contents of `message`, leaving little more than its delivery tag."""
    for name in (*_MESSAGE_ATTRIBUTES, "_decoded_cache"):
        setattr(message, name, None)
    vars(message).pop("_raw", None)


def unpack(
    packed: tuple[bytes, bytes], request_class: type, message: Message, consumer: Any, task: Any
) -> Any:
    fields, contents = map(pickle.loads, packed)
    for name, value in zip(_MESSAGE_ATTRIBUTES, contents, strict=True):
        setattr(message, name, value)
    return request_class(
        message,
        headers=fields,
        is_unpacked=True,
        app=consumer.app,
        task=task,
        hostname=consumer.hostname,
        eventer=consumer.event_dispatcher,
        connection_errors=consumer.connection_errors,
    )
