"""One attempt to acquire keys, and the resulting lease."""

import os
import signal
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import FrameType
from typing import Any

from ..celery_compat.pool_process import exit_after_current_task
from ..errors import LockLost, LockUnavailable
from ..store import clock
from ..store.messages import AcquireRequest, Denied, Ending, Granted, Reason, ReleaseRequest
from ..store.records import replace
from ..watchdog import protocol, subprocesses
from ..watchdog.protocol import EXPLANATIONS, START_BY, Cause
from . import threads
from .interrupts import InterruptTarget
from .manager import LockManager
from .watchdog_client import WatchdogClient

_MAX_TIMED_START_DELAY = 0.01  # seconds; half of the margin of a rate per second
_REPORT_TIMEOUT = 5.0  # seconds for a task to store its outcome, and for its process to exit


# A lease that was requested before its block was entered. The block removes it from the list.
early_lease: ContextVar[list[Lease] | None] = ContextVar("early_lease", default=None)


def take_early_lease(request: AcquireRequest) -> Lease | None:
    """Return the early lease of the message of `request`, if its reply is valid for `request`."""
    unused_leases = early_lease.get()
    if not (unused_leases and unused_leases[0].request.delivery_id == request.delivery_id):
        return None
    lease = unused_leases.pop()
    # A hook may have changed the arguments, or consumed much of the lease's TTL.
    sent_request = replace(request, token=lease.token, process=lease.request.process)
    if lease.request == sent_request and lease.is_recent:
        return lease
    lease.release_unstarted()
    return None


