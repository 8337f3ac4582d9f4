"""Keeps a process's waiters in the store's wait queues, and delivers their notifications."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Protocol

from ..errors import LockUnavailable
from ..store.messages import (
    AcquireRequest,
    Batch,
    CallArrival,
    Denied,
    MemberUpdate,
    Reason,
    Withdrawal,
)
from ..store.store import KEYS_PER_SCRIPT, Store

logger = logging.getLogger("celery_singleton_lock")

_PAGE_SIZE = 100
_HEARTBEAT_INTERVAL = 1.0
_BATCH_INTERVAL = 0.003  # seconds; a burst then costs one call for several tasks
_FULL_STORE_INTERVAL = 0.1  # seconds between attempts to store a page of waiters
_WARNING_INTERVAL = 60.0
_MAX_RESUBSCRIBE_DELAY = 5.0  # seconds between attempts to subscribe


def _peek_page[Item](items: deque[Item]) -> tuple[Item, ...]:
    """Return the first page of `items`, without removing it before the store has replied.

    Other threads may append concurrently.
    """
    return tuple(items[n] for n in range(min(len(items), _PAGE_SIZE)))


class Waiter(Protocol):
    """A queued acquire request.

    Its methods are called on the subscriber's threads, and must not block.
    """

    @property
    def acquire_request(self) -> AcquireRequest: ...

    @property
    def is_waiting(self) -> bool:
        """False during the waiter's own attempt, which determines its queue position."""

    def on_notification(self, standby: bool) -> None: ...

    def on_reply(self, denial: Denied) -> None: ...


