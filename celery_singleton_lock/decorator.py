"""`locked_task`. The stubs of Celery's own decorators lose a task's types once it has a base."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Protocol, Unpack, overload

from celery import Celery, Task, shared_task
from celery.exceptions import CeleryError

from .errors import LockConfigError
from .store.status import LockStatus
from .task import typed_options as types
from .task.base import LockedTask

if TYPE_CHECKING:
    from .django import DjangoLockedTask

    class TypedTask[**P, R](Task[P, R]):
        """A LockedTask, as a type checker sees it."""

        def get_lock_keys(self, /, *args: P.args, **kwargs: P.kwargs) -> tuple[str, ...]: ...

        def lock_status(self, /, *args: P.args, **kwargs: P.kwargs) -> LockStatus: ...

    class TypedDjangoTask[**P, R](TypedTask[P, R]):
        """A DjangoLockedTask, as a type checker sees it."""

        def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None: ...

        def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None: ...

    class TypedCustomTask[**P, R](TypedDjangoTask[P, R]):
        """A task with a custom base class. Without intersection types, its attributes are Any."""

        def __getattr__(self, name: str) -> Any: ...

    class Exactly[T](Protocol):
        """An instance of `T` and of no subclass. The setter makes `T` invariant."""

        @property  # type: ignore[override]
        def __class__(self, /) -> type[T]: ...

        @__class__.setter
        def __class__(self, value: type[T], /) -> None: ...

    class CustomTaskDecorator[Bind](Protocol):
        """Selects by `Bind`, so that one overload of `locked_task` serves both values of `bind`."""

        @overload
        def __call__[**P, R](
            self: CustomTaskDecorator[Literal[True]], body: Callable[Concatenate[Any, P], R], /
        ) -> TypedCustomTask[P, R]: ...

        @overload
        def __call__[**P, R](self, body: Callable[P, R], /) -> TypedCustomTask[P, R]: ...

    class InvalidTaskOption(CeleryError):
        """Not callable, so a type checker rejects it as a decorator, by this name.

        Without celery-types, mypy matches `Exactly` with any subclass. CeleryError is then Any,
        which makes this callable, so a custom base class's options are still accepted.
        """


@overload
def locked_task[**P, R](
    app: Celery | None = None,
    /,
    *,
    base: type[Exactly[LockedTask]] = ...,
    bind: Literal[False] = False,
    **options: Unpack[types.TaskOptions],
) -> Callable[[Callable[P, R]], TypedTask[P, R]]: ...


@overload
def locked_task[**P, R](
    app: Celery | None = None,
    /,
    *,
    base: type[Exactly[LockedTask]] = ...,
    bind: Literal[True],
    **options: Unpack[types.TaskOptions],
) -> Callable[[Callable[Concatenate[Any, P], R]], TypedTask[P, R]]: ...


@overload
def locked_task[**P, R](
    app: Celery | None = None,
    /,
    *,
    base: type[Exactly[DjangoLockedTask]],
    bind: Literal[False] = False,
    **options: Unpack[types.TaskOptions],
) -> Callable[[Callable[P, R]], TypedDjangoTask[P, R]]: ...


@overload
def locked_task[**P, R](
    app: Celery | None = None,
    /,
    *,
    base: type[Exactly[DjangoLockedTask]],
    bind: Literal[True],
    **options: Unpack[types.TaskOptions],
) -> Callable[[Callable[Concatenate[Any, P], R]], TypedDjangoTask[P, R]]: ...


# These two base classes add no option, so keep a call that failed above from matching below.
@overload
def locked_task(
    app: Celery | None = None,
    /,
    *,
    base: type[Exactly[LockedTask] | Exactly[DjangoLockedTask]],
    **options: Any,
) -> InvalidTaskOption: ...


# A custom base class may add options. mypy 2.5 lacks TypedDict's `extra_items`, hence this list.
@overload
def locked_task[Bind: (Literal[False], Literal[True]) = Literal[False]](  # type: ignore[overload-cannot-match]
    app: Celery | None = None,
    /,
    *,
    base: type[LockedTask],
    bind: Bind = ...,
    lock_key: types.LockKey = ...,
    lock_on_busy: types.OnBusy = ...,
    lock_on_lost: types.OnLost = ...,
    lock_ttl: types.Duration = ...,
    lock_wait: types.Duration = ...,
    lock_retry_delay: types.Duration = ...,
    lock_retry_delay_max: types.Duration = ...,
    lock_max_retries: int | None = ...,
    lock_limit: types.Permits = ...,
    lock_rate: types.Rate = ...,
    lock_fair_by: str | Callable[..., object] | None = ...,
    lock_max_debounce: types.Duration = ...,
    lock_max_waiting: int | None = ...,
    lock_min_hold: types.Duration = ...,
    lock_max_hold: types.Duration = ...,
    lock_unique: types.Unique = ...,
    lock_on_duplicate: types.OnDuplicate = ...,
    lock_ordered: bool = ...,
    lock_scope: types.Scope = ...,
    lock_missing_after: types.Duration = ...,
    lock_skip_result: object = ...,
    **options: Any,
) -> CustomTaskDecorator[Bind]: ...


def locked_task(app: Celery | None = None, /, **options: Any) -> Any:
    """Return `app.task(base=LockedTask, **options)`, typed. Use `shared_task` if `app` is None."""
    base = options.setdefault("base", LockedTask)
    if not (app is None or isinstance(app, Celery)):
        raise LockConfigError(
            "locked_task takes an app. Write @locked_task(app) or @locked_task()."
        )
    if not (isinstance(base, type) and issubclass(base, LockedTask)):
        raise LockConfigError(f"locked_task has base={base!r}. Make that inherit from LockedTask.")
    return (shared_task if app is None else app.task)(**options)
