"""Acquiring a message's keys before Celery's tracer runs, if they need none of the user's code.

A denied task then returns to the main process with no hook, span or log line. So a task that
waits is traced once, when it runs.
"""

from collections.abc import Callable
from typing import Any

from ..celery_compat.tasks import get_traced_task
from ..celery_compat.tracing import build_exception_info, decode_tracer_body
from ..lease.lease import Lease, early_lease
from ..store.messages import Denied
from .decision import Action, decide_action
from .dispatch import PROPERTY, Deferred, DispatchContext
from .runtime import get_runtime
from .shutdown import sigterm_shield


def acquire_and_trace(
    tracer: Callable[..., Any], name: str, task_id: str, fields: dict[str, Any], *args: Any
) -> Any:
    """Return the result of `tracer` for the other arguments, or a failure with Deferred."""
    context: DispatchContext = fields["properties"][PROPERTY]
    app = get_traced_task(name).app
    if context.standby_timeout:  # its keys are still taken, so this delays no other task
        args = decode_tracer_body(app, *args)
    lease = Lease(get_runtime(app).manager, context.request, context.standby_timeout)
    unused = [lease]
    try:
        with sigterm_shield:
            lease.acquire()
        if isinstance(denial := lease.reply, Denied):
            action = decide_action(denial.reason, context.denial_context)
            if action is not Action.FAIL:  # which the task's own handlers must see
                return 1, build_exception_info(Deferred(None, denial, action)), 0.0
        with early_lease.set(unused):
            return tracer(name, task_id, fields, *args)
    finally:
        if unused:
            lease.abandon()
