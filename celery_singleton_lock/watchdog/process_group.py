"""The process group of a prefork process.

While it holds a lease, it leads a group of its own, so that a kill pipe can kill it together with
the body's subprocesses. Other tasks run in the worker's group, as in plain Celery.
"""

import _thread
import fcntl
import os
import signal
import termios
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO

from .protocol import SIGNAL

_tokens: set[str] = set()  # of the leases that need this process in its own group
_worker_group_id: int | None = None  # set while this process is outside that group
_mutex = _thread.RLock()


def detach_terminal() -> None:
    """Detach the controlling terminal, which would stop a background group that reads from it."""
    with suppress(OSError), FileIO("/dev/tty") as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def enter_own_group(token: str) -> None:
    """Lead a process group, at least until `release_own_group` is called with `token`."""
    global _worker_group_id
    with _mutex:
        _tokens.add(token)
        if _worker_group_id is None:
            _worker_group_id = os.getpgrp()
            with suppress(PermissionError):  # it leads a session, and so a group
                os.setpgid(0, 0)


def release_own_group(token: str) -> None:
    _tokens.discard(token)


def rejoin_worker_group() -> None:
    """Return to the worker's group, unless a lease is held. Call it only as a task starts.

    At a hard time limit, billiard checks that the process leads its group, reads the group's id
    again, and signals that group. A change at a task's end could direct that at the whole worker.
    """
    global _worker_group_id
    with _mutex:
        if _worker_group_id is not None and not _tokens:
            with suppress(PermissionError):  # it leads a session, or the worker has exited
                os.setpgid(0, _worker_group_id)
            _worker_group_id = None


class GroupGuard:
    """A pipe whose last close makes the kernel kill a holder's own group. Linux only.

    The holder and its watchdog each keep both ends, and the one that outlives the other disarms it.
    So it fires only if both die at once, as by a SIGKILL to the worker's process group.
    """

    def __init__(self, fds: Sequence[int]) -> None:
        self.ends = [FileIO(fd) for fd in fds]

    def arm(self, group_id: int) -> None:
        for end in self.ends:  # whichever end closes first signals through the other
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETOWN, -group_id)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self, *, disarm: bool) -> None:
        """Close this process's descriptors. `disarm` takes effect in every process."""
        ends, self.ends = self.ends, []
        for end in ends if disarm else ():
            fcntl.fcntl(end, fcntl.F_SETSIG, SIGNAL)
        for end in ends:
            end.close()


def _reset_after_fork() -> None:
    global _mutex, _worker_group_id
    _mutex, _worker_group_id = _thread.RLock(), None
    _tokens.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
