"""Helpers for an application's tests. With `lock_url="memory://"` they need no Redis."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Literal

from celery import Celery

from .config.options import READERS
from .errors import LockConfigError
from .lease.ownership import get_current_ownership
from .locks import Locks
from .store import clients
from .store.clock import milliseconds
from .task import base
from .task.runtime import discard_runtime, get_runtime

__all__ = ["advance_clock", "held_elsewhere", "lose_lock", "reset", "validate"]


def advance_clock(app: Celery, seconds: float | timedelta) -> None:
    """Advance time by `seconds` for pauses, rates, `lock_min_hold` and `lock_max_debounce`.

    Waiters that may now start are notified. Leases, `wait` and Celery's countdowns keep real time.
    """
    store = get_runtime(app).manager.store
    if not store.address.in_memory:
        raise LockConfigError(
            'advance_clock cannot change the time of a Redis server. Set lock_url="memory://".'
        )
    store.run_control("advance_clock", duration=milliseconds(READERS["wait"]("seconds", seconds)))


@contextmanager
def held_elsewhere(
    app: Celery, key: str | Iterable[str], limit: int | Literal["shared"] = 1
) -> Iterator[None]:
    """Hold `key` on another thread. A `hold` on the test's own thread would be re-entered."""
    held: Future[None] = Future()
    done = threading.Event()

    def hold_key() -> None:
        try:
            with Locks(app).hold(key, limit=limit):
                held.set_result(None)
                done.wait()
        except Exception as error:
            if not held.done():
                held.set_exception(error)

    holder = threading.Thread(target=hold_key, name="held-elsewhere", daemon=True)
    holder.start()
    try:
        held.result()
        yield
    finally:
        done.set()
        holder.join()


def lose_lock(*args: object, **kwargs: object) -> None:
    """Lose the running body's lock here, as an outage would. Call it from a mock in the body."""
    block = get_current_ownership()
    target = block.leases[0].target
    target.interrupt("expired")
    if target.stopped:
        block.check()


def reset(app: Celery) -> None:
    """Clear `memory://`, stop the lock threads of `app`, and discard its cached settings.

    A real Redis or broker is not modified.
    """
    if str(app.conf.broker_write_url).startswith("memory://"):
        app.control.purge()  # or the next test's worker would run unregistered calls
    discard_runtime(app)
    clients.clear_memory()
    for task in base.list_locked_tasks(app):
        task.__dict__.pop("_lock_policy", None)


def validate(app: Celery) -> None:
    """Raise LockConfigError if lock options or settings would stop a worker at start."""
    app.loader.import_default_modules()
    base.validate(app)
