"""kombu's channels and their unacknowledged messages."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any

from kombu import Message
from kombu.utils.encoding import bytes_to_str

_TAG_SEPARATOR = "#"  # between a queue's first consumer tag and the number of a replacement
SUSPENDED_SUFFIX = f"{_TAG_SEPARATOR}suspended"  # see fetching.py
_replacement_numbers = itertools.count()


def change_prefetch(consumer: Any, delta: int) -> None:
    """Add `delta` to the prefetch count of `consumer`, and to its maximum, if it has one.

    Waiters take little memory, so they do not count toward worker_eta_task_limit.
    """
    qos = consumer.qos
    if qos.max_prefetch:
        qos.max_prefetch += delta
    if delta > 0:
        qos.increment_eventually(delta)
    else:
        qos.decrement_eventually(-delta)


def end_prefetch_reduction(consumer: Any) -> None:
    """Restore the prefetch count that Celery reduced at a reconnect.

    Celery's own gradual restoration overwrites the count, and so discards earlier increments.
    """
    if not consumer._maximum_prefetch_restored:
        consumer._maximum_prefetch_restored = True
        reduction = consumer.max_prefetch_count - consumer.initial_prefetch_count
        consumer.initial_prefetch_count = consumer.max_prefetch_count
        consumer.qos.increment_eventually(reduction)


def has_fixed_prefetch(consumer: Any) -> bool:
    """Return True if a new prefetch count applies only to AMQP consumers that start later."""
    return consumer.qos_global is False


def switch_to_fixed_prefetch(consumer: Any, increment: int) -> None:
    """Replace the AMQP channel's global prefetch count, less `increment`, by one per consumer."""
    task_consumer, qos = consumer.task_consumer, consumer.qos
    consumer.qos_global = False

    def switch_consumers() -> None:
        if consumer.task_consumer is not task_consumer or not consumer.connection:
            return
        qos.callback = partial(task_consumer.qos, apply_global=False)
        change_prefetch(consumer, -increment)
        qos.update()
        for queue, tag in list(task_consumer._active_tags.items()):
            replace_consumer(task_consumer, queue, tag)
        task_consumer.qos(prefetch_count=0, apply_global=True)
        task_consumer.qos(prefetch_count=qos.value, apply_global=False)

    consumer.call_soon(switch_consumers)


def get_message_queue(consumer: Any, message: Message) -> str | None:
    """Return the queue of the AMQP `message`, also if its consumer has since been replaced."""
    first_tag = _get_first_tag(message.delivery_info.get("consumer_tag", ""))
    tags = list(consumer.task_consumer._active_tags.items())
    return next((queue for queue, tag in tags if _get_first_tag(tag) == first_tag), None)


def _get_first_tag(consumer_tag: str) -> str:
    return consumer_tag.partition(_TAG_SEPARATOR)[0]


def replace_consumer(task_consumer: Any, queue: str, consumer_tag: str) -> None:
    """Replace the AMQP consumer `consumer_tag` of `queue`, unless it has been cancelled.

    Its messages stay unacknowledged, and do not count toward the new consumer's prefetch count.
    The new one starts first, because an auto-delete queue is deleted with its last consumer.
    """
    if task_consumer._active_tags.get(queue) != consumer_tag or consumer_tag.endswith(
        SUSPENDED_SUFFIX
    ):
        return
    del task_consumer._active_tags[queue]
    task_consumer._basic_consume(
        task_consumer._queues[queue],
        consumer_tag=f"{_get_first_tag(consumer_tag)}{_TAG_SEPARATOR}{next(_replacement_numbers)}",
        no_ack=task_consumer._active_queue_no_ack[queue],
    )
    task_consumer.channel.basic_cancel(consumer_tag)


def disown(message: Message) -> None:
    """Untrack `message`. Its virtual channel neither counts it as prefetched nor restores it."""
    message.channel.qos._delivered.pop(message.delivery_tag, None)


def adopt(message: Message, channel: Any) -> None:
    """Undo disown() by tracking `message` on `channel`, which may be a later channel."""
    message.channel = channel
    channel.qos._dirty.discard(message.delivery_tag)
    channel.qos._delivered[message.delivery_tag] = message


def finish_fetch(channel: Any) -> None:
    """Wait for a BRPOP that outlives a cancelled consumer. It would consume the next message."""
    if getattr(channel, "_in_poll", None):
        with suppress(Empty):
            channel._brpop_read()


def record_unacked(message: Message) -> None:
    """Rewrite `message` to a Redis broker's unacked hash, in case Redis has lost it."""
    message._raw = message.serializable()
    message.channel.qos.append(message, message.delivery_tag)


def touch_unacked(channel: Any, tags: Iterable[str], now: float) -> None:
    """Restart the visibility timeouts of `tags` at `now`, on a Redis broker."""
    with channel.conn_or_acquire() as client:
        client.zadd(channel.unacked_index_key, dict.fromkeys(tags, now), xx=True)


def list_bound_queues(channel: Any, exchange: str | None, routing_key: str) -> list[str]:
    """Return the queues to which the virtual `channel` routes a message."""
    return sorted(channel._lookup(exchange, routing_key))


def get_or_set_shared_value(channel: Any, name: str, default: str) -> str:
    """Return the value of `name` on a Redis broker, after storing `default` if it has none."""
    with channel.conn_or_acquire() as client:  # kombu puts its prefix on these two commands
        if value := client.hget("celery-singleton-lock", name):
            return str(bytes_to_str(value))
        client.hset("celery-singleton-lock", name, default)
    return default
