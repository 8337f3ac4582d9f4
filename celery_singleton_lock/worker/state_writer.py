"""Writing task states to a result backend that may be unavailable."""

import logging
import math
import re
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..store import clock
from ..store.status import printable
from .background import JobThread, run_job
from .failures import read_state

logger = logging.getLogger("celery_singleton_lock")

_INITIAL_DELAY, _MAX_DELAY = 0.5, 5.0  # seconds between retries
_REJECTION_TIMEOUT = 60.0  # seconds for which a write is retried while its backend serves reads
_PASSWORD = re.compile(r"(?<=://)\S*(?=@)|(?<=password=)('[^']*'|\S+)", re.IGNORECASE)


@dataclass(eq=False)
class StateWrite:
    state: str
    task_name: str
    task_id: str
    get_backend: Callable[[], Any]  # each thread has its own
    store: Callable[[Any], None]  # is given the backend, and is called again if it raises
    on_end: Callable[[], object] = lambda: None  # once it is stored or abandoned
    abandon_at: float = math.inf

    def describe_failure(self, error: Exception) -> str:
        return describe_failure(self.state, self.task_name, self.task_id, error)


class StateWriter:
    """Runs writes on `thread`. A failed write is retried later, and delays no other write."""

    def __init__(self, thread: JobThread) -> None:
        self._thread = thread
        self._failed_writes: deque[StateWrite] = deque()  # a retry is scheduled while there are any
        self._delay = _INITIAL_DELAY

    def submit(self, write: StateWrite) -> None:
        self._thread.submit(partial(self._attempt_write, write))

    def _attempt_write(self, write: StateWrite) -> bool:
        """Run `write`, and schedule a retry if it fails. Return False if its backend is down."""
        try:
            write.store(write.get_backend())
        except Exception as error:
            close_django_connections()
            is_reachable, now = _probe_backend(write), clock.now()
            write.abandon_at = (
                min(write.abandon_at, now + _REJECTION_TIMEOUT) if is_reachable else math.inf
            )
            if now < write.abandon_at:
                self._schedule_retry(write, error)
                return is_reachable
            log_format = "%s. Giving up: the result backend has rejected it for %g s."
            logger.error(log_format, write.describe_failure(error), _REJECTION_TIMEOUT)
        run_job(write.on_end)
        return True

    def _schedule_retry(self, write: StateWrite, error: Exception) -> None:
        if not self._failed_writes:
            logger.warning("%s. Retrying in %g s.", write.describe_failure(error), self._delay)
            timer = threading.Timer(self._delay, self._thread.submit, [self._retry_writes])
            timer.daemon = True
            timer.start()
            self._delay = min(2 * self._delay, _MAX_DELAY)
        self._failed_writes.append(write)

    def _retry_writes(self) -> None:
        """Retry the oldest failed write, and the others only if its backend is reachable."""
        writes, self._failed_writes = self._failed_writes, deque()
        if self._attempt_write(writes.popleft()):
            for write in writes:
                self.submit(write)
        else:
            self._failed_writes.extendleft(reversed(writes))
        if not self._failed_writes:
            self._delay = _INITIAL_DELAY


def close_django_connections() -> None:
    """Close this thread's database connections. Celery's Django fixup does so only around tasks."""
    if database := sys.modules.get("django.db"):
        with suppress(Exception):  # Django is not configured, or the connection is broken
            database.connections.close_all()


def _probe_backend(write: StateWrite) -> bool:
    """Return True if the backend of `write` serves a read."""
    try:
        read_state(write.get_backend(), str(uuid.uuid4()))
    except Exception:
        return False
    return True


def describe_failure(state: str, task_name: str, task_id: str, error: Exception) -> str:
    """Format a failed write with the first line of `error`. Later lines may show SQL parameters."""
    message = _PASSWORD.sub("**", str(error).partition("\n")[0]).rstrip(". ")
    subject = f"{state} for {task_name}[{task_id}]"
    return printable(f"Could not store state {subject}: {type(error).__name__}: {message}")
