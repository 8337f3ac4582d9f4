"""Execution statistics for each task name. Times are Unix timestamps in seconds."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Outcome = Literal[
    "success", "replaced", "failure", "retry", "ignored", "revoked", "lost", "skipped"
]

# Upper bounds in seconds. A stored count is named after its bound, so these may change.
BUCKETS = (0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, 21600.0, float("inf"))
_BUCKET_NAMES = tuple(map(str, BUCKETS))


class TaskEvent(NamedTuple):
    at: float
    task_id: str
    outcome: Outcome | None = None


class Load(NamedTuple):
    """The counts of running and waiting calls, and the start time of the oldest of each."""

    holders: int = 0
    waiters: int = 0
    holding_since: float = 0
    waiting_since: float = 0


@dataclass
class TaskHistory:
    """One worker's pending statistics, or the totals of all workers."""

    task: str
    # "runs", "waits", "skipped", "lost", and the histograms: "wait:BOUND", "wait:sum", "hold:...".
    counts: Counter[str] = field(default_factory=Counter)
    last: dict[str, TaskEvent] = field(default_factory=dict)  # "start", "end" and "success"
    load: Load = field(default_factory=Load)

    def observe(self, histogram: str, seconds: float) -> None:
        self.counts[f"{histogram}:{_BUCKET_NAMES[bisect_left(BUCKETS, seconds)]}"] += 1
        self.counts[f"{histogram}:sum"] += round(seconds * 1000)

    def get_histogram(self, name: str) -> tuple[dict[float, int], float]:
        """Return the cumulative bucket counts of histogram `name`, and its sum in seconds."""
        counts = {
            float(entry.removeprefix(f"{name}:")): count
            for entry, count in self.counts.items()
            if entry.startswith(f"{name}:") and entry != f"{name}:sum"
        }
        cumulative = {
            maximum: sum(n for bound, n in counts.items() if bound <= maximum)
            for maximum in BUCKETS
        }
        return cumulative, self.counts[f"{name}:sum"] / 1000


class FleetHistory(NamedTuple):
    tasks: list[TaskHistory]
    quiet_for: float


def read_history(task: str, stored: dict[str, Any]) -> TaskHistory:
    loads = [Load(*worker["load"]) for worker in (stored["workers"] or {}).values()]
    load = Load(
        sum(load.holders for load in loads),
        sum(load.waiters for load in loads),
        min((load.holding_since for load in loads if load.holders), default=0),
        min((load.waiting_since for load in loads if load.waiters), default=0),
    )
    last = {name: TaskEvent(*moment) for name, moment in (stored["last"] or {}).items()}
    return TaskHistory(task, Counter(stored["counts"] or {}), last, load)
