"""What each flow control feature costs. No rate here is low enough to delay a task."""

import itertools
import statistics

from harness.process import wait_until

from . import probes
from .backlogs import enqueue_waiters
from .bursts import measure_burst
from .scenarios import start_fleet
from .throughput import measure_script_microseconds

# Each feature's contender, and the options of its call with a given index.
FEATURES = {
    "none": ("ours", lambda index: {}),
    "priority": ("ours", lambda index: {"priority": 3 * (index % 4)}),
    "lock_fair_by": ("ours, lock_fair_by", lambda index: {"tenant": index % 10}),
    "lock_rate": ("ours, lock_rate", lambda index: {}),
    "Limit, two rates": ("ours, Limit", lambda index: {}),
    "set_limit": ("ours", lambda index: {}),
}


def measure_bursts(task_count=300, seconds=0.005, rounds=3):
    """Yield each feature's median figures for a burst on one key. The features alternate."""
    samples = {feature: [] for feature in FEATURES}
    with start_fleet(["prefork"] * 2, 4, probes.count_messages) as (fleet, journal):
        fleet.locks.set_limit("set_limit", 1)
        for feature in [*FEATURES] * rounds:
            name, get_options = FEATURES[feature]
            keys = [feature.replace(" ", "")] * task_count
            figures = measure_burst(fleet, journal, 8, name, keys, seconds, get_options=get_options)
            samples[feature].append(figures)
    medians = {
        feature: {
            column: statistics.median(row[column] for row in rows)
            for column in ("Total time ÷ body time", "Handover (ms)", "Messages per task")
        }
        for feature, rows in samples.items()
    }
    for feature, figures in medians.items():
        yield (
            feature,
            {
                "Time ÷ time with no feature": figures["Total time ÷ body time"]
                / medians["none"]["Total time ÷ body time"]
            }
            | figures,
        )


def measure_grant_intervals(feature, waiter_count, grant_count=100):
    """Time the first `grant_count` grants of a wait queue of `waiter_count` empty tasks."""
    name, get_options = FEATURES[feature]
    with start_fleet(["prefork"] * 2, 4, None) as (fleet, journal):
        if feature == "set_limit":
            fleet.locks.set_limit("hot", 1)
        with fleet.locks.hold("hot"):
            enqueue_waiters(fleet, name, waiter_count, get_options=get_options)
            script_time = measure_script_microseconds(fleet.redis.client)
        wait_until(lambda: len(journal("ran", name)) >= grant_count, timeout=600)
        script_time = measure_script_microseconds(fleet.redis.client) - script_time
        starts = sorted(float(start) for _, _, start, *_ in journal("ran", name))
    intervals = [later - earlier for earlier, later in itertools.pairwise(starts)]
    return {
        "Time between starts (ms)": statistics.median(intervals) * 1000,
        "Redis script time per task (µs)": script_time / len(starts),
    }
