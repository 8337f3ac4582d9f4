"""Redis as the broker, which stores each unacknowledged message in a hash, by its tag."""

import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ...celery_compat.channels import record_unacked, touch_unacked
from ...celery_compat.unacked import move_unacked
from ...task.header import HEADER
from .base import TaggedBroker
from .tracked import OutgoingMessage, SendResult, Source, TrackedMessage


class Redis(TaggedBroker):
    is_restorable = True
    republish_after = float("inf")
    batch_size = 500
    transport_options: ClassVar[Mapping[str, object]] = {
        "socket_timeout": 10,
        "socket_connect_timeout": 10,
    }

    def extend(self, messages: Sequence[TrackedMessage]) -> Collection[TrackedMessage]:
        tags = [tracked.message.delivery_tag for tracked in messages]
        touch_unacked(self.channel, tags, time.time())
        return ()

    def get_renewal_interval(self, tracked: TrackedMessage) -> float:
        return float(self.channel.visibility_timeout) / 3

    def acknowledge_again(self, tags: Iterable[str]) -> None:
        for tag in tags:
            self.channel.basic_ack(tag)

    def requeue(self, tracked: TrackedMessage) -> None:
        self.restore_to_prefetch(tracked)
        if self._is_fanout(tracked.source):  # its subscription ends with this worker
            tracked.message.ack()
            return
        record_unacked(tracked.message)
        tracked.message.requeue()

    def find_queue(self, channel: Any, source: Source) -> str | None:
        # A fanout queue is a Pub/Sub subscription, to which nothing can be sent alone.
        return None if self._is_fanout(source) else super().find_queue(channel, source)

    def _is_fanout(self, source: Source) -> bool:
        exchanges = (queue.exchange for queue in self._consumer.app.amqp.queues.values())
        return any(e and e.name == source.exchange and e.type == "fanout" for e in exchanges)

    def send_messages(self, channel: Any, batch: Sequence[OutgoingMessage]) -> Iterator[SendResult]:
        for is_by_tag, group in itertools.groupby(batch, lambda each: each.message is None):
            send = self._move_messages if is_by_tag else super().send_messages
            yield from send(channel, list(group))

    def _move_messages(
        self, channel: Any, batch: Sequence[OutgoingMessage]
    ) -> Iterator[SendResult]:
        sources = {outgoing.source for outgoing in batch}
        queues = {source: self.find_queue(channel, source) for source in sources}
        moves = [
            (outgoing.tag, queue, outgoing.source.priority, outgoing.header)
            for outgoing in batch
            if (queue := queues[outgoing.source])
        ]
        missing_tags = move_unacked(channel, moves, HEADER)
        for outgoing in batch:
            if not queues[outgoing.source]:
                yield SendResult.FAILED
            else:
                yield SendResult.MISSING if outgoing.tag in missing_tags else SendResult.MOVED
