"""Lock ownership. A block of code owns a lock while its frame is on the stack."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType, MappingProxyType
from typing import NamedTuple, Protocol

from ..errors import LockError
from ..store.messages import AcquireRequest
from . import frames
from .interrupts import Interrupted
from .lease import Lease
from .manager import LockManager

WITHIN_WORKFLOW = " in workflow "  # joins a key and a workflow's id, for that workflow's members


class HeldLock(Protocol):
    """The lock that the running body holds."""

    @property
    def keys(self) -> tuple[str, ...]: ...

    @property
    def fencing_token(self) -> int:
        """Greater than that of any earlier holder of these keys. It fits a signed 64-bit column."""

    def check(self) -> None:
        """Stop the body here if its lock, or one that it is nested in, is lost."""


class Ownership:
    """The leases that one block holds: its own, those that it has re-entered, or both."""

    __slots__ = ("active", "frame", "leases", "outer", "stored_keys", "task")

    def __init__(self, keys: tuple[str, ...], leases: list[Lease], frame: FrameType | None) -> None:
        self.stored_keys = keys
        self.leases = leases  # the block's own lease is first
        self.frame = frame
        self.task = frames.get_frame_task(frame)
        self.outer = _get_innermost_active()
        self.active = True
        for lease in leases:
            lease.owners.append(self)
        if frame:  # without a frame, unrelated code may later reuse this context
            _innermost.set(self)

    def close(self) -> list[Lease]:
        """Return the leases that no block holds any more."""
        self.active = False
        if _innermost.get() is self:
            _innermost.set(self.outer)
        ended = []
        for lease in self.leases:
            lease.owners.remove(self)
            lease.target.frames.remove(self.frame)
            if not lease.owners:
                lease.target.close()
                ended.append(lease)
        self.frame = None
        return ended

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key.partition(WITHIN_WORKFLOW)[0] for key in self.stored_keys)

    @property
    def fencing_token(self) -> int:
        if not self.leases:
            raise LockError("This call takes no lock, so it has no fencing token.")
        return self.leases[0].fencing_token

    def check(self) -> None:
        running = list_running_blocks()
        for block in [self, *running] if self in running else [self]:
            for lease in block.leases:
                lease.detect_loss()
                if lease.target.cause and self in running:
                    lease.target.stop()
                    raise Interrupted
                if lease.target.cause:  # no enclosing block would convert an interrupt to LockLost
                    raise lease.build_loss_error()

    def awaits_caller(self) -> bool:
        """Return True if the block awaits the caller's asyncio task. Starting it is not enough."""
        caller = self.task and frames.get_current_task()
        if not (
            self.task
            and caller
            and self.frame in [*frames.iter_awaited_frames(self.task.get_coro())]
        ):
            return False
        return caller in frames.iter_awaited_futures(self.task)

    def __repr__(self) -> str:
        fencing_token = self.fencing_token if self.leases else None
        return f"<HeldLock {self.keys!r}, fencing token {fencing_token}>"


_innermost: ContextVar[Ownership | None] = ContextVar("held_lock", default=None)


def _iter_context_blocks() -> Iterator[Ownership]:
    """Yield this context's active blocks, innermost first.

    A context can be copied to another thread or task, and can outlive its block.
    """
    block = _innermost.get()
    while block:
        if block.active:
            yield block
        block = block.outer


def _get_innermost_active() -> Ownership | None:
    return _innermost.get() and next(_iter_context_blocks(), None)


def list_running_blocks() -> list[Ownership]:
    """Return the blocks whose frames are on the caller's stack, innermost first."""
    stack = set(frames.iter_stack(sys._getframe()))
    return [block for block in _iter_context_blocks() if block.frame in stack]


def list_enclosing_blocks() -> list[Ownership]:
    """Return the blocks that the caller runs within, or that await the caller's asyncio task."""
    running = list_running_blocks()
    return running + [
        block for block in _iter_context_blocks() if block not in running and block.awaits_caller()
    ]


def is_inside_stopped_block() -> bool:
    return any(lease.target.stopped for block in list_running_blocks() for lease in block.leases)


def get_current_ownership() -> Ownership:
    if block := _get_innermost_active() or _innermost.get():
        return block
    raise LockError("No lock is held here. Call current_lock() in a locked task or a hold().")


def current_lock() -> HeldLock:
    """Return the lock of the locked task, or of the `Locks.hold` block, that is running."""
    return get_current_ownership()


class Enclosing(NamedTuple):
    """The leases that enclosing blocks hold on the keys of a new block."""

    reentered: Mapping[str, Lease] = MappingProxyType({})
    weaker: tuple[str, ...] = ()  # tokens of leases that do not cover its request
    taken: str | None = None  # a key that another block has re-entered, and is still inside


NOTHING_ENCLOSING = Enclosing()


def _covers_request(held: AcquireRequest, requested: AcquireRequest, key: str) -> bool:
    is_as_strict = held.get_limit(key) <= requested.get_limit(key)
    is_as_safe = held.spec.continue_on_lost <= requested.spec.continue_on_lost
    return is_as_strict and is_as_safe and not requested.workflow  # a workflow outlasts any block


def find_enclosing_leases(
    manager: LockManager, request: AcquireRequest, retained: Sequence[Ownership] = ()
) -> Enclosing:
    """Return the leases of `manager` that enclosing blocks hold on the keys of `request`.

    `retained` are the owners that represent ended blocks of the caller's open transactions.
    """
    if _innermost.get() is None and not retained:
        return NOTHING_ENCLOSING
    running = [*list_enclosing_blocks(), *retained]
    leases = [lease for block in running for lease in block.leases if lease.manager is manager]
    reentered: dict[str, Lease] = {}
    weaker: dict[str, None] = {}
    for key in request.keys:
        for lease in (lease for lease in leases if key in lease.request.keys):
            if any(key in owner.stored_keys and owner not in running for owner in lease.owners):
                return Enclosing(taken=key)
            if _covers_request(lease.request, request, key):
                reentered.setdefault(key, lease)
            else:
                weaker[lease.token] = None
    return Enclosing(reentered, tuple(weaker))
