"""Amazon SQS as the broker."""

import math
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from kombu import Message, Producer

from ...celery_compat.channels import disown
from ...celery_compat.sqs import (
    call_in_batches,
    count_in_flight,
    get_queue,
    hide_messages,
    record_sends,
)
from ...store import clock
from .base import TaggedBroker, intern_source, republish
from .tracked import OutgoingMessage, SendResult, Source, TrackedMessage

_GROUP_PREFIX = "singleton-lock-"
_MAX_IN_FLIGHT = 100_000  # a queue delivers nothing once about 120,000 messages are in flight
# Seconds.
_COUNT_INTERVAL = 5.0
_OVERFLOW_DELAY = 60
_MIN_WAIT = 0.25  # before a republish, so that the waiter has its ticket


class SQS(TaggedBroker):
    """Sets each message's visibility timeout at once, because the queue's own is unknown.

    A republish does not count toward `maxReceiveCount`. Two kinds of waiter are republished at
    once. A waiter in a FIFO queue's default group blocks that group, so it gets its own group. A
    waiter that arrives while too many messages are in flight gets a delay, and is not in flight
    during that delay.
    """

    republish_after = 11 * 3600.0  # SQS hides a message for 12 hours at most

    def __init__(self, consumer: Any) -> None:
        super().__init__(consumer)
        # By queue URL.
        self._counted_at: dict[str, float] = {}
        self._full_since: dict[str, float] = {}

    def get_source(self, message: Message) -> Source:
        queue, url = get_queue(message)
        if not url.endswith(".fifo"):
            return intern_source("", queue, None, url)
        group = message.properties.get("MessageGroupId")
        # A republish would put the message behind later ones in a group that its sender chose.
        may_requeue = group is not None and not str(group).startswith(_GROUP_PREFIX)
        return intern_source("", queue, None, url, may_requeue, group is None)

    def get_republish_time(self, tracked: TrackedMessage) -> float:
        if tracked.source.blocks_queue or self.get_return_delay(tracked):
            return tracked.fetched_at + _MIN_WAIT
        return super().get_republish_time(tracked)

    def get_return_delay(self, tracked: TrackedMessage) -> int:
        is_overflow = tracked.fetched_at >= self._full_since.get(tracked.source.address, math.inf)
        return _OVERFLOW_DELAY if is_overflow else 0

    def extend(self, messages: Sequence[TrackedMessage]) -> Collection[TrackedMessage]:
        by_queue, failed = defaultdict(list), set[TrackedMessage]()
        for tracked in messages:
            by_queue[tracked.source.routing_key, tracked.source.address].append(tracked)
        for (queue, url), queued in by_queue.items():
            seconds = {each.message.delivery_tag: self._get_timeout(each) for each in queued}
            failed_tags = hide_messages(self.channel, queue, url, seconds)
            failed.update(each for each in queued if each.message.delivery_tag in failed_tags)
            self._check_in_flight_count(queue, url)
        return failed

    def _check_in_flight_count(self, queue: str, url: str) -> None:
        now = clock.now()
        is_recent = now - self._counted_at.get(url, -math.inf) < _COUNT_INTERVAL
        if is_recent or url.endswith(".fifo"):  # whose messages can have no delay
            return
        self._counted_at[url] = now
        with suppress(Exception):  # as without the permission sqs:GetQueueAttributes
            if count_in_flight(self.channel, queue, url) >= _MAX_IN_FLIGHT:
                self._full_since.setdefault(url, now)
            else:
                self._full_since.pop(url, None)

    def get_renewal_interval(self, tracked: TrackedMessage) -> float:
        return self._get_timeout(tracked) / 3

    def _get_timeout(self, tracked: TrackedMessage) -> int:
        """Return the visibility timeout: short at first, for prompt redelivery after a crash."""
        return int(min(max(clock.now() - tracked.fetched_at, 30), 600))

    def requeue(self, tracked: TrackedMessage) -> None:
        source, tag = tracked.source, tracked.message.delivery_tag
        if hide_messages(self.channel, source.routing_key, source.address, {tag: 0}):
            raise ConnectionError("ChangeMessageVisibilityBatch reported a failed entry.")
        disown(tracked.message)

    def send_messages(self, channel: Any, batch: Sequence[OutgoingMessage]) -> Iterator[SendResult]:
        for source, group in groupby(batch, lambda outgoing: outgoing.source):
            yield from self._send_to_queue(channel, source, list(group))

    def _send_to_queue(
        self, channel: Any, source: Source, batch: list[OutgoingMessage]
    ) -> Iterator[SendResult]:
        producer, queue, url = (
            Producer(channel, auto_declare=False),
            source.routing_key,
            source.address,
        )
        with record_sends(channel, queue, url) as entries:
            for outgoing in batch:
                options: dict[str, object] = (
                    {"DelaySeconds": outgoing.delay} if outgoing.delay else {}
                )
                if source.blocks_queue:
                    options["MessageGroupId"] = f"{_GROUP_PREFIX}{uuid.uuid4()}"
                republish(producer, outgoing, "", queue, **options)
        unsent = call_in_batches(
            channel, queue, url, "send_message_batch", dict(enumerate(entries))
        )
        receipts = {
            index: {"ReceiptHandle": outgoing.tag}
            for index, outgoing in enumerate(batch)
            if index not in unsent and not outgoing.is_acknowledged
        }
        undeleted = call_in_batches(channel, queue, url, "delete_message_batch", receipts)
        for index in range(len(batch)):
            if index in unsent:
                yield SendResult.FAILED
            else:
                yield SendResult.COPIED if index in undeleted else SendResult.MOVED
