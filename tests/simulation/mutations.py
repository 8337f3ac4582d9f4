"""Fixes for races, and how to undo each. They show that the simulation can fail."""

import inspect
import re
import textwrap
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

from celery_singleton_lock.worker.scheduler import core
from celery_singleton_lock.worker.scheduler.core import Scheduler
from celery_singleton_lock.worker.scheduler.execution_log import ExecutionLog

from . import lock_server


def _mutate_method(owner, name, old_text, new_text):
    method, namespace = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(method))
    assert old_text in source, f"{owner.__name__}.{name} no longer contains {old_text!r}."
    exec(source.replace(old_text, new_text), method.__globals__, namespace)
    return _replace_method(owner, name, namespace[name])


@contextmanager
def _replace_method(owner, name, replacement):
    """Also replace it in the scheduler's tables of event handlers."""
    method = getattr(owner, name)
    with ExitStack() as stack:
        for table in (core._TASK_HANDLERS, core._WORKER_HANDLERS):
            changes = {event: replacement for event, each in table.items() if each is method}
            stack.enter_context(patch.dict(table, changes))
        stack.enter_context(patch.object(owner, name, replacement))
        yield


def _mutate_scripts(pattern, replacement):
    rewrite = lock_server.rewrite_script
    return patch.object(
        lock_server, "rewrite_script", lambda source: rewrite(re.sub(pattern, replacement, source))
    )


MUTATIONS = {
    # Execution records are not written again after Redis has lost them.
    "no-replay-for-store": partial(patch.object, ExecutionLog, "replay_for_store", lambda _: []),
    # Nor are they written for acknowledgements that were lost with the broker connection.
    "no-replay-for-broker": partial(patch.object, ExecutionLog, "replay_for_broker", lambda *_: []),
    # A waiter stays in its worker although RabbitMQ has redelivered its message.
    "keep-redelivered-waiters": partial(
        patch.object, Scheduler, "_is_redelivered_elsewhere", lambda *_: False
    ),
    # The queue position that the pool took gets no subscriber.
    "no-enqueue-after-deferral": partial(
        _mutate_method, Scheduler, "_on_deferral", "denial.ticket is not None", "False"
    ),
    # A task is dispatched while its RETRY is being stored.
    "dispatch-during-report": partial(
        _mutate_method, Scheduler, "_dispatch", "task is self._storing_retry", "False"
    ),
    # A runnable waiter stays in its full worker.
    "no-forwarding": partial(patch.object, Scheduler, "_forward_waiters", lambda *_: None),
    # A cancelled waiter's next attempt ignores its tombstone.
    "no-tombstone": partial(
        _mutate_scripts, rb"if not tombstone then return nil end", b"do return nil end"
    ),
    # Keys are granted at once after a loss of data.
    "no-quiet-period": partial(
        _mutate_scripts, rb"quiet_until = now \+ settings\.MIN_QUIET_PERIOD", b"quiet_until = now"
    ),
}


def apply_mutation(name):
    """Return a context manager that undoes the fix `name`, or changes nothing if that is None."""
    return MUTATIONS[name]() if name else nullcontext()
