"""The faults that a seed picks. Most seeds have two, which often overlap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .broker import VISIBILITY_TIMEOUT
from .workload import TTL

_DATA_LOSSES = "flush", "stale_snapshot"
_WORKER_FAULTS = (
    *("kill", "kill_slot", "stall", "stall", "freeze", "packet_loss", "partition"),
    *("reconnect", "reconnect", "reconnect", "shutdown"),
)
_DURATIONS = 0.05, 0.4, 1.2, 2.5, 4.0, 1.3 * TTL
_TRIGGER_TIMEOUT = 0.5


@dataclass(frozen=True)
class Fault:
    kind: str
    delay: float  # after the previous fault, or the first call
    duration: float
    worker_index: int
    trigger: Callable | None  # a condition on the worker that it then waits for

    @property
    def is_data_loss(self):
        return self.kind in _DATA_LOSSES

    @property
    def recovery_time(self):
        """Seconds from the fault's start until it may no longer keep a key idle."""
        if self.kind == "kill":
            return VISIBILITY_TIMEOUT + 1
        return self.duration + TTL + 1


def draw_faults(random, worker_count, *, is_redis):
    """The last worker has no fault.

    docs/guarantees.md does not promise exclusion across a loss of data with no worker reachable.
    """
    delay = random.uniform(0, random.choice([0.1, 0.3, 1.2]))
    if is_redis and random.random() < 0.25:  # a stalled worker's waiters run elsewhere, unrecorded
        stall = Fault(random.choice(["stall", "freeze"]), delay, 4.0, 0, _has_waiter)
        return [stall, Fault(random.choice(_DATA_LOSSES), random.uniform(1.5, 4), 0.4, 0, None)]
    faults = []
    for _ in range(random.choice([0, 1, 1, 2, 2, 2, 2, 3])):
        kind, duration = random.choice([*_WORKER_FAULTS, *_DATA_LOSSES]), random.choice(_DURATIONS)
        trigger = random.choice([None, _has_waiter, _has_new_body, _has_new_body])
        faults.append(Fault(kind, delay, duration, random.randrange(worker_count - 1), trigger))
        delay = random.uniform(0, random.choice([0.05, duration, duration + 1]))
    return faults


def _has_waiter(worker):
    return worker.service and any(each.is_waiting for each in worker.service.keeper.list_messages())


def _has_new_body(worker):
    now = worker.kernel.now
    return any(slot.run and slot.run.started_at > now - 0.02 for slot in worker.pool.slots)


def inject_faults(simulation):
    """Inject `simulation.faults` in order. Runs as a simulated thread."""
    kernel, snapshots = simulation.kernel, []
    for fault in simulation.faults:
        kernel.sleep(fault.delay / 2)
        snapshots.append(simulation.lock_server.take_snapshot())
        kernel.sleep(fault.delay / 2)
        worker, deadline = simulation.workers[fault.worker_index], kernel.now + _TRIGGER_TIMEOUT
        while fault.trigger and not fault.trigger(worker) and kernel.now < deadline:
            kernel.sleep(0.01)
        _inject_fault(simulation, fault, worker, kernel.random.choice(snapshots))


def _inject_fault(simulation, fault, worker, snapshot):
    kernel = simulation.kernel
    target = "Redis" if fault.is_data_loss else worker.name
    kernel.log("FAULT", f"{fault.kind} of {target}, duration={fault.duration}")
    simulation.ledger.record_fault(fault)
    match fault.kind:
        case "flush":
            simulation.lock_server.flush()
        case "stale_snapshot":
            simulation.lock_server.restart(snapshot)
        case "kill":
            worker.kill()
            simulation.replace_worker(fault.worker_index)
        case "shutdown":
            worker.shut_down()
            simulation.replace_worker(fault.worker_index)
        case "kill_slot":
            for slot in [slot for slot in worker.pool.slots if slot.run][:1]:
                slot.kill(0)
        case "stall" | "freeze":
            worker.stall(fault.duration, is_whole_worker=fault.kind == "freeze")
        case "packet_loss" | "partition":
            worker.link.loss_rate = 1 if fault.kind == "partition" else 0.3
            kernel.call_later(fault.duration, partial(setattr, worker.link, "loss_rate", 0))
        case "reconnect":
            worker.cut_connection(fault.duration)
