"""Choosing the waiters to return to the broker because another worker could start them.

A worker that forwards stops fetching until it has an idle slot, or no other worker of any of its
queues has. So a message moves only toward an idle slot, and not while every worker is full.
"""

from collections.abc import Iterable
from itertools import islice

from . import commands
from .task import State, Task

# Seconds for which a runnable waiter waits for a slot in its own worker.
_SLOT_TIMEOUT = 0.25  # above the time that a new pool process takes for its first task
_SUSPENDED_SLOT_TIMEOUT = 0.05  # once the worker has forwarded, and is still full
_MAX_BATCH_SIZE = 1000


class Forwarder:
    def __init__(self) -> None:
        self.idle_peer_queues = frozenset[str]()
        self._dispatched_at: dict[Task, float] = {}  # of the waiters that have no slot yet
        self._suspended_queues: set[str] = set()
        self._batch_size = 0

    def add_dispatch(self, task: Task, now: float) -> None:
        """Track `task` if its queue position can keep a key idle."""
        request = task.request
        if task.queue and (task.has_waited or request.ticket or request.spec.ordered):
            self._dispatched_at[task] = now

    def remove_dispatch(self, task: Task) -> None:
        self._dispatched_at.pop(task, None)

    def record_acceptance(self, task: Task) -> None:
        self.remove_dispatch(task)
        self._batch_size = 0

    def list_dispatches(self, queue: str) -> tuple[str, ...]:
        """Return the delivery ids of the waiters from `queue` that have no slot."""
        return tuple(task.delivery_id for task in self._dispatched_at if task.queue == queue)

    def reset_fetching(self) -> None:
        """Clear the suspensions, because a new connection fetches from all queues."""
        self._suspended_queues.clear()

    def plan_forwarding(
        self, tasks: Iterable[Task], idle_slot_count: int, now: float
    ) -> tuple[list[commands.Command], list[Task]]:
        """Return the commands that recall overdue dispatches, and `tasks` to forward too.

        Those wait for the same keys, and would each be overdue in turn. Their number grows
        until this worker starts a task, so a worker that is only briefly full forwards few.
        """
        planned: list[commands.Command] = []
        should_keep_waiters = idle_slot_count > 0 or not self.idle_peer_queues
        if self._suspended_queues and should_keep_waiters:
            self._suspended_queues.clear()
            planned.append(commands.ResumeFetching())
        overdue = [] if should_keep_waiters else self._take_overdue_tasks(now)
        if not overdue:
            return planned, []
        for queue in sorted({str(task.queue) for task in overdue} - self._suspended_queues):
            self._suspended_queues.add(queue)
            planned.append(commands.SuspendFetching(queue))
        planned.append(commands.RecallDispatches(tuple(task.delivery_id for task in overdue)))
        targets = {(task.queue, task.request.keys) for task in overdue}
        waiters = (task for task in tasks if task.state is State.WAITING)
        successors = (task for task in waiters if (task.queue, task.request.keys) in targets)
        batch = list(islice(successors, self._batch_size))
        self._batch_size = min(4 * self._batch_size + 4, _MAX_BATCH_SIZE)
        return planned, batch

    def _take_overdue_tasks(self, now: float) -> list[Task]:
        """Return the tasks overdue at `now`. Restart their timeouts, in case the recall fails."""
        timeout = _SUSPENDED_SLOT_TIMEOUT if self._suspended_queues else _SLOT_TIMEOUT
        overdue = [
            task
            for task, dispatched_at in self._dispatched_at.items()
            if now - dispatched_at >= timeout and task.queue in self.idle_peer_queues
        ]
        self._dispatched_at.update(dict.fromkeys(overdue, now))
        return overdue
