"""Returning messages to the broker: in order, in batches, and without blocking the consumer."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ...store import clock
from ...store.records import dumps, replace
from ...task.header import build_header
from ..background import JobThread, create_fork_gate
from ..loop import ConsumerLoop
from ..scheduler.commands import ReturnMessage
from .connection import BrokerLink
from .spill import Spill
from .tracked import OutgoingMessage, SendResult, TrackedMessage
from .transports import Broker

logger = logging.getLogger("celery_singleton_lock")

_MAX_BATCH_BYTES = 8 << 20  # of message bodies
# Seconds.
_REQUEUE_INTERVAL = 0.5  # between batches
_PAUSE_AFTER_ERROR = 3.0
_STALL_TIMEOUT = 10.0  # of a batch, after which later messages no longer queue behind it
_IDLE_TIMEOUT = 30.0  # of the connection, which has no heartbeats


class MessageReturner:
    """Sends one batch at a time, on a thread with a connection of its own.

    A requeue needs only the consumer's channel. Each takes O(queue length) on RabbitMQ, so
    requeues are rate-limited until the channel closes, which requeues all its messages at once.

    `complete` is called on `loop`, once for each message.
    """

    def __init__(
        self,
        consumer: Any,
        broker: Broker,
        spill: Spill,
        loop: ConsumerLoop,
        complete: Callable[[TrackedMessage, SendResult], None],
    ) -> None:
        self._consumer = consumer
        self._broker = broker
        self._spill = spill
        self._loop = loop
        self._complete = complete
        self._thread = JobThread("lock-returns", create_fork_gate(consumer.pool))
        self._link = BrokerLink(broker.create_connection)
        self._queue: deque[tuple[TrackedMessage, ReturnMessage]] = deque()
        self._requeues: deque[TrackedMessage] = deque()
        self._requeue_timer: threading.Timer | None = None
        self._is_scheduled = self._is_failing = self._is_channel_closing = False
        self._sending_since = self._close_at = math.inf
        self._resume_at = 0.0

    @property
    def is_available(self) -> bool:
        """False while a message that needs the connection would fail at once."""
        return clock.now() >= self._resume_at and not self._is_stalled

    @property
    def _is_sending(self) -> bool:
        return self._sending_since < math.inf

    @property
    def _is_stalled(self) -> bool:
        return clock.now() - self._sending_since > _STALL_TIMEOUT

    def add_message(self, tracked: TrackedMessage, command: ReturnMessage) -> None:
        """Any thread may call this."""
        self._queue.append((tracked, command))
        self._schedule_batch()

    def poll(self) -> None:
        self._schedule_batch()
        if clock.now() >= self._close_at:
            self._close_at = math.inf
            self._thread.submit(self._link.close)

    def drain(self) -> None:
        """Wait until each message is completed, unless it is throttled or its batch has stalled."""
        while True:
            self._loop.call_and_wait(self._schedule_batch)
            if not self._queue and (not self._is_sending or self._is_stalled):
                return
            time.sleep(0.001)

    def leave_to_channel(self) -> None:
        """Complete all throttled requeues at once, just before the consumer's channel closes."""
        self._is_channel_closing = True
        self._loop.call(self._requeue_batch)

    def close(self) -> None:
        if self._close_at < math.inf:
            self._thread.submit(self._link.close)
            self._thread.drain(timeout=1)
        self._thread.close()

    def _schedule_batch(self) -> None:
        if self._queue and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call(self._start_batch)

    def _start_batch(self) -> None:
        self._is_scheduled = False
        if self._is_sending and not self._is_stalled:
            return
        batch: dict[TrackedMessage, OutgoingMessage] = {}
        byte_count, is_available = 0, self.is_available
        for _ in range(min(len(self._queue), self._broker.batch_size)):
            tracked, command = self._queue.popleft()
            if not self._can_return(tracked):
                self._complete(tracked, SendResult.FAILED)
            elif tracked.source.may_requeue and not _must_republish(tracked, command):
                if self._broker.requeues_on_close:
                    self._requeues.append(tracked)
                else:
                    self._complete(tracked, self._requeue(tracked))
            elif not is_available:
                self._finish_message(tracked, SendResult.FAILED)
            else:
                outgoing = batch[tracked] = self._build_outgoing(tracked, command)
                byte_count += len(outgoing.message.body or "") if outgoing.message else 0
                if byte_count > _MAX_BATCH_BYTES:
                    break
        if self._is_channel_closing or not self._requeue_timer:
            self._requeue_batch()
        if batch:
            self._sending_since, self._close_at = clock.now(), math.inf
            self._thread.submit(partial(self._send_batch, batch))
        else:
            self._schedule_batch()

    def _requeue_batch(self) -> None:
        self._requeue_timer, count = None, 0
        while self._requeues and (self._is_channel_closing or count < self._broker.batch_size):
            tracked, count = self._requeues.popleft(), count + 1
            if not self._can_return(tracked):
                self._complete(tracked, SendResult.FAILED)
            elif self._is_channel_closing:
                self._complete(tracked, SendResult.MOVED)
            else:
                self._complete(tracked, self._requeue(tracked))
        if count == self._broker.batch_size:  # poll() ends as a shutdown starts
            timer = threading.Timer(_REQUEUE_INTERVAL, self._loop.call, [self._requeue_batch])
            self._requeue_timer, timer.daemon = timer, True
            timer.start()

    def _can_return(self, tracked: TrackedMessage) -> bool:
        is_stale = tracked.outlived_connection and not self._broker.tags_survive_reconnect
        return bool(self._consumer.connection) and (tracked.is_acknowledged or not is_stale)

    def _build_outgoing(self, tracked: TrackedMessage, command: ReturnMessage) -> OutgoingMessage:
        broker, request, is_acknowledged = self._broker, command.request, tracked.is_acknowledged
        header = build_header(request, since=time.time() - command.waited)
        # The message loses the flag `redelivered`. Only a denial has shown that it has not run.
        if request.redelivered and request.denial_count <= tracked.initial_denial_count:
            header = replace(header, has_duplicate=True)
        if broker.tags_survive_reconnect and not (tracked.is_excluded or is_acknowledged):
            tracked.is_excluded = True  # or the channel would restore it as it closes
            broker.exclude_from_prefetch(tracked)
        is_moved_by_tag = broker.is_restorable and not is_acknowledged
        return OutgoingMessage(
            tracked.message.delivery_tag,
            tracked.source,
            dumps(header).decode(),
            None if is_moved_by_tag else self._spill.load_message(tracked),
            is_acknowledged,
            broker.get_return_delay(tracked),
        )

    def _send_batch(self, batch: dict[TrackedMessage, OutgoingMessage]) -> None:
        """Send `batch` to the broker. Runs on the thread."""
        results: list[SendResult] = []  # keeps the results yielded before an error
        cause = "the broker refused it"
        try:
            with self._link.use_channel() as channel:
                results += self._broker.send_messages(channel, list(batch.values()))
        except Exception as error:
            cause, self._resume_at = type(error).__name__, clock.now() + _PAUSE_AFTER_ERROR
        results += [SendResult.UNKNOWN] * (len(batch) - len(results))
        self._log_failure(cause if any(result.is_failure for result in results) else None)
        self._loop.call(partial(self._finish_batch, dict(zip(batch, results, strict=True))))

    def _finish_batch(self, results: dict[TrackedMessage, SendResult]) -> None:
        self._sending_since, self._close_at = math.inf, clock.now() + _IDLE_TIMEOUT
        for tracked, result in results.items():
            self._finish_message(tracked, result)
        self._schedule_batch()

    def _finish_message(self, tracked: TrackedMessage, result: SendResult) -> None:
        is_last_attempt = result.is_failure and self._broker.is_stopping
        if (is_last_attempt or result is SendResult.MISSING) and not tracked.is_acknowledged:
            result = self._requeue(tracked) if self._can_return(tracked) else SendResult.FAILED
        self._complete(tracked, result)

    def _requeue(self, tracked: TrackedMessage) -> SendResult:
        try:
            if self._broker.is_restorable:  # which may have lost it
                self._spill.load_message(tracked)
            self._broker.requeue(tracked)
        except Exception as error:
            self._log_failure(type(error).__name__)
            return SendResult.FAILED
        return SendResult.MOVED

    def _log_failure(self, cause: str | None) -> None:
        """Log only the first of a series of failures. None as `cause` ends the series."""
        if cause and not self._is_failing:
            log_format = "Could not republish the message of a locked task: %s. It is not lost."
            logger.warning(log_format, cause)
        self._is_failing = bool(cause)


def _must_republish(tracked: TrackedMessage, command: ReturnMessage) -> bool:
    # RabbitMQ would silently discard a requeued message that has expired.
    return command.must_republish or tracked.is_acknowledged or tracked.has_expiry
