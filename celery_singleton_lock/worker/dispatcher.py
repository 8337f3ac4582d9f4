"""Submits the scheduler's Dispatch commands to the pool, and posts their outcomes as events."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state as worker_state

from ..celery_compat.consumers import is_rate_limited, refund_rate_limit
from ..celery_compat.requests import get_request_fields
from ..store import clock
from ..store.history import Outcome
from ..task.decision import Action
from ..task.dispatch import PROPERTY, Deferred, DispatchContext
from .brokers.keeper import MessageKeeper
from .loop import ConsumerLoop, PostEvent
from .pool import Pool
from .request import LockedRequest
from .scheduler import commands, events

_MAX_STANDBY_TIMEOUT = 0.5  # seconds
_ACCEPT_TIMEOUT = 1.0  # seconds for a pool process to report that it has accepted a task


class Dispatcher:
    def __init__(
        self,
        consumer: Any,
        pool: Pool,
        keeper: MessageKeeper,
        loop: ConsumerLoop,
        post: PostEvent,
        create_delivery_id: Callable[[], str],
    ) -> None:
        self.is_open = False
        self._consumer = consumer
        self._pool = pool
        self._keeper = keeper
        self._loop = loop
        self._post = post
        self._create_delivery_id = create_delivery_id
        self._pending: dict[str, commands.Dispatch] = {}  # not yet submitted, by delivery id
        self._unaccepted: dict[str, LockedRequest] = {}  # submitted on an earlier connection
        self._accept_deadline = math.inf

    @property
    def idle_slot_count(self) -> int:
        return self._pool.idle_slot_count - len(self._pending)

    @property
    def has_queued_waiter(self) -> bool:
        """True while a notified waiter has no slot."""
        return bool(self._pending) or self._pool.is_waiter_queued

    # Commands

    def dispatch(self, command: commands.Dispatch) -> None:
        delivery_id = str(command.request.delivery_id)
        self._pending[delivery_id] = command
        self._unaccepted.pop(delivery_id, None)
        if not command.is_arrival:
            self._keeper.take(
                delivery_id,
                lambda request: self._loop.dispatch(partial(self._submit, command, request)),
            )

    def submit_arrival(self, request: LockedRequest) -> None:
        """If `request` has been dispatched, submit it on the consumer's thread, as Celery does."""
        command = self._pending.get(request.lock_delivery_id)
        if command and command.is_arrival:
            self._submit(command, request)

    def recall(self, command: commands.RecallDispatches) -> None:
        self._loop.call(partial(self._recall, command.delivery_ids))

    def _recall(self, delivery_ids: tuple[str, ...]) -> None:
        requests = filter(None, map(self._keeper.get_request, delivery_ids))
        recalled = set()
        for request in self._pool.recall([each for each in requests if each.lock_is_in_pool]):
            recalled.add(request.lock_delivery_id)
            self.cancel_reservation(commands.CancelReservation(request.lock_delivery_id))
        for delivery_id in delivery_ids:
            if delivery_id in recalled or self._cancel_pending(delivery_id):
                self._post(events.DispatchRecalled(delivery_id))

    def cancel_reservation(self, command: commands.CancelReservation) -> None:
        if request := self._keeper.get_request(command.delivery_id):
            self._release_slot(request)
            refund_rate_limit(self._consumer, request.task)

    def _release_slot(self, request: LockedRequest) -> None:
        worker_state.task_ready(request)
        request.lock_reset_dispatch()

    def _submit(self, command: commands.Dispatch, request: LockedRequest) -> None:
        acquire, delivery_id = command.request, str(command.request.delivery_id)
        if self._pending.get(delivery_id) is not command:
            return
        if not self.is_open or worker_state.should_stop is not None:
            self._reject(delivery_id)  # a closing pool would never return the request
        elif self._pending.pop(delivery_id, None):
            fields = get_request_fields(request)
            context = DispatchContext(
                acquire,
                command.context,
                stores_result=not request.ignore_result,
                retries=fields.get("retries") or 0,
                waited=command.waited,
                standby_timeout=min(_MAX_STANDBY_TIMEOUT, acquire.spec.ttl / 4)
                if command.stands_by
                else 0,
                skips=command.skips,
            )
            fields["properties"] = {**fields["properties"], PROPERTY: context}
            request.lock_acquire_request, request.lock_is_in_pool = acquire, True
            if command.is_arrival:
                self._pool.submit(request)
            else:
                self._pool.resubmit(request, command.demand)
            if command.stands_by:
                self._pool.on_oversubscribed = partial(self._post, events.PoolOversubscribed())

    def _reject(self, delivery_id: str) -> None:
        if self._cancel_pending(delivery_id):
            self._post(events.DispatchRejected(delivery_id))

    def _cancel_pending(self, delivery_id: str) -> bool:
        """Cancel the dispatch of `delivery_id`. Return False if it is no longer pending."""
        command = self._pending.pop(delivery_id, None)
        if command and command.is_arrival:
            self.cancel_reservation(commands.CancelReservation(delivery_id))
        return command is not None

    # Callbacks from the pool

    def on_body_start(self, delivery_id: str) -> None:
        request = self._keeper.get_request(delivery_id)
        if request and request.lock_is_in_pool:
            self._post(events.BodyStarted(delivery_id))
            request.lock_report_start()

    def on_deferred(self, request: LockedRequest, deferred: Deferred) -> None:
        self._release_slot(request)
        if deferred.denial and deferred.action is Action.WAIT:
            refund_rate_limit(self._consumer, request.task)
        outcome = (
            deferred.resolved_keys,
            deferred.denial,
            deferred.action,
            bool(request.acknowledged),
        )
        self._post(events.PoolDeferred(request.lock_delivery_id, *outcome, self.idle_slot_count))

    def on_finished(
        self, request: LockedRequest, outcome: Outcome, *, withdraws: bool, has_run: bool
    ) -> None:
        delivery_id, is_requeued = request.lock_delivery_id, request.lock_will_be_redelivered
        self._keeper.forget(delivery_id)
        self._post(
            events.TaskFinished(
                delivery_id, outcome, has_run, withdraws, is_requeued, self.idle_slot_count
            )
        )

    # The connection

    def open(self) -> None:
        """Allow dispatches. Track unaccepted requests, which Celery discards on reconnecting."""
        self.is_open = True
        requests = (tracked.request for tracked in self._keeper.list_messages())
        self._unaccepted = {r.lock_delivery_id: r for r in requests if r and self._is_unaccepted(r)}
        self._accept_deadline = clock.now() + _ACCEPT_TIMEOUT

    def close(self) -> None:
        self.is_open = False
        for delivery_id in list(self._pending):
            self._reject(delivery_id)

    def reject_queued_waiters(self) -> None:
        """Post DispatchRejected for each dispatched waiter that has no slot.

        Call this at shutdown, when Celery has discarded its queue for the pool's slots. The queue
        positions of those waiters would otherwise block their keys until the last body has ended.
        """
        requests = (tracked.request for tracked in self._keeper.list_messages())
        waiters = [each for each in requests if each and _is_dispatched_waiter(each)]
        recalled = set(self._pool.recall(waiters))
        for request in waiters:
            if request in recalled or not request.lock_is_applied:
                self._release_slot(request)
                self._post(events.DispatchRejected(request.lock_delivery_id))

    def poll(self) -> None:
        while self._unaccepted and clock.now() >= self._accept_deadline:
            delivery_id = next(iter(self._unaccepted))
            request = self._unaccepted.pop(delivery_id, None)
            if request and self._is_unaccepted(request) and self._keeper.get_request(delivery_id):
                request.lock_reset_dispatch()
                request.lock_delivery_id = self._create_delivery_id()
                self._keeper.rename(delivery_id, request.lock_delivery_id)
                self._post(events.DispatchLost(delivery_id, request.lock_delivery_id))

    def _is_unaccepted(self, request: LockedRequest) -> bool:
        """Return True if `request` is in a queue that Celery clears when it reconnects."""
        if not request.lock_is_in_pool or request.time_start or request.lock_is_written:
            return False
        return bool(
            self._consumer.pool.uses_semaphore or is_rate_limited(self._consumer, request.task)
        )


def _is_dispatched_waiter(request: LockedRequest) -> bool:
    acquire = request.lock_acquire_request
    return bool(request.lock_is_in_pool and acquire and (acquire.ticket or acquire.spec.ordered))
