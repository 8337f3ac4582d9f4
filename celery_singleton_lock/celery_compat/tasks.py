"""Calling and tracing tasks."""

import inspect
import sys
import traceback
from importlib import import_module
from itertools import islice
from types import SimpleNamespace
from typing import Any

from celery import current_app
from celery.app import autoretry
from celery.exceptions import Ignore


def get_task_body(task: Any) -> Any:
    """Return the function of `task`, without the wrapper of `autoretry_for`."""
    return getattr(task, "_orig_run", task.run)


def is_replacement(error: BaseException) -> bool:
    """Return True if `error` is the exception with which `Task.replace` ends a body."""
    return isinstance(error, Ignore) and error.args == ("Replaced by new task",)


def apply_autoretry(task: Any, error: Exception) -> None:
    """Raise what `task` would if its body raised `error`. Return if it has no `autoretry_for`."""

    def is_wrapper(function: Any) -> bool:
        return getattr(function, "__globals__", None) is vars(autoretry)

    def raise_error() -> None:
        raise error

    wrapper = inspect.unwrap(task.run, stop=is_wrapper)
    if not is_wrapper(wrapper):
        return
    # Options that were passed to register_task are stored only in the wrapper's closure.
    options = dict(inspect.getclosurevars(wrapper).nonlocals)
    del options["task"]
    names = ("request", "retry", "max_retries", "override_max_retries")
    attributes = {name: getattr(task, name) for name in names if hasattr(task, name)}
    substitute = SimpleNamespace(run=raise_error, **attributes)
    autoretry.add_autoretry_behaviour(substitute, **options)
    substitute.run()


def find_errback_failure(task: Any) -> tuple[Any, BaseException] | None:
    """Return the request and the error for which Celery calls `task` in place as an errback."""
    # Wrappers, such as Sentry's, may lie between. The lock's own frames do only in a nested call.
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 20):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "_call_task_errbacks" and module == "celery.backends.base":
            variables = frame.f_locals
            is_errback = variables["errback"].task == task.name
            return (variables["request"], variables["exc"]) if is_errback else None
        is_celery = module.startswith("celery.") and module not in ("celery.canvas", "celery.local")
        if is_celery or module.endswith(".task.invocation"):
            break
    return None


def find_registered_task(app: Any, name: str) -> Any:
    """Return the task `name`, or None. Unlike `app.tasks`, this does not finalize `app`."""
    return app._tasks.get(name)


def get_traced_task(name: str) -> Any:
    tracing = import_module("celery.app.trace")
    return (tracing._localized[0] if tracing._localized else current_app.tasks)[name]


def trace_task(task: Any, *args: Any) -> Any:
    tracing = import_module("celery.app.trace")
    return (tracing.fast_trace_task if task.app.use_fast_trace_task else tracing.trace_task_ret)(
        *args
    )


def rebuild_tracer(task: Any) -> None:
    """Rebuild the tracer of `task`.

    A tracer calls `run` directly, unless the task had its own `__call__` when it was built.
    """
    tracing = import_module("celery.app.trace")
    hostname = tracing._localized[2] if tracing._localized else None
    task.__trace__ = tracing.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)
