"""The fleet's history as Prometheus metrics. A scrape never reads every key."""

import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..errors import LockUnavailable
from ..store.capacity import read_queue_loads
from ..store.gauges import read_gauges
from ..store.history import TaskHistory
from ..store.messages import QueueLoad
from ..store.status import KeyStatus
from ..store.store import Store
from .output import format_rate

_COUNTERS = {
    "runs": ("runs", "Bodies that have started."),
    "waits": ("waits", "Tasks that were denied and waited."),
    "skips": ("skipped", "Tasks that were dropped, superseded or preempted."),
    "losses": ("lost", "Tasks that lost their lock."),
}
_HISTOGRAMS = {"wait": "From arrival in a worker to the start.", "hold": "From start to end."}


def _get_age(since: float) -> float:
    return max(time.time() - since, 0) if since else 0


_GAUGES: dict[str, tuple[Callable[[TaskHistory], float], str]] = {
    "holders": (lambda task: task.load.holders, "Bodies that are running."),
    "waiters": (lambda task: task.load.waiters, "Tasks that wait in a worker."),
    "oldest_holder_age_seconds": (
        lambda task: _get_age(task.load.holding_since),
        "How long the oldest body has run.",
    ),
    "oldest_waiter_age_seconds": (
        lambda task: _get_age(task.load.waiting_since),
        "How long the oldest waiter has been in its worker.",
    ),
    "last_success_timestamp_seconds": (
        lambda task: task.last["success"].at if "success" in task.last else 0,
        "When a body last succeeded, or 0 if none has.",
    ),
}


def _collect_queue_metrics(loads: Iterable[QueueLoad]) -> Iterator[Metric]:
    waiters = GaugeMetricFamily(
        "celery_lock_queue_waiters",
        "Tasks from this queue that wait in a worker.",
        labels=["queue"],
    )
    runnable = GaugeMetricFamily(
        "celery_lock_queue_runnable_waiters", "Waiters that lack only a slot.", labels=["queue"]
    )
    for load in loads:
        waiters.add_metric([load.queue], load.waiter_count)
        runnable.add_metric([load.queue], load.runnable_count)
    yield from (waiters, runnable)


def _collect_key_metrics(statuses: Iterable[KeyStatus]) -> Iterator[Metric]:
    def create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"celery_lock_key_{name}", description, labels=["key", *labels])

    paused = create_gauge("paused", "The key is paused.")
    waiters = create_gauge("waiters", "Calls that wait for the key.")
    override = create_gauge("limit_override", "The limit that `locks limit` has set.")
    usage = create_gauge("rate_usage_ratio", "Starts in the window, over those allowed.", "rate")
    for status in statuses:
        paused.add_metric([status.key], status.is_paused)
        waiters.add_metric([status.key], status.waiting)
        if status.limit_override is not None:
            override.add_metric([status.key], status.limit_override)
        for rate in status.rates:
            usage.add_metric([status.key, format_rate(rate)], rate.used / rate.count)
    yield from (paused, waiters, override, usage)


class LockCollector(Collector):
    def __init__(
        self, store: Store, tasks: list[str], queues: Iterable[str] = (), keys: Iterable[str] = ()
    ) -> None:
        """`tasks`, `queues` and `keys` have series even while unused, so that an alert can fire."""
        self._store = store
        self._empty_histories = {task: TaskHistory(task) for task in tasks}
        self._idle_queues = {queue: QueueLoad(queue, 0, 0) for queue in queues}
        self._keys = sorted(set(keys))

    def collect(self) -> Iterator[Metric]:
        try:
            fleet = self._store.read_fleet_history()
            gauges = read_gauges(self._store, self._keys)
            loads = {load.queue: load for load in read_queue_loads(self._store)}
        except LockUnavailable:
            fleet = None
        yield GaugeMetricFamily("celery_lock_redis_up", "Redis is reachable.", fleet is not None)
        if fleet is None:
            return
        yield GaugeMetricFamily(
            "celery_lock_quiet_period", "Redis grants no key for now.", fleet.quiet_for > 0
        )
        yield GaugeMetricFamily(
            "celery_lock_redis_full", "Redis has no memory for another waiter.", gauges.is_full
        )
        yield from _collect_queue_metrics((self._idle_queues | loads).values())
        yield from _collect_key_metrics(gauges.statuses)
        histories = (
            self._empty_histories | {history.task: history for history in fleet.tasks}
        ).values()
        for name, (measure, description) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"celery_lock_{name}", description, labels=["task"])
            for history in histories:
                gauge.add_metric([history.task], measure(history))
            yield gauge
        for name, (counted, description) in _COUNTERS.items():
            counter = CounterMetricFamily(f"celery_lock_{name}", description, labels=["task"])
            for history in histories:
                counter.add_metric([history.task], history.counts[counted])
            yield counter
        for name, description in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(
                f"celery_lock_{name}_seconds", description, labels=["task"]
            )
            for history in histories:
                cumulative, total = history.get_histogram(name)
                buckets = [(floatToGoString(bound), n) for bound, n in cumulative.items()]  # type: ignore[no-untyped-call]
                histogram.add_metric([history.task], buckets, total)
            yield histogram
