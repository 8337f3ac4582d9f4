"""The messages that have run here, for when their acknowledgement or Redis's record is lost."""

from collections import deque
from collections.abc import Iterable

from ...store.messages import AcquireRequest, Withdrawal
from .commands import Withdraw
from .task import Task

_MAX_ENTRIES = 1000


class ExecutionLog:
    """Each method returns the commands that write execution records to the store."""

    def __init__(self) -> None:
        self._unrecorded: deque[AcquireRequest] = deque(maxlen=_MAX_ENTRIES)
        self._recorded: deque[AcquireRequest] = deque(maxlen=_MAX_ENTRIES)  # Redis may lose these

    def add_task(self, task: Task) -> list[Withdraw]:
        """Log `task`. Its acknowledgement follows the grant, so it can be lost after a run."""
        if task.outlived_connection or task.outlived_epoch:
            return self._record([task.request])
        self._unrecorded.append(task.request)
        return []

    def replay_for_broker(self, tasks: Iterable[Task]) -> list[Withdraw]:
        """Replay the log after a lost connection, with `tasks` still in this worker."""
        # Once RabbitMQ redelivers a message, it is indistinguishable from an equal one that ran.
        requests = (task.request for task in tasks)
        pending = {(r.message_id, r.checksum) for r in requests if r.publish_id and not r.tag}
        ended = [r for r in self._unrecorded if (r.message_id, r.checksum) not in pending]
        self._unrecorded.clear()
        return self._record(ended)

    def replay_for_store(self) -> list[Withdraw]:
        """Replay the log after Redis has lost which messages were restored, and which have run."""
        requests = [*self._recorded, *filter(may_be_restored, self._unrecorded)]
        return list(map(_build_record, requests))

    def _record(self, requests: list[AcquireRequest]) -> list[Withdraw]:
        self._recorded.extend(requests)
        return list(map(_build_record, requests))


def may_be_restored(request: AcquireRequest) -> bool:
    """Return True if another worker may have restored `request` to its Redis queue."""
    return bool(request.tag and (request.ticket or request.redelivered))


def _build_record(request: AcquireRequest) -> Withdraw:
    identity = str(request.message_id), request.delivery_id
    return Withdraw(Withdrawal(*identity, has_run=True, tag=request.tag, checksum=request.checksum))
