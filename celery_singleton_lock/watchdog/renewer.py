"""The watchdog's check-ins with Redis."""

import logging
import queue
import threading
from dataclasses import dataclass

from ..errors import LockUnavailable
from ..store import clock
from ..store.messages import CheckIn, CheckInReply, ReleaseRequest
from ..store.records import replace
from ..store.store import Store
from .controls import ControlCache
from .registry import WatchdogRegistry

logger = logging.getLogger("celery_singleton_lock")

# A server that replaces an unresponsive one must receive a check-in within its shortest quiet
# period. So after this many seconds without a reply, another is sent on a new connection.
_REPLY_TIMEOUT = 0.5
_MAX_IN_FLIGHT = 12
_MAX_PENDING_RELEASES = 10_000  # buffered during an outage; any other leases expire


@dataclass
class Exchange:
    check_in: CheckIn
    min_ttl: float
    sent_at: float
    follows_timeout: bool
    lease_start: float = 0.0  # never later than when the check-in was sent
    reply: CheckInReply | None = None
    error: Exception | None = None


class Renewer:
    """Sends check-ins on threads of its own, so that no deadline ever waits on I/O."""

    def __init__(self, store: Store) -> None:
        self.in_flight_count = 0
        self.releases: list[ReleaseRequest] = []
        self.epoch: str | None = None
        self.epoch_seen_at = 0.0
        self._store = store
        self._registry = WatchdogRegistry(store)
        self._controls = ControlCache(store)
        self._counter: str | None = None
        self._damaged_key: str | None = None
        self._is_down = False
        self._thread_count = 0
        self._last_sent_at = 0.0
        self._last_completed_sent_at = 0.0  # when that check-in was sent
        self._is_awaiting_reply = False  # no reply since the last check-in was sent
        self._outbox: queue.SimpleQueue[Exchange | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Exchange] = queue.SimpleQueue()

    def is_check_in_due(self, now: float, scheduled_at: float) -> bool:
        if self._is_awaiting_reply:
            scheduled_at = self._last_sent_at + _REPLY_TIMEOUT
        return now >= scheduled_at and self.in_flight_count < _MAX_IN_FLIGHT

    def send(self, check_in: CheckIn, min_ttl: float) -> None:
        releases, self.releases = tuple(self.releases[-_MAX_PENDING_RELEASES:]), []
        check_in = replace(
            self._controls.add_controls(check_in),
            releases=releases,
            counter=self._counter,
            registry_version=self._registry.version,
            remembered=tuple(self._registry.remembered.items()),
        )
        self.in_flight_count += 1
        if self.in_flight_count > self._thread_count:
            self._thread_count += 1
            threading.Thread(target=self._send_check_ins, name="lock-renewer", daemon=True).start()
        self._last_sent_at = clock.now()
        self._outbox.put(Exchange(check_in, min_ttl, self._last_sent_at, self._is_awaiting_reply))
        self._is_awaiting_reply = True

    def receive(self, timeout: float) -> Exchange | None:
        try:
            exchange = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        self.in_flight_count -= 1
        if exchange.reply or exchange.sent_at == self._last_sent_at:
            self._is_awaiting_reply = False
        if exchange.reply is None:
            self.releases[:0] = exchange.check_in.releases
        if exchange.sent_at > self._last_completed_sent_at:  # otherwise a newer one has completed
            self._last_completed_sent_at = exchange.sent_at
            self._log_outage(exchange.error)
            if exchange.reply:
                self._apply_reply(exchange.reply)
                self._controls.update(exchange.check_in, exchange.reply)
        return exchange

    def close(self) -> None:
        self._registry.close()
        self._controls.close()
        for _ in range(self._thread_count):
            self._outbox.put(None)

    def _log_outage(self, error: Exception | None) -> None:
        if error and not self._is_down:
            unexpected = None if isinstance(error, LockUnavailable) else error
            logger.warning("Locks are paused. %s", error, exc_info=unexpected)
        elif self._is_down and not error:
            logger.warning("Locks resume. Redis (%s) is back.", self._store.address.label)
        self._is_down = error is not None

    def _apply_reply(self, reply: CheckInReply) -> None:
        self._counter = reply.counter
        self._registry.update(reply, is_new_epoch=reply.epoch != self.epoch)
        if reply.epoch != self.epoch:
            self.epoch, self.epoch_seen_at = reply.epoch, clock.now()
        if reply.damaged and reply.damaged != self._damaged_key:
            message = (
                "The record of key %r in Redis was damaged. The key stays reserved for its holders."
            )
            logger.warning(message, reply.damaged)
        self._damaged_key = reply.damaged

    def _send_check_ins(self) -> None:
        for exchange in iter(self._outbox.get, None):
            try:
                if exchange.follows_timeout:
                    self._store.drop_idle_connections()
                exchange.lease_start = self._store.get_lease_start(exchange.min_ttl)
                exchange.reply = self._store.check_in(exchange.check_in)
            except Exception as error:
                exchange.error = error
            self._inbox.put(exchange)
