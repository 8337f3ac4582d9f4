"""`.map`, `.starmap` and `.chunks` of a locked task.

The items run in place and in order. If one has to wait, the map replaces itself with a chain: that
item as a message, then a continuation, which is the map with the results so far and the rest.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from celery import Celery, Task, chain, signature

from ..celery_compat.tasks import find_registered_task
from .dispatch import Deferred
from .in_place import (
    MessageKind,
    build_send_options,
    can_send_message,
    derive_attempt_policy,
    make_serializable,
    select_serializer,
)
from .policy import Policy

_MAP, _STARMAP = "celery.map", "celery.starmap"

_pending_item: ContextVar[list[tuple[Task, Policy]] | None] = ContextVar("map_item", default=None)


def take_item_policy(task: Task) -> Policy | None:
    """Return the policy for this call if it is a map's item. A call from its body gets None."""
    pending = _pending_item.get()
    return pending.pop()[1] if pending and pending[0][0] is task else None


def extend_map_tasks(app: Celery) -> None:
    """Make the built-in map tasks of `app` handle locked tasks. It can be called repeatedly."""
    for name in (_MAP, _STARMAP):
        map_task = find_registered_task(app, name)
        if map_task and not hasattr(map_task, "_runs_locked_items"):
            map_task.run = _wrap_run(map_task, map_task.run)
            map_task.typing = False  # a continuation has more arguments
            map_task._runs_locked_items = True


def _wrap_run(map_task: Task, builtin_run: Callable[..., Any]) -> Callable[..., Any]:
    def run_map(task: Any, it: Any, results: list[Any] | None = None) -> Any:
        item_task = signature(task, app=map_task.app).type
        policy = getattr(item_task, "_lock_policy", None)
        if policy is None or policy.is_async:
            return [*(results or ()), *builtin_run(task, it)]
        return _run_items(map_task, item_task, list(it), results or [])

    @wraps(builtin_run)
    def run(*args: Any, **kwargs: Any) -> Any:
        if "results" in kwargs:  # a continuation, whose chain passes the item's result in `args`
            return run_map(**{**kwargs, "results": [*kwargs["results"], *args]})
        return run_map(*args, **kwargs)

    return run


def _run_items(map_task: Task, task: Task, items: list[Any], results: list[Any]) -> Any:
    request = map_task.request
    can_send = can_send_message(task.app, request) and not request.called_directly
    policy = derive_attempt_policy(task._lock_policy, can_send=can_send)
    for index, item in enumerate(items):
        args = tuple(item) if map_task.name == _STARMAP else (item,)
        try:
            with _pending_item.set([(task, policy)]):
                results.append(task(*args))
        except Deferred:
            return map_task.replace(_build_chain(map_task, task, args, items[index + 1 :], results))
    return results


def _build_chain(
    map_task: Task, task: Task, args: Any, later_items: list[Any], results: list[Any]
) -> Any:
    request = map_task.request
    serializer = select_serializer(task, [args, later_items, results])
    options = {
        "serializer": serializer,
        "ignore_result": request.ignore_result,
        # The items may be redacted.
        "argsrepr": f"(<item {len(results)} of {request.id}>,)",
        "kwargsrepr": "{...}",
    }
    limits = {"time_limit": request.time_limit, "soft_time_limit": request.soft_time_limit}
    limits = {name: limit for name, limit in limits.items() if limit}
    lock_wait = task._lock_policy.options.wait  # which counts toward the item's time limits
    item = task.signature(
        args,
        immutable=True,
        **options,
        **{name: limit + lock_wait for name, limit in limits.items()},
        **build_send_options(task, request, MessageKind.CALL),
    )
    continuation = map_task.signature(
        kwargs={
            "task": task.s(),
            "it": later_items,
            "results": make_serializable(results, serializer),
        },
        reply_to=request.reply_to,
        **options,
        **limits,
        **build_send_options(task, request, MessageKind.MAP_CONTINUATION),
    )
    return chain(item, continuation, app=task.app)
