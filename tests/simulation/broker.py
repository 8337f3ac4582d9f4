"""One queue of a Redis broker or of RabbitMQ, and a worker's connection to it."""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from types import SimpleNamespace

from celery_singleton_lock.store.records import dumps
from celery_singleton_lock.task.header import HEADER
from celery_singleton_lock.worker.brokers import transports
from celery_singleton_lock.worker.brokers.tracked import SendResult, Source

from .workload import Call

VISIBILITY_TIMEOUT = 8.0  # seconds. It is applied only to the messages of a dead worker.


@dataclass(frozen=True)
class Envelope:
    call: Call
    headers: dict
    tag: str
    is_redelivered: bool = False


class BrokerServer:
    """Redis keeps a tag across redeliveries, and an unacknowledged message across connections."""

    def __init__(self, kernel, *, is_redis):
        self.kernel = kernel
        self.is_redis = is_redis
        self.ready = deque()
        self.unacked = {}  # messages by delivery tag
        self.consumers = []
        self._tags = map("tag{}".format, itertools.count())

    def publish(self, call, headers):
        self.ready.append(Envelope(call, headers, next(self._tags)))
        self.deliver_messages()

    def restore_message(self, tag, *, is_first=True):
        if message := self.unacked.pop(tag, None):
            self.kernel.log("broker", f"restores {message.envelope.call.id}")
            envelope = replace(message.envelope, is_redelivered=True)
            self.ready.insert(0 if is_first else len(self.ready), envelope)
            self.kernel.call_later(self.kernel.draw_latency(), self.deliver_messages)

    def restore_messages_of(self, connection):
        for tag, message in reversed(list(self.unacked.items())):
            if message.connection is connection:
                self.restore_message(tag)

    def deliver_messages(self):
        while self.ready and (eligible := [each for each in self.consumers if each.can_fetch]):
            envelope, connection = self.ready.popleft(), self.kernel.random.choice(eligible)
            tag = envelope.tag if self.is_redis else next(self._tags)
            message = self.unacked[tag] = Message(envelope, tag, connection)
            connection.prefetched[message] = None
            connection.worker.hub.call_soon(connection.worker.receive_message, message)


class Message:
    """Replaces `kombu.Message`."""

    def __init__(self, envelope, delivery_tag, connection):
        self.envelope = envelope
        self.delivery_tag = delivery_tag
        self.connection = connection
        self.channel_number = connection.channel_number
        self.acknowledged = False
        self.headers = envelope.headers
        self.payload = envelope.call.kwargs
        self.body = dumps(self.payload)
        self.delivery_info = {
            "exchange": "",
            "routing_key": "celery",
            "priority": 0,
            "redelivered": envelope.is_redelivered,
        }

    def ack(self):
        if self.connection.settle_message(self):
            self.connection.server.unacked.pop(self.delivery_tag, None)
            self.connection.server.kernel.log("broker", f"removes {self.envelope.call.id}")

    def requeue(self):
        server = self.connection.server
        if self.connection.settle_message(self):
            server.restore_message(self.delivery_tag, is_first=not server.is_redis)

    def disown(self):
        self.connection.prefetched.pop(self, None)


class BrokerConnection(transports.Broker):
    """Replaces the classes in `transports`, and kombu's channel."""

    channel = property(lambda self: self)
    unacked_key = "unacked"

    def __init__(self, worker, server, prefetch_count, republish_after):
        self.worker = worker
        self.server = server
        self.tags_survive_reconnect = self.is_restorable = server.is_redis
        self.requeues_on_close = not server.is_redis
        self.republish_after = republish_after
        self.prefetched = {}  # the messages that count toward prefetch_count, as an ordered set
        self.is_connected = self.is_consuming = False
        self.channel_number = 0
        self._prefetch_count = prefetch_count
        server.consumers.append(self)

    @property
    def can_fetch(self):
        """RabbitMQ pushes messages, also to a worker that is stalled."""
        is_stalled = self.worker.main_process.stalled_until > self.server.kernel.now
        has_capacity = len(self.prefetched) < self._prefetch_count
        return self.is_consuming and has_capacity and not (self.server.is_redis and is_stalled)

    def connect(self):
        self.channel_number += 1
        self.prefetched = {}
        self.is_connected = self.is_consuming = True
        self._request_messages()

    def cut(self):
        self.is_connected = self.is_consuming = False
        if not self.server.is_redis:
            self.server.restore_messages_of(self)

    def close_channel(self):
        """A Redis channel restores the messages that it has not disowned."""
        self.cut()
        for message in reversed(self.prefetched) if self.server.is_redis else ():
            self.server.restore_message(message.delivery_tag)

    def settle_message(self, message):
        """Return True if the broker receives the acknowledgement or the rejection of `message`."""
        is_stale = message.channel_number != self.channel_number
        if is_stale or (self.server.is_redis and not self.is_connected):
            raise ConnectionError("channel closed")
        message.acknowledged = True  # AMQP has no reply to either
        self.prefetched.pop(message, None)
        self._request_messages()
        return self.is_connected

    def _request_messages(self):
        self.server.kernel.call_later(0, self.server.deliver_messages)

    # The methods of `Broker`.

    def get_source(self, message):
        return Source("", "celery", may_requeue=not self.server.is_redis)

    def get_first_renewal_time(self, tracked):
        return 0 if self.server.is_redis else super().get_first_renewal_time(tracked)

    def exclude_from_prefetch(self, tracked):
        tracked.message.disown()
        self._request_messages()

    def restore_to_prefetch(self, tracked):
        if tracked.is_excluded and not tracked.is_acknowledged:
            if self.tags_survive_reconnect:
                self.move_to_channel(tracked.message)
            elif tracked.message.channel_number == self.channel_number:
                self.prefetched[tracked.message] = None
        tracked.is_excluded = False

    def move_to_channel(self, message):
        message.channel_number = self.channel_number
        self.prefetched[message] = None

    def stop_fetching(self):
        self.is_consuming, self.is_stopping = False, True

    def requeue(self, tracked):
        self.restore_to_prefetch(tracked)
        if self.server.is_redis and self.is_connected:
            self.server.unacked[tracked.message.delivery_tag] = tracked.message
        tracked.message.requeue()

    def create_connection(self):
        """The other connections fail whenever the consumer's does."""
        return SimpleNamespace(default_channel=self, release=lambda: None, collect=lambda **_: None)

    def send_messages(self, channel, batch):
        self._wait_for_network()
        if not self.is_connected:
            raise ConnectionError("connection closed")
        results = [self._send_message(outgoing) for outgoing in batch]
        self.server.deliver_messages()
        self._wait_for_network()
        return results

    def _send_message(self, outgoing):
        message = outgoing.message or self.server.unacked.pop(outgoing.tag, None)
        if not message:
            return SendResult.MISSING
        headers = {**message.headers, HEADER: outgoing.header}
        if outgoing.message:
            self.server.publish(message.envelope.call, headers)
            return SendResult.COPIED
        self.server.ready.append(Envelope(message.envelope.call, headers, outgoing.tag))
        return SendResult.MOVED

    def _wait_for_network(self):
        self.server.kernel.sleep(self.server.kernel.draw_latency())

    # The functions of `celery_compat.unacked`.

    def restore_unacked(self, tags, *, at_front):
        if not self.is_connected:
            raise ConnectionError("connection closed")
        for tag in reversed(tags) if at_front else tags:
            self.server.restore_message(tag, is_first=at_front)
        return ["celery"]

    def has_tag_at_front(self, queue_keys, tags):
        return bool(self.server.ready) and self.server.ready[0].tag in tags
