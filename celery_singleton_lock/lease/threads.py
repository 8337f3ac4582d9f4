"""Detection of threads that still work for a stopped body. Only a process kill stops them."""

import site
import sys
import sysconfig
import threading
import time
from collections.abc import Collection, Sequence
from itertools import takewhile
from types import FrameType

from .frames import iter_stack

_THREAD_EXIT_TIMEOUT = 0.1  # seconds
_EXECUTOR_MODULE = "concurrent.futures.thread"
_WAITING_MODULES = "threading", "queue"
_JOB_RUNNER_MODULES = {"asyncio.base_events", "multiprocessing.pool"}
_FRAMEWORK_PACKAGES = sys.stdlib_module_names | {"celery", "celery_singleton_lock"}


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _get_package_name(frame: FrameType) -> str:
    return _get_module_name(frame).partition(".")[0]


def _is_waiting(frame: FrameType) -> bool:
    return _get_module_name(frame) in _WAITING_MODULES


def _is_running_job(frames: Sequence[FrameType]) -> bool:
    """Return True if `frames` run an executor's job. Its thread may predate the body."""
    return any(
        _get_module_name(frame) == _EXECUTOR_MODULE and frame.f_code.co_name == "run"
        for frame in frames
    )


class BodyStack:
    """The threads and waits on a body's stack at the time that the body was stopped."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        """`frames` are ordered innermost first."""
        self._was_waiting = any(map(_is_waiting, frames[:1]))
        self._joined = _find_threads([*takewhile(_is_waiting, frames)])
        self._referenced = _find_threads(frames)
        packages = map(_get_package_name, reversed(frames))
        self._package = next((name for name in packages if name not in _FRAMEWORK_PACKAGES), None)

    def may_have_used(self, frames: Sequence[FrameType], *, is_new: bool) -> bool:
        """Return whether the body can have given work to the thread that runs `frames`."""
        return is_new or self._was_waiting or _is_running_job(frames)

    def is_background(self, thread: threading.Thread, frames: Sequence[FrameType]) -> bool:
        """Return whether `thread`, which runs `frames`, is idle or does a library's own work."""
        if thread in self._joined or _is_running_job(frames):
            return False
        waits = [*takewhile(_is_waiting, frames)]
        callers = frames[len(waits) :]
        if any(map(self._is_application_code, callers)):
            # After a timeout, or a library's reply, it would run more of the application's code.
            has_timeout = any(frame.f_locals.get("timeout") is not None for frame in waits)
            return bool(waits) and not has_timeout and self._is_application_code(callers[0])
        if waits or not frames or _get_module_name(frames[0]) == _EXECUTOR_MODULE:
            return True
        if self._was_waiting and not _JOB_RUNNER_MODULES.isdisjoint(map(_get_module_name, frames)):
            return False
        return thread.daemon and thread not in self._referenced

    def _is_application_code(self, frame: FrameType) -> bool:
        """Return True for the body's own package, and for code that is not installed."""
        if _get_package_name(frame) == self._package:
            return True
        installed = sysconfig.get_path("stdlib"), site.getusersitepackages(), "<frozen "
        return not frame.f_code.co_filename.startswith((*installed, *site.getsitepackages()))


def _find_threads(frames: Sequence[FrameType]) -> set[threading.Thread]:
    values = [value for frame in frames for value in list(frame.f_locals.values())]
    values += [item for value in values if type(value) in (list, tuple) for item in value[:100]]
    # Not isinstance(): a lazy proxy would run its code for that.
    return {value for value in values if issubclass(type(value), threading.Thread)}


def has_working_threads(
    initial_threads: Collection[threading.Thread], body: BodyStack, *, ignore_background: bool
) -> bool:
    """Return True if a thread may still work for `body`. `initial_threads` predate `body`."""

    def is_working(thread: threading.Thread) -> bool:
        if thread is threading.current_thread() or thread.name.startswith("lock-"):
            return False
        frames = [*iter_stack(sys._current_frames().get(thread.ident or 0))]
        if not body.may_have_used(frames, is_new=thread not in initial_threads):
            return False
        return not (ignore_background and body.is_background(thread, frames))

    deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT
    while (found := any(map(is_working, threading.enumerate()))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found
