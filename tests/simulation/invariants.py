"""The invariants, each with the exemptions that docs/guarantees.md gives it."""

import math
from itertools import combinations

from . import known_faults

_MAX_IDLE_TIME = 0.6  # seconds. A lost notification costs at least 1 s.
_MAX_IDLE_TIME_AFTER_FAULTS = 2.0
_FORWARDING_TIME = 1.2  # a heartbeat of the idle worker, and then one of the full worker


class Violation(AssertionError):
    def __init__(self, invariant, message, *calls):
        super().__init__(f"{invariant}: {message}")
        self.invariant = invariant
        self.call_ids = [call.id for call in calls]


def check_exclusion(active_runs, overrides):
    """No key has more bodies than the strictest of their limits, or its override. No exemption."""
    calls = [run.request.call for run in active_runs]
    for key in calls[-1].limits:
        holders = [call for call in calls if key in call.limits]
        if len(holders) > overrides.get(key, min(call.limits[key] for call in holders)):
            raise Violation("exclusion", f"{', '.join(map(str, holders))} overlap", *holders)


def check_repeated_run(ledger, call):
    """A call runs once."""
    if len(call.runs) > 1 and not _is_repetition_allowed(ledger, call):
        violation = Violation("repeated run", f"{call} runs again", call)
        ledger.report_violation(violation, known_faults.classify_repeated_run(call))


def _is_repetition_allowed(ledger, call):
    previous, current = call.runs[-2:]
    if previous.ending != "returned":
        # No evidence of a start survives if Redis loses the holder and the worker its ack.
        is_forgotten = previous.request.worker.was_killed and any(
            fault.is_data_loss and time > previous.started_at - 0.05
            for time, fault in ledger.faults
        )
        # docs/reference/waiting.md: a second delivery runs if the first has lost its lock.
        has_lost_lock = previous.ending in ("expired", "gone")
        may_rerun = call.task.acks_late or call.options.on_lost == "retry"
        if may_rerun or is_forgotten or has_lost_lock:
            return True
    # Plain Celery repeats these too. The broker requeued the message before it was read, or
    # before it ran without having waited. Or its acknowledgement was lost.
    is_stale = previous.request.arrived_stale or current.request.arrived_stale
    is_overtaken = not (current.has_waited or current.request.message.envelope.is_redelivered)
    is_overtaken = is_overtaken and previous.request.message.envelope.is_redelivered
    has_plain_ack = call.task.acks_late or not previous.has_waited
    return is_stale or is_overtaken or (has_plain_ack and known_faults.is_run_unrecorded(call))


def check_outcomes(ledger):
    """Each call has run, or has a terminal state with a reason that its options allow."""
    for call in ledger.calls.values():
        if not _is_outcome_allowed(ledger, call):
            message = f"{call} ends as {call.state} {call.reason} after {len(call.runs)} runs"
            known_fault = known_faults.classify_outcome(call)
            ledger.report_violation(Violation("outcome", message, call), known_fault)


def _is_outcome_allowed(ledger, call):
    options = call.options
    if call.state == "SUCCESS":
        return True
    if any(run.request.worker.was_killed for run in call.runs) and not call.task.acks_late:
        return True  # LockLost is stored after lock_missing_after, which is beyond the run's end
    match call.state, call.reason:
        case "MERGED", _:
            return ledger.calls[call.merged_into].limits == call.limits
        case ("SKIPPED", _) | ("REVOKED", "busy" | "paused" | "rate_limited"):
            return options.on_busy == "drop" and not call.runs
        case "REVOKED", "cancelled":
            return bool(ledger.cancelled_keys & call.limits.keys())
        case "REVOKED", "expired":
            return call.expires_in < float("inf")
        case "REVOKED", "full":
            return bool(options.max_waiting or call.is_periodic)
        case "REVOKED", "covered":
            return call.is_periodic
        case "REVOKED", "superseded":
            return options.supersedes and bool(_list_newer_calls(ledger, call))
        case "FAILURE", "LockBusy":
            return options.max_retries is not None
        case "FAILURE", "LockLost":
            # Once a key is granted, nothing shows whether a killed worker had started the body.
            was_killed = any(worker.was_killed for worker in call.granted_workers)
            return was_killed or any(run.ending != "returned" for run in call.runs)
    return False


def _list_newer_calls(ledger, call):
    calls = ledger.calls.values()
    return [c for c in calls if c.id > call.id and (c.task, c.limits) == (call.task, call.limits)]


