"""Keeping the messages of waiting tasks: out of the prefetch count, small, and unacknowledged."""

import heapq
import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from celery.app.task import Context
from kombu import Message

from ...celery_compat.channels import disown, end_prefetch_reduction
from ...store import clock
from ..loop import ConsumerLoop, PostEvent
from ..request import LockedRequest
from ..revoked import get_stamps, is_revoked
from ..scheduler import commands, events
from .returns import MessageReturner
from .spill import Spill
from .tracked import SendResult, TrackedMessage
from .transports import Broker

logger = logging.getLogger("celery_singleton_lock")

_RETRY_DELAY = 1.0  # seconds after a call to the broker has failed
_MAX_RENEWALS_PER_POLL = 1000
_MAX_REPUBLISH_RETRY_RATE = 500  # per second, as while a full queue rejects them all


class MessageKeeper:
    """Tracks messages. Public methods only queue their work, which runs in order on `loop`."""

    def __init__(
        self,
        consumer: Any,
        broker: Broker,
        loop: ConsumerLoop,
        post: PostEvent,
        has_idle_slot: Callable[[], bool],
    ) -> None:
        self._broker = broker
        self._consumer = consumer
        self._loop = loop
        self._post = post
        self._has_idle_slot = has_idle_slot
        self._spill = Spill(consumer)
        self._returner = MessageReturner(consumer, broker, self._spill, loop, self._complete_return)
        self._messages: dict[str, TrackedMessage] = {}  # by delivery id
        self._prefetched = OrderedDict[TrackedMessage, None]()  # waiters that count as prefetched
        self._renewals: list[tuple[float, str]] = []  # a heap of times and delivery ids
        self._unsettled: deque[tuple[Message, Callable[[], None]]] = deque()
        self._settle_at = 0.0
        self._acknowledged_tags: deque[str] = deque(maxlen=1000)
        self._is_failing = False

    # Tracking

    def track(self, request: LockedRequest) -> None:
        delivery_id, message = request.lock_delivery_id, request.message
        self._messages[delivery_id] = TrackedMessage(
            delivery_id,
            message,
            request.task,
            request.id,
            type(request),
            request,
            get_stamps(request),
            self._broker.get_source(message),
            request.lock_fetched_at,
            bool(request.lock_expires),
            request.lock_header.denial_count,
        )

    def get_request(self, delivery_id: str) -> LockedRequest | None:
        """Return the request of `delivery_id`, unless it has ended or is spilled."""
        tracked = self._messages.get(delivery_id)
        return tracked.request if tracked else None

    def list_messages(self) -> list[TrackedMessage]:
        return list(self._messages.values())

    def rename(self, delivery_id: str, new_delivery_id: str) -> None:
        tracked = self._messages[new_delivery_id] = self._messages.pop(delivery_id)
        tracked.delivery_id, tracked.renew_at = new_delivery_id, math.inf

    def forget(self, delivery_id: str) -> None:
        if (tracked := self._messages.pop(delivery_id, None)) and tracked.is_waiting:
            tracked.is_waiting = False
            self._loop.call(partial(self._discard, tracked))

    def iter_scheduled_rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row of `inspect scheduled` for each waiter."""
        for tracked in (tracked for tracked in self.list_messages() if tracked.is_waiting):
            delay = tracked.retry_at - clock.now() if tracked.retry_at < math.inf else 0
            eta = datetime.now(UTC) + timedelta(seconds=delay)
            name, request = tracked.task.name, tracked.request
            info = (
                request.info() if request else {"id": tracked.task_id, "name": name, "type": name}
            )
            yield {"eta": eta.isoformat(), "priority": 6, "request": info}

    # Keeping and taking

    def keep(self, command: commands.KeepMessage) -> None:
        if tracked := self._messages.get(command.delivery_id):
            tracked.retry_at = command.retry_at
            if not tracked.is_waiting:
                tracked.is_waiting = True
                self._loop.call(partial(self._start_waiting, tracked))

    def take(self, delivery_id: str, use: Callable[[LockedRequest], object]) -> None:
        """Call `use` on the loop with the request, ready to be run or acknowledged."""
        if tracked := self._messages.get(delivery_id):
            tracked.is_waiting = False
            self._loop.call(lambda: use(self._stop_waiting(tracked)))

    def take_and_forget(self, delivery_id: str, use: Callable[[LockedRequest], object]) -> None:
        self.take(delivery_id, use)
        self.forget(delivery_id)

    def read_context(self, delivery_id: str) -> Context | None:
        """Return the `task.request` of a waiter that is not revoked. Call this on the loop."""
        tracked = self._messages.get(delivery_id)
        if tracked is None or is_revoked(tracked.task_id, tracked.stamps):
            return None
        return self._spill.read_context(tracked)

    def _start_waiting(self, tracked: TrackedMessage) -> None:
        if not tracked.is_waiting:
            return
        if tracked.is_acknowledged:  # only this process has the message
            if tracked.renew_at > clock.now() + _RETRY_DELAY:  # or a republish has just failed
                self._schedule_renewal(tracked, 0)
            return
        if tracked.renew_at == math.inf:
            self._schedule_renewal(tracked, self._broker.get_first_renewal_time(tracked))
        if self._broker.may_spill:
            self._spill.keep(tracked)
        self._prefetched[tracked] = None
        self._exclude_waiters()

    def _stop_waiting(self, tracked: TrackedMessage) -> LockedRequest:
        self._prefetched.pop(tracked, None)
        request = self._spill.take(tracked)
        self._broker.restore_to_prefetch(tracked)
        return request

    def _discard(self, tracked: TrackedMessage) -> None:
        self._prefetched.pop(tracked, None)
        self._spill.discard(tracked)

    def _exclude_waiters(self) -> None:
        """Exclude waiters from prefetch. A full worker leaves further messages to other workers."""
        while self._prefetched and self._has_idle_slot():
            tracked, _ = self._prefetched.popitem(last=False)
            if tracked.is_waiting and not tracked.is_excluded:
                tracked.is_excluded = True
                self._broker.exclude_from_prefetch(tracked)
        self._broker.apply_prefetch_changes()

    # Calls to the broker

    def settle(self, message: Message, call: Callable[[], None]) -> None:
        """Run `call`, which acknowledges or rejects `message`, and again if it fails."""
        self._loop.call(partial(self._settle, message, call))

    def return_message(self, command: commands.ReturnMessage) -> None:
        """Return a message to its queue, after those of earlier calls. Post ReturnCompleted."""
        if tracked := self._messages.get(str(command.request.delivery_id)):
            tracked.is_waiting = False
            self._returner.add_message(tracked, command)

    def wait_for_returns(self) -> None:
        """Complete the calls of return_message(). Only the consumer's thread may call this."""
        self._returner.drain()

    def prepare_to_close(self) -> None:
        """Call this once the pool has stopped, before the last wait_for_returns()."""
        self._returner.leave_to_channel()

    def close(self) -> None:
        self._returner.close()

    def poll(self) -> None:
        """Run due broker calls. Call this on the loop, while the connection is open."""
        now, renewals = clock.now(), list[TrackedMessage]()
        for _ in range(min(len(self._renewals), _MAX_RENEWALS_PER_POLL)):
            if self._renewals[0][0] > now:
                break
            renew_at, delivery_id = heapq.heappop(self._renewals)
            if (tracked := self._messages.get(delivery_id)) and tracked.renew_at == renew_at:
                tracked.renew_at = math.inf
                is_too_old = now >= self._broker.get_republish_time(tracked)
                is_due = tracked.is_waiting and (is_too_old or tracked.is_acknowledged)
                if is_due and self._returner.is_available:
                    self._schedule_renewal(tracked, now + _RETRY_DELAY)
                    self._loop.call(partial(self._post, events.RepublishDue(delivery_id)))
                elif tracked.is_acknowledged:
                    if is_due:
                        self._schedule_renewal(tracked, now + _RETRY_DELAY)
                else:
                    renewals.append(tracked)
        if renewals:
            self._extend_timeouts(renewals)
        self._returner.poll()
        self._exclude_waiters()
        if self._acknowledged_tags:  # as Celery's own acknowledgements would
            end_prefetch_reduction(self._consumer)
        if self._unsettled and now >= self._settle_at:
            self.settle_again()

    def _extend_timeouts(self, messages: list[TrackedMessage]) -> None:
        broker, now, failed = self._broker, clock.now(), set(messages)

        def extend() -> None:
            failed.intersection_update(broker.extend(messages))
            if failed:
                raise ConnectionError

        self._call_broker("renew", extend)
        for tracked in messages:
            delay = _RETRY_DELAY if tracked in failed else broker.get_renewal_interval(tracked)
            republish_at = broker.get_republish_time(tracked)
            republish_at = republish_at if republish_at > now else now + _RETRY_DELAY
            self._schedule_renewal(tracked, min(now + delay, republish_at))

    def _schedule_renewal(self, tracked: TrackedMessage, renew_at: float) -> None:
        tracked.renew_at = renew_at
        heapq.heappush(self._renewals, (renew_at, tracked.delivery_id))

    def _settle(self, message: Message, call: Callable[[], None]) -> bool:
        """Return False if `call` has failed, and is to be repeated."""
        is_settled = message.acknowledged or self._call_broker("acknowledge", call)
        if is_settled and call == message.ack:
            self._acknowledged_tags.append(message.delivery_tag)
        if is_pending := not is_settled and self._broker.tags_survive_reconnect:
            self._unsettled.append((message, call))
            self._settle_at = clock.now() + _RETRY_DELAY
        return not is_pending

    def settle_again(self) -> None:
        """Repeat failed acknowledgements, up to the first new failure. Call this on the loop."""
        while self._unsettled:
            message, call = self._unsettled.popleft()
            self._call_broker("acknowledge", self._broker.move_to_channel, message)
            if not self._settle(message, call):
                return

    def _complete_return(self, tracked: TrackedMessage, result: SendResult) -> None:
        if result is SendResult.COPIED and not tracked.is_acknowledged:
            self._call_broker("acknowledge", self._broker.restore_to_prefetch, tracked)
            self._settle(tracked.message, tracked.message.ack)
        if is_returned := not result.is_failure:
            self._discard(tracked)
        else:
            is_urgent = tracked.is_acknowledged or self._broker.tags_survive_reconnect
            delay = 0 if is_urgent else len(self._messages) / _MAX_REPUBLISH_RETRY_RATE
            self._schedule_renewal(tracked, clock.now() + max(delay, _RETRY_DELAY))
        self._post(
            events.ReturnCompleted(tracked.delivery_id, is_returned, result is SendResult.UNKNOWN)
        )

    def _call_broker[**P](
        self, verb: str, call: Callable[P, object], *args: P.args, **kwargs: P.kwargs
    ) -> bool:
        """Return True if `call` succeeds. Log only the first of a series of failures."""
        try:
            call(*args, **kwargs)
        except Exception as error:
            if not self._is_failing:
                log_format = "Could not %s the message of a locked task: %s. It is not lost."
                logger.warning(log_format, verb, type(error).__name__)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing

    # The connection. Call these on the loop.

    def adopt_messages(self) -> None:
        """Move to a new channel the messages that are to be acknowledged without waiting again."""
        self._broker.is_stopping = False
        for tracked in self.list_messages():
            if tracked.is_excluded and tracked.request and tracked.request.lock_is_in_pool:
                self._stop_waiting(tracked)
        self.settle_again()
        # The broker may have lost them in a failover.
        self._call_broker("acknowledge", self._broker.acknowledge_again, self._acknowledged_tags)
        self._acknowledged_tags.clear()

    def disown_messages(self) -> None:
        """Keep a lost channel from restoring its messages as it closes. That may fail half-way."""
        cancels = self._consumer.app.conf.worker_cancel_long_running_tasks_on_connection_loss
        for tracked in self.list_messages():
            tracked.outlived_connection = True
            is_active = tracked.request and tracked.request.time_start
            is_cancelled = cancels and tracked.task.acks_late and is_active
            if self._broker.tags_survive_reconnect and not (
                tracked.is_acknowledged or is_cancelled
            ):
                disown(tracked.message)
                tracked.is_excluded = True
