"""Broker base classes, which keep a message unacknowledged for as long as its task waits."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from kombu import Connection, Message, Producer

from ...celery_compat.channels import (
    adopt,
    change_prefetch,
    disown,
    end_prefetch_reduction,
    finish_fetch,
    list_bound_queues,
)
from ...task.header import HEADER
from .tracked import OutgoingMessage, SendResult, Source, TrackedMessage

# These describe one delivery. An expiration would let RabbitMQ discard the task silently,
# and SQS would drop a message whose deduplication id it has seen.
_DELIVERY_PROPERTIES = {
    *("application_headers", "body_encoding", "content_encoding", "content_type", "user_id"),
    *("delivery_info", "delivery_tag", "expiration", "MessageDeduplicationId", "DelaySeconds"),
}
_DELIVERY_HEADERS = "redelivered", "x-delivery-count", "x-acquired-count"

intern_source = lru_cache(maxsize=1024)(Source)


class Broker:
    """Any broker: the prefetch count is raised, and a message is sent again before it times out."""

    tags_survive_reconnect = False  # across a lost connection, without delivering them again
    is_restorable = False  # any worker can restore a message, by its tag
    may_spill = False  # its channel never reads a message that it has delivered
    requeues_on_close = False  # a closing channel returns all its messages, in their order
    is_stopping = False  # since stop_fetching()
    republish_after = 10.0  # a third of the shortest timeout that a broker has by default
    batch_size = 50  # for send_messages()
    transport_options: ClassVar[Mapping[str, object]] = {}  # for create_connection()

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    @property
    def channel(self) -> Any:
        return self._consumer.task_consumer.channel

    def get_source(self, message: Message) -> Source:
        info, priority = message.delivery_info, message.properties.get("priority")
        priority = priority if isinstance(priority, int) else None
        return intern_source(info.get("exchange") or "", info.get("routing_key") or "", priority)

    # Timeouts

    def get_first_renewal_time(self, tracked: TrackedMessage) -> float:
        return self.get_republish_time(tracked)

    def get_republish_time(self, tracked: TrackedMessage) -> float:
        return tracked.fetched_at + self.republish_after

    def extend(self, messages: Sequence[TrackedMessage]) -> Collection[TrackedMessage]:
        """Restart the broker's timeouts of `messages`, if supported. Return those that failed."""
        return ()

    def get_renewal_interval(self, tracked: TrackedMessage) -> float:
        """Return the seconds from a call of extend() until the next."""
        return 1  # the task is in the pool, and is republished if it waits again

    # The prefetch count

    def exclude_from_prefetch(self, tracked: TrackedMessage) -> None:
        end_prefetch_reduction(self._consumer)
        change_prefetch(self._consumer, +1)

    def apply_prefetch_changes(self) -> None:
        """Complete calls of exclude_from_prefetch(), if the broker needs a further step."""

    def restore_to_prefetch(self, tracked: TrackedMessage) -> None:
        """Count `tracked` as prefetched again, before it is run, acknowledged or requeued."""
        if tracked.is_excluded:
            tracked.is_excluded = False
            change_prefetch(self._consumer, -1)

    # The consumer's channel

    def stop_fetching(self) -> None:
        """Cancel the task consumer, so that requeued messages are not redelivered here."""
        self.is_stopping = True
        self._consumer.task_consumer.cancel()
        finish_fetch(self.channel)

    def acknowledge_again(self, tags: Iterable[str]) -> None:
        """Repeat the acknowledgements of `tags` on a new connection, if the broker allows it."""

    def move_to_channel(self, message: Message) -> None:
        """Let `message` be acknowledged on the current channel, if `tags_survive_reconnect`."""
        adopt(message, self.channel)

    def requeue(self, tracked: TrackedMessage) -> None:
        """Have the broker deliver `tracked` again unchanged, which counts as a redelivery."""
        self.restore_to_prefetch(tracked)
        tracked.message.requeue()

    # Other connections

    def create_connection(self) -> Connection:
        """Return a connection, without retries, to the server that the consumer uses."""
        original = self._consumer.connection or self._consumer.conninfo
        options = {**original.transport_options, **self.transport_options, "max_retries": 0}
        return original.clone(heartbeat=0, transport_options=options)

    def get_return_delay(self, tracked: TrackedMessage) -> int:
        """Return the seconds for which the broker is to delay `tracked` once it is returned."""
        return 0

    def send_messages(self, channel: Any, batch: Sequence[OutgoingMessage]) -> Iterator[SendResult]:
        """Append `batch` to its queues in order, and yield the result of each message."""
        producer = Producer(channel, auto_declare=False)
        for outgoing in batch:
            if queue := self.find_queue(channel, outgoing.source):
                republish(producer, outgoing, "", queue)
            yield SendResult.COPIED if queue else SendResult.FAILED

    def find_queue(self, channel: Any, source: Source) -> str | None:
        """Return this worker's queue of `source`, whose exchange may route to others too."""
        if not source.exchange:
            return source.routing_key
        queues = self._consumer.app.amqp.queues
        bound_queues = list_bound_queues(channel, source.exchange, source.routing_key)
        # cancel_consumer removes a queue from `consume_from`.
        for candidates in (queues.consume_from, queues):
            if queue := next((name for name in bound_queues if name in candidates), None):
                return queue
        return None


class TaggedBroker(Broker):
    """A broker whose tags are valid on any connection, and whose timeouts can be restarted."""

    tags_survive_reconnect = may_spill = True

    def get_first_renewal_time(self, tracked: TrackedMessage) -> float:
        return 0  # part of its timeout may have passed

    def exclude_from_prefetch(self, tracked: TrackedMessage) -> None:
        disown(tracked.message)

    def restore_to_prefetch(self, tracked: TrackedMessage) -> None:
        if tracked.is_excluded and not tracked.is_acknowledged:
            self.move_to_channel(tracked.message)
        tracked.is_excluded = False


def republish(
    producer: Producer, outgoing: OutgoingMessage, exchange: str, routing_key: str, **options: Any
) -> None:
    """Publish the body of `outgoing` with its new header. `options` override its properties."""
    message = outgoing.message
    assert message
    headers = {**message.headers, HEADER: outgoing.header}
    for name in _DELIVERY_HEADERS:
        headers.pop(name, None)
    properties = {k: v for k, v in message.properties.items() if k not in _DELIVERY_PROPERTIES}
    producer.publish(
        message.body,
        exchange=exchange,
        routing_key=routing_key,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        compression=headers.pop("compression", None),
        headers=headers,
        **properties | options,
    )
