"""LockedTask, `enable_locks`, and the validation of an app's tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore
from celery.result import AsyncResult

from ..celery_compat.tasks import find_errback_failure, get_task_body
from ..config.validation import (
    reject_custom_strategy,
    reject_invalid_settings,
    reject_unused_options,
)
from ..errors import LockConfigError
from ..store.status import LockStatus
from . import in_place
from .dispatch import Deferred, DispatchContext, take_dispatch_context
from .errbacks import decode_errback_args, send_errback
from .invocation import Invocation
from .maps import extend_map_tasks, take_item_policy
from .policy import Policy, read_policy
from .runtime import get_runtime
from .sending import send_call


class LockedTask(Task):
    """A task that never runs twice at the same moment on one key.

    Its `lock_*` options are listed in docs/reference.md.
    """

    _lock_tracks_started = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap each `__call__` in the lock: some, like Flask's, never call their parent's."""
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("__call__")

        def __call__(self: LockedTask, /, *args: Any, **kwargs: Any) -> Any:
            inner = own.__get__(self) if own else super(cls, self).__call__
            if type(self) is not cls:  # a subclass has taken the lock
                return inner(*args, **kwargs)
            try:
                return self._lock_and_call(inner, args, kwargs)
            except Ignore as ignore:
                # Celery copies and pickles each frame, which is much of a denial's cost.
                ignore.__traceback__ = ignore.__context__ = None
                raise

        __call__.own = own  # type: ignore[attr-defined]
        cls.__call__ = __call__

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        super().bind(app)
        extend_map_tasks(app)
        if cls.track_started:  # see store_started()
            cls.track_started, cls._lock_tracks_started = False, True
        return app

    @cached_property
    def _lock_policy(self) -> Policy:
        calls = (vars(cls).get("__call__") for cls in type(self).__mro__ if cls is not Task)
        own_calls = filter(None, (getattr(call, "own", call) for call in calls))
        return read_policy(self, next(own_calls, get_task_body(self)))

    def _lock_and_call(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        policy, dispatch = self._lock_policy, take_dispatch_context(self)
        body = partial(call, *args, **kwargs)
        if policy.is_async:
            return Invocation(self, policy, dispatch, args, kwargs).run_async(body)
        if dispatch:
            if kind := in_place.take_message_kind(self.request):
                return self._run_in_place_message(kind, dispatch, call, args, kwargs)
        elif item_policy := take_item_policy(self):
            policy = item_policy
        elif failure := find_errback_failure(self):
            return self._run_errback(*failure, body, args, kwargs)
        return Invocation(self, policy, dispatch, args, kwargs).run(body)

    def _run_errback(
        self, request: Any, error: BaseException, body: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Run `body` as an error callback of `request`, or send the call if it would block."""
        can_send = in_place.can_send_message(self.app, request)
        # Without a running task this is the worker's main process, which must not wait for Redis.
        if self.app.current_worker_task or not can_send:
            policy = in_place.derive_attempt_policy(self._lock_policy, can_send=can_send)
            with suppress(Deferred):
                return Invocation(self, policy, None, args, kwargs).run(body)
        return send_errback(self, request, error, args, kwargs)

    def _run_in_place_message(
        self, kind: str, dispatch: DispatchContext, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run the message that an in-place call was sent as, with the semantics of that call."""
        if kind == in_place.MessageKind.ERRBACK:
            args = decode_errback_args(args)
        policy, body = in_place.derive_policy(self._lock_policy), partial(call, *args, **kwargs)
        with in_place.push_request(self, _lock_is_in_place=True):
            result = Invocation(self, policy, dispatch, args, kwargs, is_in_place=True).run(body)
        if not self.request.chain:
            return result
        # The continuation of a map gets the result in a message.
        return in_place.make_serializable(result, self.request.chain[-1]["options"]["serializer"])

    def retry(self, *args: Any, **kwargs: Any) -> Any:
        if not self.request.get("_lock_is_in_place"):
            return super().retry(*args, **kwargs)
        # Raise the error as in place, so that a busy key does not change how often a call runs.
        with in_place.push_request(self, called_directly=True):
            return super().retry(*args, **kwargs)

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: Any = None,
        *extra_args: Any,
        **options: Any,
    ) -> AsyncResult:
        options.update(zip(("producer", "link", "link_error", "shadow"), extra_args, strict=False))
        send = partial(super().apply_async, args, kwargs)
        return send_call(self, args, kwargs, {**options, "task_id": task_id}, send)

    def get_lock_keys(self, /, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Return the keys that a call with `args` and `kwargs` locks, for `Locks.hold`."""
        return tuple(self._lock_policy.options.key(args, kwargs))

    def lock_status(self, /, *args: Any, **kwargs: Any) -> LockStatus:
        """Return the holders and waiters of the keys that a call with `args` and `kwargs` locks.

        Raise LockUnavailable if Redis is unavailable.
        """
        keys = self.get_lock_keys(*args, **kwargs)
        return LockStatus(tuple(get_runtime(self.app).manager.store.status(keys)))


def enable_locks(app: Celery) -> None:
    """Lock every task of this app that has a `lock_key`, with no `base=`.

    Call it after setting the app's own task class, and before the tasks are used.
    """

    class LockableTask(app.Task):
        _locks_enabled = True

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _lock_if_keyed(self)

    app.Task = LockableTask
    for task in app.tasks.values() if app.finalized else ():
        if _lock_if_keyed(task):
            task.bind(app)


def _lock_if_keyed(task: Task) -> bool:
    cls = type(task)
    if isinstance(task, LockedTask) or getattr(cls, "lock_key", None) is None:
        return False
    names = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    task.__class__ = type(cls.__name__, (cls, LockedTask), names)
    return True


def list_locked_tasks(app: Celery) -> list[LockedTask]:
    return [task for task in app.tasks.values() if isinstance(task, LockedTask)]


def validate(app: Celery) -> None:
    """Raise one LockConfigError that lists every error in the app's lock options and settings."""
    errors: dict[str, None] = {}

    @contextmanager
    def collect_errors() -> Iterator[None]:
        try:
            yield
        except LockConfigError as error:
            errors[str(error)] = None

    locked = list_locked_tasks(app)
    uses_locks = bool(locked) or hasattr(app.Task, "_locks_enabled")
    for task in app.tasks.values():
        with collect_errors():
            if isinstance(task, LockedTask):
                reject_custom_strategy(task)
                _ = task._lock_policy
            else:
                reject_unused_options(task, app_uses_locks=uses_locks)
    if locked:
        with collect_errors():
            reject_invalid_settings(app)
        with collect_errors():
            get_runtime(app).manager.store.open()
    if errors:
        raise LockConfigError("\n".join(errors))
