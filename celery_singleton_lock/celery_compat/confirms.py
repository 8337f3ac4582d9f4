"""Publisher confirms for a batch of messages. py-amqp itself waits after each message."""

from collections import deque
from functools import partial
from typing import Any, Self


class PublisherConfirms:
    """Tracks a channel's confirms. Every publish must be counted in a wait_for_replies() call."""

    def __init__(self, channel: Any) -> None:
        self.unroutable: set[tuple[str, str]] = set()  # exchanges and routing keys
        self._connection = channel.connection
        self._next_number = 1
        # Each has a sequence number, whether it covers earlier ones too, and whether it accepts.
        self._replies: deque[tuple[int, bool, bool]] = deque()
        self._is_blocked = False
        channel.events["basic_ack"].add(partial(self._on_reply, True))
        channel.events["basic_nack"].add(partial(self._on_reply, False))
        channel.events["basic_return"].add(self._on_return)
        self._connection.on_blocked = lambda _reason: setattr(self, "_is_blocked", True)
        self._connection.on_unblocked = lambda: setattr(self, "_is_blocked", False)
        channel.confirm_select()

    @classmethod
    def attach(cls, channel: Any) -> Self:
        """Put `channel` in confirm mode, unless it is, and return its instance."""
        if not hasattr(channel, "lock_confirms"):
            channel.lock_confirms = cls(channel)
        confirms: Self = channel.lock_confirms
        confirms.unroutable.clear()
        return confirms

    def wait_for_replies(
        self, count: int, timeout: float, *, outlasts_alarm: bool = False
    ) -> list[bool]:
        """Return whether the broker accepted each of the last `count` messages.

        Raise TimeoutError after `timeout` seconds without a reply. With `outlasts_alarm`, not while
        a resource alarm blocks the connection.
        """
        numbers = range(self._next_number, self._next_number + count)
        self._next_number += count
        is_accepted: dict[int, bool] = {}
        while len(is_accepted) < count:
            if not self._replies:
                try:
                    self._connection.drain_events(timeout=timeout)
                except TimeoutError:
                    if not (outlasts_alarm and self._is_blocked):
                        raise
                continue
            last, is_cumulative, is_ack = self._replies.popleft()
            for number in range(numbers.start if is_cumulative else last, last + 1):
                is_accepted.setdefault(number, is_ack)
        return [is_accepted[number] for number in numbers]

    def _on_reply(self, is_ack: bool, number: int, is_cumulative: bool) -> None:
        self._replies.append((number, is_cumulative, is_ack))

    def _on_return(self, _error: Exception, exchange: str, routing_key: str, _: object) -> None:
        self.unroutable.add((exchange, routing_key))
