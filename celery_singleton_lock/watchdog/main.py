"""The program of a worker's watchdog process, which shares no interpreter with a body."""

import logging
import os
import pickle
import select
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from ..errors import LockConfigError
from ..store import clock
from ..store.clients import Address
from ..store.messages import ReleaseRequest
from ..store.store import Store
from . import kill_pipe, local_socket, protocol, subprocesses
from .connection import HolderConnection
from .kill_pipe import KillTimer, get_timer_length
from .kill_timer import KernelTimer
from .protocol import KERNEL_KILLS_AT, KILL_AT, START_BY
from .watchdog import Watchdog

logger = logging.getLogger("celery_singleton_lock")

_MAX_UNSENT_BYTES = 1 << 20  # bytes


@dataclass(frozen=True)
class WatchdogConfig:
    address: Address
    ttls: Sequence[float]
    worker_pid: int
    logfile: str | None
    orphans: Sequence[protocol.Running] = ()  # of a watchdog that has died


class _WorkerConnection(logging.Handler):
    """Sends messages and log records to the worker.

    It never blocks: if the worker does not read, messages are dropped.
    """

    def __init__(self, stream: socket.socket) -> None:
        super().__init__()
        self._stream = stream
        self._unsent = bytearray()
        stream.setblocking(False)

    def send(self, message: protocol.Message) -> None:
        if len(self._unsent) < _MAX_UNSENT_BYTES:
            self._unsent += protocol.encode(message)
        self.flush()

    def flush(self) -> None:
        if self._unsent:
            with suppress(OSError):
                del self._unsent[: self._stream.send(self._unsent)]

    def emit(self, record: logging.LogRecord) -> None:
        self.send(protocol.Log(record.levelno, self.format(record)[-2000:]))

    def is_open(self) -> bool:
        try:
            return bool(self._stream.recv(1))  # the worker never writes
        except BlockingIOError:
            return True
        except ConnectionResetError:  # the worker died with messages unread
            return False


