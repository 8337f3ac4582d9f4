"""The scheduler's commands to the adapters. Each adapter runs its commands in order."""

from ...store.history import TaskHistory
from ...store.messages import AcquireRequest, Denied, QueueLoad, Withdrawal
from ...store.records import Record
from ...task.decision import DenialContext

# To the pool


class Dispatch(Record, frozen=True):
    """Submit the task to the pool, which acquires its keys. Otherwise post DispatchRejected."""

    request: AcquireRequest
    context: DenialContext
    is_arrival: bool = False  # Celery has reserved it already
    waited: float = 0
    stands_by: bool = False
    skips: bool = False  # the task only returns lock_skip_result
    demand: int = 1  # how many tasks in this worker need its keys


class RecallDispatches(Record, frozen=True):
    """Post DispatchRecalled for each of these tasks that has no slot yet."""

    delivery_ids: tuple[str, ...]


class CancelReservation(Record, frozen=True):
    """An arrival does not go to the pool, so it takes no slot and no rate-limit token."""

    delivery_id: str


# To the store


class Enqueue(Record, frozen=True):
    """Add the waiter to its wait queues, or confirm its position. Then post StoreReplied."""

    request: AcquireRequest


class UpdateWaiter(Record, frozen=True):
    """While `is_waiting`, enqueue `request` again whenever the store may have deactivated it."""

    request: AcquireRequest
    is_waiting: bool


class RemoveWaiter(Record, frozen=True):
    delivery_id: str


class Withdraw(Record, frozen=True):
    withdrawal: Withdrawal


class RecallStandby(Record, frozen=True):
    message_id: str


class StoreHistory(Record, frozen=True):
    pending_stats: tuple[TaskHistory, ...]
    queue_loads: tuple[QueueLoad, ...]
    task_count: int


# To the broker


class KeepMessage(Record, frozen=True):
    """Keep the message unacknowledged, and out of the prefetch count, until the next command."""

    delivery_id: str
    retry_at: float  # for `inspect scheduled`


class ReturnMessage(Record, frozen=True):
    """Return the message to the broker. Then post ReturnCompleted."""

    request: AcquireRequest
    waited: float
    must_republish: bool


class SuspendFetching(Record, frozen=True):
    """Stop fetching from `queue`, so that returned messages are not redelivered to this worker."""

    queue: str


class ResumeFetching(Record, frozen=True):
    pass


class ForgetMessage(Record, frozen=True):
    """Stop tracking the message, which the broker redelivers by itself."""

    delivery_id: str


class DiscardMessage(Record, frozen=True):
    """Acknowledge a duplicate."""

    delivery_id: str


# To the result backend, Flower and signal receivers


class RevokeTask(Record, frozen=True):
    """Have Celery store the revocation and acknowledge the message."""

    delivery_id: str


class DropTask(Record, frozen=True):
    """Store the drop, and then acknowledge the message."""

    delivery_id: str
    denial: Denied | None  # None if it has expired


class StoreRetry(Record, frozen=True):
    """Store the state RETRY. Then post RetryStored."""

    delivery_id: str
    task_name: str
    denial: Denied
    sends_event: bool


class AnnounceBusy(Record, frozen=True):
    request: AcquireRequest
    denial: Denied
    waited: float


class AnnounceSkip(Record, frozen=True):
    request: AcquireRequest
    denial: Denied | None  # None if it has expired
    waited: float


type Command = (
    Dispatch
    | RecallDispatches
    | CancelReservation
    | Enqueue
    | UpdateWaiter
    | RemoveWaiter
    | Withdraw
    | RecallStandby
    | StoreHistory
    | KeepMessage
    | ReturnMessage
    | SuspendFetching
    | ResumeFetching
    | ForgetMessage
    | DiscardMessage
    | RevokeTask
    | DropTask
    | StoreRetry
    | AnnounceBusy
    | AnnounceSkip
)
