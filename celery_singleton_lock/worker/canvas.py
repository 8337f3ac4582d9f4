"""The tasks that cannot run after a task ends without a result, and that Celery leaves PENDING.

Celery passes a failure on to the plain steps of a chain, and to the callbacks of their chords.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from celery.app.task import Context


def list_chained_contexts(context: Any) -> list[Any]:
    """Return a context for each task to which Celery passes on the failure of `context`."""
    steps, contexts = list(context.chain or ()), []
    for step in steps:
        options = step["options"]
        identity = {"id": options.get("task_id"), "group": options.get("group_id")}
        contexts.append(Context({**step, **options, **identity}))
        if step.get("subtask_type") == "chord" and (body := step["kwargs"].get("body")):
            steps.append(body)
    return contexts


def find_unreachable_task_ids(context: Any) -> set[str]:
    steps = context.chain or ()
    plain = [step for step in steps if not step.get("subtask_type")]
    callbacks = [context.chord, *(step["options"].get("chord") for step in plain)]
    nested = [step for step in steps if step.get("subtask_type")]
    return set(_iter_task_ids([nested, *map(_list_successors, filter(None, callbacks))]))


def _list_successors(canvas: Mapping[str, Any]) -> list[Any]:
    """Return the rest of the chain of `canvas`, and the callback of its chord."""
    return [canvas["options"].get(name) for name in ("chain", "chord")]


def _iter_task_ids(canvas: Any) -> Iterator[str]:
    """Yield the task ids in `canvas` and in all its successors."""
    if not isinstance(canvas, Mapping):
        for part in canvas or ():
            yield from _iter_task_ids(part)
        return
    if canvas.get("subtask_type") in ("chain", "group", "chord"):
        yield from _iter_task_ids(
            [canvas["kwargs"].get(name) for name in ("tasks", "header", "body")]
        )
    elif task_id := canvas["options"].get("task_id"):
        yield task_id
    yield from _iter_task_ids(_list_successors(canvas))
