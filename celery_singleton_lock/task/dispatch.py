"""The data that a worker's main process and its pool exchange about one message."""

from contextvars import ContextVar

from celery import Task
from celery.exceptions import Ignore

from ..store.messages import AcquireRequest, Denied, ResolvedKeys
from ..store.records import Record
from .decision import Action, DenialContext

PROPERTY = "singleton_lock_delivery"  # unlike a header, a property is not copied to a retry


class DispatchContext(Record, frozen=True):
    request: AcquireRequest  # the pool resolves the keys
    denial_context: DenialContext
    stores_result: bool = True
    retries: int = 0  # the task's own
    waited: float = 0
    standby_timeout: float = 0
    skips: bool = False  # return lock_skip_result, and do not run the body


class Deferred(Ignore):
    """Returns a message to the main process, to wait, to be dropped, or to run again."""

    def __init__(
        self,
        resolved_keys: ResolvedKeys | None = None,
        denial: Denied | None = None,
        action: Action = Action.WAIT,
    ) -> None:
        """`denial` is None if the body lost its lock and is to run again."""
        super().__init__(resolved_keys, denial, action)
        self.resolved_keys, self.denial, self.action = resolved_keys, denial, action


# celery-aio-pool calls a task on another thread than the one that has `task.request`.
solo_dispatch: ContextVar[list[DispatchContext] | None] = ContextVar("solo_dispatch", default=None)


def peek_dispatch_context(task: Task) -> DispatchContext | None:
    pending = solo_dispatch.get()
    return pending[0] if pending else (task.request.properties or {}).get(PROPERTY)


def take_dispatch_context(task: Task) -> DispatchContext | None:
    """Pop the context of the message of `task`, so that a recursive call does not get it."""
    dispatch: DispatchContext | None = (task.request.properties or {}).pop(PROPERTY, None)
    pending = solo_dispatch.get()
    if pending and pending[0].request.spec.task == task.name:
        return pending.pop()
    return dispatch
