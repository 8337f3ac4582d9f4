"""The scheduler's event inbox, and the loop that runs its commands on Celery's consumer."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..celery_compat.consumers import wake_hub
from ..store import clock
from .background import Job, JobThread, run_job
from .scheduler.commands import Command
from .scheduler.core import Scheduler
from .scheduler.events import Event

logger = logging.getLogger("celery_singleton_lock")

type PostEvent = Callable[[Event], None]

_POLL_INTERVAL = 0.05  # seconds


class _SerialQueue[Item]:
    """A FIFO queue whose items are processed serially, by any thread that finds the queue idle.

    No caller blocks, so a signal handler may interrupt a call and add an item.
    """

    def __init__(self, process: Callable[[Item], None]) -> None:
        self.items: deque[Item] = deque()
        self._process = process
        self._processing = threading.Lock()
        self._thread_id: int | None = None

    def process_batch(self) -> bool:
        """Process the items that are queued now. Return False if another call is doing so."""
        if not self._processing.acquire(blocking=False):
            return False
        try:
            self._thread_id = threading.get_ident()
            for _ in range(len(self.items)):
                self._process(self.items.popleft())
        finally:
            self._thread_id = None
            self._processing.release()
        return True

    def flush(self, timeout: float) -> None:
        """Process all items. Return early if an item blocks another thread for `timeout` s."""
        deadline, item_count = time.monotonic() + timeout, len(self.items)
        while self._thread_id != threading.get_ident() and time.monotonic() < deadline:
            if not self.process_batch():
                time.sleep(0.0002)
            elif not self.items:
                return
            if len(self.items) != item_count:
                deadline, item_count = time.monotonic() + timeout, len(self.items)


class Inbox:
    """The scheduler's event queue. A posting thread handles events, unless another is doing so."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._events = _SerialQueue(self._handle_event)
        self._handlers: dict[type, Callable[[Any], None]] = {}

    def route[C: Command](self, command_type: type[C], handler: Callable[[C], None]) -> None:
        """Pass each command of `command_type` to `handler`, which must neither block nor do I/O."""
        self._handlers[command_type] = handler

    def post(self, event: Event) -> None:
        self._events.items.append(event)
        while self._events.process_batch() and self._events.items:
            pass

    def flush(self) -> None:
        self._events.flush(timeout=math.inf)  # no handler blocks

    def _handle_event(self, event: Event) -> None:
        try:
            for command in self._scheduler.handle_event(event, clock.now()):
                self._handlers[type(command)](command)
        except Exception:  # not raised, because another thread may have posted `event`
            logger.exception(
                "The lock scheduler failed on event %s. Continuing.", type(event).__name__
            )


class ConsumerLoop:
    """Runs jobs one at a time on Celery's event loop, or on a thread if the worker has none."""

    def __init__(self, consumer: Any, poll: Job, gate: AbstractContextManager[None]) -> None:
        self._consumer = consumer
        self._poll = poll
        self._jobs = _SerialQueue(run_job)
        self._is_hub_stopped = False
        self._timer_entry: Any = None
        self._thread = JobThread("lock-loop", gate)
        # Without an event loop, submitting a task blocks while the pool is full.
        self._dispatch_thread = JobThread("lock-dispatch", nullcontext())

    def start(self) -> None:
        """Start polling. Call this on each new connection: a disconnect clears the event loop."""
        self._is_hub_stopped = False
        if hub := self._consumer.hub:
            self._timer_entry = hub.call_repeatedly(_POLL_INTERVAL, self._run_poll)
            self._schedule()
        else:
            self._thread.repeat(self._run_poll, _POLL_INTERVAL)

    def stop(self) -> None:
        if self._timer_entry:
            self._timer_entry.cancel()

    def leave_hub(self) -> None:
        """Keep jobs running at shutdown: on a timer under prefork, and otherwise on the thread.

        While a pool finishes its tasks, only prefork runs the event loop's timers.
        """
        self._is_hub_stopped = not self._consumer.pool.uses_semaphore
        if (hub := self._consumer.hub) and not self._is_hub_stopped:
            self._timer_entry = hub.call_repeatedly(_POLL_INTERVAL, self._run_jobs)

    def close(self) -> None:
        self._thread.close()
        self._dispatch_thread.close()

    def call(self, job: Job) -> None:
        """Run `job` soon. Any thread may call this."""
        self._jobs.items.append(job)
        self._schedule()

    def call_and_wait(self, job: Job = lambda: None) -> None:
        """Run all queued jobs, and `job`. Only the consumer's thread may call this."""
        self._jobs.items.append(job)
        self._jobs.flush(timeout=2)

    def dispatch(self, job: Job) -> None:
        """Run `job`, which submits a waiter to the pool."""
        if self._consumer.hub:
            self.call(job)
        else:
            self._dispatch_thread.submit(job)

    def _schedule(self) -> None:
        hub = self._consumer.hub
        if hub and not self._is_hub_stopped:
            hub.call_soon(self._run_jobs)  # which runs its callbacks in no fixed order
        else:
            self._thread.submit(self._run_jobs)

    def _run_jobs(self) -> None:
        # One batch only: the solo pool runs a body in a job, which would starve the consumer.
        if self._jobs.process_batch() and self._jobs.items:
            self._schedule()
            if hub := self._consumer.hub:
                wake_hub(hub)

    def _run_poll(self) -> None:
        self._jobs.items.append(self._poll)
        self._run_jobs()
