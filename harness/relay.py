"""TCP relays on loopback: `Relay` injects network faults, and `DelayingRelay` adds latency."""

import select
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import psutil

from celery_singleton_lock.store.scripts import load_script

from .process import Process, find_free_port


@dataclass(eq=False)
class _Connection:
    client: socket.socket
    server: socket.socket
    client_port: int
    replies: str = "pass"  # or "discard", or "disconnect"
    is_dropped: bool = False  # silently, in both directions
    sent: bytes = b""  # by the client, while the relay collects requests

    def close(self):
        _close_socket(self.client)
        _close_socket(self.server)


class Relay:
    def __init__(self, target_port):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.requests = None  # set it to a list to collect what clients send
        self.accepted = []  # every connection, open or not
        self.has_discarded_replies = False
        self._target_port = target_port
        self._forwarding = threading.Event()
        self._reply_faults = []
        self._open = set()
        self._accept_mutex = threading.Lock()  # so that no half-open connection is missed
        self.resume()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def connections(self):
        return len(self.accepted)

    def resume(self):
        self._allowed_pids = None
        self._discard_from = None
        self._forwarding.set()

    def move_to(self, port):
        """Forward new connections to `port`."""
        self._target_port = port
        self.resume()

    def stop_forwarding(self):
        """Stop forwarding, and keep every connection open."""
        self._forwarding.clear()

    def refuse_connections(self):
        self.disconnect_all_except([])

    def disconnect_all_except(self, pids):
        """Close every current and future connection that no process in `pids` made."""
        self._allowed_pids = pids
        for connection in self._list_open_connections():
            if not self._is_allowed(connection.client_port):
                connection.close()

    def drop_connections(self):
        for connection in self._list_open_connections():
            connection.close()

    def drop_connections_silently(self):
        """Discard all traffic of the open connections, as a NAT that has expired them does."""
        for connection in self._list_open_connections():
            connection.is_dropped = True

    def drop_reply(self, request_bytes, *, disconnect):
        """Forward the next request that contains `request_bytes`, and drop its reply."""
        self._reply_faults.append((request_bytes, "disconnect" if disconnect else "discard"))

    @property
    def pending_reply_faults(self):
        return len(self._reply_faults)

    def discard_replies_from(self, reply_bytes):
        """On each connection, discard all server output from the first `reply_bytes` on."""
        self._discard_from = reply_bytes

    def teardown(self):
        _close_socket(self._listener)
        self.drop_connections()
        self._forwarding.set()

    def _list_open_connections(self):
        with self._accept_mutex:
            return list(self._open)

    def _is_allowed(self, port):
        if self._allowed_pids is None:
            return True
        for pid in self._allowed_pids:
            with suppress(psutil.Error):
                if any(c.laddr.port == port for c in psutil.Process(pid).net_connections()):
                    return True
        return False

    def _accept(self):
        while True:
            try:
                client, (_, port) = self._listener.accept()
            except OSError:
                return
            with self._accept_mutex:
                try:
                    if not self._is_allowed(port):
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self._target_port))
                except OSError:
                    client.close()
                    continue
                connection = _Connection(client, server, port)
                self.accepted.append(connection)
                self._open.add(connection)
            for ends in ((client, server), (server, client)):
                with suppress(OSError):  # it may have been dropped already
                    ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(
                    target=self._forward_data, args=(connection, *ends), daemon=True
                ).start()

    def _forward_data(self, connection, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._forwarding.wait()
                if connection.is_dropped:
                    continue
                if source is connection.client:
                    if self.requests is not None:
                        self.requests.append(data)
                        connection.sent += data
                    if self._reply_faults and self._reply_faults[0][0] in data:
                        connection.replies = self._reply_faults.pop(0)[1]
                elif self._discard_from is not None and self._discard_from in data:
                    connection.replies, self.has_discarded_replies = "discard", True
                if source is connection.client or connection.replies == "pass":
                    sink.sendall(data)
                elif connection.replies == "disconnect":
                    break
        self._forwarding.wait()
        connection.close()
        self._open.discard(connection)


class DelayingRelay(Process):
    """Adds `round_trip` seconds of latency. A process, so that GIL contention adds no more."""

    def __init__(self, output_directory, target_port, round_trip):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = [sys.executable, "-m", __name__, self.port, target_port, round_trip / 2]
        super().__init__(f"relay-{self.port}", command, output_directory)

    def ready(self):
        return self.wait_for_output("listening")


def _relay_with_delay(port, target_port, delay):
    listener = socket.create_server(("127.0.0.1", port))
    print("listening")
    sinks, in_flight = {}, deque()
    while True:
        # Unlike poll and epoll, select takes a timeout finer than a millisecond.
        timeout = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for source in select.select([listener, *sinks], [], [], timeout)[0]:
            if source is listener:
                client = listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", target_port))
                sinks |= {client: server, server: client}
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                continue
            data = b""
            with suppress(OSError):
                data = source.recv(1 << 16)
            sink = sinks[source] if data else sinks.pop(source)
            in_flight.append((time.monotonic() + delay, sink, data))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, sink, data = in_flight.popleft()
            with suppress(OSError):
                if data:
                    sink.sendall(data)
                else:
                    sink.shutdown(socket.SHUT_RDWR)  # its own end of file then removes it


def _close_socket(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()


if __name__ == "__main__":
    _relay_with_delay(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))


def get_script_sha(script):
    """Return the SHA that identifies a call of the Lua script `script` on the wire."""
    return load_script(script, 2000).sha
