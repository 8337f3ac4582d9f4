"""The actual history of each call, recorded independently of the locks."""

import math
from dataclasses import dataclass

from . import invariants
from .request import Request


@dataclass(eq=False)
class Run:
    request: Request
    started_at: float
    has_waited: bool
    ended_at: float = math.inf
    ending: str | None = None  # "returned", "killed", or the cause of its interrupt


class Ledger:
    def __init__(self, kernel, calls):
        self.calls = {call.id: call for call in calls}
        self.active_runs = []
        self.faults = []  # of (time, fault)
        self.pauses = []
        self.cancelled_keys = set()
        self.overrides = {}  # by key, the limit that an operator has ever set
        self.known_violations = {}  # by the name of the known fault
        self._kernel = kernel

    def report_violation(self, violation, known_fault):
        """Raise `violation`, unless `known_fault` names its cause."""
        if not known_fault:
            raise violation
        self.known_violations.setdefault(known_fault, violation)

    def record_fault(self, fault):
        self.faults.append((self._kernel.now, fault))

    def start_run(self, call, request, *, has_waited):
        run = Run(request, self._kernel.now, has_waited)
        self._kernel.log(request.worker.name, f"STARTS {call.id}")
        call.runs.append(run)
        self.active_runs.append(run)
        invariants.check_exclusion(self.active_runs, self.overrides)
        invariants.check_repeated_run(self, call)
        return run

    def end_run(self, run, ending):
        self._kernel.log(run.request.worker.name, f"ENDS {run.request.id}: {ending}")
        run.ended_at, run.ending = self._kernel.now, ending
        self.active_runs.remove(run)

    def store_state(self, call, state, reason):
        """Store `state`. As in Celery's backends, no later write replaces SUCCESS."""
        if call.state not in ("SUCCESS", "SKIPPED"):
            call.state, call.reason = state, reason
