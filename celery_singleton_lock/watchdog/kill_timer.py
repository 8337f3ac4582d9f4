"""A small program that the kernel kills at a deadline, unless the watchdog extends it.

It keeps the write ends of kill pipes open, so its death kills the holders that have armed them.
It is run by its path, and imports only the standard library. Linux only.
"""

import ctypes
import os
import select
import signal
import socket
import time

_TIMER_ABSTIME = 1


class KernelTimer:
    """A POSIX timer on the lease clock that sends SIGKILL to this process, even if frozen."""

    def __init__(self) -> None:
        self._librt = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        # struct sigevent: a pointer-sized value, then the signal, then 0 for SIGEV_SIGNAL.
        event = (ctypes.c_int * 16)()
        event[ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)] = signal.SIGKILL
        if self._librt.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "timer_create failed")

    def set_deadline(self, deadline: float) -> None:
        timer_spec = (ctypes.c_long * 4)(0, 0, int(deadline), int(deadline % 1 * 1e9))
        if self._librt.timer_settime(self._id, _TIMER_ABSTIME, timer_spec, None):
            raise OSError(ctypes.get_errno(), "timer_settime failed")


def _main() -> None:
    """Apply each packet from standard input: a deadline, and optionally a pipe to acknowledge."""
    timer, watchdog, poll = KernelTimer(), socket.socket(fileno=0), select.poll()
    poll.register(watchdog, select.POLLIN)
    while True:
        for fd, _ in poll.poll():
            if fd != watchdog.fileno():  # its holder has ended
                poll.unregister(fd)
                os.close(fd)
                continue
            deadline, pipes, _, _ = socket.recv_fds(watchdog, 64, 1)
            if not deadline:
                return
            timer.set_deadline(float(deadline))
            for pipe in pipes:
                poll.register(pipe, 0)
                os.write(pipe, b".")


if __name__ == "__main__":
    try:
        _main()
    finally:
        os._exit(0)
