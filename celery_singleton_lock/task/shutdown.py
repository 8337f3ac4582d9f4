"""Keeping a prefork body alive through a warm shutdown that signals every process.

systemd and `pkill` send SIGTERM to the pool's processes too, and Celery lets that end them
mid-task. The worker also terminates a task with SIGTERM, so a pool process checks for a shutdown.
"""

import os
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

from ..watchdog import local_socket
from .runtime import host

_DRAIN_FLAG_TIMEOUT = 0.25  # seconds from a pool process's signal to the worker's own

_draining: list[socket.socket] = []  # a listening socket is a flag that all processes can read


def set_draining(draining: bool) -> None:
    if draining and not _draining:
        _draining.append(local_socket.listen(host.get_socket_name("draining")))
    elif _draining and not draining:
        _draining.pop().close()


def _is_draining() -> bool:
    try:
        local_socket.connect(host.get_socket_name("draining")).close()
    except OSError:
        return False
    return True


class _Shield:
    def __init__(self) -> None:
        self._installed_in: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        # Not at the process's start: the pool sets its own handler after that.
        if self._installed_in != host.pool_pid == os.getpid():
            with suppress(ValueError):  # not the main thread
                self._previous = signal.signal(signal.SIGTERM, self._on_term)
                self._installed_in = os.getpid()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    def _on_term(self, signal_number: int, frame: FrameType | None) -> None:
        if self._depth and self._installed_in == os.getpid():
            deadline = time.monotonic() + _DRAIN_FLAG_TIMEOUT
            while time.monotonic() < deadline:
                if _is_draining():
                    return
                time.sleep(0.01)
        signal.signal(signal_number, self._previous)
        signal.raise_signal(signal_number)


sigterm_shield = _Shield()
os.register_at_fork(after_in_child=lambda: set_draining(False))
