"""Finding options and settings that would silently do nothing."""

import inspect

from celery import Celery, Task

from ..celery_compat.task_options import uses_default_strategy
from ..errors import LockConfigError
from . import options
from .setting_names import find_similar_name, reject_unread_settings

_LEGACY_OPTIONS = {
    "unique_on": 'lock_key, a template such as "account:{account_id}", and lock_unique=True',
    "raise_on_duplicate": 'lock_unique=True and lock_on_duplicate="raise"',
    "lock_expiry": "nothing: the lease is renewed. lock_max_hold bounds a run",
    "once": "lock_key and lock_unique=True",
}
_LEGACY_BASES = ("Singleton", "QueueOnce")


def reject_unknown_options(task: Task) -> None:
    """Raise LockConfigError if the locked `task` has a misspelt or another library's option."""
    for name in dir(task):
        if name in options.NAMES or name == "lock_status" or name.startswith("_"):
            continue
        if name in _LEGACY_OPTIONS:
            # During a migration, the task may have the other library's base class too.
            if any(base.__name__ in _LEGACY_BASES for base in type(task).__mro__):
                continue
            raise LockConfigError(_describe_legacy_option(task, name))
        similar_name = find_similar_name(name, options.NAMES)
        is_helper = inspect.isfunction(inspect.getattr_static(task, name, None))
        if similar_name or (name.lower().startswith("lock_") and not is_helper):
            fix = (
                f"Did you mean {similar_name}?"
                if similar_name
                else f"Use {', '.join(options.NAMES)}."
            )
            raise LockConfigError(f"Task {task.name}: {name} is not a lock option. {fix}")


def reject_unused_options(task: Task, *, app_uses_locks: bool) -> None:
    """Raise LockConfigError if `task`, which is not locked, has a lock option.

    Inherited attributes are allowed, because its base class may be another library's.
    """
    own, *bases = type(task).__mro__
    names = [name for name in vars(own) if not any(name in vars(base) for base in bases)]
    for name in ["lock_key", *names] if app_uses_locks else names:
        if app_uses_locks and name in _LEGACY_OPTIONS:
            raise LockConfigError(_describe_legacy_option(task, name))
        # An app that does not use this package may have a lock_ttl of its own.
        similar_name = find_similar_name(name, options.NAMES if app_uses_locks else ["lock_key"])
        if similar_name and getattr(task, name, None) is not None:
            suggestion = f"Did you mean {similar_name}? " if similar_name != name else ""
            raise LockConfigError(
                f"Task {task.name}: {name} has no effect, and the task is not locked. {suggestion}"
                "Add base=LockedTask, or give it a lock_key and call enable_locks(app) before "
                "defining tasks. A base class of your own must also inherit from LockedTask."
            )


def reject_invalid_settings(app: Celery) -> None:
    """Raise LockConfigError for a setting of `app` that a worker cannot apply."""
    if app.conf.task_protocol != 2:
        raise LockConfigError("Locks need message headers. Set task_protocol to 2, its default.")
    reject_unread_settings(app.conf)


def reject_custom_strategy(task: Task) -> None:
    """Raise LockConfigError if a message of the locked `task` would bypass the wait queue."""
    try:
        if uses_default_strategy(task):
            return
        cause = "does not pass each message to Celery's default strategy"
    except Exception as error:
        cause = f"raised {type(error).__name__} when it was checked with a mock consumer"
    raise LockConfigError(
        f"Task {task.name}: its Strategy or start_strategy {cause}, so a message whose key is busy "
        "could not wait, and would be lost. Remove LockedTask and the lock_* options from this "
        "task, and take the lock in its body (the batch's, with celery-batches): "
        "`with Locks(app).hold(key, wait=3600):`."
    )


def _describe_legacy_option(task: Task, name: str) -> str:
    return (
        f"Task {task.name}: {name} belongs to another lock library, and has no effect here. "
        f"Replace it with {_LEGACY_OPTIONS[name]}."
    )
