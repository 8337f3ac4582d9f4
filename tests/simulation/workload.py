"""The tasks and the calls that a seed picks. The tasks are real, so their options are validated."""

import math
from dataclasses import dataclass, field
from functools import cache

from celery import Celery, Task

from celery_singleton_lock import LockedTask

TTL = 5.0  # seconds

app = Celery("simulation", set_as_current=False, broker="memory://", backend="cache+memory://")
app.conf.lock_url = "memory://"

_KEY_OPTIONS = {
    "template": {"lock_key": "{key}"},
    "function": {"lock_key": staticmethod(lambda key, other_key: key)},  # resolved in the pool
    "two_keys": {"lock_key": ["{key}", "{other_key}"]},
    "two_limits": {"lock_key": {"{key}": 1, "pool": 2}},
}
_BUSY_OPTIONS = {
    "wait": {},
    "limit": {"lock_limit": 2},
    "poll": {"lock_retry_delay": 0.2},
    "max_retries": {"lock_max_retries": 1, "lock_retry_delay": 0.2},
    "max_waiting": {"lock_max_waiting": 2},
    "drop": {"lock_on_busy": "drop"},
    "skip_result": {"lock_on_busy": "drop", "lock_skip_result": "skipped"},
    "ordered": {"lock_ordered": True},
    "unique": {"lock_unique": True},
    "unique_queued": {"lock_unique": "queued"},
    "supersede": {"lock_on_busy": "supersede"},
    "preempt": {"lock_on_busy": "preempt"},
    "periodic": {},
}
_FLOW_OPTIONS = {
    "plain": {},
    "rate": {"lock_rate": ["2/300ms", "5/s"]},
    "fair": {"lock_fair_by": "{other_key}"},
}
_DELIVERY_OPTIONS = {
    "acks_early": {},
    "acks_late": {"acks_late": True},
    "rerun": {"lock_on_lost": "retry"},
}


@dataclass(eq=False)
class Call:
    id: str
    task: Task
    kwargs: dict
    send_delay: float  # after the previous call
    duration: float  # of its body
    expires_in: float
    rank: int = 0  # its priority, with the highest first on any broker
    # The call's state during the run.
    sent_at: float = math.inf
    cancelled_at: float = math.inf
    waiting_since: float = math.inf
    lacked_slot: bool = False
    delivery_count: int = 0
    merged_into: str | None = None
    state: str = "PENDING"
    reason: str | None = None  # for a drop or a failure
    runs: list = field(default_factory=list)
    granted_workers: list = field(default_factory=list)  # also while a request has no reply

    def __post_init__(self):
        self.options = self.task._lock_policy.options
        self.limits = self.options.key((), self.kwargs)  # by key
        resolved = self.task._lock_policy.resolve_keys((), self.kwargs)
        self.rates, self.group = resolved.rates, resolved.group
        self.rank = 0 if self.options.ordered else self.rank
        self.is_periodic = "periodic" in self.task.name

    def __str__(self):
        return f"{self.id} ({self.task.name} on {' '.join(self.limits)})"


@cache
def get_task(key_form, busy_policy, delivery_mode, flow="plain"):
    options = _KEY_OPTIONS[key_form] | _BUSY_OPTIONS[busy_policy] | _DELIVERY_OPTIONS[delivery_mode]
    if key_form == "two_limits":
        options.pop("lock_limit", None)
    if flow != "fair" or busy_policy not in ("ordered", "drop", "skip_result"):
        options |= _FLOW_OPTIONS[flow]
    name = f"{key_form}.{busy_policy}.{delivery_mode}.{flow}"
    register = app.task(
        base=LockedTask, name=name, lock_ttl=TTL, shared=False, lazy=False, **options
    )
    return register(_run_body)


def _run_body(key, other_key):
    raise NotImplementedError("The pool's model runs the bodies.")


def draw_calls(random, flow_random):
    ranks = flow_random.choice([[0], [0], [0, 0, 1, 2]])
    tasks = [
        get_task(
            random.choice(["template", *_KEY_OPTIONS]),
            random.choice(["wait", "wait", "wait", "ordered", *_BUSY_OPTIONS]),
            random.choice(["acks_early", *_DELIVERY_OPTIONS]),
            flow_random.choice(["plain", "plain", *_FLOW_OPTIONS]),
        )
        for _ in range(random.randint(1, 3))
    ]
    keys = "abc"[: random.randint(1, 3)]
    mean_interval, mean_duration = random.choice([0.005, 0.05, 0.1]), random.choice([0.02, 0.15])
    calls = [
        Call(
            f"call{index:02}",
            random.choice(tasks),
            {"key": random.choice(keys), "other_key": random.choice(keys)},
            random.expovariate(1 / mean_interval),
            random.expovariate(1 / mean_duration),
            random.uniform(0.05, 2) if random.random() < 0.08 else math.inf,
            flow_random.choice(ranks),
        )
        for index in range(random.randint(6, 20))
    ]
    if random.random() < 0.35:  # the others wait behind it through a fault
        random.choice(calls[:4]).duration = random.choice([1, 1, 2.5, 1.2 * TTL])
    return calls
