"""A holder's connection to its watchdog: a worker's process, or a thread of the holder's own."""

import _socket
import _thread
import atexit
import logging
import os
import selectors
import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from typing import Protocol, cast

from ..errors import LockUnavailable
from ..store import clock
from ..store.store import Store
from ..watchdog import kill_pipe, process_group, protocol, subprocesses
from ..watchdog.kill_pipe import KillPipe, get_timer_length
from ..watchdog.process_group import GroupGuard
from ..watchdog.protocol import INTERRUPT_AT, Cause
from ..watchdog.watchdog import Watchdog
from . import interrupts, statements

logger = logging.getLogger("celery_singleton_lock")

_HELLO_TIMEOUT = 5.0  # seconds; a new watchdog may be starting
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class WatchdogClient(Protocol):
    name: str  # of the watchdog, in the store
    runs_one_task: bool  # this process runs one task at a time, so killing it harms no other
    owns_subprocesses: bool  # every subprocess started during a lease belongs to that body
    is_broken: bool

    def send(self, message: protocol.FromHolder | protocol.Unlocked) -> None:
        """Send `message`. A failure sets `is_broken`."""

    def prepare(self, ttl: float) -> None:
        """Prepare for a lease of `ttl` seconds."""

    def arm(self, token: str, ttl: float) -> bool:
        """Arm the kill pipe for `token`. Return False if the watchdog has already failed.

        An armed pipe kills this process if the watchdog fails.
        """

    def set_next_mark(self) -> int:
        """Mark the subprocesses that this process starts from now on."""

    def disarm(self, token: str) -> None: ...

    def is_overdue(self, token: str, lease_start: float, ttl: float) -> bool:
        """Return True if the lease `token` should have been interrupted by now."""

    def close(self) -> None: ...


class ProcessClient:
    """The client of a worker's watchdog process.

    A send may block while the watchdog is frozen, until the kernel kills the watchdog.
    """

    def __init__(self, stream: _socket.socket, *, runs_one_task: bool, is_solo: bool) -> None:
        self.runs_one_task = runs_one_task
        self.owns_subprocesses = runs_one_task or is_solo
        self.is_broken = False
        self._stream = stream
        self._pid = os.getpid()
        self._send_mutex = _thread.RLock()  # nothing yields under it, so it need not be gevent's
        self._request_mutex = threading.Lock()
        self._pipes: dict[float, KillPipe | None] = {}  # by timer length
        self._armed: dict[str, KillPipe] = {}
        if runs_one_task:
            process_group.detach_terminal()
        try:
            hello = protocol.Hello(self._pid, runs_one_task)
            self.name, [fd, *guard_fds] = self._send_request(hello, _HELLO_TIMEOUT)
        except BaseException:
            stream.close()
            raise
        self._group_guard = GroupGuard(guard_fds)
        self._group_guard.arm(self._pid)
        os.set_blocking(fd, False)
        self._interrupts = FileIO(fd)
        interrupts.add_signal_reader(self._read_interrupts)
        if statements.may_block_signals():
            interrupts.start_reader(self._await_interrupts)

    def _send_request(
        self, message: protocol.Message, timeout: float | None = None
    ) -> tuple[str, list[int]]:
        try:
            with self._send_mutex:
                self._stream.sendall(protocol.encode(message), _NO_SIGPIPE)
            # Under gevent this lets the greenlet run that may have to start a new watchdog.
            with selectors.DefaultSelector() as selector:
                selector.register(self._stream.fileno(), selectors.EVENT_READ)
                if not selector.select(timeout):
                    raise TimeoutError("timed out")
            name, fds, _, _ = socket.recv_fds(cast(socket.socket, self._stream), 64, 3)
            if not name:
                raise BrokenPipeError("the connection is closed")
        except BaseException as error:
            self.is_broken = True  # or the next request would receive this request's reply
            if not isinstance(error, OSError):
                raise
            raise LockUnavailable(
                f"The worker's lock watchdog does not respond: {error}"
            ) from error
        for fd in fds:
            os.set_inheritable(fd, False)
        return name.decode(), fds

    def _read_interrupts(self) -> bool:
        with suppress(ValueError):  # closed
            data = self._interrupts.read(1 << 20)  # one read, or two readers could split a line
            for line in (data or b"").decode().splitlines():
                token, cause = line.split(" ", 1)
                interrupts.interrupt(token, cast(Cause, cause))
            return data != b""
        return False

    def _await_interrupts(self) -> None:
        with suppress(ValueError, OSError), selectors.DefaultSelector() as selector:
            selector.register(self._interrupts, selectors.EVENT_READ)
            while selector.select() and self._read_interrupts():
                pass

    def send(self, message: protocol.FromHolder | protocol.Unlocked) -> None:
        with self._send_mutex:
            try:
                self._stream.sendall(protocol.encode(message), _NO_SIGPIPE)
            except OSError:
                self.is_broken = True

    def prepare(self, ttl: float) -> None:
        if get_timer_length(ttl) not in self._pipes:
            with self._request_mutex:
                if get_timer_length(ttl) not in self._pipes:
                    _, fds = self._send_request(protocol.Expect(ttl))
                    pipe = KillPipe(fds[0], whole_group=self.runs_one_task) if fds else None
                    self._pipes[get_timer_length(ttl)] = pipe

    def arm(self, token: str, ttl: float) -> bool:
        if self.runs_one_task:
            process_group.enter_own_group(token)
        for _ in range(2):
            with self._send_mutex:
                pipe = self._pipes.get(get_timer_length(ttl))
                if pipe:
                    self._armed[token] = pipe
                if pipe.arm(token) if pipe else not kill_pipe.SUPPORTED:
                    return True
                # The pipe's timer fired during a stall, while this process held no lease.
                self._disarm_pipe(token)
                self._pipes.pop(get_timer_length(ttl), None)
            self.prepare(ttl)
        return False

    def set_next_mark(self) -> int:
        with self._send_mutex:  # so that marks increase monotonically
            return subprocesses.set_next_mark()

    def disarm(self, token: str) -> None:
        self._disarm_pipe(token)
        process_group.release_own_group(token)

    def _disarm_pipe(self, token: str) -> None:
        with self._send_mutex:
            if pipe := self._armed.pop(token, None):
                pipe.disarm(token)

    def is_overdue(self, token: str, lease_start: float, ttl: float) -> bool:
        return False  # the watchdog is never starved, and the kill pipe covers its death

    def close(self) -> None:
        self.is_broken = True
        if self._armed and os.getpid() == self._pid:
            return  # a running body still needs its kill pipe
        self._stream.close()
        self._interrupts.close()
        self._group_guard.close(disarm=os.getpid() == self._pid)
        for pipe in filter(None, self._pipes.values()):
            pipe.close()


