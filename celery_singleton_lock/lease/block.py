"""A `with` or `async with` block under a lock."""

import asyncio
import sys
from types import FrameType, TracebackType
from typing import Protocol

from ..store import clock
from ..store.messages import AcquireRequest, Denied
from . import frames, interrupts
from .acquiring import Acquisition, WaitPolicy
from .interrupts import Interrupted
from .lease import Lease
from .manager import LockManager
from .ownership import HeldLock, Ownership, is_inside_stopped_block, list_running_blocks
from .transactions import find_enclosing_transactions

_UNWINDING_ERRORS = (
    Interrupted,
    asyncio.CancelledError,
    Exception,
)  # what a stopped body may raise


class BlockObserver(Protocol):
    """Callbacks of a Block. A block that only re-enters reports no acquisition or release."""

    def on_acquired(self) -> None: ...

    def on_released(self, lease: Lease) -> None: ...

    def on_denied(self, denial: Denied) -> BaseException:
        """Return the exception that entering the block raises for `denial`."""


class Block:
    """Acquires the keys that no enclosing block holds. Raises LockLost if its body is stopped.

    Inside a Django transaction, its leases are released when that transaction ends.
    """

    def __init__(
        self,
        manager: LockManager,
        request: AcquireRequest,
        wait_policy: WaitPolicy,
        observer: BlockObserver,
        frame: FrameType | None = None,
    ) -> None:
        self.lease: Lease | None = None  # None if the block only re-enters
        self._ownership: Ownership | None = None
        self._manager = manager
        self._request = request
        self._cooldown_end = 0.0
        self._acquisition = Acquisition(manager, request, wait_policy)
        self._observer = observer
        self._frame = frame

    def __enter__(self) -> HeldLock:
        frame = self._frame or frames.find_owner_frame(sys._getframe(1))
        self._find_transactions()
        self._acquisition.run(frame)
        try:
            return self._start(frame)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    async def __aenter__(self) -> HeldLock:
        frame = self._frame or frames.find_owner_frame(sys._getframe(1))
        self._find_transactions()
        await self._acquisition.run_async()
        try:
            return self._start(frame)
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise

    def _find_transactions(self) -> None:
        if not self._request.delivery_id:  # a message's lock ends with its body
            self._acquisition.transactions = find_enclosing_transactions()

    def _start(self, frame: FrameType | None) -> HeldLock:
        acquisition, self._frame = self._acquisition, None
        lease = self.lease = acquisition.lease
        if lease:
            lease.start(frame)
        denial = lease.reply if lease else acquisition.denial
        if isinstance(denial, Denied):
            self.lease = None
            raise self._observer.on_denied(denial)
        leases = [lease] if lease else []
        for reentered in acquisition.enclosing.reentered.values():
            if reentered not in leases:
                reentered.target.frames.append(frame)
                leases.append(reentered)
        self._ownership = Ownership(self._request.keys, leases, frame)
        if min_hold := self._request.spec.min_hold:
            self._cooldown_end = clock.now() + min_hold
        if lease:
            self._observer.on_acquired()
        return self._ownership

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        ended_leases, lost_lease = self._close(error)
        for lease in ended_leases:
            try:
                lease.release()
            finally:
                self._observer.on_released(lease)
        if lost_lease:
            raise lost_lease.build_loss_error() from error

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        ended_leases, lost_lease = self._close(error)
        try:
            try:  # wait here: release() would block a thread that other coroutines' locks need
                while lost_lease and any(lease.stop_spawned_work() for lease in ended_leases):
                    await asyncio.sleep(0.01)
            finally:
                calls = [self._manager.executor.submit(lease.release) for lease in ended_leases]
            # Shielded, because cancelling a call that has not begun would strand the lease.
            for call in calls:
                await asyncio.shield(asyncio.wrap_future(call))
        finally:
            for lease in ended_leases:
                self._observer.on_released(lease)
        if lost_lease:
            raise lost_lease.build_loss_error() from error

    def _close(self, error: BaseException | None) -> tuple[list[Lease], Lease | None]:
        """Return the leases to release, and the lost lease, if any, to raise LockLost for."""
        ownership, self._ownership = self._ownership, None
        if ownership is None or self._manager.is_inherited:
            if self.lease and not self.lease.owners and not self._manager.is_inherited:
                self.lease.abandon()  # an exception occurred between Lease.start() and Ownership()
            return [], None
        if transactions := self._acquisition.transactions:
            transactions.retain_leases(ownership, self._cooldown_end, self._observer.on_released)
        ended_leases = ownership.close()
        for lease in ownership.leases:
            lease.detect_loss()
            if lease.target.cause:
                return ended_leases, _find_loss_to_raise(ownership.leases, error)
        return ended_leases, None

    def abandon(self) -> None:
        """Abandon the leases of a block whose `__exit__` will never be called."""
        ownership, self._ownership = self._ownership, None
        if ownership and not self._manager.is_inherited:
            for lease in ownership.close():
                lease.abandon()

    __del__ = abandon


def _find_loss_to_raise(leases: list[Lease], error: BaseException | None) -> Lease | None:
    enclosing_leases = [lease for block in list_running_blocks() for lease in block.leases]
    lost_lease = next(
        (lease for lease in leases if lease.is_lost and lease not in enclosing_leases), None
    )
    if lost_lease is None:
        return None
    task = frames.get_current_task()
    if task is lost_lease.target.cancelled_task:
        lost_lease.target.cancelled_task = None
    else:
        task = None
    # asyncio counts cancellations, which distinguishes an external one from the interrupt.
    is_cancelled_externally = bool(task and task.uncancel())
    if error is None:  # the body suppressed the interrupt, or ended before it arrived
        return lost_lease
    is_from_interrupt = isinstance(error, _UNWINDING_ERRORS) and lost_lease.target.stopped
    if isinstance(error, asyncio.CancelledError) and (is_cancelled_externally or not task):
        is_from_interrupt = False
    return lost_lease if is_from_interrupt and not is_inside_stopped_block() else None


interrupts.UNINTERRUPTIBLE.update((Block.__exit__.__code__, Block.__aexit__.__code__))
