"""The watchdog process's end of its connection with one holder. Nothing here blocks."""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO

import msgspec

from . import kill_pipe, protocol, subprocesses
from .process_group import GroupGuard
from .protocol import Cause


class HolderConnection:
    def __init__(
        self,
        stream: socket.socket,
        watchdog_name: str,
        open_kill_pipe: Callable[[float], list[int]],
        report: Callable[[protocol.Message], None],
    ) -> None:
        self.pid = 0  # until Hello is received
        self.alive = True
        self.runs_one_task = False
        self._stream = stream
        self._watchdog_name = watchdog_name
        self._open_kill_pipe = open_kill_pipe
        self._report = report
        self._decoder = protocol.Decoder()
        self._group_guard = GroupGuard(())
        stream.setblocking(False)
        # Both ends stay open: macOS may drop a descriptor that is closed while it is in transit.
        self._interrupt_reader, self._interrupt_writer = map(FileIO, os.pipe(), "rw", strict=False)
        os.set_blocking(self._interrupt_writer.fileno(), False)

    def receive(self) -> Iterator[protocol.FromHolder]:
        try:
            os.kill(self.pid, 0)  # a fork of it may keep the stream open
        except OSError:
            self.alive = False
        chunks = []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while chunk := self._stream.recv(1 << 16):
                    chunks.append(chunk)
            self.alive = False
        try:
            messages = self._decoder.feed(b"".join(chunks))
        except msgspec.DecodeError:
            messages, self.alive = [], False
        for message in messages:
            if isinstance(message, protocol.Hello):
                self.pid, self.runs_one_task = message.pid, message.runs_one_task
                if self.runs_one_task and kill_pipe.SUPPORTED:
                    self._group_guard = GroupGuard(os.pipe())
                ends = self._interrupt_reader, *self._group_guard.ends
                self._send_reply([end.fileno() for end in ends])
            elif isinstance(message, protocol.Expect):
                self._send_reply(pipes := self._open_kill_pipe(message.ttl))
                for pipe in pipes:
                    os.close(pipe)
            elif isinstance(message, protocol.FromHolder):
                yield message
            else:
                self._report(message)

    def close(self) -> None:
        self._group_guard.close(disarm=True)

    def _send_reply(self, fds: list[int]) -> None:
        with suppress(OSError):
            socket.send_fds(self._stream, [self._watchdog_name.encode()], fds)

    def interrupt(self, causes: dict[str, Cause]) -> None:
        with suppress(OSError):
            for token, cause in causes.items():  # a write is atomic; a failed one is resent later
                self._interrupt_writer.write(f"{token} {cause}\n".encode())
            os.kill(self.pid, protocol.SIGNAL)

    def announce_kill(self, description: str, cause: Cause) -> None:
        self._report(
            protocol.Killed(self.pid, f"{description}, so process {self.pid} was killed.", cause)
        )

    def kill(self, mark: int) -> bool:
        with suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)
        return subprocesses.kill_orphans(mark, self.pid, has_own_group=self.runs_one_task)
