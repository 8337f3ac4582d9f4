"""Raising an exception inside a running body: a thread, a greenlet or an asyncio task."""

import _thread
import asyncio
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from ..watchdog.protocol import INVOLUNTARY_CAUSES, SIGNAL, Cause
from ..watchdog.subprocesses import Origin
from . import frames, statements
from .spawned_work import SpawnedWork
from .threads import BodyStack

_PROCESS_WAIT_MODULES = "subprocess", "multiprocessing.process", "billiard.process"


class Interrupted(SystemExit):
    """Unwinds a body whose lock is lost. `except Exception` does not catch it.

    It is a SystemExit because psycopg cancels its statement for one, and asyncio propagates one.
    """


_targets: dict[str, InterruptTarget] = {}  # by token: a late interrupt cannot hit a later lease
_pending_targets: set[InterruptTarget] = set()
_mutex = _thread.RLock()  # nothing yields under it, so it need not be gevent's
_readers: list[Callable[[], object]] = []
_main_thread: int | None = None
_previous_handler: object = None
_is_handling = False


def _get_gevent_monkey() -> Any:
    """Return `gevent.monkey` if it has patched `threading`, or else None."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey and monkey.is_module_patched("threading") else None


def _get_greenlet_scheduler() -> Callable[[Callable[[], None]], object] | None:
    """Return a function that schedules a callback on this thread's hub, if threads are green."""
    if _get_gevent_monkey():
        return sys.modules["gevent"].get_hub().loop.run_callback_threadsafe  # type: ignore[no-any-return]
    eventlet = sys.modules.get("eventlet.patcher")
    if eventlet and eventlet.is_monkey_patched("thread"):
        return lambda run: sys.modules["eventlet.hubs"].get_hub().schedule_call_global(0, run)
    return None


def start_reader(await_interrupts: Callable[[], None]) -> None:
    """Run `await_interrupts` on a native thread.

    Under eventlet it runs in a greenlet, to which psycopg2 yields.
    """
    if monkey := _get_gevent_monkey():
        monkey.get_original("_thread", "start_new_thread")(await_interrupts, ())
    else:
        threading.Thread(target=await_interrupts, name="lock-reader", daemon=True).start()


