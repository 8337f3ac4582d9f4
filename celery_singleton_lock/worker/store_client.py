"""Running the scheduler's commands on the store. No method but `send_history` waits for Redis."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..lease.subscriber import NotificationSubscriber
from ..store import clock
from ..store.history import TaskHistory
from ..store.messages import AcquireRequest, Denied, QueueLoad
from ..store.store import Store
from .loop import Inbox
from .scheduler import commands, events

_HISTORY_INTERVAL = 1.0  # seconds, and one more for each 10,000 tasks that have to be counted
_HISTORY_PAGE_SIZE = 50


@dataclass(slots=True, eq=False)
class _Waiter:
    """The waiter interface that the subscriber's threads use."""

    client: StoreClient
    acquire_request: AcquireRequest
    is_waiting: bool = True

    def on_notification(self, standby: bool) -> None:
        delivery_id, client = str(self.acquire_request.delivery_id), self.client
        if standby:
            client.inbox.post(events.StandbyOffered(delivery_id, client.count_idle_slots()))
        else:
            client.inbox.post(events.WaiterNotified(delivery_id))

    def on_reply(self, denial: Denied) -> None:
        self.client.inbox.post(events.StoreReplied(str(self.acquire_request.delivery_id), denial))


class StoreClient:
    def __init__(
        self, subscriber: NotificationSubscriber, inbox: Inbox, count_idle_slots: Callable[[], int]
    ) -> None:
        self.inbox = inbox
        self.count_idle_slots = count_idle_slots
        self.queue_loads: tuple[QueueLoad, ...] = ()  # as last counted
        self._subscriber = subscriber
        self._waiters: dict[str | None, _Waiter] = {}  # by delivery id
        self._unsent_histories: deque[list[TaskHistory]] = deque()
        self._history_number, self._history_interval, self._history_due_at = 1, 0.0, 0.0

    def enqueue(self, command: commands.Enqueue) -> None:
        request = command.request
        waiter = self._waiters.setdefault(request.delivery_id, _Waiter(self, request))
        waiter.acquire_request, waiter.is_waiting = request, True
        self._subscriber.enqueue(waiter)

    def update_waiter(self, command: commands.UpdateWaiter) -> None:
        if waiter := self._waiters.get(command.request.delivery_id):
            waiter.acquire_request, waiter.is_waiting = command.request, command.is_waiting

    def remove_waiter(self, command: commands.RemoveWaiter) -> None:
        if waiter := self._waiters.pop(command.delivery_id, None):
            waiter.is_waiting = False
            self._subscriber.forget(waiter, withdraw=False)

    def withdraw(self, command: commands.Withdraw) -> None:
        self._subscriber.withdraw(command.withdrawal)

    def recall_standby(self, command: commands.RecallStandby) -> None:
        self._subscriber.end_standby(command.message_id)

    def queue_history(self, command: commands.StoreHistory) -> None:
        self.queue_loads = command.queue_loads
        self._history_interval = _HISTORY_INTERVAL + command.task_count / 10_000
        self._unsent_histories.append(list(command.pending_stats))

    def send_history(self, store: Store, *, is_last: bool = False) -> None:
        """Send the pending task histories to `store`. Call this from one thread only.

        A page that has no reply is sent again, under the same number.
        """
        now = clock.now()
        if is_last or (now >= self._history_due_at and not self._unsent_histories):
            self.inbox.post(events.HistoryRequested(time.time() - now, is_last))
            self.inbox.flush()
            self._history_due_at = now + self._history_interval
        while self._unsent_histories:
            histories, retention = self._unsent_histories[0], 5 * self._history_interval
            while page := histories[:_HISTORY_PAGE_SIZE]:
                store.add_history(self._subscriber.name, self._history_number, retention, page)
                del histories[:_HISTORY_PAGE_SIZE]
            self._unsent_histories.popleft()
            self._history_number += 1
