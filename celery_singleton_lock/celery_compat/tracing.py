"""Celery's tracer, which runs a task in the pool and stores its outcome.

If it cannot store a task's exception, it stores the result backend's exception instead. If that
fails too, every pool but prefork ends the task without calling back.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from traceback import walk_tb
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals
from celery.backends.base import Backend
from kombu.serialization import loads, prepare_accept_content

from ..errors import LockError

_is_intercepting = ContextVar("is_intercepting", default=False)


class UnstoredError(BaseException):
    """The task failed with the LockError in `args[0]`, which the result backend did not store.

    It is not an Exception, because Celery would catch one that a signal receiver raises.
    """


def run_tracer(tracer: Callable[..., Any], *args: Any) -> Any:
    """Return `tracer(*args)`, or a failed outcome with an UnstoredError."""
    try:
        with _is_intercepting.set(True):
            return tracer(*args)
    except UnstoredError:
        return 1, ExceptionInfo(), 0.0


def build_exception_info(error: Exception) -> ExceptionInfo:
    """Return the ExceptionInfo of `error`, which billiard builds only from a raised exception."""
    try:
        raise error
    except Exception:
        return ExceptionInfo()


def decode_tracer_body(app: Celery, body: Any, content_type: Any, encoding: Any) -> tuple[Any, ...]:
    """Return the tracer's last three arguments, with `body` decoded if that is possible."""
    with suppress(Exception):  # the tracer reports it
        if content_type:
            accept = prepare_accept_content(app.conf.accept_content)
            return loads(body, content_type, encoding, accept=accept), None, None
    return body, content_type, encoding


def _intercept_store_error(exception: Exception, request: Mapping[str, Any], **_: object) -> None:
    """Raise UnstoredError if `exception` comes from storing a LockError."""
    if not _is_intercepting.get() or request.get("is_eager"):
        return
    for frame, _line in walk_tb(exception.__traceback__):
        is_storing = frame.f_code is Backend.mark_as_failure.__code__
        if is_storing and isinstance(error := frame.f_locals["exc"], LockError):
            raise UnstoredError(error)


signals.task_internal_error.connect(_intercept_store_error)