class InterruptTarget:
    """The code under one lease. It is interrupted at most once, and only inside a block."""

    def __init__(
        self, token: str, frame: FrameType | None, origin: Origin | None, *, continue_on_lost: bool
    ) -> None:
        """`origin` is None in a process that runs one task, where all work belongs to the body."""
        self.frames = [frame]  # of each block that holds the lease
        self.cause: Cause | None = None
        self.stopped = False  # the body must end, whether or not the interrupt has arrived
        self.body_stack: BodyStack | None = None  # replaces `spawned_work` if `origin` is None
        self.cancelled_task: asyncio.Task[Any] | None = None
        self.spawned_work: SpawnedWork | None = None
        self._origin = origin
        self._has_thrown = False
        self._token = token
        self._continue_on_lost = continue_on_lost
        self._thread = threading.get_ident()
        may_be_green = "gevent.monkey" in sys.modules or "eventlet.patcher" in sys.modules
        self._schedule = _get_greenlet_scheduler() if may_be_green else None
        self._greenlet: Any = self._schedule and sys.modules["greenlet"].getcurrent()
        self._task = frames.get_frame_task(frame)
        if _main_thread is None:
            install_signal_handler()
        _targets[token] = self

    def close(self) -> None:
        with _mutex:
            _targets.pop(self._token, None)
            _pending_targets.discard(self)
            if self._has_thrown:
                self._throw_into_thread(None)  # cancel an exception that is still pending

    def stop(self) -> None:
        """Mark the body as stopped, and cancel any pending interrupt. The caller must raise."""
        with _mutex:
            self.stopped = True
            _pending_targets.discard(self)
        if not (self.spawned_work or self.body_stack):
            self._find_spawned_work(frames.iter_stack(sys._getframe()))

    @property
    def is_greenlet(self) -> bool:
        return bool(self._schedule)

    def record_stop(self, error: BaseException, original: BaseException) -> None:
        """Find spawned work in the tracebacks of `error` and of `original`, which it may wrap."""
        if not (self.spawned_work or self.body_stack):
            tracebacks = (each.__traceback__ for each in dict.fromkeys([error, original]))
            unwound = [frame for each in tracebacks for frame, _ in traceback.walk_tb(each)]
            if unwound and unwound[-1].f_globals.get("__name__") == "billiard.pool":
                unwound.pop()  # the signal handler that raised a soft time limit
            self._find_spawned_work(reversed(unwound))
            if self.spawned_work:  # waiting for threads would exceed the task's time limit
                self.spawned_work.discard_threads()

    def interrupt(self, cause: Cause) -> None:
        with _mutex:
            if self._token not in _targets:
                return
            self.cause = cause
            if not (self.stopped or (self._continue_on_lost and cause in INVOLUNTARY_CAUSES)):
                self.stopped = True
                _pending_targets.add(self)
            innermost = self._send_interrupt() if self in _pending_targets else None
            has_yielded = bool(self._greenlet and self._greenlet.gr_frame)
        statements.cancel_statement(innermost, has_yielded=has_yielded)

    def _send_interrupt(self) -> FrameType | None:
        """Send the interrupt. Return the body's innermost frame if it may be in an SQL call."""
        if self._schedule:
            self._schedule(self._throw_into_greenlet)
            running = sys._current_frames().values()  # has the greenlet's frame if gr_frame is None
            return next(filter(self._is_inside, [self._greenlet.gr_frame, *running]), None)
        if self._task:  # an exception in its thread would hit whichever task is running
            with suppress(RuntimeError):  # the loop is closed
                self._task.get_loop().call_soon_threadsafe(self._cancel_task)
            return None
        innermost = sys._current_frames().get(self._thread)
        if self._thread == threading.get_ident() or not self._is_inside(innermost):
            return None
        if self._thread == _main_thread:
            signal.pthread_kill(self._thread, SIGNAL)  # which also ends a blocking call
        else:
            self._interrupt_thread(innermost)
        return innermost

    def _interrupt_thread(self, innermost: FrameType | None) -> None:
        self._find_spawned_work(frames.iter_stack(innermost))
        innermost = sys._current_frames().get(self._thread)  # the thread ran during that search
        if not self._is_inside(innermost):
            return
        _pending_targets.discard(self)
        self._has_thrown = True
        self._throw_into_thread(Interrupted)
        modules = {frame.f_globals.get("__name__") for frame in frames.iter_stack(innermost)}
        if self.spawned_work and not modules.isdisjoint(_PROCESS_WAIT_MODULES):
            self.spawned_work.kill_processes()  # the exception arrives only after that wait ends

    def _is_inside(self, innermost: FrameType | None) -> bool:
        """Return True if the stack that ends at `innermost` is interruptible, inside a block.

        A context manager's own code is excluded: an exception there could skip its cleanup,
        including that of Block.
        """
        if innermost is None or frames.is_contextlib(innermost):
            return False
        if innermost.f_code.co_name in ("__enter__", "__aenter__"):
            return False
        return self._has_block_frame(frames.iter_stack(innermost))

    def _has_block_frame(self, stack: Iterable[FrameType]) -> bool:
        inside = False
        for frame in stack:
            if frame.f_code in UNINTERRUPTIBLE:
                return False
            inside = inside or frame in self.frames
        return inside

    def _find_spawned_work(self, stack: Iterable[FrameType], futures: Iterable[Any] = ()) -> None:
        """Set `spawned_work` or `body_stack` from `futures` and `stack`, innermost frame first."""
        inside = list(filter(None, stack))
        while inside and inside[-1] not in self.frames:
            inside.pop()
        with suppress(Exception):  # the interrupt must follow, whatever the variables hold
            if self._origin is None:
                self.body_stack = BodyStack(inside)
            else:
                self.spawned_work = SpawnedWork(self._origin, self._greenlet)
                self.spawned_work.collect_work(inside, futures)

    def raise_if_inside(self, innermost: FrameType | None) -> None:
        if innermost and self in _pending_targets and self._is_inside(innermost):
            _pending_targets.discard(self)
            self._find_spawned_work(frames.iter_stack(innermost))
            raise Interrupted

    def _cancel_task(self) -> None:
        assert self._task
        if self in _pending_targets and self._has_block_frame(
            frames.iter_awaited_frames(self._task.get_coro())
        ):
            _pending_targets.discard(self)
            futures = frames.iter_awaited_futures(self._task)
            self._find_spawned_work(
                reversed([*frames.iter_awaited_frames(self._task.get_coro())]), futures
            )
            self.cancelled_task = self._task
            self._task.cancel()

    def _throw_into_greenlet(self) -> None:
        if self in _pending_targets and self._is_inside(self._greenlet.gr_frame):
            _pending_targets.discard(self)
            self._find_spawned_work(frames.iter_stack(self._greenlet.gr_frame))
            self._greenlet.throw(Interrupted)

    def _throw_into_thread(self, error: type[BaseException] | None) -> None:
        target = ctypes.c_ulong(self._thread)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(target, error and ctypes.py_object(error))


UNINTERRUPTIBLE: set[object] = set()  # code objects of the functions that exit a block


def interrupt(token: str, cause: Cause) -> None:
    """Interrupt the body of `token`. Repeat the call: the body may be uninterruptible just now."""
    if target := _targets.get(token):
        target.interrupt(cause)


def add_signal_reader(read_interrupts: Callable[[], object]) -> None:
    _readers.append(read_interrupts)


def install_signal_handler() -> bool:
    """Install the handler for SIGNAL. Return False off the main thread, where that fails."""
    global _main_thread, _previous_handler
    if _main_thread != threading.get_ident():
        try:
            previous = signal.signal(SIGNAL, _handle_signal)
        except ValueError:
            return False
        _main_thread = threading.get_ident()
        if previous is not _handle_signal:
            _previous_handler = previous
    return True


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    global _is_handling
    if _is_handling:  # handlers can nest without limit. The watchdog resends the interrupt.
        return
    _is_handling = True
    try:
        if callable(_previous_handler):
            _previous_handler(signal_number, frame)
        for read_interrupts in _readers:
            read_interrupts()
        running = set(frames.iter_stack(frame))
        for target in list(_pending_targets):
            if not running.isdisjoint(target.frames):
                target.raise_if_inside(frame)
    finally:
        _is_handling = False


def _reset_after_fork() -> None:
    global _mutex, _main_thread, _is_handling
    _mutex, _main_thread, _is_handling = _thread.RLock(), None, False
    _targets.clear()
    _pending_targets.clear()
    _readers.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