class ThreadClient:
    """A watchdog thread, for use outside a worker. It never kills, and a held GIL starves it."""

    alive = True
    runs_one_task = owns_subprocesses = False

    def __init__(self, store: Store, ttl: float) -> None:
        self.is_broken = False
        self._messages: deque[protocol.FromHolder] = deque()
        self._pid = os.getpid()
        self._watchdog = Watchdog(store, [ttl], in_worker=False)
        self._watchdog.holders.append(self)
        self.name = self._watchdog.name
        self._thread = threading.Thread(
            target=self._run_watchdog, name="lock-watchdog", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    def _run_watchdog(self) -> None:
        while not self.is_broken:
            try:
                self._watchdog.step()
            except Exception:
                logger.exception("A step of the lock watchdog thread failed. Continuing.")
        self._watchdog.unregister(timeout=1.0)

    # The methods of WatchdogClient.

    def send(self, message: protocol.FromHolder | protocol.Unlocked) -> None:
        if not isinstance(message, protocol.Unlocked):
            self._messages.append(message)

    def prepare(self, ttl: float) -> None:
        pass

    def arm(self, token: str, ttl: float) -> bool:
        return True

    def set_next_mark(self) -> int:
        return subprocesses.set_next_mark()

    def disarm(self, token: str) -> None:
        pass

    def is_overdue(self, token: str, lease_start: float, ttl: float) -> bool:
        lease = self._watchdog.leases.get(token)
        return clock.now() > (lease.renewed if lease else lease_start) + INTERRUPT_AT * ttl

    def close(self) -> None:
        atexit.unregister(self.close)
        self.is_broken = True
        if os.getpid() == self._pid:
            self._thread.join(timeout=2.5)

    # The methods of HolderProcess.

    def receive(self) -> Iterator[protocol.FromHolder]:
        for _ in range(len(self._messages)):
            yield self._messages.popleft()

    def interrupt(self, causes: dict[str, Cause]) -> None:
        for token, cause in causes.items():
            interrupts.interrupt(token, cause)

    def announce_kill(self, description: str, cause: Cause) -> None:
        logger.error(
            "%s. Outside a worker nothing is killed, so it may overlap another holder.", description
        )

    def kill(self, mark: int) -> bool:
        return False
