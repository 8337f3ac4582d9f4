"""Stopping holders when their watchdog is frozen or dead, with no code running. Linux only.

A holder arms a pipe, and the kernel kills it when the pipe's other end closes. That end is in a
kill timer's process. There is one timer for each range of TTLs, so that a stall which puts short
leases at risk does not kill the holders of long ones.
"""

import fcntl
import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from io import FileIO

from . import kill_timer
from .protocol import SIGNAL

SUPPORTED = sys.platform == "linux"
_TTL_RATIO = 1.1  # leases within this ratio share a timer
_ARMED_SIGNAL, _DISARMED_SIGNAL = int(signal.SIGKILL), int(SIGNAL)


@lru_cache
def get_timer_length(ttl: float) -> float:
    """Return the shortest TTL that shares a kill timer with `ttl`."""
    return float(_TTL_RATIO ** math.floor(math.log(ttl, _TTL_RATIO)))


class KillTimer:
    """The watchdog's handle on one timer process. Nothing here blocks."""

    def __init__(self, length: float, deadline: float) -> None:
        self._length, self._deadline = length, deadline
        self._socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with child_socket:
            command = [sys.executable, "-I", "-S", kill_timer.__file__]
            self._process = subprocess.Popen(command, stdin=child_socket.fileno())

    @property
    def has_fired(self) -> bool:
        return self._process.poll() is not None

    def set_deadline(self, deadline: float) -> None:
        if not 0 <= deadline - self._deadline < self._length / 100:
            with suppress(OSError):  # the timer has fired, or is frozen and will fire
                self._socket.send(b"%r" % deadline)
                self._deadline = deadline

    def create_pipe(self) -> int:
        """Create a kill pipe, and return its read end. If the timer has fired, that is at EOF."""
        reader, writer = os.pipe()
        with FileIO(writer, "w"), suppress(OSError):
            socket.send_fds(self._socket, [b"%r" % self._deadline], [writer])
        return reader


class KillPipe:
    """The holder's end of a kill pipe."""

    def __init__(self, fd: int, *, whole_group: bool) -> None:
        self._fd, self._pipe = fd, FileIO(fd)
        self._armed_tokens: set[str] = set()
        self._pipe.read(1)  # the timer writes one byte, once it is running
        fcntl.fcntl(fd, fcntl.F_SETSIG, _DISARMED_SIGNAL)
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid() if whole_group else os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def arm(self, token: str) -> bool:
        """Arm the pipe for the lease `token`. Return False if the write end is already closed."""
        self._armed_tokens.add(token)
        fcntl.fcntl(self._fd, fcntl.F_SETSIG, _ARMED_SIGNAL)
        return self._pipe.read(1) is None

    def disarm(self, token: str) -> None:
        self._armed_tokens.discard(token)
        if not self._armed_tokens:  # changing the signal costs far less than clearing O_ASYNC
            fcntl.fcntl(self._fd, fcntl.F_SETSIG, _DISARMED_SIGNAL)

    def close(self) -> None:
        self._pipe.close()
