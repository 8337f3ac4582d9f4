"""The adapters' events for the scheduler. Times are seconds on the lease clock."""

import math

from ...store.history import Outcome
from ...store.messages import AcquireRequest, Denied, ResolvedKeys
from ...store.records import Record
from ...task.decision import Action


class WaitOptions(Record, frozen=True, kw_only=True):
    """The options of a task that decide what follows a denial."""

    drops: bool = False
    has_skip_result: bool = False
    max_retries: int | None = None
    retry_delay: float | None = None
    retry_delay_max: float | None = None


# From the broker


class MessageArrived(Record, frozen=True):
    """A message is due to run. Celery has reserved it for the pool."""

    request: AcquireRequest  # its keys are empty if only the pool can resolve them
    options: WaitOptions
    queue: str | None = None  # None if no other worker can be given the message
    waited: float = 0  # in other workers
    expires_at: float = math.inf
    is_broadcast: bool = False  # it has been acknowledged, so only this worker has it


class MessageRevoked(Record, frozen=True):
    delivery_id: str


class RepublishDue(Record, frozen=True):
    """The broker is going to time the message out, or no longer has it."""

    delivery_id: str


class ReturnCompleted(Record, frozen=True):
    """The result of ReturnMessage."""

    delivery_id: str
    is_returned: bool
    may_be_sent: bool = (
        False  # the broker did not reply, so another worker may have the message too
    )


class QueueCancelled(Record, frozen=True):
    """The worker no longer consumes `queue`."""

    queue: str


class QueueAdded(Record, frozen=True):
    queue: str


class ConnectionOpened(Record, frozen=True):
    pass


class ConnectionLost(Record, frozen=True):
    pass


class ShutdownStarted(Record, frozen=True):
    """The worker consumes no more. Its connection stays open while its bodies finish."""


# From the store


class StoreReplied(Record, frozen=True):
    """The result of Enqueue."""

    delivery_id: str
    denial: Denied


class WaiterNotified(Record, frozen=True):
    """The waiter's keys are free."""

    delivery_id: str


class StandbyOffered(Record, frozen=True):
    """The waiter's keys are about to be free, so it may wait for them in an idle slot."""

    delivery_id: str
    idle_slot_count: int


class IdlePeersReported(Record, frozen=True):
    queues: frozenset[str]  # on which another worker has an idle slot


class EpochChanged(Record, frozen=True):
    """Redis may have lost data."""


class HistoryRequested(Record, frozen=True):
    wall_clock_offset: float  # added to a time on the lease clock, it gives Unix time
    is_last: bool = False


# From the pool


class DispatchRejected(Record, frozen=True):
    """Dispatch did not give the task to the pool, because the worker is not consuming."""

    delivery_id: str


class DispatchRecalled(Record, frozen=True):
    """RecallDispatches has taken the task out of the pool's queue."""

    delivery_id: str


class DispatchLost(Record, frozen=True):
    """Celery discarded the task on a disconnect, before a pool process accepted it."""

    delivery_id: str
    new_delivery_id: str  # if a process did receive the task, that delivery is a duplicate


class PoolAccepted(Record, frozen=True):
    delivery_id: str


class BodyStarted(Record, frozen=True):
    """The task's body has started. A very short body may not be reported."""

    delivery_id: str


class PoolDeferred(Record, frozen=True):
    """The pool was denied its keys. With no `denial`, the body lost its lock and runs again."""

    delivery_id: str
    keys: ResolvedKeys | None
    denial: Denied | None
    action: Action
    is_acknowledged: bool
    idle_slot_count: int


class TaskFinished(Record, frozen=True):
    """Celery has handled the task's outcome, and acknowledges or requeues its message."""

    delivery_id: str
    outcome: Outcome
    has_run: bool
    withdraws: bool  # the store may still have its queue position, its claim or its call
    is_requeued: bool
    idle_slot_count: int


class PoolOversubscribed(Record, frozen=True):
    """A task is waiting for a slot."""


class PoolStopped(Record, frozen=True):
    pass


# From the result backend, and the timer


class RetryStored(Record, frozen=True):
    """The result of StoreRetry."""

    is_stored: bool


class TimerTicked(Record, frozen=True):
    idle_slot_count: int  # negative if tasks are waiting for a slot


type Event = (
    MessageArrived
    | MessageRevoked
    | RepublishDue
    | ReturnCompleted
    | QueueCancelled
    | QueueAdded
    | ConnectionOpened
    | ConnectionLost
    | ShutdownStarted
    | StoreReplied
    | WaiterNotified
    | StandbyOffered
    | IdlePeersReported
    | EpochChanged
    | HistoryRequested
    | DispatchRejected
    | DispatchRecalled
    | DispatchLost
    | PoolAccepted
    | BodyStarted
    | PoolDeferred
    | TaskFinished
    | PoolOversubscribed
    | PoolStopped
    | RetryStored
    | TimerTicked
)
