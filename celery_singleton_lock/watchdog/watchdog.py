"""Renews leases, and stops each holder before its lease can expire."""

import logging
import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ..store import clock
from ..store.messages import AcquireRequest, CheckIn, Ending, Granted, ReleaseRequest, Renewal
from ..store.records import replace
from ..store.status import printable
from ..store.store import Store
from . import protocol
from .protocol import EXPLANATIONS, INTERRUPT_AT, INVOLUNTARY_CAUSES, KILL_AT, KILL_WORKER_AT, Cause
from .renewer import Exchange, Renewer

logger = logging.getLogger("celery_singleton_lock")

# An interrupt can be missed. It is sent again at every step for this many seconds, and then at
# this interval.
_RESEND_INTERVAL = 0.5


class HolderProcess(Protocol):
    """A process that holds leases."""

    alive: bool
    runs_one_task: bool  # it runs one task at a time, so killing it harms no other

    def receive(self) -> Iterable[protocol.FromHolder]: ...

    def interrupt(self, causes: dict[str, Cause]) -> None:
        """Interrupt the body of each token in `causes`."""

    def announce_kill(self, description: str, cause: Cause) -> None: ...

    def kill(self, mark: int) -> bool:
        """Kill the process, and its subprocesses from `mark` on.

        Return True if any subprocess was still running.
        """

    def close(self) -> None: ...


@dataclass
class WatchedLease:
    holder: HolderProcess
    request: AcquireRequest
    requested_at: float
    renewed: float
    grant: Granted | None = None
    started: float = math.inf
    mark: int = 0
    cause: Cause | None = None
    lost_at: float = math.inf
    interrupted_at: float = 0
    is_renewable: bool = True
    kill_at: float = math.inf  # regardless of the lease's state
    is_kill_announced: bool = False
    killed: bool = False
    ending: Ending = "died"  # of its body, if its process exits

    def get_deadline(self, fraction: float) -> float:
        return self.renewed + fraction * self.request.spec.ttl

    @property
    def must_stop(self) -> bool:
        """True if the body must be killed should it still run as its lease expires."""
        is_mandatory = (
            self.cause in ("revoked", "preempted") or not self.request.spec.continue_on_lost
        )
        return is_mandatory and self.grant is not None and not self.killed

    def describe_loss(self, cause: Cause) -> str:
        task, keys = self.request.spec.task, ", ".join(map(repr, self.request.keys))
        holder_name = f"{task}[{self.request.id or ''}]" if task else "A holder"
        return f"{printable(holder_name)} lost its lock on {keys} because {EXPLANATIONS[cause]}"