class _Program:
    def __init__(
        self, config: WatchdogConfig, worker: _WorkerConnection, listener: socket.socket
    ) -> None:
        store = Store(config.address)
        store.open()
        self._config = config
        self._worker = worker
        self._listener = listener
        self._watchdog = Watchdog(store, config.ttls, in_worker=True)
        self._own_timer = KernelTimer() if kill_pipe.SUPPORTED else None
        self._timers: dict[float, KillTimer] = {}
        self._reported_tokens: set[str] = set()
        self._orphans = list(config.orphans)
        self._orphan_exit_deadline = clock.now() + 5
        for ttl in config.ttls if kill_pipe.SUPPORTED else ():
            self._get_or_start_timer(ttl)

    def run(self) -> None:
        while self._worker.is_open() or self._watchdog.leases:
            self._accept_holders()
            self._report_fired_timers()
            self._watchdog.step()
            self._update_timers()
            self._report_running()
            self._release_orphans()
            self._worker.flush()
        self._watchdog.unregister(timeout=0.5)
        for holder in self._watchdog.holders:
            holder.close()

    def _accept_holders(self) -> None:
        with suppress(BlockingIOError):
            while True:
                stream, _ = self._listener.accept()
                if local_socket.is_same_user(stream):
                    name, report = self._watchdog.name, self._report_message
                    holder = HolderConnection(stream, name, self._open_kill_pipe, report)
                    self._watchdog.holders.append(holder)

    def _get_unread_lease_deadline(self, length: float) -> float:
        """Return the kill deadline for a lease of `length` acquired since the last poll."""
        return self._watchdog.polled_at + (KILL_AT - 0.05) * length

    def _open_kill_pipe(self, ttl: float) -> list[int]:
        self._watchdog.expect_ttl(ttl)
        if not kill_pipe.SUPPORTED:
            return []
        self._report_fired_timers()
        return [self._get_or_start_timer(ttl).create_pipe()]

    def _get_or_start_timer(self, ttl: float) -> KillTimer:
        length = get_timer_length(ttl)
        if length not in self._timers:
            self._timers[length] = KillTimer(length, self._get_unread_lease_deadline(length))
        return self._timers[length]

    def _update_timers(self) -> None:
        self._report_fired_timers()
        polled_at = self._watchdog.polled_at
        deadlines = {length: self._get_unread_lease_deadline(length) for length in self._timers}
        for lease in self._watchdog.leases.values():
            may_start = not lease.grant and polled_at < lease.get_deadline(START_BY + 0.1)
            if may_start or lease.must_stop:
                length = get_timer_length(lease.request.spec.ttl)
                deadlines[length] = min(
                    deadlines.get(length, 0), lease.get_deadline(KERNEL_KILLS_AT)
                )
        for length, timer in self._timers.items():
            timer.set_deadline(deadlines[length])
        if self._own_timer:  # by then every holder is dead, and the worker starts another watchdog
            self._own_timer.set_deadline(polled_at + self._watchdog.max_ttl + 1)

    def _report_fired_timers(self) -> None:
        for length in [length for length, timer in self._timers.items() if timer.has_fired]:
            del self._timers[length]
            for lease in self._watchdog.leases.values():
                has_fired = get_timer_length(lease.request.spec.ttl) == length
                if has_fired and lease.grant and not lease.is_kill_announced:
                    lease.is_kill_announced = True
                    description = f"{lease.describe_loss('expired')}: its watchdog was stalled"
                    lease.holder.announce_kill(description, "expired")

    def _report_message(self, message: protocol.Message) -> None:
        self._worker.send(message)
        if isinstance(message, protocol.Killed) and message.pid == self._config.worker_pid:
            _write_worker_log(message.description, self._config.logfile)

    def _report_running(self) -> None:
        leases = self._watchdog.leases
        for token in self._reported_tokens - leases.keys():
            self._reported_tokens.remove(token)
            self._worker.send(protocol.Ended(token))
        for token, lease in leases.items():
            if lease.grant and lease.holder.runs_one_task and token not in self._reported_tokens:
                self._reported_tokens.add(token)
                pid, request = cast(HolderConnection, lease.holder).pid, lease.request
                self._worker.send(
                    protocol.Running(token, request.keys, request.delivery_id, pid, lease.mark)
                )

    def _release_orphans(self) -> None:
        for orphan in list(self._orphans):
            if subprocesses.is_running(orphan.pid):
                if clock.now() > self._orphan_exit_deadline:  # its body ended before the kill
                    self._orphans.remove(orphan)
            elif not subprocesses.kill_orphans(orphan.mark, orphan.pid, has_own_group=True):
                self._orphans.remove(orphan)
                self._watchdog.release(ReleaseRequest(orphan.token, orphan.keys, "died"))


def main(worker_fd: int, listener_fd: int) -> None:
    subprocesses.clear_mark()  # a pool process may have started this one during a lease
    worker = _WorkerConnection(socket.socket(fileno=worker_fd))
    listener = socket.socket(fileno=listener_fd)
    listener.setblocking(False)
    logger.addHandler(worker)
    logger.setLevel(logging.INFO)  # the worker applies its own level
    try:
        program = _Program(pickle.load(sys.stdin.buffer), worker, listener)
    except Exception as error:
        is_config_error = isinstance(error, LockConfigError)
        worker.send(
            protocol.Ready(str(error) if is_config_error else f"{type(error).__name__}: {error}")
        )
        return
    worker.send(protocol.Ready(None))
    try:
        program.run()
    except Exception:
        # A lease may be untracked. Exiting kills every holder, and the worker restarts the
        # watchdog.
        logger.exception("The lock watchdog failed. Exiting, which kills every holder.")
        os._exit(1)


def _write_worker_log(line: str, logfile: str | None) -> None:
    """Write `line` to `logfile` or stderr. The worker may be killed before it can log it."""
    text = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}: CRITICAL/LockWatchdog] {line}\n"
    with suppress(OSError):
        if logfile:
            with open(logfile, "a") as log:
                log.write(text)
        elif select.select([], [2], [], 0)[1]:  # a full pipe must not delay the kill
            os.write(2, text.encode()[: select.PIPE_BUF])
