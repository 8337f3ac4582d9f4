"""Sending tasks by name."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

from celery import Celery, Task, _state

# (task, args, kwargs, options, send), where `send(**options)` publishes the call.
SendHook = Callable[[Task, Any, Any, dict[str, Any], Callable[..., Any]], Any]


def _iter_declarations(app: Celery) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Yield the function and the options of each task that `app` creates when it is finalized."""
    for proxy in list(app._pending):
        get_attribute = partial(object.__getattribute__, proxy)  # which does not evaluate it
        if not get_attribute("__evaluated__")():
            yield get_attribute("_Proxy__args")[0], get_attribute("_Proxy__kwargs")
    for finalizer in list(_state._on_app_finalizers):  # those of shared_task are closures
        names = finalizer.__code__.co_freevars if inspect.isfunction(finalizer) else ()
        if names == ("fun", "options"):
            yield tuple(cell.cell_contents for cell in finalizer.__closure__)


def _find_task(app: Celery, name: str) -> Task | None:
    """Return the task `name`. Finalize `app` only if it declares that task, perhaps with a lock."""
    if app.autofinalize and not app.finalized and name not in app._tasks:
        for function, options in _iter_declarations(app):
            if any(option == "base" or option.startswith("lock_") for option in options):
                default_name = app.gen_task_name(function.__name__, function.__module__)
                if name == (options.get("name") or default_name):
                    return app.tasks.get(name)
    return app._tasks.get(name)


def intercept_send_task(hook: SendHook, applies_to: Callable[[Task], bool]) -> None:
    """Pass to `hook` each `send_task` of a task that the app knows, and that `applies_to` accepts.

    It patches the class, because an app creates its tasks only when they are first used.
    """
    send_task = Celery.send_task
    code = inspect.unwrap(send_task).__code__
    option_names = code.co_varnames[4 : code.co_argcount]  # after self, name, args and kwargs

    @wraps(send_task)
    def send_through_hook(
        app: Celery,
        name: str,
        args: Any = None,
        kwargs: Any = None,
        *positional_options: Any,
        **options: Any,
    ) -> Any:
        is_by_name = options.get("task_type") is None  # Task.apply_async passes it
        task = _find_task(app, name) if is_by_name else None
        if task is None or not applies_to(task):
            return send_task(app, name, args, kwargs, *positional_options, **options)
        options.update(zip(option_names, positional_options, strict=False))
        return hook(task, args, kwargs, options, partial(send_task, app, name, args, kwargs))

    Celery.send_task = send_through_hook
