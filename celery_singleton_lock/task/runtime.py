"""The state of one process for one app: its store, lock manager and watchdog client."""

import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property

from celery import Celery

from ..config.keys import digest
from ..config.options import Options, read_app_defaults
from ..config.settings import find_address
from ..errors import LockUnavailable
from ..lease.manager import LockManager
from ..lease.watchdog_client import ProcessClient, ThreadClient, WatchdogClient
from ..store.store import Store
from ..watchdog import local_socket, protocol, subprocesses
from ..watchdog.main import WatchdogConfig
from ..watchdog.process import WatchdogProcess

_WORKER_ID = "CELERY_SINGLETON_LOCK_WORKER"  # in the environment, which a spawned pool inherits


class Host:
    """The role of this process. Worker startup sets it, and a fork inherits it."""

    is_worker = False  # any process of a real worker
    is_beat = False
    is_solo = False
    pool_pid: int | None = None  # of the process that runs one task at a time

    def __init__(self) -> None:
        self.name = f"{os.getpid()}@{socket.gethostname()}"

    def become_worker(self, name: str) -> None:
        self.is_worker, self.name = True, name
        os.environ[_WORKER_ID] = secrets.token_hex(8)
        subprocesses.clear_mark()

    def become_pool_process(self, name: str | None) -> None:
        self.is_worker, self.name, self.pool_pid = True, name or self.name, os.getpid()
        subprocesses.clear_mark()

    def get_socket_name(self, purpose: str) -> str:
        """Return the socket name for `purpose`, which all of a worker's processes share."""
        return f"{os.environ.get(_WORKER_ID)}-{purpose}"


host = Host()
_runtimes: weakref.WeakKeyDictionary[Celery, Runtime] = weakref.WeakKeyDictionary()
_creation_lock = threading.RLock()


class Runtime:
    def __init__(self, app: Celery) -> None:
        self.address = find_address(app)
        self.manager = LockManager(Store(self.address), self._connect)
        self.watchdog: WatchdogProcess | None = None  # if this process has started one
        # Called with the delivery id of each body that starts in the worker's main process.
        self.on_body_start: Callable[[str], None] | None = None
        self._conf = app.conf
        self._private_name: str | None = None

    @cached_property
    def default_ttl(self) -> float:
        return float(read_app_defaults(self._conf).get("ttl", Options.ttl))

    @property
    def _socket_name(self) -> str:
        return self._private_name or self._workers_socket_name

    @property
    def _workers_socket_name(self) -> str:
        return host.get_socket_name(
            digest(f"{self.address.label} {self.address.prefix}".encode())[:12]
        )

    def start_watchdog(self, ttls: Sequence[float], logfile: str | None = None) -> WatchdogProcess:
        config = WatchdogConfig(self.address, ttls, os.getpid(), logfile)
        # A pool process's private watchdog must be outside the process group that it kills.
        own_session = self._private_name is not None and host.pool_pid == os.getpid()
        self.watchdog = WatchdogProcess(self._socket_name, config, own_session=own_session)
        return self.watchdog

    def _connect(self, store: Store, ttl: float) -> WatchdogClient:
        if not host.is_worker or self.address.in_memory:
            return ThreadClient(store, ttl)
        runs_one_task = host.pool_pid == os.getpid()
        try:
            try:
                stream = local_socket.connect(self._socket_name)
            except ConnectionRefusedError, FileNotFoundError:  # no task of this app is locked
                self._private_name = secrets.token_hex(8)
                self.start_watchdog([ttl]).on_running = self._forward_start
                stream = local_socket.connect(self._socket_name)
        except OSError as error:
            raise LockUnavailable(f"The lock watchdog is unreachable: {error}") from error
        return ProcessClient(stream, runs_one_task=runs_one_task, is_solo=host.is_solo)

    def _forward_start(self, delivery_id: str) -> None:
        """Forward the start of `delivery_id` to the worker's watchdog.

        The worker started that watchdog for members, after this process had started its own.
        """
        with suppress(OSError), closing(local_socket.connect(self._workers_socket_name)) as stream:
            stream.sendall(protocol.encode(protocol.Unlocked(delivery_id)))

    def restart_after_fork(self) -> None:
        self.manager.disown()
        self.manager = LockManager(Store(self.address), self._connect)
        self.watchdog = self.on_body_start = None


def get_runtime(app: Celery) -> Runtime:
    runtime = _runtimes.get(app)
    if runtime is None:
        with _creation_lock:
            runtime = _runtimes[app] = _runtimes.get(app) or Runtime(app)
    return runtime


def discard_runtime(app: Celery) -> None:
    if runtime := _runtimes.pop(app, None):
        runtime.manager.close()


def _after_fork() -> None:
    global _creation_lock
    _creation_lock = threading.RLock()
    if not host.is_worker:
        host.name = Host().name
    for runtime in _runtimes.values():
        runtime.restart_after_fork()


os.register_at_fork(after_in_child=_after_fork)
