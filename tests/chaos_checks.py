"""The chaos run's invariants for order, "newest wins" and workflows, and their exemptions.

The evidence comes from the execution log and the sender. Nothing here queries the lock.
"""

from collections import defaultdict
from typing import NamedTuple

DATA_LOSSES = ("empty_restart", "stale_restart", "flush")
# Longer than the visibility timeout, after which a Redis broker redelivers a message.
CALL_MISSING_AFTER = 45
# Short, because a workflow that is reclaimed after a loss of data keeps its key for this long.
MEMBER_MISSING_AFTER = 10
RATE = 2, 1.0  # starts, and seconds


class Call(NamedTuple):
    id: str
    policy: str
    key: str | list
    before: float  # it was sent between these two times
    after: float
    is_registered: bool  # its sender reached the locks' Redis


class Fault(NamedTuple):
    name: str
    start: float
    end: float


class Pause(NamedTuple):
    key: str
    start: float
    end: float


class Cancellation(NamedTuple):
    key: str
    ids: set  # of the waiters just before it
    time: float


class Grant(NamedTuple):
    key: str
    time: float  # of its fencing token


def has_fault_between(faults, names, start, end):
    return any(f.name in names and f.start <= end and start <= f.end for f in faults)


def find_paused_grants(grants, pauses):
    """Yield each of `grants` that falls within one of `pauses`. No fault is an exemption."""
    for pause in pauses:
        for grant in grants:
            if grant.key == pause.key and pause.start < grant.time < pause.end:
                yield None, (grant, pause)


def find_excess_grants(grants, faults):
    count, period = RATE
    for key in {grant.key for grant in grants if grant.key.startswith("rated")}:
        times = sorted(grant.time for grant in grants if grant.key == key)
        for first, last in zip(times, times[count:], strict=False):
            if last - first < period:
                is_lost = has_fault_between(faults, DATA_LOSSES, first, last)
                yield (
                    "its count was lost with Redis's data" if is_lost else None,
                    (key, first, last),
                )


def find_wrong_cancellations(calls, runs, cancellations, faults):
    """Yield each cancelled call that started, and each call that was dropped without one."""
    by_id = _group_runs_by_id(runs)
    for call in (call for call in calls if call.policy == "cancelled"):
        later = [each for each in cancellations if each.key == call.key and each.time > call.before]
        if not (later or by_id[call.id]):
            is_fetch_lost = has_fault_between(faults, ["worker_died"], call.before, call.after + 1)
            yield "the broker may have lost it" if is_fetch_lost else None, (call,)
        for cancellation in (each for each in later if call.id in each.ids):
            for run in (run for run in by_id[call.id] if run.start > cancellation.time):
                is_lost = has_fault_between(faults, DATA_LOSSES, cancellation.time, run.start)
                yield "its tombstone was lost with Redis's data" if is_lost else None, (call, run)


def _group_by_key(calls):
    calls_by_key = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.before):
        calls_by_key[call.key].append(call)
    return calls_by_key.values()


def _group_runs_by_id(runs):
    by_id = defaultdict(list)
    for run in runs:
        by_id[run.notes["id"]].append(run)
    return by_id


def _find_inversions(calls, runs):
    """Yield each run that started after a newer call's run.

    An item has both calls, both runs, and whether the older call had already finished once.
    """
    by_id = _group_runs_by_id(runs)
    for sequence in _group_by_key(calls):
        for index, call in enumerate(sequence):
            newer = [(run, other) for other in sequence[index + 1 :] for run in by_id[other.id]]
            has_finished = False
            for run in by_id[call.id]:
                if earlier := [pair for pair in newer if pair[0].start < run.start]:
                    newer_run, newer_call = min(earlier, key=lambda pair: pair[0].start)
                    yield call, run, newer_call, newer_run, has_finished
                has_finished = has_finished or run.ending == "finished"


def find_out_of_order_runs(calls, runs, faults):
    """Yield (exemption, evidence) for lock_ordered. A dead worker alone is no exemption."""
    for call, run, _, newer_run, is_repeat in _find_inversions(calls, runs):
        exemption = None
        if is_repeat:  # the second run needs a cause of its own, and lock_on_lost="retry" allows it
            exemption = "a finished call was redelivered"
        elif has_fault_between(faults, DATA_LOSSES, call.before, newer_run.start):
            exemption = "its queue position was lost with Redis's data"
        elif newer_run.start - call.before >= CALL_MISSING_AFTER and has_fault_between(
            faults, ["worker_died"], call.before, newer_run.start
        ):
            exemption = "its message was missing"
        yield exemption, (call, run, newer_run)


def find_stale_runs(calls, runs, faults):
    """Yield each run of an older call after a newer one, retries and redeliveries included."""
    for call, run, newer_call, newer_run, _ in _find_inversions(calls, runs):
        exemption = None
        if not (call.is_registered and newer_call.is_registered):
            exemption = "one was sent while Redis was unavailable"
        elif has_fault_between(faults, DATA_LOSSES, call.before, run.start):
            exemption = "the newer call was lost with Redis's data"
        yield exemption, (call, run, newer_run)


def find_unrun_newest_calls(calls, runs, never_delivered):
    """Yield each newest call that never finished. Messages carry tickets through a data loss."""
    by_id = _group_runs_by_id(runs)
    for *older, last in _group_by_key(calls):
        if any(run.ending == "finished" for run in by_id[last.id]):
            continue
        exemption = None
        if last.id in never_delivered:
            exemption = "the broker lost it"
        elif not all(call.is_registered for call in older):  # such a call counts from its arrival
            exemption = "an older one was sent while Redis was unavailable"
        yield exemption, (last, *by_id[last.id])


def find_interleavings(runs):
    """Yield interleaved workflows, with no exemption. A plain task is a workflow of one run."""
    by_key = defaultdict(list)
    for run in runs:
        by_key[run.keys[0]].append(run)
    for sequence in by_key.values():
        if not any("workflow" in run.notes for run in sequence):
            continue
        ended_workflows, current, previous = set(), None, []
        for run in sequence:
            workflow = run.notes.get("workflow", run.start)
            if workflow != current:
                if workflow in ended_workflows or any(
                    (other.end or 0) > run.start for other in previous
                ):
                    yield None, (*previous, run)
                ended_workflows.add(current)
                current, previous = workflow, []
            previous.append(run)
