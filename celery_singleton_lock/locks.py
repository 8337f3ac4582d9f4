"""The locks that tasks take, for views, scripts and operators."""

import math
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import lru_cache
from types import TracebackType
from typing import Literal, Protocol

from celery import Celery, Task

from .config.keys import clean_keys
from .config.options import READERS
from .config.rates import Limit, read_limit_and_rates
from .config.readers import build_duration_reader
from .errors import LockConfigError
from .lease.acquiring import WaitPolicy
from .lease.block import Block
from .lease.ownership import HeldLock
from .store.clock import milliseconds
from .store.key_waiters import cancel_waiters, iter_waiters
from .store.messages import AcquireRequest, LockSpec
from .store.status import KeyStatus, Waiter
from .store.store import Store
from .task.events import LockEvents
from .task.pausing import record_pause
from .task.runtime import get_runtime, host
from .task.workflow import scope_keys_to_workflows

_read_duration = build_duration_reader(0, 365 * 24 * 3600)


class Hold(Protocol):
    """The context manager that `Locks.hold` returns, for one `with` or `async with` statement."""

    def __enter__(self) -> HeldLock: ...

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

    async def __aenter__(self) -> HeldLock: ...

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...


class Locks:
    """The lock client of `app`. Cheap to create, thread-safe and fork-safe.

    Every method raises LockUnavailable if Redis is unavailable.
    """

    def __init__(self, app: Celery) -> None:
        self._app = app

    @property
    def _store(self) -> Store:
        return get_runtime(self._app).manager.store

    def hold(
        self,
        keys: str | Iterable[str],
        wait: float | timedelta = 0,
        ttl: float | timedelta | None = None,
        limit: int | Literal["shared"] | Limit = 1,
    ) -> Hold:
        """Hold one key, or all of several, for a `with` or an `async with` block.

        For the keys of a task, pass `task.get_lock_keys(...)`. With no keys, it takes no lock.
        Raises LockBusy after `wait` seconds, and LockLost if the block had to be stopped.
        `ttl` and `limit` are as `lock_ttl` and `lock_limit`, or `limit` is a Limit with a rate.
        The lease is renewed.
        Inside a Django transaction, the keys are held until it commits or rolls back.
        """
        runtime = get_runtime(self._app)
        ttl = runtime.default_ttl if ttl is None else READERS["ttl"]("ttl", ttl)
        limit, rates = read_limit_and_rates("limit", limit)
        keys = scope_keys_to_workflows(clean_keys(keys))
        key_rates = tuple((key, *rate) for key in keys for rate in rates) if rates else ()
        request = AcquireRequest(_build_spec(ttl, limit, host.name), keys, rates=key_rates)
        wait_policy = WaitPolicy(READERS["wait"]("wait", wait), waits_through_quiet=True)
        return Block(runtime.manager, request, wait_policy, LockEvents(request))

    def list(self) -> list[KeyStatus]:
        """Return every key that is held, cooling down, waited for or claimed, in order of key."""
        return self._store.list_keys_in_use()

    def status(self, key: str) -> KeyStatus:
        return self._store.status([_read_single_key(key)])[0]

    def iter_waiters(self, key: str) -> Iterator[Waiter]:
        """Yield every waiter and registered call of `key`, with its wait queue first, in order."""
        return iter_waiters(self._store, _read_single_key(key))

    def cancel_waiters(self, key: str, task: Task | str | None = None) -> int:
        """End the waiters and registered calls of `key` as drops, and return their count.

        With `task`, a task or its name, only its calls end. Running bodies and later calls are
        not affected. A blocked `hold` raises LockBusy.
        """
        return cancel_waiters(self._store, _read_single_key(key), getattr(task, "name", task))

    def revoke(self, key: str) -> KeyStatus:
        """Stop the holders of `key`, clear its cooldown and claims, and return its prior status.

        The key is free once its holders have stopped, or their leases have ended.
        """
        return self._store.revoke(_read_single_key(key))

    def pause_key(self, key: str, duration: float | timedelta | None = None) -> None:
        """Start nothing on `key` for `duration` seconds, or with None until `resume_key`.

        Running bodies finish, and waiters keep their order. It never shortens an earlier pause.
        If a body pauses its own key and then retries, the retry keeps its queue position.
        """
        key = _read_single_key(key)
        duration = None if duration is None else _read_duration("duration", duration)
        self._store.run_control("pause", key=key, duration=duration and milliseconds(duration))
        record_pause(key, math.inf if duration is None else duration)

    def resume_key(self, key: str) -> None:
        """End the pause of `key`, if it has one."""
        self._store.run_control("resume", key=_read_single_key(key))

    def set_limit(self, key: str, limit: int | Literal["shared"]) -> None:
        """Replace every task's and hold's limit on `key` with `limit`, until `reset_limit`.

        Running bodies finish. Ordered and superseding tasks still run one at a time.
        """
        limit = READERS["limit"]("limit", limit)
        self._store.run_control("set_limit", key=_read_single_key(key), limit=limit)

    def reset_limit(self, key: str) -> None:
        """Undo `set_limit` on `key`."""
        self._store.run_control("set_limit", key=_read_single_key(key))


@lru_cache
def _build_spec(ttl: float, limit: int, worker: str) -> LockSpec:
    return LockSpec(ttl=ttl, limit=limit, worker=worker, outside_worker=not host.is_worker)


def _read_single_key(key: str) -> str:
    keys = clean_keys(key)
    if len(keys) != 1:
        raise LockConfigError(f"key must be exactly one key, not {len(keys)}.")
    return keys[0]