def check_order(ledger):
    """Ordered calls start in the order sent. No superseded call starts after a newer one.

    Exempt: a pair whose earlier call had been sent, and not started, when Redis lost its data.
    """
    loss_times = [time for time, fault in ledger.faults if fault.is_data_loss]
    for earlier, later in combinations([call for call in ledger.calls.values() if call.runs], 2):
        started_at = earlier.runs[0].started_at
        if started_at <= later.runs[0].started_at:
            continue
        if any(earlier.sent_at - 0.05 <= time <= started_at for time in loss_times):
            continue
        shares_mutex = any(
            limit == 1 == later.limits.get(key) for key, limit in earlier.limits.items()
        )
        is_ordered = earlier.options.ordered and later.options.ordered and shares_mutex
        if is_ordered or (
            earlier.options.supersedes and later in _list_newer_calls(ledger, earlier)
        ):
            raise Violation("order", f"{earlier} started after {later}", earlier, later)


def list_waiters(workers):
    messages = [each for worker in workers for each in worker.service.keeper.list_messages()]
    return [each.request for each in messages if each.is_waiting]


def _has_waited(worker, request):
    task = worker.scheduler._tasks.get(request.lock_delivery_id)
    return task and task.has_waited


class IdleKeyMonitor:
    """No key stays idle while it has a waiter, and every worker has an idle slot.

    With `includes_forwarding`, one worker with an idle slot is enough, after a longer timeout.

    Exempt: the `recovery_time` of each fault, and a key that is linked to a busy one by calls
    that need both, since a waiter keeps its position on all its keys. A pause or a used rate
    counts as busy.
    """

    def __init__(self, ledger, lock_server, *, includes_forwarding=False):
        self._includes_forwarding = includes_forwarding
        self._slot_idle_since = {}  # by worker
        self._ledger = ledger
        self._lock_server = lock_server
        self._idle_since = {}  # by key

    def check_keys(self, now, workers, quiet_until):
        ledger = self._ledger
        resumes_at = max([quiet_until, *(time + f.recovery_time for time, f in ledger.faults)])
        idle_workers = [w for w in workers if w.pool.idle_slot_count > 0 and not w.is_stopping]
        self._slot_idle_since = {w: self._slot_idle_since.get(w, now) for w in idle_workers}
        required_count = 1 if self._includes_forwarding else len(workers)
        if now < resumes_at or len(idle_workers) < max(required_count, 1):
            self._idle_since = {}
            return
        timeout = _MAX_IDLE_TIME_AFTER_FAULTS if ledger.faults else _MAX_IDLE_TIME
        waiters = list_waiters(workers)
        if self._includes_forwarding:
            waiters += [each for w in workers for each in w.pool.queue if _has_waited(w, each)]
            timeout += _FORWARDING_TIME
        waiters = [each for each in waiters if each.call.state in ("PENDING", "RETRY")]
        slot_idle_since = min(self._slot_idle_since.values())
        idle_since = {}
        for call in dict.fromkeys(request.call for request in waiters):
            last_busy_at = min(self._get_last_busy_time(call, waiters), now)
            idle_since[call] = max(self._idle_since.get(call, now), last_busy_at, slot_idle_since)
            if now - idle_since[call] > timeout:
                violation = Violation("idle key", f"{call} has had idle keys for {timeout} s", call)
                known_fault = known_faults.classify_idle_key(ledger, self._lock_server, waiters)
                ledger.report_violation(violation, known_fault)
                idle_since[call] = now
        self._idle_since = idle_since

    def _get_last_busy_time(self, call, waiters):
        """Return when the last body on the keys of `call`, or on keys linked to them, ended."""
        keys, key_sets = set(call.limits), [request.call.limits.keys() for request in waiters]
        while linked := [each for each in key_sets if keys & each and not each <= keys]:
            keys.update(*linked)
        calls = [each for each in self._ledger.calls.values() if keys & each.limits.keys()]
        runs = [run for each in calls for run in each.runs]
        times = [run.ended_at for run in runs]
        times += [
            p.ended_at for p in self._ledger.pauses if p.key in keys and p.started_at < math.inf
        ]
        start_times = sorted(run.started_at for run in runs)
        for _, count, period in {rate for each in calls for rate in each.rates}:
            times += [time + period / 1000 for time in start_times[-count:][:1]]
        return max(times, default=0)


def list_nonempty_containers(worker):
    """Return the names of the containers of `worker` that are not empty."""
    scheduler, service = worker.scheduler, worker.service
    containers = {
        "tasks": scheduler._tasks,
        "standbys": scheduler._standbys,
        "reporting": scheduler._storing_retry,
        "demand": scheduler._contended._demand,
        "first_attempts": scheduler._contended._first_attempts,
        "messages": service.keeper.list_messages(),
        "waiters": service.subscriber._waiters,
        "withdrawals": service.subscriber._withdrawals,
        "unsure": service.subscriber._unconfirmed,
        "reports": service.reporter.thread._jobs or service.reporter.thread._busy,
        "reserved": worker.pool.reserved,
    }
    return [f"{worker.name}.{name}" for name, container in containers.items() if container]
