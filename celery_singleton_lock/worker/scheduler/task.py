"""One delivery of a locked task's message, from its arrival in a worker to its end."""

import enum
import math
from dataclasses import dataclass

from ...store.messages import AcquireRequest, Denied, Reason, Withdrawal
from ...store.records import replace
from ...task.decision import DenialContext
from .events import WaitOptions


class State(enum.Enum):
    ARRIVED = enum.auto()
    HELD_BACK = enum.auto()  # until an earlier task's first attempt on its keys has a reply
    WAITING = enum.auto()
    READY = (
        enum.auto()
    )  # to be dispatched once its RETRY is stored, which could overwrite its result
    DISPATCHED = enum.auto()  # to the pool, which acquires its keys
    RUNNING = enum.auto()
    RETURNING = enum.auto()  # to the broker
    ENDED = enum.auto()


TRANSITIONS: dict[State, set[State]] = {
    State.ARRIVED: {State.HELD_BACK, State.WAITING, State.DISPATCHED},
    State.HELD_BACK: {State.WAITING, State.RETURNING, State.ENDED},
    State.WAITING: {State.READY, State.DISPATCHED, State.RETURNING, State.ENDED},
    State.READY: {State.DISPATCHED, State.ENDED},
    State.DISPATCHED: {State.WAITING, State.RUNNING, State.ENDED},
    State.RUNNING: {State.WAITING, State.ENDED},
    State.RETURNING: {State.WAITING, State.ENDED},
    State.ENDED: set(),
}


class Attempt(enum.Enum):
    """What the acquire request in flight, or the next one, is for."""

    COUNTED = enum.auto()  # the first, or one after a retry delay: it uses up lock_max_retries
    UNCOUNTED = enum.auto()  # after a notification
    LAST = enum.auto()  # the task fails if it is denied
    SKIP = enum.auto()  # none is made: the task has been dropped, and returns lock_skip_result


@dataclass(slots=True, eq=False)
class Task:
    """A delivery's state. Times are on the lease clock. Kept small: a worker may have 100,000."""

    delivery_id: str
    request: AcquireRequest  # its keys are empty until they are known
    options: WaitOptions
    queue: str | None
    received_at: float
    expires_at: float
    is_broadcast: bool
    state: State = State.ARRIVED
    attempt: Attempt = Attempt.COUNTED
    has_waited: bool = False
    outage_count: int = 0  # consecutive counted attempts that had no reply from Redis
    accepted_at: float | None = None  # by the pool
    started_at: float | None = None  # while its body runs
    # Its message.
    is_acknowledged: bool = False  # so only this worker has it
    outlived_connection: bool = False
    outlived_epoch: bool = False
    # Showing it as RETRY.
    shown_reason: Reason | None = None
    denial_to_store: Denied | None = None
    has_sent_retry_event: bool = False
    # Timers.
    retry_at: float = math.inf
    store_retry_at: float = math.inf
    due_at: float = math.inf  # its one valid entry in the timer heap

    def transition_to(self, state: State) -> None:
        assert state is self.state or state in TRANSITIONS[self.state], (self.state, state)
        self.state = state

    @property
    def is_in_pool(self) -> bool:
        return self.state in (State.DISPATCHED, State.RUNNING)

    @property
    def is_out_of_retries(self) -> bool:
        maximum, request = self.options.max_retries, self.request
        return maximum is not None and request.denial_count >= maximum and not request.has_duplicate

    def build_context(self, *, is_last_attempt: bool = False) -> DenialContext:
        drops, never_drop = self.options.drops, self.request.never_drop
        return DenialContext(drops, True, self.is_broadcast and drops, never_drop, is_last_attempt)

    def update_request(self, **changes: object) -> None:
        """Apply `changes` to `request`, and derive whether it joins the wait queue if denied."""
        never_drop = changes.get("never_drop", self.request.never_drop)
        waits = not self.options.drops or bool(never_drop and not self.is_broadcast)
        self.request = replace(self.request, waits=waits, **changes)

    def build_withdrawal(self, *, is_requeued: bool = False) -> Withdrawal:
        request = self.request
        identity = str(request.message_id), request.delivery_id, request.id, request.dedup_key
        return Withdrawal(
            *identity,
            ends_call=not is_requeued,
            is_requeued=is_requeued,
            ticket=request.sender_ticket,
        )