class Lease:
    """Call acquire(), start() and release(), in that order. On any other path, call abandon()."""

    target: InterruptTarget  # set by _prepare()

    def __init__(
        self, manager: LockManager, request: AcquireRequest, standby_timeout: float = 0
    ) -> None:
        self.manager = manager
        self.request = request
        self.token = os.urandom(12).hex()
        self.owners: list[Any] = []  # the blocks that hold it, outermost first
        self.reply: Granted | Denied | None = None
        # The body's caller sets these three attributes.
        self.ending: Ending = "unstarted"
        self.external_stop_cause: Cause | None = (
            None  # set if the body stopped without an interrupt
        )
        self.exiting = False  # the body is exiting its process
        self._standby_timeout = standby_timeout
        self._watchdog: WatchdogClient | None = None  # None once it is sent this attempt's outcome
        self._is_prepared = False
        self._initial_threads: Collection[threading.Thread] = ()

    def acquire(self, frame: FrameType | None = None) -> None:
        """Set `reply` in one round trip. With `frame`, call it on the body's thread."""
        on_request_sent = partial(self._prepare, frame) if frame else None
        try:
            watchdog = self._register_with_watchdog()
            if watchdog.is_broken:  # the watchdog has been replaced since the last acquisition
                watchdog = self._register_with_watchdog()
            reply, self._expected_record = self.manager.store.acquire(
                self.request, self._standby_timeout, on_request_sent
            )
            if isinstance(reply, Denied):
                self._close_target()
                self._watchdog = None
                watchdog.send(protocol.Ended(self.token))
            elif clock.now() > self._lease_start + START_BY * self.request.spec.ttl:
                raise self._build_start_error(f"Redis replied after {self._format_elapsed()}")
        except LockUnavailable as error:
            reply = self._abandon_with_denial(error)
        self.reply, self._replied_at = reply, clock.now()

    @property
    def is_recent(self) -> bool:
        """True if the attempt was denied, or its grant is recent enough to start the body on."""
        request, now = self.request, clock.now()
        if isinstance(self.reply, Denied):
            return True
        is_start_timed = request.rates or request.spec.min_hold  # from the grant
        is_late = is_start_timed and now > self._replied_at + _MAX_TIMED_START_DELAY
        return not is_late and now < self._lease_start + 0.8 * START_BY * request.spec.ttl

    def release_unstarted(self) -> None:
        """Release a grant on which no body has started, and wait for Redis."""
        if watchdog := self._watchdog:
            watchdog.send(protocol.Ended(self.token))
            with suppress(LockUnavailable):
                request = ReleaseRequest(self.token, self.request.keys, "unstarted")
                self.manager.store.release(request)
                self._watchdog = None
            self.abandon()

    def _register_with_watchdog(self) -> WatchdogClient:
        ttl = self.request.spec.ttl
        watchdog = self.manager.get_watchdog(ttl)
        self.request = replace(self.request, token=self.token, process=watchdog.name)
        self._lease_start = self.manager.store.get_lease_start(ttl)
        self._watchdog = watchdog
        watchdog.send(protocol.Acquiring(self.request, self._lease_start))
        return watchdog

    def _abandon_with_denial(self, error: LockUnavailable) -> Denied:
        self.abandon()
        return Denied(Reason.UNAVAILABLE, error=str(error))

    def _prepare(self, frame: FrameType | None) -> None:
        """Create `target` for `frame`. Unlike arming the kill pipe, this is safe before a grant."""
        watchdog, spec = self._watchdog, self.request.spec
        if self._is_prepared or watchdog is None:
            return
        self._origin = subprocesses.Origin(watchdog.set_next_mark(), clock.now())
        origin = None if watchdog.runs_one_task else self._origin
        self.target = InterruptTarget(
            self.token, frame, origin, continue_on_lost=spec.continue_on_lost
        )
        if watchdog.runs_one_task:
            self._initial_threads = threading.enumerate()
        self._is_prepared = True

    def _close_target(self) -> None:
        if target := getattr(self, "target", None):
            target.close()

    def start(self, frame: FrameType | None) -> None:
        """Start the lease, on the body's thread.

        If stopping the body in time cannot be guaranteed, `reply` becomes a denial.
        """
        watchdog, grant, spec = self._watchdog, self.reply, self.request.spec
        assert watchdog and isinstance(grant, Granted)
        try:
            self._prepare(frame)
            is_armed, started_at = watchdog.arm(self.token, spec.ttl), clock.now()
            if not is_armed:
                raise self._build_start_error("the kill timer could not be armed")
            if started_at > self._lease_start + START_BY * spec.ttl:
                raise self._build_start_error(f"{self._format_elapsed()} had elapsed")
            watchdog.send(protocol.Holding(self.token, started_at, grant, self._origin.mark))
            if watchdog.is_broken:
                raise self._build_start_error("the worker's lock watchdog does not respond")
        except LockUnavailable as error:
            self.reply = self._abandon_with_denial(error)
            return
        self.ending = "unfinished"

    @property
    def fencing_token(self) -> int:
        assert isinstance(self.reply, Granted)
        return int(self.reply.fence)

    def detect_loss(self) -> None:
        """Set `target.cause` if an interrupt is overdue. A watchdog thread can be starved."""
        ttl = self.request.spec.ttl
        if self._watchdog and self._watchdog.is_overdue(self.token, self._lease_start, ttl):
            self.target.cause = self.target.cause or "expired"

    @property
    def is_lost(self) -> bool:
        """True if the body was stopped, or the lease was lost and `continue_on_lost` is False."""
        target = self.target
        return target.stopped or bool(target.cause and not self.request.spec.continue_on_lost)

    def build_loss_error(self) -> LockLost:
        explanation = EXPLANATIONS[self.target.cause or "expired"]
        return LockLost(f"The lock on {self._format_keys()} was lost, because {explanation}.")

    def _build_start_error(self, reason: str) -> LockUnavailable:
        return LockUnavailable(f"Lock on {self._format_keys()} not started: {reason}.")

    def _format_keys(self) -> str:
        return ", ".join(map(repr, self.request.keys))

    def _format_elapsed(self) -> str:
        elapsed, ttl = clock.now() - self._lease_start, self.request.spec.ttl
        return f"{elapsed:.1f} s of lock_ttl={ttl:g} s (limit {START_BY:.0%})"

    def release(self) -> None:
        """Release the lease in one round trip. No error in it changes the body's outcome."""
        watchdog = self._watchdog
        if watchdog is None:
            return
        cause = self.target.cause if self.target.stopped else self.external_stop_cause
        if self.target.stopped:
            self.ending = "unfinished"
        try:
            if watchdog.runs_one_task and self.exiting:
                self._watchdog = None
                watchdog.send(protocol.Exiting(self.token, None))
                return
            if cause:
                self._stop_spawned_work_and_subprocesses(watchdog)
                if watchdog.runs_one_task and self._has_working_threads(cause):
                    self._end_process(watchdog, cause)
                    return
            if cause == "expired":  # Redis is unreachable
                self.abandon()
                # An outage stops every body at once. Their results must not flood the backend.
                with self.manager.stagger_mutex:
                    time.sleep(0.003)
                return
            watchdog.disarm(self.token)
            watchdog.send(protocol.Ended(self.token))
            request = ReleaseRequest(self.token, self.request.keys, self.ending)
            self.manager.store.release(request, self._expected_record)
            self._watchdog = None
        except Exception:
            pass  # a soft time limit included
        finally:
            if self._watchdog:
                self.abandon()

    def stop_spawned_work(self) -> bool:
        """Stop the body's spawned work. Return True if any is still running."""
        return bool(self.target.spawned_work and self.target.spawned_work.stop())

    def _stop_spawned_work_and_subprocesses(self, watchdog: WatchdogClient) -> None:
        # Spawned work first: a process pool must be terminated before its workers are killed.
        while self.stop_spawned_work() | self._kill_subprocesses(watchdog):
            time.sleep(0.005)

    def _has_working_threads(self, cause: Cause) -> bool:
        return threads.has_working_threads(
            self._initial_threads,
            self.target.body_stack or threads.BodyStack(()),
            ignore_background=cause == "time limit",
        )

    def _end_process(self, watchdog: WatchdogClient, cause: Cause) -> None:
        """End this prefork process, to stop its threads. The watchdog then releases the lease.

        After a soft time limit the lease is still valid, so the task first reports its outcome.
        """
        self._watchdog = None
        if cause == "time limit" and exit_after_current_task():
            watchdog.send(protocol.Exiting(self.token, cause, self.ending, _REPORT_TIMEOUT))
        else:
            watchdog.send(protocol.Exiting(self.token, cause))
            os.kill(os.getpid(), signal.SIGKILL)

    def _kill_subprocesses(self, watchdog: WatchdogClient) -> bool:
        return watchdog.owns_subprocesses and self._origin.kill_subprocesses(
            has_own_group=watchdog.runs_one_task
        )

    def abandon(self) -> None:
        """Delegate the release to the watchdog, which retries it. Do not wait for Redis."""
        watchdog, self._watchdog = self._watchdog, None
        self._close_target()
        if watchdog:
            watchdog.disarm(self.token)
            watchdog.send(
                protocol.Release(ReleaseRequest(self.token, self.request.keys, self.ending))
            )
