"""The action to take for a call whose acquire request was denied."""

import enum
from typing import assert_never

from ..store.messages import Reason
from ..store.records import Record


class Action(enum.Enum):
    WAIT = "wait"
    DROP = "drop"
    FAIL = "fail"
    DISCARD = "discard"  # another delivery of the message gives the result


class DenialContext(Record, frozen=True):
    drops: bool  # lock_on_busy="drop"
    has_message: bool = False  # or it can be sent as a message; False for a direct call
    broadcast: bool = False  # every worker has the message, and none may keep it
    never_drop: bool = False  # the holder may be its own parent, or its own crashed run
    out_of_retries: bool = False

    @property
    def can_wait(self) -> bool:
        """True if the call can wait in a worker's main process."""
        return self.has_message and not self.broadcast


def decide_action(reason: Reason, denial_context: DenialContext) -> Action:
    can_wait = denial_context.can_wait
    match reason:
        case Reason.DONE:
            return Action.DISCARD
        case Reason.DUPLICATE:
            return Action.WAIT if can_wait else Action.DISCARD
        case Reason.DIED | Reason.MISSED:
            return Action.FAIL
        case Reason.FULL | Reason.SUPERSEDED | Reason.COALESCED | Reason.CANCELLED:
            return Action.DROP
        case Reason.QUIET | Reason.UNAVAILABLE:
            return Action.WAIT if can_wait else Action.FAIL
        case Reason.FREE:
            raise ValueError("Reason.FREE is not a denial. Acquire the keys instead.")
        case Reason.BUSY | Reason.HELD_BY_PARENT | Reason.PAUSED | Reason.RATE_LIMITED:
            is_exempt = denial_context.never_drop or (
                reason is Reason.HELD_BY_PARENT and denial_context.has_message
            )
            if denial_context.drops and not is_exempt:
                return Action.DROP
            has_retries = reason is Reason.PAUSED or not denial_context.out_of_retries
            return Action.WAIT if can_wait and has_retries else Action.FAIL
        case _:
            assert_never(reason)
