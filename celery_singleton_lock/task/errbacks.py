"""Sending an error callback as a message, with the arguments that Celery passes it in place."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.utils.serialization import create_exception_cls

from .dispatch import PROPERTY
from .in_place import MessageKind, build_send_options, make_serializable, select_serializer


def send_errback(
    task: Task, request: Context, error: BaseException, args: Sequence[Any], kwargs: Any
) -> None:
    """Send the call `task(*args, **kwargs)`, an error callback of `request` for `error`."""
    # After a hard time limit, Celery calls the errbacks twice, with two instances of the error.
    sent_errors = vars(request).setdefault("_lock_sent_errors", {})
    if sent_errors.get(task.name, error) is not error:
        return
    kind = MessageKind.CALL
    if args and args[0] is request:  # the signature is not immutable
        kind = MessageKind.ERRBACK
        args = [_encode_request(request), _encode_exception(error), *args[2:]]
    serializer = select_serializer(task, [args, kwargs])
    # Not apply_async, which may call a key function and the locks' Redis in the main process.
    task.app.send_task(
        task.name,
        *make_serializable([args, kwargs], serializer),
        serializer=serializer,
        # The arguments of the failed task may be redacted.
        argsrepr=f"(<error callback of {request.id}>,)",
        kwargsrepr="{...}",
        root_id=request.root_id,
        ignore_result=True,
        add_to_parent=False,
        **build_send_options(task, request, kind),
    )
    sent_errors[task.name] = error


def decode_errback_args(args: Sequence[Any]) -> tuple[Any, ...]:
    """Restore the request and the exception in the `args` of a `MessageKind.ERRBACK` message."""
    request = Context()
    vars(request).update(args[0])
    return request, _decode_exception(args[1]), *args[2:]


def _encode_request(request: Context) -> dict[str, Any]:
    fields = {name: value for name, value in vars(request).items() if not name.startswith("_")}
    if request.properties:
        fields["properties"] = {k: v for k, v in request.properties.items() if k != PROPERTY}
    return fields


def _encode_exception(error: BaseException | None, max_depth: int = 5) -> dict[str, Any] | None:
    """Unlike a result backend's encoding, this keeps the attributes and the cause of `error`."""
    if error is None or not max_depth:
        return None
    reduced = error.__reduce__()
    return {
        "module": type(error).__module__,
        "name": type(error).__qualname__,
        "constructor_args": reduced[1] if reduced[0] is type(error) else error.args,
        "args": error.args,
        "attributes": vars(error),
        "cause": _encode_exception(error.__cause__, max_depth - 1),
    }


def _decode_exception(fields: Mapping[str, Any] | None) -> BaseException | None:
    if fields is None:
        return None
    error = _create_exception(fields["module"], fields["name"], fields["constructor_args"])
    error.args, error.__cause__ = tuple(fields["args"]), _decode_exception(fields["cause"])
    vars(error).update(fields["attributes"])
    return error


def _create_exception(module: str, name: str, args: Sequence[Any]) -> BaseException:
    """As in a result backend, a message imports nothing and instantiates only exception classes."""
    found: Any = sys.modules.get(module)
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)
    if isinstance(found, type) and issubclass(found, BaseException):
        with suppress(Exception):
            return found(*args)
        with suppress(Exception):
            return found.__new__(found)
    substitute: BaseException = create_exception_cls(name, module)()
    return substitute
