"""Which queues a worker consumes, and suspending that without changing what `inspect` reports."""

import secrets
from collections.abc import Callable
from typing import Any

from kombu.transport import virtual

from .channels import SUSPENDED_SUFFIX


def list_shared_queues(consumer: Any) -> tuple[str, ...]:
    """Return the names of the consumed queues that outlive this worker's consumer."""
    queues = consumer.task_consumer.queues if consumer.task_consumer else ()
    return tuple(queue.name for queue in queues if not (queue.auto_delete or queue.exclusive))


def observe_queue_changes(consumer: Any, on_change: Callable[[str, bool], None]) -> None:
    """Call `on_change(queue, is_consumed)` after each `add_consumer` and `cancel_consumer`."""

    def wrap_method(name: str, is_consumed: bool) -> None:
        method = getattr(consumer, name)

        def call_and_report(queue: str, *args: Any, **options: Any) -> None:
            method(queue, *args, **options)
            aliased_queue = consumer.app.amqp.queues.aliases.get(queue)
            on_change(aliased_queue.name if aliased_queue else queue, is_consumed)

        setattr(consumer, name, call_and_report)

    wrap_method("add_task_queue", True)
    wrap_method("cancel_task_queue", False)


class _FetchGate:
    """Replaces `can_consume` of a virtual channel's QoS."""

    def __init__(self, channel: Any) -> None:
        self.is_suspended = False
        self._channel, self._has_capacity = channel, channel.qos.can_consume

    def __call__(self) -> bool:
        # kombu also calls this before reading a BRPOP's reply, whose message Redis has removed.
        is_fetching = getattr(self._channel, "_in_poll", None)
        # It asks before it reads a broadcast too, and the event loop would spin on an unread one.
        is_open = not self.is_suspended or getattr(self._channel, "active_fanout_queues", None)
        return bool(is_fetching or (is_open and self._has_capacity()))


def prepare_channel(task_consumer: Any) -> None:
    """Make the channel of `task_consumer` suspendable. Call it first, once per connection."""
    if isinstance(channel := task_consumer.channel, virtual.Channel):
        channel.qos.can_consume = _FetchGate(channel)


def suspend_fetching(task_consumer: Any, queue: str) -> None:
    """Stop fetching from `queue`, or on a virtual channel from all. Messages in transit arrive."""
    channel = task_consumer.channel
    if isinstance(channel, virtual.Channel):
        channel.qos.can_consume.is_suspended = True
    elif (tag := task_consumer._active_tags.get(queue)) and not tag.endswith(SUSPENDED_SUFFIX):
        task_consumer._active_tags[queue] = tag.partition("#")[0] + SUSPENDED_SUFFIX
        channel.basic_cancel(tag, nowait=True)


def resume_fetching(task_consumer: Any) -> None:
    """Undo all calls of suspend_fetching()."""
    channel = task_consumer.channel
    if isinstance(channel, virtual.Channel):
        channel.qos.can_consume.is_suspended = False
    for queue, tag in list(task_consumer._active_tags.items()):
        if tag.endswith(SUSPENDED_SUFFIX):
            del task_consumer._active_tags[queue]
            task_consumer._basic_consume(
                task_consumer._queues[queue],
                consumer_tag=f"{tag.partition('#')[0]}#{secrets.token_hex(4)}",
                no_ack=task_consumer._active_queue_no_ack[queue],
            )
