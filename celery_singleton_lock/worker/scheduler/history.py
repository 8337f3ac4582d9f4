"""Counting the outcomes of a worker's locked tasks, until the counts are sent to the store."""

from collections import Counter
from collections.abc import Iterable

from ...store.history import Load, Outcome, TaskEvent, TaskHistory
from ...store.messages import QueueLoad
from .task import State, Task

_MAX_START_DELAY = 0.05  # seconds from a body's start until it is reported


class PendingStats:
    def __init__(self) -> None:
        self._histories: dict[str, TaskHistory] = {}  # by task name, with times on the lease clock
        self._names_with_load: set[str] = set()

    def _get_history(self, name: str | None) -> TaskHistory:
        name = name or ""
        return self._histories.get(name) or self._histories.setdefault(name, TaskHistory(name))

    def record_wait(self, task: Task) -> None:
        self._get_history(task.request.spec.task).counts["waits"] += 1

    def record_start(self, task: Task, now: float) -> float:
        """Count a run of `task`, and return the estimated time of its start."""
        started_at = max(task.accepted_at or now, now - _MAX_START_DELAY)
        history = self._get_history(task.request.spec.task)
        history.counts["runs"] += 1
        history.last["start"] = TaskEvent(started_at, str(task.request.id))
        history.observe("wait", max(started_at - task.received_at, 0))
        return started_at

    def record_end(self, task: Task, outcome: Outcome, now: float) -> None:
        history = self._get_history(task.request.spec.task)
        history.last["end"] = TaskEvent(now, str(task.request.id), outcome)
        if outcome in ("success", "replaced"):
            history.last["success"] = history.last["end"]
        if outcome in ("skipped", "lost"):
            history.counts[outcome] += 1
        if task.started_at is not None:
            history.observe("hold", now - task.started_at)

    def take_histories(self, tasks: Iterable[Task], offset: float) -> tuple[TaskHistory, ...]:
        """Return the counts since the last call and the load of `tasks`. Add `offset` to times."""
        loads = _measure_loads(tasks, offset)
        for name in self._names_with_load | loads.keys():
            self._get_history(name).load = loads.get(name, Load())
        histories, self._histories, self._names_with_load = self._histories, {}, set(loads)
        for history in histories.values():
            history.last = {
                name: at._replace(at=at.at + offset) for name, at in history.last.items()
            }
        return tuple(histories.values())


def count_queue_loads(tasks: Iterable[Task]) -> tuple[QueueLoad, ...]:
    waiter_counts, runnable_counts = Counter[str](), Counter[str]()
    for task in tasks:
        if task.queue and task.has_waited and task.accepted_at is None:
            waiter_counts[task.queue] += 1
            if task.state is State.DISPATCHED:
                runnable_counts[task.queue] += 1
    return tuple(QueueLoad(name, n, runnable_counts[name]) for name, n in waiter_counts.items())


def _measure_loads(tasks: Iterable[Task], offset: float) -> dict[str, Load]:
    times: dict[str, tuple[list[float], list[float]]] = {}
    for task in tasks:
        name = task.request.spec.task or ""
        start_times, arrival_times = times.get(name) or times.setdefault(name, ([], []))
        if task.started_at is not None:
            start_times.append(task.started_at)
        elif task.has_waited:
            arrival_times.append(task.received_at)
    return {
        name: Load(*map(len, pair), *(min(each) + offset if each else 0 for each in pair))
        for name, pair in times.items()
    }
