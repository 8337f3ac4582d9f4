"""The messages between a holder, its watchdog and their worker, and the deadlines of a lease."""

import signal
from typing import Literal

import msgspec

from ..store.messages import AcquireRequest, Ending, Granted, ReleaseRequest
from ..store.records import Record, dumps

# Fractions of a lease, counted from when its last renewal was sent.
START_BY = 0.5
INTERRUPT_AT = 0.75
KILL_AT = 0.9
KILL_WORKER_AT = 0.95  # from KILL_AT, a worker that is to be killed stores why its tasks end
KERNEL_KILLS_AT = 0.97

# Signals a holder to read its interrupts. It is ignored by default, so is safe to send early.
SIGNAL = signal.SIGURG

Cause = Literal["expired", "gone", "revoked", "preempted", "overtime", "time limit"]
EXPLANATIONS: dict[Cause, str] = {
    "expired": "its lease could not be renewed in time",
    "gone": "Redis no longer had its lease",
    "revoked": "it was revoked",
    "preempted": "a newer call has preempted it",
    "overtime": "it was held for longer than lock_max_hold",
    "time limit": "it passed its soft time limit",
}
INVOLUNTARY_CAUSES: tuple[Cause, ...] = ("expired", "gone")  # the others are deliberate


class _Tagged(Record, frozen=True, tag=True, array_like=True):
    pass


# From a holder. Only Hello and Expect get a reply. The watchdog reads the rest at its next poll.


class Hello(_Tagged, frozen=True):
    """The reply has the watchdog's name in the store, an interrupt pipe, and any GroupGuard."""

    pid: int
    runs_one_task: bool  # it runs one task at a time, so killing it harms no other


class Expect(_Tagged, frozen=True):
    """Sent before the first lease whose TTL is near `ttl`. The reply has a kill pipe."""

    ttl: float


class Acquiring(_Tagged, frozen=True):
    """Sent before the acquire request, so that a lost reply or a crash leaks no lease."""

    request: AcquireRequest
    lease_start: float


class Holding(_Tagged, frozen=True):
    """Sent before the body starts."""

    token: str
    started: float
    grant: Granted
    mark: int  # see subprocesses.py


class Ended(_Tagged, frozen=True):
    """Sent before the release, to end renewal of `token`. Forwarded to the worker."""

    token: str


class Release(_Tagged, frozen=True):
    """Delegates the release `request` to the watchdog."""

    request: ReleaseRequest


class Exiting(_Tagged, frozen=True):
    """Release `token` with `ending` once the sender has exited. Kill it after `timeout` seconds.

    With a `cause`, threads of the body were still running.
    """

    token: str
    cause: Cause | None
    ending: Ending = "died"
    timeout: float = 0.5


class Unlocked(_Tagged, frozen=True):
    """A body that needs no keys is about to start. Forwarded to the worker."""

    delivery_id: str


FromHolder = Acquiring | Holding | Ended | Release | Exiting


# From the watchdog to its worker.


class Ready(_Tagged, frozen=True):
    error: str | None


class Log(_Tagged, frozen=True):
    level: int
    text: str


class Running(_Tagged, frozen=True):
    """A body in a pool process has its lock. Not sent if the body ends before the next poll."""

    token: str
    keys: tuple[str, ...]
    delivery_id: str | None
    pid: int
    mark: int


class Killed(_Tagged, frozen=True):
    """Reports a kill. If `pid` is the worker's own, the kill is imminent."""

    pid: int
    description: str
    cause: Cause


Message = Hello | Expect | FromHolder | Unlocked | Ready | Log | Running | Killed
_decode_lines = msgspec.json.Decoder(Message).decode_lines


def encode(message: Message) -> bytes:
    return dumps(message) + b"\n"


class Decoder:
    def __init__(self) -> None:
        self._partial_line = b""

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that `data` completes. Raise msgspec.DecodeError if truncated."""
        lines, _, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        return _decode_lines(lines)
