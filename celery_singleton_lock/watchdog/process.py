"""Starts a worker's watchdog process, handles its messages, and restarts it when it dies."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ..errors import LockConfigError, LockUnavailable
from . import local_socket, protocol
from .main import WatchdogConfig

logger = logging.getLogger("celery_singleton_lock")

# Signals are ignored before the slow imports: a signal to every process of the worker must leave
# the watchdog running for as long as the bodies do.
# Lazy imports keep out Celery, which the package's __init__ imports, and redis-py's optional parts.
# The watchdog's own modules import eagerly, so that no deadline waits for an import.
_PROGRAM = f"""\
import signal, sys
for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT:
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
sys.set_lazy_imports("all")
import {__package__} as package, redis
package, redis.Redis, redis.RedisCluster, redis.Sentinel
sys.set_lazy_imports("normal")
from {WatchdogConfig.__module__} import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_ALL_HOLDERS_PID = 0
_WATCHDOG_DIED = protocol.Killed(
    _ALL_HOLDERS_PID,
    "The lock watchdog died or was frozen, so every process with a lock was killed.",
    "expired",
)


class WatchdogProcess:
    """Supervises the watchdog, to which holders connect by `name`.

    The two callbacks run on the supervisor thread.
    """

    def __init__(self, name: str, config: WatchdogConfig, *, own_session: bool = False) -> None:
        self.on_running: Callable[[str], None] = lambda delivery_id: None
        self.on_worker_kill: Callable[[str], None] = lambda description: None
        self._config = config
        self._own_session = own_session
        self._kills: deque[tuple[float, protocol.Killed]] = deque(maxlen=1000)
        self._changed = threading.Condition()
        self._running: dict[str, protocol.Running] = {}
        self._is_stopping = self._is_spawning = False
        self._listener = local_socket.listen(name)  # it outlives each watchdog
        self._start()
        # A fork that kept these open would hide the worker's death.
        os.register_at_fork(after_in_child=self._close_sockets)
        threading.Thread(target=self._supervise, name="lock-supervisor", daemon=True).start()

    def _start(self) -> None:
        config = _pickle_config(replace(self._config, orphans=list(self._running.values())))
        self._stream, child_socket = socket.socketpair()
        self._messages = self._iter_messages()
        with child_socket:
            self._process = self._spawn((child_socket.fileno(), self._listener.fileno()))
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(config)
        ready = next((m for m in self._messages if isinstance(m, protocol.Ready)), None)
        if ready is None or ready.error:
            self._stream.close()
            status = self._process.wait()
            if ready:
                raise LockConfigError(f"The lock watchdog cannot start. {ready.error}")
            raise LockUnavailable(f"The lock watchdog exited at startup, with status {status}.")
        self._running.clear()

    def _spawn(self, fds: tuple[int, int]) -> subprocess.Popen[bytes]:
        self._is_spawning = True
        try:
            return subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, fds), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=fds,
                start_new_session=self._own_session,
            )
        except (PermissionError, FileNotFoundError) as error:
            raise LockConfigError(
                f"The lock watchdog cannot start: user {os.geteuid()} cannot run the interpreter "
                f"{sys.executable} ({error.strerror}). With --uid, install Python and the "
                "packages where that user can read and run them, or choose another user."
            ) from None
        finally:
            self._is_spawning = False

    def _iter_messages(self) -> Iterator[protocol.Message]:
        decoder = protocol.Decoder()
        with suppress(OSError):
            while data := self._stream.recv(1 << 16):
                yield from decoder.feed(data)

    def _close_sockets(self) -> None:
        self._stream.close()
        if not self._is_spawning:  # gevent starts a subprocess with a fork that runs this
            self._listener.close()

    def _supervise(self) -> None:
        while not self._is_stopping:
            for message in self._messages:
                self._handle_message(message)
            self._stream.close()
            if not self._is_stopping:
                self._record_kill(_WATCHDOG_DIED)
                self._process.wait()
                self._restart()

    def _restart(self) -> None:
        while not self._is_stopping:
            try:
                return self._start()
            except (OSError, LockConfigError, LockUnavailable) as error:
                logger.error("%s Locked tasks wait until it starts. Retrying in 1 s.", error)
                time.sleep(1)
        return None

    def _handle_message(self, message: protocol.Message) -> None:
        match message:
            case protocol.Log():
                logger.log(message.level, "%s", message.text)
            case protocol.Running():
                self._running[message.token] = message
                if message.delivery_id:
                    self.on_running(message.delivery_id)
            case protocol.Unlocked():
                self.on_running(message.delivery_id)
            case protocol.Ended():
                self._running.pop(message.token, None)
            case protocol.Killed() if message.pid == os.getpid():
                self.on_worker_kill(message.description)
            case protocol.Killed():
                self._record_kill(message)

    def _record_kill(self, killed: protocol.Killed) -> None:
        logger.log(
            logging.INFO if killed.cause == "preempted" else logging.ERROR, "%s", killed.description
        )
        with self._changed:
            self._kills.append((time.time(), killed))  # the clock of Celery's time_start
            self._changed.notify_all()

    def find_kill(self, pid: int, after: float) -> protocol.Killed | None:
        """Return the record of a kill of `pid` at or after the Unix time `after`, or None.

        Wait briefly, because the watchdog's report may arrive after the process has died.
        """

        def find_record() -> protocol.Killed | None:
            kills = (killed for killed_at, killed in self._kills if killed_at >= after)
            return next((killed for killed in kills if killed.pid in (pid, _ALL_HOLDERS_PID)), None)

        with self._changed:
            return self._changed.wait_for(find_record, timeout=0.25)

    def stop(self) -> None:
        """Request the watchdog's exit, which happens once no body holds a lock."""
        self._is_stopping = True
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)


def _pickle_config(config: WatchdogConfig) -> bytes:
    try:
        return pickle.dumps(config)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise LockConfigError(
            f"The lock's Redis settings cannot be passed to its watchdog process ({error}). "
            "Give a credential provider as an import path, or set lock_client_factory to "
            "the import path of a function that returns a client."
        ) from None
