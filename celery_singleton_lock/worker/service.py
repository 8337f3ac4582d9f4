"""Connects the scheduler to its adapters, and those to Celery's consumer."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from billiard.einfo import ExceptionInfo
from kombu import Message

from ..lease.subscriber import NotificationSubscriber
from ..store import clock
from ..store.history import Outcome
from ..store.messages import CapacityReport, Heartbeat
from ..store.records import replace
from ..store.store import Store
from ..task.dispatch import Deferred
from .arrivals import ArrivalReader
from .background import create_fork_gate
from .brokers.keeper import MessageKeeper
from .brokers.transports import create_broker
from .dispatcher import Dispatcher
from .loop import ConsumerLoop, Inbox
from .pool import Pool
from .queues import ConsumedQueues
from .request import LockedRequest
from .results import Reporter
from .revoked import count_revocations, is_revoked
from .routes import RouteObserver
from .scheduler import commands, events
from .scheduler.core import Scheduler
from .store_client import StoreClient
from .unscheduled import UnscheduledCalls


class LockService:
    """The scheduler and its adapters, in a worker's main process."""

    def __init__(self, consumer: Any, store: Store, pool: Pool) -> None:
        self._consumer = consumer
        self._pool = pool
        self._started_delivery_ids: deque[str] = deque()
        self._revocation_count, self._revocations_checked_at = 0, 0.0
        self._is_draining = False
        self.fork_gate = create_fork_gate(consumer.pool)
        self.broker = create_broker(consumer)
        scheduler = Scheduler(Random(), tags_survive_reconnect=self.broker.tags_survive_reconnect)
        self.inbox = inbox = Inbox(scheduler)
        self.loop = loop = ConsumerLoop(consumer, self._poll, self.fork_gate)
        self.subscriber = NotificationSubscriber(
            store, lambda: self.is_open and not dispatcher.has_queued_waiter
        )
        self._arrivals = ArrivalReader(consumer, self.broker, self.subscriber.name, pool.is_solo)
        self._unscheduled = UnscheduledCalls(self.subscriber)
        self.routes = RouteObserver(consumer.app, pool, self.fork_gate)
        self.keeper = keeper = MessageKeeper(
            consumer, self.broker, loop, inbox.post, lambda: dispatcher.idle_slot_count > 0
        )
        self.dispatcher = dispatcher = Dispatcher(
            consumer, pool, keeper, loop, inbox.post, self._arrivals.create_delivery_id
        )
        self.queues = ConsumedQueues(consumer, loop, inbox.post, lambda: self.is_open)
        self.store_client = StoreClient(self.subscriber, inbox, lambda: dispatcher.idle_slot_count)
        self.reporter = Reporter(consumer, keeper, loop, inbox.post, self.fork_gate)
        self._route_commands()

    def _route_commands(self) -> None:
        route, keeper, client = self.inbox.route, self.keeper, self.store_client
        route(commands.Dispatch, self.dispatcher.dispatch)
        route(commands.RecallDispatches, self.dispatcher.recall)
        route(commands.CancelReservation, self.dispatcher.cancel_reservation)
        route(commands.Enqueue, client.enqueue)
        route(commands.UpdateWaiter, client.update_waiter)
        route(commands.RemoveWaiter, client.remove_waiter)
        route(commands.Withdraw, client.withdraw)
        route(commands.RecallStandby, client.recall_standby)
        route(commands.StoreHistory, client.queue_history)
        route(commands.KeepMessage, keeper.keep)
        route(commands.ReturnMessage, keeper.return_message)
        route(commands.SuspendFetching, self.queues.suspend)
        route(commands.ResumeFetching, self.queues.resume)
        route(commands.ForgetMessage, lambda command: keeper.forget(command.delivery_id))
        route(commands.DiscardMessage, self.reporter.discard_duplicate)
        route(commands.RevokeTask, self.reporter.revoke_task)
        route(commands.DropTask, self.reporter.drop_task)
        route(commands.StoreRetry, self.reporter.store_retry)
        route(commands.AnnounceBusy, self.reporter.announce_busy)
        route(commands.AnnounceSkip, self.reporter.announce_skip)

    @property
    def is_open(self) -> bool:
        """True while the worker is connected to its broker, and is not shutting down."""
        return self.dispatcher.is_open

    def add_status(self, heartbeat: Heartbeat) -> Heartbeat:
        """Return `heartbeat` with this worker's idle slots and waiters. Thread-safe."""
        capacity = CapacityReport(
            self._consumer.app.main or "",
            self.queues.list_shared_names(),
            self.is_open and self.dispatcher.idle_slot_count > 0,
            self.store_client.queue_loads,
        )
        return replace(heartbeat, capacity=capacity, is_draining=self._is_draining)

    # Requests. These methods implement RequestListener.

    def receive(self, request: LockedRequest) -> None:
        """Pass `request`, which is due to run, to the scheduler."""
        if request.lock_delivery_id:  # a waiter that has passed its rate limit
            return self._pool.submit(request)
        event = self._arrivals.read_arrival(request)
        if event.is_broadcast:  # each worker has its own message, which it cannot requeue
            request.acknowledge()
        if event.request.message_id == request.lock_message_id:
            self._unscheduled.remove_call(request)
        else:
            self._unscheduled.end_call(request)
        request.lock_delivery_id = str(event.request.delivery_id)
        self.keeper.track(request)
        self.inbox.post(event)
        self.inbox.flush()
        return self.dispatcher.submit_arrival(request)

    def on_call_fetched(self, request: LockedRequest) -> None:
        header = request.lock_header
        self._unscheduled.add_call(request, self._arrivals.get_restorable_tag(request))
        if header.route_id:
            self.routes.record_fetch(header.route_id, header.sent_at)

    def on_accepted(self, request: LockedRequest) -> None:
        self.inbox.post(events.PoolAccepted(request.lock_delivery_id))

    def on_deferred(self, request: LockedRequest, deferred: Deferred) -> None:
        self.dispatcher.on_deferred(request, deferred)

    def settle_message(self, message: Message, call: Callable[[], None]) -> None:
        self.keeper.settle(message, call)

    def report_failure(
        self, request: LockedRequest, error: Exception, exception_info: ExceptionInfo
    ) -> None:
        self.reporter.report_failure(request, error, exception_info)

    def on_finished(
        self, request: LockedRequest, outcome: Outcome, *, withdraws: bool, has_run: bool
    ) -> None:
        if request.lock_delivery_id:
            self.dispatcher.on_finished(request, outcome, withdraws=withdraws, has_run=has_run)
        else:
            self._unscheduled.end_call(request)

    def on_local_body_start(self, delivery_id: str) -> None:
        """Report the start of a body in this process, if possible only at the next poll.

        Most bodies end before that poll, and then need no report.
        """
        event_dispatcher = self._consumer.event_dispatcher
        if event_dispatcher and event_dispatcher.enabled:  # a body may never yield
            self.dispatcher.on_body_start(delivery_id)
        else:
            self._started_delivery_ids.append(delivery_id)

    def on_pool_body_start(self, delivery_id: str) -> None:
        self.loop.call(partial(self.dispatcher.on_body_start, delivery_id))

    def _poll(self) -> None:
        while self._started_delivery_ids:
            self.dispatcher.on_body_start(self._started_delivery_ids.popleft())
        if self.is_open:
            self.inbox.post(events.TimerTicked(self.dispatcher.idle_slot_count))
            self.dispatcher.poll()
            self.keeper.poll()
            self._check_revocations()

    def _check_revocations(self) -> None:
        """Post MessageRevoked for revoked waiters. Celery checks only just before a task runs."""
        # The count stops increasing once Celery's set is full.
        count, now = count_revocations(), clock.now()
        interval = 0.5 if count != self._revocation_count else 5
        if count and now - self._revocations_checked_at >= interval:
            self._revocation_count, self._revocations_checked_at = count, now
            for tracked in self.keeper.list_messages():
                if tracked.is_waiting and is_revoked(tracked.task_id, tracked.stamps):
                    self.inbox.post(events.MessageRevoked(tracked.delivery_id))
            self._unscheduled.end_revoked_calls()

    # The consumer's life cycle. Its thread calls these.

    def open_connection(self) -> None:
        self.loop.start()
        self.queues.open()
        self.loop.call_and_wait(self.keeper.adopt_messages)
        self.dispatcher.open()
        self.inbox.post(events.ConnectionOpened())

    def lose_connection(self) -> None:
        """Post ConnectionLost. Call this before Celery closes the broken connection."""
        self.dispatcher.is_open = False
        self._unscheduled.end_calls_as_requeued()  # Celery discards them
        self.inbox.post(events.ConnectionLost())
        self.dispatcher.close()
        self.inbox.flush()
        self.loop.call_and_wait(self.keeper.disown_messages)

    def stop(self) -> None:
        """Return the waiters to the broker, unless the connection has been lost."""
        self.loop.stop()
        if not self.is_open:
            return
        self.loop.leave_hub()
        self.dispatcher.close()
        self.dispatcher.reject_queued_waiters()
        requests = (tracked.request for tracked in self.keeper.list_messages())
        if not all(request and request.lock_is_in_pool for request in requests):
            with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
                self.broker.stop_fetching()
        self._unscheduled.end_calls_as_requeued()
        self._is_draining = True
        self.inbox.post(events.ShutdownStarted())
        self._flush(timeout=2)

    def close(self) -> None:
        """Flush and close all adapters. Call this once the pool has stopped."""
        self.stop()
        self.inbox.post(events.PoolStopped())
        self.keeper.prepare_to_close()
        self._flush(timeout=1)
        self.loop.call_and_wait(self.keeper.settle_again)
        self.reporter.store_remaining_failures()
        for part in (self.subscriber, self.keeper, self.loop, self.reporter.thread, self.routes):
            part.close()

    def _flush(self, timeout: float) -> None:
        for _ in range(2):  # loop jobs and state writes schedule each other
            self.inbox.flush()
            self.keeper.wait_for_returns()
            self.reporter.thread.drain(timeout)
        self.loop.call_and_wait()
        self.subscriber.flush(timeout)
