"""What a workflow's lock costs its members, and tasks that are in no workflow."""

import statistics
import time
from collections import defaultdict

from harness.process import wait_until

from . import contenders
from .ceiling import ScriptLog
from .contenders import get_task_name
from .scenarios import measure_uncontended, send_task, start_fleet

LOCKED, UNLOCKED = "chord, ours", "chord, no lock"


def measure_chords(members, rounds):
    """Time a chord of `members`, from sending its root to its callback. The locks alternate."""
    with start_fleet(["prefork"] * 2, 4, None) as (fleet, journal):

        def measure(name, size):
            journal.clear()
            start = time.monotonic()
            send_task(fleet, name, "import", size)
            wait_until(lambda: len(journal("ran", "no lock")) > size, timeout=1800)
            ended = max(float(end) for *_, end, _ in journal("ran", "no lock"))
            wait_until(lambda: not fleet.locks.status("import").locked)
            return (ended - start) / size * 1000

        def get_script_time():
            return fleet.redis.client.info("commandstats")["cmdstat_evalsha"]["usec"]

        for name in (LOCKED, UNLOCKED):  # so that every process has made its connections
            measure(name, 50)
        log, durations, scripts = ScriptLog(fleet), defaultdict(list), []
        for _ in range(rounds):
            durations[UNLOCKED].append(measure(UNLOCKED, members))
            before = get_script_time()
            durations[LOCKED].append(measure(LOCKED, members))
            scripts.append((get_script_time() - before) / members)
        time.sleep(2)  # a watchdog deletes the workflow's records
        return {
            "Time per member (ms)": statistics.median(durations[LOCKED]),
            "With no lock (ms)": statistics.median(durations[UNLOCKED]),
            "Redis script time per member (µs)": statistics.median(scripts),
            "Longest script (ms)": log.pop_max_duration_ms(),
        }


def measure_non_members(rounds=300):
    """Measure tasks in a process that has run a workflow. A former member keeps a wrapper."""

    def run_workflow(fleet, journal):
        send_task(fleet, LOCKED, "import", 1, member=get_task_name(contenders.FORMER_MEMBER))
        wait_until(lambda: len(journal("duration", contenders.FORMER_MEMBER)) == 2)

    names = [contenders.FORMER_MEMBER, "ours"]
    yield "locked task, before", measure_uncontended("prefork", ["ours"], rounds=rounds)["ours"]
    after = measure_uncontended("prefork", names, rounds=rounds, warm_up=run_workflow)
    yield from zip(("plain task, after", "locked task, after"), after.values(), strict=True)
