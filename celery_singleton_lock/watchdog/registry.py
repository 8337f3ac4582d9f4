"""A watchdog's cache of the store's other users, to restore it after Redis loses its data."""

import threading
import time
from contextlib import closing, suppress

from ..errors import LockUnavailable
from ..store.messages import CheckInReply
from ..store.store import Store


class WatchdogRegistry:
    def __init__(self, store: Store) -> None:
        self.version: str | None = None
        self.remembered: dict[str, int] = {}  # to report in the next check-in
        self._store = store
        self._workers: dict[str, int] = {}
        self._external_leases: dict[str, tuple[str, int]] = {}
        self._released_tokens: set[str] = set()
        self._listener: threading.Thread | None = None

    def update(self, reply: CheckInReply, *, is_new_epoch: bool) -> None:
        released, self._released_tokens = self._released_tokens, set()
        if not is_new_epoch:
            self.remembered = {}
        else:  # keep the entries just reported, in case Redis has lost those too
            external_leases = [
                entry for token, entry in self._external_leases.items() if token not in released
            ]
            for process, ttl in [*self._workers.items(), *external_leases]:
                self.remembered[process] = max(ttl, self.remembered.get(process, 0))
        self.version = reply.registry_version
        self._workers = self._workers if reply.registry is None else reply.registry
        self._external_leases = {
            token: entry for token, entry in reply.external_leases.items() if token not in released
        }
        if self._external_leases and not (self._listener and self._listener.is_alive()):
            self._listener = threading.Thread(
                target=self._receive_releases, name="lock-registry", daemon=True
            )
            self._listener.start()

    def close(self) -> None:
        self._external_leases = {}

    def _receive_releases(self) -> None:
        """Collect the tokens of released external leases.

        A script may release its lease and exit, and Redis may restart, between two check-ins.
        """
        with suppress(LockUnavailable), closing(self._store.iter_releases()) as releases:
            for token in releases:
                if token:
                    self._released_tokens.add(token)
                if not self._external_leases:
                    return
        for _ in range(40):  # an ACL may deny the channel, so do not resubscribe at every check-in
            if self._external_leases:
                time.sleep(0.25)
