"""Background threads for the worker's main process, which may fork at any time."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

logger = logging.getLogger("celery_singleton_lock")

Job = Callable[[], object]


class _ForkGate:
    """Makes a fork wait for jobs. A kombu mutex that a job holds would stay locked in the child.

    A job that takes longer than the timeout is in a socket call, where it holds no such mutex.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: set[int] = set()
        self._fork_count = 0
        os.register_at_fork(
            before=self._close, after_in_parent=self._open, after_in_child=self._reset
        )

    def __enter__(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._fork_count)
            self._jobs.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._jobs.discard(threading.get_ident())
            self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self._fork_count += 1
            self._changed.wait_for(lambda: self._jobs <= {threading.get_ident()}, timeout=2)

    def _open(self) -> None:
        with self._changed:
            self._fork_count -= 1
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed, self._jobs, self._fork_count = threading.Condition(), set(), 0


def create_fork_gate(pool: Any) -> AbstractContextManager[None]:
    return _ForkGate() if pool.uses_semaphore else nullcontext()


def run_job(job: Job) -> None:
    try:
        job()
    except Exception:
        logger.exception("A background job of the lock service failed. Later jobs still run.")


class JobThread:
    """Runs jobs in order, on a thread that starts with the first job."""

    def __init__(self, name: str, gate: AbstractContextManager[None]) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Event()
        self._gate = gate
        self._thread = threading.Thread(target=self._run_jobs, name=name, daemon=True)
        self._start_once = threading.Lock()
        self._poll: Job | None = None
        self._poll_interval = 0.0
        self._busy = self._closed = False

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if self._start_once.acquire(blocking=False):
            self._thread.start()
        self._changed.set()

    def repeat(self, poll: Job, interval: float) -> None:
        self._poll, self._poll_interval = poll, interval
        self.submit(poll)

    def drain(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while (self._jobs or self._busy) and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    def _run_jobs(self) -> None:
        polled_at = 0.0
        while not self._closed:
            self._changed.wait(self._poll_interval if self._poll else None)
            self._changed.clear()
            self._busy = True
            if self._poll and time.monotonic() - polled_at >= self._poll_interval:
                polled_at = time.monotonic()
                self._jobs.append(self._poll)
            for _ in range(len(self._jobs)):
                with self._gate:
                    run_job(self._jobs.popleft())
            self._busy = False
