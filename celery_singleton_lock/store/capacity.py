"""The waiters of each Celery queue. See lua/lib/capacity.lua."""

from collections import Counter

from .messages import QueueLoad
from .store import Store


def read_queue_loads(store: Store) -> list[QueueLoad]:
    """Return the sum over all live workers for each queue that has waiters, in order of name."""
    waiter_counts, runnable_counts = Counter[str](), Counter[str]()
    for load in store.call_script("capacity", {}):
        waiter_counts[load["queue"]] += load["waiter_count"]
        runnable_counts[load["queue"]] += load["runnable_count"]
    return [
        QueueLoad(queue, waiter_counts[queue], runnable_counts[queue])
        for queue in sorted(waiter_counts)
    ]
