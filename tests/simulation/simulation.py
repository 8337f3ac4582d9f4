"""One run: start the workers, send the calls, inject the faults, and check the invariants."""

import itertools
from functools import partial
from random import Random

from . import flow_control, invariants
from .broker import BrokerServer
from .faults import draw_faults, inject_faults
from .kernel import Kernel, Process
from .known_faults import DEAD_ORDERED_CALL, classify_waiters
from .ledger import Ledger
from .lock_server import Link, LockServer
from .patches import patch_product
from .sender import send_calls
from .worker import Worker
from .workload import draw_calls

_CHECK_INTERVAL = 0.1  # seconds
_FIRST_QUIET_PERIOD = 2.3
_TIMEOUT = 90.0


class Simulation:
    def __init__(self, seed, connection):
        """`connection` is a `redis.Connection` to a server whose data may be deleted."""
        random = Random(seed)
        self.seed = seed
        flow_random = Random(f"flow control {seed}")
        self.calls = draw_calls(random, flow_random)
        worker_count = random.choice([2, 2, 3])
        is_redis = random.random() < 0.5
        self.faults = draw_faults(random, worker_count, is_redis=is_redis)
        self.kernel = Kernel(random)
        self.ledger = Ledger(self.kernel, self.calls)
        self.ledger.pauses = flow_control.draw_pauses(flow_random, self.calls)
        self.lock_server = LockServer(self.kernel, connection)
        self.broker = BrokerServer(self.kernel, is_redis=is_redis)
        self.workers = [None] * worker_count
        self._all_workers = []
        self._worker_names = map("worker{}".format, itertools.count())

    def replace_worker(self, index):
        parts = self.kernel, self.lock_server, self.broker, self.ledger
        self.workers[index] = Worker(next(self._worker_names), *parts)
        self._all_workers.append(self.workers[index])

    def run(self):
        """Return the first violation or exception, or None."""
        with patch_product(self.kernel):
            try:
                self._run_workload()
                if not self._is_blocked:
                    invariants.check_outcomes(self.ledger)
                invariants.check_order(self.ledger)
                flow_control.check_pauses(self.ledger)
                flow_control.check_cancellations(self.ledger)
                flow_control.check_rates(self.ledger)
                flow_control.check_overtaking(self.ledger)
            except Exception as error:
                return error
            finally:
                self.kernel.close()
        return None

    @property
    def _is_blocked(self):
        """True if a known fault keeps a key for longer than the run lasts."""
        return DEAD_ORDERED_CALL in self.ledger.known_violations

    def _run_workload(self):
        kernel = self.kernel
        for index in range(len(self.workers)):
            self.replace_worker(index)
        quiet_until = kernel.now + _FIRST_QUIET_PERIOD
        kernel.run_for(kernel.random.choice([1.7, *[_FIRST_QUIET_PERIOD] * 4]))
        store = Link(self.lock_server).create_store()
        kernel.start_thread(
            partial(send_calls, kernel, store, self.broker, self.calls), Process("sender")
        )
        kernel.start_thread(partial(inject_faults, self), Process("faults"))
        operator_store = Link(self.lock_server).create_store()
        kernel.start_thread(
            partial(flow_control.run_operator, kernel, operator_store, self.ledger),
            Process("operator"),
        )
        create_monitor = partial(invariants.IdleKeyMonitor, self.ledger, self.lock_server)
        monitors = create_monitor(), create_monitor(includes_forwarding=True)
        deadline = kernel.now + _TIMEOUT
        workers = []
        while not self._is_blocked and (unfinished := self._list_unfinished_work()):
            if kernel.now > deadline:
                calls = [call for call in self.calls if call.state in ("PENDING", "RETRY")]
                message = f"after {_TIMEOUT} s there are still {', '.join(unfinished)}"
                violation = invariants.Violation("termination", message, *calls[:2])
                known_fault = classify_waiters(self.lock_server, invariants.list_waiters(workers))
                self.ledger.report_violation(violation, None if calls else known_fault)
                return
            kernel.run_for(_CHECK_INTERVAL)
            workers = [worker for worker in self._all_workers if worker.is_alive and worker.service]
            flow_control.record_waiters(kernel.now, workers)
            for monitor in monitors:
                monitor.check_keys(kernel.now, workers, quiet_until)

    def _list_unfinished_work(self):
        if self.calls[-1].sent_at > self.kernel.now:
            return ["unsent calls"]
        names = ["ready messages"] * bool(self.broker.ready)
        names += [f"unacked {each.envelope.call.id}" for each in self.broker.unacked.values()]
        for worker in self._all_workers:
            if worker.is_alive:
                is_in_transition = worker.is_stopping or not worker.service
                names += (
                    [worker.name]
                    if is_in_transition
                    else invariants.list_nonempty_containers(worker)
                )
        return names
