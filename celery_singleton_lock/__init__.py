"""A Celery task never runs twice at the same moment across a worker fleet."""

from .config.keys import by_arguments
from .config.rates import Limit
from .decorator import locked_task
from .errors import (
    LockBusy,
    LockConfigError,
    LockDuplicate,
    LockError,
    LockLost,
    LockSkipped,
    LockUnavailable,
)
from .lease.ownership import HeldLock, current_lock
from .locks import Locks
from .store.status import Holder, KeyStatus, LockStatus, RateUsage, UniqueClaim, Waiter
from .task.base import LockedTask, enable_locks
from .task.workflow import detached
from .worker import startup as _startup  # noqa: F401  (connects to the worker's signals)

__all__ = [
    "HeldLock",
    "Holder",
    "KeyStatus",
    "Limit",
    "LockBusy",
    "LockConfigError",
    "LockDuplicate",
    "LockError",
    "LockLost",
    "LockSkipped",
    "LockStatus",
    "LockUnavailable",
    "LockedTask",
    "Locks",
    "RateUsage",
    "UniqueClaim",
    "Waiter",
    "by_arguments",
    "current_lock",
    "detached",
    "enable_locks",
    "locked_task",
]
