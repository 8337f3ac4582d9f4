"""The per-process resources for one store."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..store.store import Store
from .subscriber import NotificationSubscriber
from .watchdog_client import WatchdogClient

_MAX_ASYNC_THREADS = 8  # threads that call Redis for all of a process's coroutines


class LockManager:
    """Starts its threads and opens its connections lazily."""

    def __init__(self, store: Store, connect: Callable[[Store, float], WatchdogClient]) -> None:
        self.store = store
        self.subscriber = NotificationSubscriber(store)
        self.executor = ThreadPoolExecutor(_MAX_ASYNC_THREADS, thread_name_prefix="lock-async")
        self.is_inherited = False  # True in a forked child, which owns none of the leases
        self.stagger_mutex = threading.Lock()
        self._connect = connect
        self._connect_mutex = threading.Lock()
        self._watchdog: WatchdogClient | None = None

    def get_watchdog(self, ttl: float) -> WatchdogClient:
        """Return the watchdog client, prepared for a lease of `ttl`, or raise LockUnavailable."""
        client = self._watchdog
        if client is None or client.is_broken:
            with self._connect_mutex:
                if self._watchdog is client:
                    if client:
                        client.close()
                    self._watchdog = self._connect(self.store, ttl)
                client = self._watchdog
            assert client
        client.prepare(ttl)
        return client

    def disown(self) -> None:
        """Mark this manager as inherited by a fork, and close its watchdog connection.

        An open connection would hide the parent's death from the watchdog.
        """
        self.is_inherited = True
        if self._watchdog:
            self._watchdog.close()

    def close(self) -> None:
        self.subscriber.close()
        self.executor.shutdown()
        if self._watchdog:
            self._watchdog.close()
