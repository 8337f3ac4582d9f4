"""The queues that a worker consumes: change events, and suspending and resuming fetches."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..celery_compat.channels import finish_fetch
from ..celery_compat.fetching import (
    list_shared_queues,
    observe_queue_changes,
    prepare_channel,
    resume_fetching,
    suspend_fetching,
)
from .loop import ConsumerLoop, PostEvent
from .scheduler import commands, events


class ConsumedQueues:
    def __init__(
        self, consumer: Any, loop: ConsumerLoop, post: PostEvent, is_open: Callable[[], bool]
    ) -> None:
        self._consumer = consumer
        self._loop = loop
        self._post = post
        self._is_open = is_open
        observe_queue_changes(consumer, self._on_change)

    def open(self) -> None:
        prepare_channel(self._consumer.task_consumer)

    def list_shared_names(self) -> tuple[str, ...]:
        """Return the queues whose messages another worker may take. Any thread may call this."""
        return list_shared_queues(self._consumer)

    def suspend(self, command: commands.SuspendFetching) -> None:
        self._loop.call(partial(self._call_consumer, suspend_fetching, command.queue))

    def resume(self, _: commands.ResumeFetching) -> None:
        self._loop.call(partial(self._call_consumer, resume_fetching))

    def _call_consumer(self, function: Callable[..., None], *args: str) -> None:
        """Call `function` with the task consumer and `args`, and ignore broker errors.

        Celery's own loop handles a lost connection, and a new connection fetches from all queues.
        """
        with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
            if self._is_open():
                function(self._consumer.task_consumer, *args)

    def _on_change(self, queue: str, is_consumed: bool) -> None:
        if not is_consumed:  # a fetch in progress would take the first message that is returned
            self._call_consumer(lambda task_consumer: finish_fetch(task_consumer.channel))
        self._post(events.QueueAdded(queue) if is_consumed else events.QueueCancelled(queue))
