"""The exceptions. Each is reconstructed from its `args`, so any result backend can store it."""

# It imports Celery, which the watchdog process does not load.
lazy from .skipped import LockSkipped as LockSkipped


class LockError(Exception):
    """The base of every error in this package."""


class LockBusy(LockError):
    """The key is busy, and the wait timeout has expired."""


class LockDuplicate(LockBusy):
    """lock_unique did not send this call. `task_id` is the id of the existing equal call."""

    def __init__(self, message: str, task_id: str | None = None) -> None:
        super().__init__(message, task_id)
        self.task_id = task_id

    def __str__(self) -> str:
        return str(self.args[0])


class LockLost(LockError):
    """The body was stopped part-way, because it could not keep its lock."""


class LockUnavailable(LockError):
    """Redis could not determine whether the key is free, so the body did not run."""


class LockConfigError(LockError):
    """An option, a setting or a key is invalid. The message names the fix."""
