"""Finding and killing the subprocesses of a body.

A subprocess can leave its process group, lose its parent and clear its environment, but it keeps
its resource limits. So each lease writes a mark into a limit that Linux has ignored since 2.4, and
whatever its process then starts inherits it.
"""

import itertools
import os
import resource
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil

from ..store import clock
from ..store.records import Record
from .fork_servers import list_fork_server_pids

_RLIMIT_LOCKS = 10
_UNLIMITED = resource.RLIM_INFINITY
_LEASE_BITS = 32  # of a mark; the higher bits identify the process


def _find_mark_limit() -> int | None:
    """Return an unenforced resource limit that can be set. gVisor rejects RLIMIT_LOCKS."""
    for limit in (_RLIMIT_LOCKS, resource.RLIMIT_RSS) if sys.platform == "linux" else ():
        with suppress(OSError, ValueError):  # Python reports EPERM as ValueError
            resource.setrlimit(limit, resource.getrlimit(limit))
            return limit
    return None


def _reset_marks() -> None:
    """Start a new sequence of marks, unless this process has inherited a mark.

    A body's subprocess that takes locks of its own must keep the mark by which it is found.
    """
    global _marks
    _marks = None
    if _MARK_LIMIT is not None and resource.getrlimit(_MARK_LIMIT) == (_UNLIMITED, _UNLIMITED):
        _marks = itertools.count((secrets.randbits(30) + 1) << _LEASE_BITS)


_MARK_LIMIT = _find_mark_limit()
_marks: Iterator[int] | None
_reset_marks()
os.register_at_fork(after_in_child=_reset_marks)


def _set_limit(soft: int, hard: int) -> bool:
    """Set the limit that holds the mark. Return False if the kernel rejects it."""
    if _MARK_LIMIT is None:
        return False
    try:
        resource.setrlimit(_MARK_LIMIT, (soft, hard))
    except OSError, ValueError:
        return False
    return True


def set_next_mark() -> int:
    """Mark this process's future subprocesses. Return the mark, or 0 if none can be set.

    A fork server is marked too, because its children inherit its limits and not this process's.
    """
    if _MARK_LIMIT is None or _marks is None or not _set_limit(mark := next(_marks), _UNLIMITED):
        return 0
    for fork_server_pid in list_fork_server_pids():
        with suppress(OSError, ValueError):  # it has exited
            resource.prlimit(fork_server_pid, _MARK_LIMIT, (mark, _UNLIMITED))
    return mark


def clear_mark() -> None:
    """Clear an inherited mark, in a process that belongs to no body but began during a lease."""
    if _MARK_LIMIT is not None:
        hard = resource.getrlimit(_MARK_LIMIT)[1]
        _set_limit(hard, hard)
    _reset_marks()


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


class Origin(Record, frozen=True):
    """The start of a lease of this process. It separates its subprocesses from older ones."""

    mark: int
    started: float  # on the lease clock

    def precedes(self, process: psutil.Process) -> bool:
        """Return whether `process` is newer. Linux rounds its start time down to 10 ms."""
        clock_offset = psutil.boot_time() if sys.platform == "linux" else time.time() - clock.now()
        earliest = self.started if self.mark else self.started - 0.011
        return _has_mark(process.pid, self.mark) or process.create_time() - clock_offset >= earliest

    def kill_subprocesses(self, *, has_own_group: bool) -> bool:
        """Kill the subprocesses started since this origin. Return True if any was running.

        Without a mark, they are found by their parent or, with `has_own_group`, by process group.
        """
        holder_pid = os.getpid()
        parent_pids = {holder_pid, *list_fork_server_pids()}

        def is_target(process: psutil.Process) -> bool:
            if process.pid in parent_pids:
                return False
            if _has_mark(process.pid, self.mark):
                return True
            is_related = process.ppid() in parent_pids or (
                has_own_group and not self.mark and os.getpgid(process.pid) == holder_pid
            )
            return is_related and self.precedes(process) and not _is_watchdog(process)

        return _kill_trees(is_target)


def kill_orphans(mark: int, holder_pid: int, *, has_own_group: bool) -> bool:
    """Kill the subprocesses of a killed holder. Return True if any was running.

    That includes all children of its fork server and, with `has_own_group`, its process group:
    a process pool that is older than the lease may be running the body's job.
    """

    def is_target(process: psutil.Process) -> bool:
        is_in_group = has_own_group and os.getpgid(process.pid) == holder_pid
        return process.pid != holder_pid and (is_in_group or _has_mark(process.pid, mark))

    return _kill_trees(is_target)


def _has_mark(pid: int, mark: int) -> bool:
    """Return True if `pid` started during the lease of `mark`, or a later one of its holder."""
    with suppress(OSError):
        if mark and _MARK_LIMIT is not None:
            process_mark = resource.prlimit(pid, _MARK_LIMIT)[0]
            return bool(mark <= process_mark < mark | (1 << _LEASE_BITS) - 1)
    return False


def _is_watchdog(process: psutil.Process) -> bool:
    """Return True if `process` is a watchdog. A body that locks for another app can start one."""
    return any(f"from {__package__}." in argument for argument in process.cmdline())


def _kill_trees(is_target: Callable[[psutil.Process], bool]) -> bool:
    """Kill each process that `is_target` accepts, and its descendants. True if any was running."""
    targets: list[psutil.Process] = []
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it has exited
            process = psutil.Process(pid)
            with process.oneshot():
                (targets if is_target(process) else children[process.ppid()]).append(process)
    was_running = False
    for process in targets:  # the list grows during iteration
        targets += children.pop(process.pid, ())
        with suppress(psutil.Error):  # it has exited, or is another user's
            if process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                was_running = True
    return was_running
