"""RabbitMQ as the broker."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from kombu import Message, Producer

from ...celery_compat.channels import (
    get_message_queue,
    has_fixed_prefetch,
    replace_consumer,
    switch_to_fixed_prefetch,
)
from ...celery_compat.confirms import PublisherConfirms
from ...store import clock
from .base import Broker, intern_source, republish
from .tracked import OutgoingMessage, SendResult, Source, TrackedMessage

_REPLACEMENT_INTERVAL = 0.5  # seconds, while waiters use under half of a consumer's prefetch count
_MAX_GLOBAL_PREFETCH = 60_000  # kombu turns the limit off past 65,535
_PROBE_TIMEOUT, _CONFIRM_TIMEOUT = 2.0, 30.0  # seconds
_PROBE_ROUTING_KEY = "celery-singleton-lock.probe"  # no queue has this name


class RabbitMQ(Broker):
    """Replaces a consumer that has waiters, if the prefetch count is fixed per consumer.

    That applies to quorum queues, and to all queues from RabbitMQ 4.0. Celery detects the mode at
    each connection. A global prefetch count is raised instead, until it nears AMQP's maximum.
    """

    may_spill = requeues_on_close = True
    republish_after = 540.0  # under a third of its consumer timeout
    batch_size = 500
    transport_options: ClassVar[Mapping[str, object]] = {"confirm_publish": False}  # one at a time

    def __init__(self, consumer: Any) -> None:
        super().__init__(consumer)
        # By queue and consumer tag, since the last replacement.
        self._waiter_counts = Counter[tuple[str, str]]()
        self._increments = WeakKeyDictionary[object, int]()  # by the QoS of each connection
        self._replace_at = 0.0

    def get_source(self, message: Message) -> Source:
        queue = get_message_queue(self._consumer, message)
        if not queue:
            return super().get_source(message)
        # A quorum queue counts each requeue toward its delivery limit. Only the header reveals
        # a quorum queue that has its type from the virtual host's default.
        declaration = self._consumer.app.amqp.queues.get(queue)
        arguments = (declaration and declaration.queue_arguments) or {}
        is_quorum = (
            arguments.get("x-queue-type") == "quorum" or "x-delivery-count" in message.headers
        )
        return intern_source("", queue, None, message.delivery_info["consumer_tag"], not is_quorum)

    def exclude_from_prefetch(self, tracked: TrackedMessage) -> None:
        consumer, source = self._consumer, tracked.source
        if not has_fixed_prefetch(consumer):
            super().exclude_from_prefetch(tracked)
            increment = self._increments[consumer.qos] = self._increments.get(consumer.qos, 0) + 1
            if consumer.qos.value >= _MAX_GLOBAL_PREFETCH:
                switch_to_fixed_prefetch(consumer, increment)
        elif source.address and consumer.initial_prefetch_count:  # 0 is unlimited
            self._waiter_counts[source.routing_key, source.address] += 1

    def restore_to_prefetch(self, tracked: TrackedMessage) -> None:
        consumer, key = self._consumer, (tracked.source.routing_key, tracked.source.address)
        if not tracked.is_excluded:
            return
        if not has_fixed_prefetch(consumer):
            super().restore_to_prefetch(tracked)
            self._increments[consumer.qos] = self._increments.get(consumer.qos, 0) - 1
        elif key in self._waiter_counts:
            self._waiter_counts -= Counter([key])
        tracked.is_excluded = False

    def apply_prefetch_changes(self) -> None:
        if is_due := clock.now() >= self._replace_at:
            self._replace_at = clock.now() + _REPLACEMENT_INTERVAL
        for key, waiter_count in list(self._waiter_counts.items()):
            if is_due or 2 * waiter_count >= self._consumer.initial_prefetch_count:
                del self._waiter_counts[key]
                self._consumer.call_soon(self._replace_consumer, *key)

    def _replace_consumer(self, queue: str, consumer_tag: str) -> None:
        if self._consumer.connection and self._consumer.lock_service.is_open:
            replace_consumer(self._consumer.task_consumer, queue, consumer_tag)

    def send_messages(self, channel: Any, batch: Sequence[OutgoingMessage]) -> Iterator[SendResult]:
        confirms = PublisherConfirms.attach(channel)
        producer = Producer(channel, auto_declare=False)
        # A publish during a resource alarm cannot be recalled, so a probe is sent first.
        producer.publish(b"probe", _PROBE_ROUTING_KEY, content_type="application/data")
        confirms.wait_for_replies(1, _PROBE_TIMEOUT)
        routes = [(outgoing.source.exchange, outgoing.source.routing_key) for outgoing in batch]
        for outgoing, route in zip(batch, routes, strict=True):
            republish(producer, outgoing, *route, mandatory=True)
        replies = confirms.wait_for_replies(len(batch), _CONFIRM_TIMEOUT, outlasts_alarm=True)
        for route, is_accepted in zip(routes, replies, strict=True):
            is_queued = is_accepted and route not in confirms.unroutable
            yield SendResult.COPIED if is_queued else SendResult.FAILED