class Watchdog:
    """Tracks holders and their leases. Call step() in a loop, from one thread."""

    def __init__(self, store: Store, ttls: Iterable[float], *, in_worker: bool) -> None:
        self.name = secrets.token_hex(8)
        self.holders: list[HolderProcess] = []
        self.leases: dict[str, WatchedLease] = {}
        self.polled_at = clock.now()
        self.min_ttl, self.max_ttl = min(ttls), max(ttls)
        self._in_worker = in_worker
        self._renewer = Renewer(store)
        self._next_check_in = 0.0
        self._next_cooldown_end = math.inf
        self._message_count = 0

    def expect_ttl(self, ttl: float) -> None:
        """Extend the range of expected TTLs to include `ttl`."""
        if not self.min_ttl <= ttl <= self.max_ttl:
            self.min_ttl, self.max_ttl = min(self.min_ttl, ttl), max(self.max_ttl, ttl)
            self._next_check_in = 0.0

    def release(self, request: ReleaseRequest) -> None:
        self._renewer.releases.append(request)
        self._next_check_in = 0.0

    def step(self) -> None:
        # Poll, because waking this thread would cost a holder more than the lock itself.
        poll_timeout = 0.005 if self._message_count > 50 else min(0.05, self.min_ttl / 50)
        exchange = self._renewer.receive(poll_timeout)
        self.polled_at = now = clock.now()
        self._read_holders()
        if exchange:
            self._handle_exchange(exchange, now)
        interrupts: dict[HolderProcess, dict[str, Cause]] = {}
        for token, lease in self.leases.items():
            if lease.grant and not lease.killed:
                self._enforce(lease, now)
                if lease.cause and _claim_due_interrupt(lease, now):
                    interrupts.setdefault(lease.holder, {})[token] = lease.cause
        for holder, causes in interrupts.items():
            holder.interrupt(causes)
        self._release_dead_holders()
        if self._renewer.is_check_in_due(now, min(self._next_check_in, self._next_cooldown_end)):
            self._check_in(now)

    def unregister(self, timeout: float) -> None:
        """Send the pending releases and unregister, so that no quiet period waits for this name."""
        if self._renewer.in_flight_count:
            self._renewer.receive(timeout)
        self._read_holders()
        if not self._renewer.in_flight_count and not self.leases:
            final_check_in = CheckIn(self.name, self.max_ttl, self._in_worker, leaving=True)
            self._renewer.send(final_check_in, self.min_ttl)
            self._renewer.receive(timeout)
        self._renewer.close()

    def _read_holders(self) -> None:
        self._message_count = 0
        for holder in self.holders:
            for message in holder.receive():
                self._message_count += 1
                self._handle_message(holder, message)

    def _handle_message(self, holder: HolderProcess, message: protocol.FromHolder) -> None:
        match message:
            case protocol.Acquiring(request, lease_start):
                self.leases[request.token] = WatchedLease(holder, request, lease_start, lease_start)
                self.expect_ttl(request.spec.ttl)
            case protocol.Holding(token) if lease := self.leases.get(token):
                lease.grant, lease.started = message.grant, message.started
                lease.mark = message.mark
            case protocol.Ended(token) if lease := self.leases.pop(token, None):
                if min_hold := lease.request.spec.min_hold:  # only a check-in ends a cooldown
                    cooldown_end = lease.started + min_hold + 0.002
                    self._next_cooldown_end = min(self._next_cooldown_end, cooldown_end)
            case protocol.Release(release):
                self.leases.pop(release.token, None)
                self.release(release)
            case protocol.Exiting(token, cause) if lease := self.leases.get(token):
                lease.kill_at, lease.is_kill_announced = clock.now() + message.timeout, True
                lease.ending = message.ending
                if cause:
                    description = f"{lease.describe_loss(cause)}, and left threads running"
                    holder.announce_kill(description, cause)

    def _release_dead_holders(self) -> None:
        for holder in [holder for holder in self.holders if not holder.alive]:
            leases = {token: each for token, each in self.leases.items() if each.holder is holder}
            marks = [lease.mark for lease in leases.values() if lease.grant]
            if marks and holder.kill(min(marks)):
                continue  # its keys stay taken until its subprocesses are gone
            self.holders.remove(holder)
            holder.close()
            for token, lease in leases.items():
                del self.leases[token]
                ending = lease.ending if lease.grant else "unstarted"
                self.release(ReleaseRequest(token, lease.request.keys, ending))

    def _check_in(self, now: float) -> None:
        leases = self.leases.values()
        renewals = tuple(
            Renewal(lease.request, lease.grant) for lease in leases if lease.is_renewable
        )
        epoch = self._renewer.epoch if all(map(self._is_reclaimed, leases)) else None
        self._next_check_in = now + min(1.0, self.min_ttl / 10)
        if now >= self._next_cooldown_end:
            self._next_cooldown_end = math.inf
        check_in = CheckIn(
            self.name, self.max_ttl, self._in_worker, renewals, reclaimed_epoch=epoch
        )
        self._renewer.send(check_in, self.min_ttl)

    def _is_reclaimed(self, lease: WatchedLease) -> bool:
        """Return True if Redis has `lease` in the latest epoch, or gets it in this check-in."""
        if not lease.grant:  # it may have been granted just before a loss of data
            return lease.requested_at > self._renewer.epoch_seen_at
        is_stopping = not (lease.is_renewable or lease.request.spec.continue_on_lost)
        return not is_stopping or lease.grant.epoch == self._renewer.epoch

    def _handle_exchange(self, exchange: Exchange, now: float) -> None:
        reply = exchange.reply
        if reply is None:
            self._next_check_in = now + min(0.25, self.min_ttl / 50)
            return
        if reply.more or reply.epoch != exchange.check_in.reclaimed_epoch:
            self._next_check_in = min(self._next_check_in, now + 0.01)
        elif reply.quiet_for:
            self._next_check_in = min(self._next_check_in, now + min(reply.quiet_for, 0.25))
        for renewal in exchange.check_in.renewals:
            token, grant = renewal.request.token, renewal.grant
            lease, renewed = self.leases.get(token), reply.renewed[token]
            if lease is None:
                if grant and grant.epoch != renewed.epoch:  # it was reclaimed after its release
                    self.release(ReleaseRequest(token, renewal.keys, "unfinished"))
                continue
            if renewed.lost != "gone" and lease.is_renewable:
                lease.renewed = max(lease.renewed, exchange.lease_start)
            if grant and renewed.lost == "gone":
                lease.is_renewable = False
                # A contender may have the key, so allow only the usual time after an interrupt.
                lease.renewed = min(lease.renewed, now - INTERRUPT_AT * lease.request.spec.ttl)
            elif grant:
                lease.grant = replace(grant, epoch=renewed.epoch)
            if grant and renewed.lost and lease.cause != renewed.lost:
                _mark_lost(lease, renewed.lost, now)

    def _enforce(self, lease: WatchedLease, now: float) -> None:
        if lease.cause is None and now >= lease.get_deadline(INTERRUPT_AT):
            _mark_lost(lease, "expired", now)
        if now - lease.started > (lease.request.spec.max_hold or math.inf):
            _mark_lost(lease, "overtime", now)
        is_expiring = lease.must_stop and now >= lease.get_deadline(KILL_AT)
        if (is_expiring or now >= lease.kill_at) and not lease.is_kill_announced:
            lease.is_kill_announced, cause = True, lease.cause or "expired"
            lease.holder.announce_kill(f"{lease.describe_loss(cause)}, and did not stop", cause)
        if is_expiring:
            fraction = KILL_AT if lease.holder.runs_one_task else KILL_WORKER_AT
            lease.kill_at = min(lease.kill_at, lease.get_deadline(fraction))
        if now >= lease.kill_at:
            lease.killed = True
            lease.holder.kill(lease.mark)


def _mark_lost(lease: WatchedLease, cause: Cause, now: float) -> None:
    if lease.cause not in (None, *INVOLUNTARY_CAUSES):  # a deliberate cause is final
        return
    lease.cause, lease.lost_at = cause, now
    logger.log(
        logging.INFO if cause == "preempted" else logging.WARNING, "%s.", lease.describe_loss(cause)
    )
    # Redis still renews this lease, so a process that other tasks share need not be killed.
    if cause not in INVOLUNTARY_CAUSES and lease.holder.runs_one_task:
        grace = max(1.0, lease.get_deadline(KILL_AT) - lease.get_deadline(INTERRUPT_AT))
        lease.kill_at = min(lease.kill_at, now + grace)


def _claim_due_interrupt(lease: WatchedLease, now: float) -> bool:
    """Return True if an interrupt of `lease` is due at `now`, and if so record it as sent."""
    if now - lease.lost_at > _RESEND_INTERVAL > now - lease.interrupted_at:
        return False
    lease.interrupted_at = now
    return True
