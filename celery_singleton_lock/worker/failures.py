"""Storing a task's failure and propagating it to its canvas, in steps that can be retried.

Celery's `mark_as_failure` does all steps in one call, so a retry would count a chord part twice.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from celery import signature, states
from celery.exceptions import ChordError

from ..celery_compat.requests import get_request_context
from .canvas import find_unreachable_task_ids, list_chained_contexts


def read_state(backend: Any, task_id: str) -> tuple[str, object]:
    """Return the state and the result of `task_id`, or PENDING if `backend` keeps no results."""
    with suppress(AttributeError, NotImplementedError):  # there is no result backend
        if backend.persistent:
            meta = backend.get_task_meta(task_id, cache=False)
            return meta["status"], meta.get("result")
    return states.PENDING, None


@dataclass(eq=False)
class Failure:
    """A task's failure and its write progress. Picklable, so that another process can store it."""

    task_name: str
    context: Any
    error: Exception
    state: str = states.FAILURE
    stores_result: bool = True
    is_delayed: bool = True  # another delivery may have stored an outcome since this failure
    _completed_step_count: int = 0
    _may_be_counted: bool = False  # a chord may have counted this failure already
    _counted_task_ids: set[str] = field(default_factory=set)

    @classmethod
    def from_request(cls, request: Any, error: Exception, **fields: Any) -> Self:
        context = get_request_context(request)
        return cls(request.task.name, context, error, stores_result=request.store_errors, **fields)

    def store(self, backend: Any) -> None:
        """Run the remaining steps on `backend`, unless the task has another final state."""
        was_delayed, self.is_delayed = self.is_delayed, True
        if was_delayed and (self.stores_result or self.context.chord):
            state, result = read_state(backend, self.context.id)
            if state in states.READY_STATES:
                if str(result) != str(self.error):
                    return
                self._may_be_counted |= self._completed_step_count == 0
        for step in list(self._generate_steps())[self._completed_step_count :]:
            step(backend)
            self._completed_step_count += 1

    def _generate_steps(self) -> Iterator[Callable[[Any], None]]:
        for context in (self.context, *list_chained_contexts(self.context)):
            if context.chord and context.id and context is not self.context:
                yield partial(self._check_earlier_failure, context.id)
            if self.stores_result and context.id:
                yield partial(self._store_state, context)
            if context.chord:
                yield partial(self._count_chord_part, context)
        for task_id in (
            sorted(find_unreachable_task_ids(self.context)) if self.stores_result else ()
        ):
            yield partial(self._store_if_pending, task_id)
        if self.state == states.FAILURE and self.context.errbacks:
            yield self._call_errbacks

    def _check_earlier_failure(self, task_id: str, backend: Any) -> None:
        if read_state(backend, task_id)[0] in states.PROPAGATE_STATES:
            self._counted_task_ids.add(task_id)

    def _store_state(self, context: Any, backend: Any) -> None:
        backend.mark_as_failure(
            context.id,
            self.error,
            request=_remove_canvas(context),
            call_errbacks=False,
            state=self.state,
        )

    def _count_chord_part(self, context: Any, backend: Any) -> None:
        """Count the part at most once. If it may already be counted, fail the chord's body."""
        if not self._may_be_counted:
            self._may_be_counted = True
            if context.id not in self._counted_task_ids:
                backend.on_chord_part_return(context, self.state, self.error)
            self._may_be_counted = False
            return
        body = signature(context.chord, app=backend.app)
        if not body.id or read_state(backend, body.id)[0] not in states.READY_STATES:
            try:
                raise ChordError(f"Dependency {context.id} raised {self.error!r}")
            except ChordError as error:
                backend.chord_error_from_stack(body, error)

    def _store_if_pending(self, task_id: str, backend: Any) -> None:
        if backend.persistent and read_state(backend, task_id)[0] == states.PENDING:
            backend.store_result(task_id, self.error, self.state)

    def _call_errbacks(self, backend: Any) -> None:
        context = _remove_canvas(self.context)
        backend.mark_as_failure(context.id, self.error, request=context, store_result=False)


def _remove_canvas(context: Any) -> Any:
    """Return a copy of `context` that has no chain and no chord."""
    context = copy.copy(context)
    context.chain = context.chord = None
    return context
