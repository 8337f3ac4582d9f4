"""The keys that a worker knows to be taken. An arrival on one is denied without the pool."""

from collections import Counter

from .task import Task

_DROP_RETENTION = 1.0  # seconds for which a key counts as taken after a drop on it
_MAX_DROPPED_KEYS = 1000


class ContendedKeys:
    """A local hint of which keys are contended. The store still decides."""

    def __init__(self) -> None:
        self._demand: Counter[str] = Counter()
        self._counted_keys: dict[Task, tuple[str, ...]] = {}
        self._dropped_until: dict[str, float] = {}
        self._first_attempts: dict[str, Task] = {}  # by key
        self._followers: dict[Task, list[Task]] = {}  # by the task that makes a first attempt

    def add_task(self, task: Task) -> None:
        keys = task.request.keys
        if self._counted_keys.get(task) != keys:
            self.remove_task(task)
            self._counted_keys[task] = keys
            for key in keys:
                self._demand[key] += 1

    def remove_task(self, task: Task) -> None:
        for key in self._counted_keys.pop(task, ()):
            self._demand[key] -= 1
            if not self._demand[key]:
                del self._demand[key]

    def record_drop(self, key: str, now: float) -> None:
        if len(self._dropped_until) > _MAX_DROPPED_KEYS:
            self._dropped_until.clear()
        self._dropped_until[key] = now + _DROP_RETENTION

    def get_demand(self, keys: tuple[str, ...]) -> int:
        """Return the highest number of this worker's tasks that need one of `keys`."""
        return max([1, *(self._demand[key] for key in keys)])

    def has_any(self, keys: tuple[str, ...], now: float) -> bool:
        return any(key in self._demand or self._dropped_until.get(key, 0) > now for key in keys)

    def start_first_attempt(self, task: Task) -> None:
        """Hold back later arrivals on the keys of `task`, which could otherwise overtake it."""
        self.add_task(task)
        self._followers[task] = []
        for key in task.request.keys:
            self._first_attempts[key] = task

    def hold_back(self, task: Task) -> Task | None:
        """If a first attempt on the keys of `task` is in flight, follow it and return its task."""
        leader = next(filter(None, map(self._first_attempts.get, task.request.keys)), None)
        if leader:
            self._followers[leader].append(task)
        return leader

    def has_followers(self, task: Task) -> bool:
        return bool(self._followers.get(task))

    def end_first_attempt(self, task: Task) -> list[Task]:
        """Return the arrivals that were held back behind `task`."""
        followers = self._followers.pop(task, None)
        for key in self._counted_keys[task] if followers is not None else ():
            del self._first_attempts[key]
        return followers or []
