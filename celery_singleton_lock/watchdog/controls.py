"""A watchdog's cache of pauses and limit overrides, to restore them after Redis loses its data."""

import threading
import time
from collections import deque
from contextlib import closing, suppress

from ..errors import LockUnavailable
from ..store.messages import CheckIn, CheckInReply, KeyControl
from ..store.records import replace
from ..store.store import Store

_RESUBSCRIBE_DELAY = 5.0  # seconds; check-ins report the changes meanwhile
_PRUNE_INTERVAL = 60_000  # milliseconds


class ControlCache:
    """Caches the controls that the store reports. lua/lib/controls.lua merges them back in."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._controls: dict[str, KeyControl] = {}  # by key
        self._published: deque[KeyControl] = deque()  # from the listener's thread
        self._sequence: str | None = None
        self._epoch: str | None = None
        self._unrestored: tuple[KeyControl, ...] = ()
        self._pruned_at = 0
        self._is_listening = self._is_closed = False

    def add_controls(self, check_in: CheckIn) -> CheckIn:
        if check_in.in_worker and not self._is_listening:
            self._is_listening = True
            threading.Thread(
                target=self._receive_controls, name="lock-controls", daemon=True
            ).start()
        return replace(
            check_in,
            known_epoch=self._epoch,
            control_sequence=self._sequence,
            controls=self._unrestored,
        )

    def update(self, check_in: CheckIn, reply: CheckInReply) -> None:
        """Apply `reply`, which the store gave to `check_in`."""
        published = [self._published.popleft() for _ in range(len(self._published))]
        if reply.epoch != self._epoch:
            # Both, since `published` may be from either side of the loss of data.
            self._unrestored = (*{*self._unrestored, *self._controls.values(), *published},)
        elif check_in.controls is self._unrestored:
            self._unrestored = ()
        self._epoch, self._sequence = reply.epoch, reply.control_sequence
        for control in (*published, *reply.controls):
            if control.sequence > self._controls.setdefault(control.key, control).sequence:
                self._controls[control.key] = control
        if abs(reply.now - self._pruned_at) > _PRUNE_INTERVAL:
            controls, self._pruned_at = self._controls.items(), reply.now
            self._controls = {key: each for key, each in controls if each.expires > reply.now}

    def close(self) -> None:
        self._is_closed = True

    def _receive_controls(self) -> None:
        """Collect published controls.

        A key may be paused or resumed, and Redis restarted, between two check-ins.
        """
        while not self._is_closed:
            with suppress(LockUnavailable), closing(self._store.watch_controls()) as controls:
                for control in controls:
                    if control:
                        self._published.append(control)
                    if self._is_closed:
                        return
            time.sleep(_RESUBSCRIBE_DELAY)
