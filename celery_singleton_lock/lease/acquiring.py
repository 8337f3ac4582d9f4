"""Acquisition of a block's keys, as one sequence of steps that a thread or a coroutine runs."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import FrameType

from ..store import clock
from ..store.messages import AcquireRequest, Denied, Granted, Reason
from ..store.records import Record, replace
from ..store.store import MIN_QUIET_PERIOD
from .lease import Lease, take_early_lease
from .manager import LockManager
from .ownership import NOTHING_ENCLOSING, find_enclosing_leases
from .transactions import EnclosingTransactions

_RETRY_INTERVAL = 5.0  # seconds until a waiter retries without a notification
_POLL_INTERVAL = 0.02  # seconds, for changes that the store sends no notification for


class WaitPolicy(Record, frozen=True):
    wait: float = 0  # seconds to block for
    waits_through_quiet: bool = False  # also wait out the shortest quiet period
    standby_timeout: float = 0  # seconds that Redis may block the first attempt until its turn


class Pause(Record, frozen=True):
    seconds: float
    until_notified: bool = False


class Acquisition:
    """Acquires keys. The result is a `denial`, or leases to re-enter and an optional `lease`."""

    _on_notified: Callable[[], object] = staticmethod(lambda: None)

    def __init__(
        self, manager: LockManager, request: AcquireRequest, wait_policy: WaitPolicy
    ) -> None:
        self.acquire_request = request
        self.lease: Lease | None = None
        self.denial: Denied | None = None
        self.enclosing = NOTHING_ENCLOSING
        self.transactions: EnclosingTransactions | None = None
        self.is_waiting = self._is_queued = False
        self._manager = manager
        self._base_request = request
        self._wait_policy = wait_policy

    def _iter_steps(self) -> Iterator[Lease | Pause]:
        """Yield each Lease that the caller must acquire, and each Pause that it must wait for."""
        wait, standby_timeout = self._wait_policy.wait, self._wait_policy.standby_timeout
        transactions, keys = self.transactions, self._base_request.keys
        started_at = clock.now()
        while True:
            remaining = wait and started_at + wait - clock.now()
            retained = transactions.get_reentrant_owners(keys) if transactions else ()
            self.enclosing = find_enclosing_leases(self._manager, self._base_request, retained)
            if self.enclosing.taken:
                self.denial = Denied(Reason.BUSY, self.enclosing.taken)
                if remaining <= 0:
                    return
                yield Pause(_POLL_INTERVAL)
                continue
            self.denial, self.acquire_request = (
                None,
                self._build_attempt_request(is_blocking=remaining > 0),
            )
            if not self.acquire_request.keys:
                return
            lease = self.lease = take_early_lease(self.acquire_request)
            if lease is None:
                lease = self.lease = Lease(self._manager, self.acquire_request, standby_timeout)
                yield lease
            self._is_queued = False
            if isinstance(lease.reply, Granted):
                return
            assert lease.reply
            self.lease, self.denial, standby_timeout = None, lease.reply, 0
            if remaining > 0 and self.denial.ticket:
                self._is_queued = True
                self._base_request = replace(self._base_request, ticket=self.denial.ticket)
                self.acquire_request = replace(self.acquire_request, ticket=self.denial.ticket)
                # The store would notify it only after the enclosing blocks or transactions end.
                must_poll = self.acquire_request.within or (
                    transactions and transactions.may_become_reentrant(keys)
                )
                yield (
                    Pause(_POLL_INTERVAL)
                    if must_poll
                    else Pause(min(remaining, _RETRY_INTERVAL), True)
                )
            elif self.denial.reason is Reason.QUIET:
                quiet_for = self.denial.quiet_for
                is_brief = (
                    quiet_for <= MIN_QUIET_PERIOD and clock.now() < started_at + _RETRY_INTERVAL
                )
                if remaining <= 0 and not (self._wait_policy.waits_through_quiet and is_brief):
                    return
                yield Pause(min(quiet_for, 0.25))
            else:
                return

    def _build_attempt_request(self, *, is_blocking: bool) -> AcquireRequest:
        if is_blocking and not self._base_request.message_id:
            self._base_request = replace(self._base_request, message_id=os.urandom(12).hex())
        request, (reentered, weaker, _) = self._base_request, self.enclosing
        if is_blocking:
            self._is_queued = True
            request = replace(request, waits=True, may_stand_by=False)
        if reentered or weaker:
            keys = tuple(key for key in request.keys if key not in reentered)
            limits = tuple(map(request.get_limit, keys)) if request.limits else ()
            request = replace(request, keys=keys, limits=limits, within=weaker)
        return request

    def run(self, frame: FrameType | None) -> None:
        try:
            for step in self._iter_steps():
                if isinstance(step, Lease):
                    step.acquire(frame)
                elif step.until_notified:
                    notified = threading.Event()
                    self._enqueue_waiter(notified.set)
                    notified.wait(step.seconds)
                    self.is_waiting = False
                else:
                    time.sleep(step.seconds)
        except BaseException:
            self._abandon()
            raise
        if self.acquire_request.ticket:
            self._leave_queue()

    async def run_async(self) -> None:
        loop = asyncio.get_running_loop()
        call: Future[None] | None = None
        try:
            for step in self._iter_steps():
                if isinstance(step, Lease):
                    call = self._manager.executor.submit(step.acquire)
                    await asyncio.wrap_future(call)
                    continue
                notified = asyncio.Event()
                if step.until_notified:
                    self._enqueue_waiter(partial(loop.call_soon_threadsafe, notified.set))
                timer = loop.call_later(step.seconds, notified.set)
                try:
                    await notified.wait()
                finally:
                    timer.cancel()
                self.is_waiting = False
        except BaseException:
            if call:  # its request may still be in flight
                call.add_done_callback(lambda _: self._abandon())
            raise
        if self.acquire_request.ticket:
            self._leave_queue()

    def _enqueue_waiter(self, on_notified: Callable[[], object]) -> None:
        self._on_notified, self.is_waiting = on_notified, True
        self._manager.subscriber.enqueue(self)

    def on_notification(self, standby: bool) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._on_notified()

    def on_reply(self, denial: Denied) -> None:
        if denial.reason in (Reason.FREE, Reason.CANCELLED):
            self.on_notification(False)

    def _leave_queue(self) -> None:
        self.is_waiting = False
        self._manager.subscriber.forget(self, withdraw=self._is_queued)

    def _abandon(self) -> None:
        if self.lease:
            self.lease.abandon()
        self._leave_queue()
