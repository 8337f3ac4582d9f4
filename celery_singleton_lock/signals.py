"""Celery signals about locks.

A receiver is called as `receiver(sender, event, **kwargs)`, in the process that runs the body. A
worker sends `lock_busy` and `lock_skipped` from its main process when it waits or drops there.
`sender` is the task, or None for `Locks.hold`. What a receiver raises is logged and ignored.
"""

from dataclasses import dataclass

from celery.utils.dispatch import Signal

from .store.status import Holder

__all__ = ["LockEvent", "lock_acquired", "lock_busy", "lock_lost", "lock_released", "lock_skipped"]


@dataclass(frozen=True, slots=True, kw_only=True)
class LockEvent:
    keys: tuple[str, ...]
    task_name: str | None
    task_id: str | None
    holder: Holder | None = None  # the holder that blocked the attempt
    waited: float = 0  # seconds since the first attempt
    held: float = 0  # seconds
    reason: str = ""  # one line, safe to print


lock_acquired = Signal(name="lock_acquired")
lock_released = Signal(name="lock_released")
lock_busy = Signal(name="lock_busy")
lock_skipped = Signal(name="lock_skipped")
lock_lost = Signal(name="lock_lost")
