"""Timers at which a subscriber advances the wait queues that a pause or a rate blocks."""

import heapq
import math

from . import clock


class KeyTimers:
    """The store sets one timer for a key, in the subscriber of its first waiter."""

    def __init__(self) -> None:
        self._due_times: dict[str, float] = {}  # by key
        self._heap: list[tuple[float, str]] = []

    def set_timer(self, message: str) -> None:
        """Set the timer in `message`: "MILLISECONDS KEY", from lua/lib/notifications.lua."""
        delay, _, key = message.partition(" ")
        self._due_times[key] = due_at = clock.now() + int(delay) / 1000
        heapq.heappush(self._heap, (due_at, key))

    def get_timeout(self) -> float:
        """Return the seconds until the next timer is due."""
        return max(self._heap[0][0] - clock.now(), 0) if self._heap else math.inf

    def pop_due_keys(self, maximum: int) -> list[str]:
        keys: list[str] = []
        while len(keys) < maximum and not self.get_timeout():
            due_at, key = heapq.heappop(self._heap)
            if self._due_times.get(key) == due_at:  # otherwise a later message has replaced it
                del self._due_times[key]
                keys.append(key)
        return keys