class NotificationSubscriber:
    """Enqueues waiters and receives their notifications. No public method calls Redis.

    Two threads, started with the first waiter, do the I/O.

    The store unregisters a subscriber that misses a notification, and deactivates its waiters. This
    class enqueues them again, with their old tickets, once `is_ready` returns True.
    """

    def __init__(self, store: Store, is_ready: Callable[[], bool] = lambda: True) -> None:
        self.name = secrets.token_hex(8)
        self._store = store
        self._is_ready = is_ready
        self._waiters: dict[str | None, Waiter] = {}  # by message id
        self._to_enqueue: deque[Waiter] = deque()
        self._unstored: dict[Waiter, None] = {}  # for which a full Redis had no memory, in order
        self._withdrawals: deque[Withdrawal] = deque()
        self._arrivals: deque[CallArrival] = deque()
        self._members: deque[MemberUpdate] = deque()
        self._recalls: deque[str] = deque()
        # Their enqueue may reach Redis after their grant, so forget() must withdraw them.
        self._unconfirmed: set[Waiter] = set()
        self._retry_unstored_at = self._warn_at = 0.0
        self._changed = threading.Event()
        self._start_once = threading.Lock()
        self._subscribed = self._must_register = self._is_deactivated = self._closed = False

    def enqueue(self, waiter: Waiter) -> None:
        """Enqueue `waiter`, or confirm its queue position. `waiter.on_reply` gets the reply."""
        self._must_register = self._must_register or not self._waiters  # idle subscribers expire
        self._waiters[waiter.acquire_request.message_id] = waiter
        self._to_enqueue.append(waiter)
        self._signal_change()

    def forget(self, waiter: Waiter, *, withdraw: bool) -> None:
        """Stop tracking `waiter`. Pass `withdraw=False` if its last attempt has dequeued it."""
        request = waiter.acquire_request
        if self._waiters.get(request.message_id) is waiter:
            del self._waiters[request.message_id]
        self._unstored.pop(waiter, None)
        if withdraw or waiter in self._unconfirmed:
            self._unconfirmed.discard(waiter)
            if request.message_id:
                self.withdraw(Withdrawal(request.message_id, request.delivery_id))

    def withdraw(self, withdrawal: Withdrawal) -> None:
        self._withdrawals.append(withdrawal)
        self._signal_change()

    def confirm(self, arrival: CallArrival) -> None:
        self._arrivals.append(arrival)
        self._signal_change()

    def update(self, update: MemberUpdate) -> None:
        self._members.append(update)
        self._signal_change()

    def end_standby(self, message_id: str) -> None:
        """End the standby of the waiter `message_id` early."""
        self._recalls.append(message_id)
        self._signal_change()

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while (self._withdrawals or self._members) and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    def _signal_change(self) -> None:
        if self._start_once.acquire(blocking=False):
            threading.Thread(
                target=self._receive_notifications, name="lock-notifications", daemon=True
            ).start()
            threading.Thread(target=self._send_batches, name="lock-waiters", daemon=True).start()
        if not self._changed.is_set():
            self._changed.set()

    def _receive_notifications(self) -> None:
        delay = _HEARTBEAT_INTERVAL / 4
        while not self._closed:
            try:
                with closing(self._store.iter_notifications(self.name)) as notifications:
                    next(notifications)
                    self._must_register, self._subscribed, delay = (
                        True,
                        True,
                        _HEARTBEAT_INTERVAL / 4,
                    )
                    # A notification may have been lost before this subscription.
                    self._to_enqueue.extend(list(self._waiters.values()))
                    self._changed.set()
                    for notification in notifications:
                        if notification and (waiter := self._waiters.get(notification.message_id)):
                            if notification.is_cancelled:  # the reply ends it, without a slot
                                self._to_enqueue.append(waiter)
                                self._signal_change()
                            else:
                                waiter.on_notification(notification.standby)
                        if self._closed or not self._subscribed:
                            break
            except Exception as error:
                self._subscribed = False
                if not isinstance(error, LockUnavailable):  # the watchdog reports outages
                    logger.exception(
                        "Could not deliver lock notifications. Resubscribing in %g s.", delay
                    )
                time.sleep(delay)
                delay = min(2 * delay, _MAX_RESUBSCRIBE_DELAY)

    def _send_batches(self) -> None:
        while not self._closed:
            self._changed.wait(
                0.05 if self._is_deactivated or self._unstored else _HEARTBEAT_INTERVAL
            )
            self._changed.clear()
            if self._is_deactivated and self._is_ready():
                # The subscription itself may have failed, so resubscribe.
                self._is_deactivated = self._subscribed = False
            try:
                self._retry_unstored_waiters()
                while self._send_batch():
                    pass
                time.sleep(_BATCH_INTERVAL)
            except Exception:
                logger.exception("Could not enqueue a batch of lock waiters. Continuing.")

    def _retry_unstored_waiters(self) -> None:
        """Enqueue again the first page of the waiters for which Redis had no memory."""
        if not self._is_deactivated and time.monotonic() >= self._retry_unstored_at:
            self._retry_unstored_at = time.monotonic() + _FULL_STORE_INTERVAL
            page = list(self._unstored)[:_PAGE_SIZE]  # a copy, since other threads remove waiters
            self._to_enqueue.extendleft(reversed(page))

    def _pop_waiters(self) -> list[Waiter]:
        waiters: dict[Waiter, None] = {}
        key_count = 0
        while self._to_enqueue and key_count < KEYS_PER_SCRIPT and not self._is_deactivated:
            waiter = self._to_enqueue.popleft()
            self._unconfirmed.add(waiter)  # before the check: it may stop waiting at any moment
            if waiter.is_waiting:
                waiters[waiter] = None
                key_count += len(waiter.acquire_request.keys)
            else:
                self._unconfirmed.discard(waiter)
                self._unstored.pop(waiter, None)
        return list(waiters)

    def _send_batch(self) -> bool:
        """Send one batch to the store. Return True if more remains to be sent."""
        waiters = self._pop_waiters()
        arrivals, members = _peek_page(self._arrivals), _peek_page(self._members)
        # An arrival must not follow the withdrawal of its message.
        withdrawals = _peek_page(self._withdrawals) if len(arrivals) < _PAGE_SIZE else ()
        recalls = tuple(self._recalls.popleft() for _ in range(len(self._recalls)))
        subscribed = self._subscribed and not self._is_deactivated and bool(self._waiters)
        if not (waiters or withdrawals or recalls or arrivals or members or subscribed):
            return False
        registers = subscribed and self._must_register
        self._must_register = self._must_register and not registers
        requests = tuple(waiter.acquire_request for waiter in waiters)
        try:
            reply = self._store.enqueue(
                Batch(
                    self.name,
                    subscribed,
                    registers,
                    requests,
                    withdrawals,
                    recalls,
                    arrivals,
                    members,
                )
            )
        except LockUnavailable as error:
            self._is_deactivated = self._is_deactivated or subscribed  # the state is unknown
            waiters += (self._to_enqueue.popleft() for _ in range(len(self._to_enqueue)))
            self._deliver_replies(
                waiters, [Denied(Reason.UNAVAILABLE, error=str(error))] * len(waiters)
            )
            time.sleep(0.1)
            return False
        for _ in arrivals:
            self._arrivals.popleft()
        for _ in members:
            self._members.popleft()
        for _ in withdrawals:
            self._withdrawals.popleft()
        self._is_deactivated = self._is_deactivated or (subscribed and not reply.is_registered)
        self._deliver_replies(waiters, reply.denials)
        return bool(
            self._withdrawals
            or _PAGE_SIZE in (len(arrivals), len(members))
            or (self._to_enqueue and not self._is_deactivated)
        )

    def _deliver_replies(self, waiters: list[Waiter], denials: list[Denied]) -> None:
        for waiter, denial in zip(waiters, denials, strict=True):
            if denial.is_store_full and waiter.is_waiting:
                self._add_unstored(waiter)
            else:
                self._unstored.pop(waiter, None)
            if waiter.is_waiting:
                self._unconfirmed.discard(waiter)
                waiter.on_reply(denial)

    def _add_unstored(self, waiter: Waiter) -> None:
        self._unstored[waiter] = None
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARNING_INTERVAL
            logger.warning(
                "Redis (%s) is full. New waiters join their wait queues as memory is freed, and "
                "none is lost. Raise maxmemory.",
                self._store.address.label,
            )
