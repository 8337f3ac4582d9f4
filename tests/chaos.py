"""`make chaos`: a seeded soak that injects one fault after another into a fleet under load.

Tasks are acknowledged late, so each has to end in a run or, where its policy allows, in a drop.
It may run again only for a cause. The broker gets no fault. A Redis broker itself loses the message
that a worker is fetching when it is killed, so those are counted apart.

chaos_checks.py says which faults may break order, "newest wins" and workflows.
"""

import argparse
import itertools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from celery.signals import before_task_publish, task_received
from celery.utils.time import maybe_iso8601

from celery_singleton_lock import LockError, LockLost, LockUnavailable, current_lock
from celery_singleton_lock.signals import lock_lost
from celery_singleton_lock.task.header import read_header
from harness.bodies import work
from harness.execution_log import ExecutionLog, now
from harness.fleet import Fleet
from harness.process import is_alive, wait_until
from harness.relay import get_script_sha
from harness.servers import RabbitMQ

from . import chaos_checks as checks

LEASE = 3
VISIBILITY_TIMEOUT = 30  # short, yet longer than a live worker keeps a prefetched message
POOLS = ["prefork", "prefork", "threads", "gevent"]
DURABLE = {"acks_late": True, "reject_on_worker_lost": True, "lock_on_lost": "retry"}
# Each policy has keys of its own, but for the pairs, which share those of "mutex".
POLICIES = {
    "mutex": {},
    "pair": {"lock_key": ["{key[0]}", "{key[1]}"]},
    "limit": {"lock_limit": 3},
    "blocking": {"lock_wait": 0.2},
    "drop": {"lock_on_busy": "drop", "lock_skip_result": "skipped"},
    "coalesce": {"lock_max_waiting": 1},
    "cooldown": {"lock_min_hold": 0.02},
    "rated": {"lock_rate": checks.RATE},
    "fair": {"lock_key": {"{key}": 1, "all fair": 2}},
    "paused": {"lock_fair_by": "{seconds}"},
    "cancelled": {},
    "bounded": {"lock_max_hold": 120},
    "unique": {"lock_unique": "queued"},
    "ordered": {"lock_ordered": True, "lock_missing_after": checks.CALL_MISSING_AFTER},
    "supersede": {"lock_on_busy": "supersede"},
    "debounce": {"lock_on_busy": "supersede", "lock_max_debounce": 0.5},
    "preempt": {"lock_on_busy": "preempt"},
    "workflow": {
        "lock_key": "{key}",
        "lock_scope": "workflow",
        "lock_missing_after": checks.MEMBER_MISSING_AFTER,
    },
}
NEWEST_WINS = ("supersede", "debounce", "preempt")
MAY_DROP = ("drop", "coalesce", "cancelled", *NEWEST_WINS)
# These change keys during the run, so that many calls are the last on their key, and so that one
# data loss does not exempt a whole wait queue.
SEQUENCED = ("ordered", *NEWEST_WINS, "workflow")
# These faults can make a running body lose its lease.
LEASE_LOSSES = ("silent_link", "frozen_worker", "killed_watchdog", *checks.DATA_LOSSES)


def write_record(app, kind, text):
    with Path(app.conf.harness_output_directory, kind).open("ab", buffering=0) as file:
        file.write(f"{text}\n".encode())


def run_workflow_step(self, key, name, seconds, workflow=None, fan_out=(2, 1)):
    """The root of a workflow sends two members, which send one each."""
    is_root, workflow = not workflow, workflow or os.urandom(8).hex()
    notes = {"id": self.request.id, "workflow": workflow, "exclusive": is_root}
    execution_log = ExecutionLog(self.app.conf.harness_output_directory)
    with execution_log.record_run(
        name, [key], current_lock().fencing_token, 4 * len(POOLS), **notes
    ):
        for number in range(fan_out[0] if fan_out else 0):
            args = key, "member", seconds if is_root and not number else 0.002, workflow
            member = self.app.tasks["member"].apply_async(
                (*args, fan_out[1:]), **get_result_options()
            )
            write_record(self.app, "members", f"{member.id},{workflow}")
        end = now() + (0 if is_root else seconds)
        while now() < end:  # the threads pool interrupts only between blocking calls
            time.sleep(min(seconds, 0.02))


def get_result_options():
    """Return options by which the worker stores the result and the sender does not subscribe."""
    return {"ignore_result": True, "headers": {"ignore_result": False}}


def convert_unix_time(timestamp):
    return timestamp - time.time() + now()


def install_recorders(app):
    """Record in each worker the ids of received tasks, and of tasks that lost their lock."""
    task_received.connect(
        lambda request, **_: write_record(app, "received", request.id), weak=False
    )
    lock_lost.connect(lambda event, **_: write_record(app, "lock-lost", event.task_id), weak=False)


def count_records(fleet, kind):
    (fleet.output_directory / kind).touch()
    return Counter((fleet.output_directory / kind).read_text().split())


class ProcessFaultLog:
    """The intervals in which each process of a worker was frozen or killed, by any cause."""

    def __init__(self):
        self._intervals = defaultdict(list)
        self._watched = set()
        threading.Thread(target=self._poll_for_exits, daemon=True).start()

    def monitor_processes(self, processes):
        self._watched.update(processes)

    def expect_exit(self, processes):
        """Stop monitoring `processes`, because an orderly exit does not justify a second run."""
        self._watched.difference_update(processes)

    def add(self, processes, start, end):
        for process in processes:
            self._intervals[process.pid].append((start, end))

    def has_fault_at_end(self, run):
        """Return True if the process of `run` was frozen or killed within `LEASE` of its end.

        The release can take that long, and the acknowledgement follows it.
        """
        return any(start - LEASE <= run.end <= end for start, end in self._intervals[run.pid])

    def _poll_for_exits(self):
        while True:
            dead = [process for process in self._watched.copy() if not is_alive(process)]
            self.add(dead, now(), now())
            self._watched.difference_update(dead)
            time.sleep(0.1)


class Chaos:
    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.seed = seed
        self.rng = random.Random(seed)
        self.faults = Counter()
        self.history = []
        self.sent = {}
        self.registered_ids = set()
        self.failed_send_count = 0
        self.pauses = []
        self.cancellations = []
        self.has_sent_all = False
        before_task_publish.connect(self.read_ticket)
        self.process_faults = ProcessFaultLog()
        self.killed_workers = 0
        self.recovered_at = now()
        self.server = fleet.start_lock_redis()
        for name, options in POLICIES.items():
            body = run_workflow_step if name == "workflow" else work
            options = {"lock_key": "{key}", **DURABLE, **options}
            fleet.task(name, body, lock_ttl=LEASE, lock_retry_delay_max=5, **options)
        fleet.task(
            "member", run_workflow_step, base=None, acks_late=True, reject_on_worker_lost=True
        )
        self.links = [fleet.start_relay(self.server) for _ in POOLS]
        self.workers = [self.launch(index) for index in range(len(POOLS))]
        fleet.ready()

    def launch(self, index):
        return self.fleet.launch(
            POOLS[index],
            slots=4,
            level="WARNING",
            prepare=install_recorders,
            lock_url=self.links[index].url,
        )

    def replace_worker(self, index):
        self.killed_workers += self.workers[index].popen.returncode != 0
        if self.workers[index].popen.returncode != 0:
            self.history.append(checks.Fault("worker_died", self.recovered_at, now()))
        self.workers[index].teardown()
        self.workers[index] = self.launch(index)
        self.workers[index].ready()

    def read_ticket(self, headers, **_):
        if read_header(headers).sender_ticket:
            self.registered_ids.add(headers["id"])

    def send_one(self, policy, key, seconds):
        before = now()
        priority = len(self.sent) % 2 if policy in ("fair", "paused") else None  # one Redis list
        try:
            task, args = self.fleet[policy], (key, policy, seconds)
            options = {"priority": priority, "countdown": 0.3 if policy == "debounce" else None}
            id = task.apply_async(args, **options, **get_result_options()).id
        except LockUnavailable:
            if policy != "ordered":
                raise
            self.failed_send_count += 1
            return
        call = checks.Call(id, policy, key, before, now(), id in self.registered_ids)
        self.sent.setdefault(id, call)

    def send(self, count, seconds):
        """Send `count` short tasks at a steady rate over `seconds`."""
        rng = random.Random(self.seed + 1)
        for number in range(count):
            policy = rng.choice(sorted(POLICIES))
            key = f"{policy}{rng.randrange(300 if policy == 'unique' else 4)}"
            if policy == "pair":
                key = [f"mutex{n}" for n in rng.sample(range(4), 2)]
            elif policy in SEQUENCED:
                key = f"{policy}{number // 200}:{rng.randrange(2)}"
            if policy == "workflow" and rng.random() < 0.5:  # each is five tasks
                policy = "mutex"
            self.send_one(policy, key, rng.choices([0.002, 0.05], [9, 1])[0])
            time.sleep(rng.expovariate(count / seconds))
        self.has_sent_all = True

    def hold_key_periodically(self):
        while True:
            time.sleep(0.5)
            with (
                suppress(LockError),
                self.fleet.locks.hold("mutex0", wait=2, ttl=LEASE) as lock,
                self.fleet.execution_log.record_run(
                    "view", ["mutex0"], lock.fencing_token, id=None
                ),
            ):
                time.sleep(0.01)

    def inject_fault(self):
        """Inject a random fault while bodies outlast their lease, each with a contender."""
        number = self.faults.total()
        for key in (f"long{number}:{n}" for n in range(3)):
            self.send_one("mutex", key, LEASE * 1.2)
            self.send_one("mutex", key, 0.002)
        for policy in SEQUENCED:
            self.send_one(policy, f"long{number}:{policy}", LEASE * 1.2)
        time.sleep(0.3)
        for policy in SEQUENCED * 2:
            self.send_one(policy, f"long{number}:{policy}", 0.002)
        faults = [name for name in vars(Chaos) if name.startswith("fault_")]
        name, index = self.rng.choice(faults), self.rng.randrange(len(POOLS))
        for worker in self.workers:
            self.process_faults.monitor_processes(worker.list_process_tree())
        self.cancel_backlog(f"cancelled{number % 4}")
        paused_key = f"paused{number % 4}"
        self.fleet.locks.pause_key(paused_key)
        start = now()
        getattr(self, name)(index)
        self.history.append(checks.Fault(name.removeprefix("fault_"), start, now()))
        self.faults[name.removeprefix("fault_")] += 1
        time.sleep(2)
        self.recover_fleet()
        self.pauses.append(checks.Pause(paused_key, start, now()))
        self.fleet.locks.resume_key(paused_key)

    def cancel_backlog(self, key):
        """Cancel some waiters of `key`, so that the next fault meets their drops."""
        locks = self.fleet.locks
        locks.pause_key(key)
        for _ in range(3):
            self.send_one("cancelled", key, 0.002)
        time.sleep(0.2)
        ids = {waiter.task_id for waiter in locks.iter_waiters(key)}
        locks.cancel_waiters(key)
        self.cancellations.append(checks.Cancellation(key, ids, now()))
        locks.resume_key(key)

    def recover_fleet(self):
        for index, worker in enumerate(self.workers):
            if worker.status != "running":
                self.replace_worker(index)
        self.recovered_at = now()
        wait_until(self.fleet.is_granting, timeout=60)

    def fault_silent_link(self, index):
        self.links[index].stop_forwarding()
        time.sleep(self.rng.uniform(0.3, 1.5) * LEASE)
        self.links[index].resume()

    def fault_dropped_connections(self, index):
        self.links[index].drop_connections()

    def fault_lost_replies(self, index):
        for operation in map(get_script_sha, ("acquire", "release")):
            self.links[index].drop_reply(operation, disconnect=self.rng.random() < 0.5)

    def fault_frozen_worker(self, index):
        processes, start = self.workers[index].list_process_tree(), now()
        self.workers[index].signal_all(signal.SIGSTOP)
        time.sleep(self.rng.uniform(0.3, 1.5) * LEASE)
        self.workers[index].signal_all(signal.SIGCONT)
        self.process_faults.add(processes, start, now())

    def fault_killed_worker(self, index):
        self.workers[index].teardown()

    def fault_killed_body(self, _):
        running = [run for run in self.fleet.execution_log.list_runs()[-50:] if run.end is None]
        processes = {p.pid: p for worker in self.workers for p in worker.list_process_tree()}
        if running and running[-1].pid in processes:
            with suppress(psutil.NoSuchProcess):
                processes[running[-1].pid].kill()

    def fault_killed_watchdog(self, index):
        self.workers[index].get_watchdog().kill()

    def fault_warm_shutdown(self, index):
        self.process_faults.expect_exit(self.workers[index].list_process_tree())
        self.workers[index].kill(signal.SIGTERM)
        wait_until(lambda: self.workers[index].status != "running", timeout=120)

    def fault_empty_restart(self, _):
        self.server.teardown()
        (self.server.output_directory / "dump.rdb").unlink(missing_ok=True)
        self.server.restart()

    def fault_stale_restart(self, _):
        self.server.client.save()
        time.sleep(0.5)
        self.server.restart()

    def fault_flush(self, _):
        self.server.client.flushall()

    def fault_script_flush(self, _):
        self.server.client.script_flush()

    def fault_full_memory(self, _):
        self.server.client.config_set("maxmemory", 1)
        time.sleep(LEASE)
        self.server.client.config_set("maxmemory", 0)

    def find_lost_tasks(self):
        """Return the ids that did not finish, were not dropped, and did not fail as members."""
        ran = {run.notes["id"] for run in self.fleet.execution_log.list_finished_runs()}
        state = self.fleet.app.backend.get_state
        return [
            id
            for id, call in self.sent.copy().items()
            if id not in ran
            and not (call.policy in MAY_DROP and state(id) in ("SUCCESS", "REVOKED"))
        ] + [id for id in self.read_members() if id not in ran and state(id) != "FAILURE"]

    def read_members(self):
        return dict(line.split(",") for line in count_records(self.fleet, "members"))

    def find_failed_members(self):
        """Yield each failed member. Only a lost lease, its own or its workflow's, exempts it."""
        execution_log, grant_times = self.fleet.execution_log, {}
        for run in execution_log.list_runs():
            if run.name == "workflow":  # its token is the time of its grant, in microseconds
                grant_times[run.notes["workflow"]] = convert_unix_time(run.fence / 1e6)
        ran = {run.notes["id"] for run in execution_log.list_finished_runs()}
        for id, workflow in self.read_members().items():
            meta = {} if id in ran else self.fleet.app.backend.get_task_meta(id)
            if meta.get("status") != "FAILURE":
                continue
            start, end = (
                grant_times[workflow],
                convert_unix_time(maybe_iso8601(meta["date_done"]).timestamp()),
            )
            during = partial(checks.has_fault_between, self.history, start=start, end=end)
            error, exemption = meta["result"], None
            if not isinstance(error, LockLost):
                pass
            elif "Its workflow has lost" not in str(error):
                exemption = "it lost its own lease" if during(LEASE_LOSSES) else None
            elif during(checks.DATA_LOSSES):
                exemption = "its workflow was lost with Redis's data"
            elif end - start >= checks.MEMBER_MISSING_AFTER and during(["worker_died"]):
                exemption = "its message was missing"
            yield exemption, (id, repr(error), f"from {start:.3f} to {end:.3f}")

    def find_violations(self, never_delivered):
        """Return the violations of each invariant, as (exemption or None, evidence)."""
        runs = self.fleet.execution_log.list_runs()
        ordered = [call for call in self.sent.values() if call.policy == "ordered"]
        newest = [call for call in self.sent.values() if call.policy in NEWEST_WINS]
        unsent = [r for r in runs if r.name == "ordered" and r.notes["id"] not in self.sent]
        grants = [
            checks.Grant(r.keys[0], convert_unix_time(r.fence / 1e6))
            for r in runs
            if r.name in ("rated", "paused")
        ]
        return {
            "starts during a pause": checks.find_paused_grants(grants, self.pauses),
            "calls cancelled wrongly, or run although cancelled": checks.find_wrong_cancellations(
                self.sent.values(), runs, self.cancellations, self.history
            ),
            "starts over a rate": checks.find_excess_grants(grants, self.history),
            "ordered calls out of order": checks.find_out_of_order_runs(
                ordered, runs, self.history
            ),
            "ordered calls that ran though their send failed": [(None, [run]) for run in unsent],
            "older calls that ran after a newer": checks.find_stale_runs(
                newest, runs, self.history
            ),
            "newest calls that did not run": checks.find_unrun_newest_calls(
                newest, runs, never_delivered
            ),
            "workflows interleaved": checks.find_interleavings(runs),
            "members that failed": self.find_failed_members(),
        }

    def find_unexplained_reruns(self):
        """Return the runs of each task that ran again more often than faults explain."""
        by_task, locks_lost = defaultdict(list), count_records(self.fleet, "lock-lost")
        for run in self.fleet.execution_log.list_runs():
            if run.notes["id"]:
                by_task[run.notes["id"]].append(run)

        def has_unexplained_rerun(id, runs):
            stopped = sum(run.ending not in (None, "finished") for run in runs)
            lost_at_the_end = max(locks_lost[id] - stopped, 0)
            return lost_at_the_end < sum(
                earlier.ending == "finished" and not self.process_faults.has_fault_at_end(earlier)
                for earlier, _ in itertools.pairwise(runs)
            )

        return [runs for id, runs in by_task.items() if has_unexplained_rerun(id, runs)]

    def classify_unfinished(self, redis_broker):
        """Return the unfinished ids as three sets: lost, lost in a fetch, and in `redis_broker`."""
        missing = set(self.find_lost_tasks())
        if not redis_broker:
            return missing, set(), set()
        both = redis_broker.client.pipeline().lrange("celery", 0, -1).hvals("unacked")
        queued, unacked = both.execute()
        messages = [*map(json.loads, queued), *(json.loads(entry)[0] for entry in unacked)]
        with_broker = missing & {message["headers"]["id"] for message in messages}
        in_fetch = missing - with_broker - count_records(self.fleet, "received").keys()
        if len(in_fetch) > self.killed_workers:  # each was fetching one at most
            in_fetch = set()
        return missing - with_broker - in_fetch, in_fetch, with_broker


def report_violations(invariant, violations):
    """Print the `violations` of `invariant`. Return True if each has an exemption."""
    violations = list(violations)
    unexempted = [evidence for exemption, evidence in violations if not exemption]
    exemptions = Counter(exemption for exemption, _ in violations if exemption)
    print(
        f"{invariant}: {len(unexempted)}",
        *(f"{n} more as {reason}" for reason, n in exemptions.items()),
        sep="; ",
    )
    for evidence in unexempted[:5]:
        print("", *evidence, "", sep="\n  ")
    return not unexempted


def run_soak_test(fleet, tasks, faults, seed, redis_broker=None):
    chaos = Chaos(fleet, seed)
    sender = threading.Thread(target=chaos.send, args=(tasks, faults * 4), daemon=True)
    sender.start()
    threading.Thread(target=chaos.hold_key_periodically, daemon=True).start()
    for _ in range(faults):
        chaos.inject_fault()
        print(".", end="", flush=True)
    sender.join()
    assert chaos.has_sent_all, "the sender has failed"

    def have_all_ended():
        chaos.recover_fleet()
        time.sleep(1)
        lost, _, with_broker = chaos.classify_unfinished(redis_broker)
        # A duplicate that a dead worker left with the broker could still run a second time.
        has_duplicates = redis_broker and redis_broker.client.exists("celery", "unacked")
        return not (lost or with_broker or has_duplicates)

    with suppress(TimeoutError):
        wait_until(have_all_ended, timeout=180)

    execution_log, doubled = fleet.execution_log, chaos.find_unexplained_reruns()
    lost, in_fetch, with_broker = chaos.classify_unfinished(redis_broker)
    print(f"\nseed {seed}: {len(chaos.sent)} tasks, {faults} faults {dict(chaos.faults)}")
    for label, ids in {"lost:": lost, "never redelivered:": with_broker}.items():
        for id in sorted(ids)[:10]:
            print(label, id, chaos.sent.get(id, "member"), fleet.app.backend.get_task_meta(id))
    for run in execution_log.find_overlaps()[:10]:
        print("overlapped:", run)
    for runs in doubled[:10]:
        print("ran twice:", *runs, sep="\n  ")
    runs, out_of_order_tokens = execution_log.list_runs(), execution_log.find_decreasing_tokens()
    stopped_count = len(runs) - len(execution_log.list_finished_runs())
    print(
        f"runs {len(runs)} ({stopped_count} stopped part-way), "
        f"overlaps {len(execution_log.find_overlaps())}, lost tasks {len(lost)}, "
        f"ran twice without a cause {len(doubled)}, "
        f"fencing tokens out of order {len(out_of_order_tokens)}"
    )
    if redis_broker:
        print(
            f"the broker lost {len(in_fetch)} that no worker received "
            f"({chaos.killed_workers} workers were killed), "
            f"and has {len(with_broker)} that it never redelivered"
        )
    counts = Counter(run.name for run in runs)
    print(
        "runs of",
        ", ".join(
            f"{name} {counts[name]}" for name in (*SEQUENCED, "member", "rated", "fair", "paused")
        ),
        f"({chaos.failed_send_count} ordered sends failed during a Redis outage)",
    )
    results = [report_violations(*item) for item in chaos.find_violations(in_fetch).items()]
    passed = all(results) and not (
        lost or with_broker or doubled or execution_log.find_overlaps() or out_of_order_tokens
    )
    if not passed:
        print(*chaos.history, sep="\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--broker", choices=["rabbitmq", "redis"], default="rabbitmq")
    parser.add_argument("--logs", help="the directory for the workers' logs")
    options = parser.parse_args()
    if options.logs:
        Path(options.logs).mkdir(parents=True, exist_ok=True)
    logging.getLogger("celery_singleton_lock").disabled = True  # outages are expected here
    with (
        tempfile.TemporaryDirectory() as output_directory,
        Fleet(options.logs or output_directory) as fleet,
    ):
        if options.broker == "redis":
            broker = redis_broker = fleet.start_redis()
            transport_options = {"visibility_timeout": VISIBILITY_TIMEOUT}
        else:
            broker, redis_broker = fleet.add_teardown(RabbitMQ(fleet.output_directory)), None
            broker.ready()
            transport_options = {"confirm_publish": True}
        fleet.settings.update(broker_url=broker.url, broker_transport_options=transport_options)
        return run_soak_test(fleet, options.tasks, options.faults, options.seed, redis_broker)


if __name__ == "__main__":
    from tests import chaos  # the workers cannot import `install_recorders` from `__main__`

    sys.exit(not chaos.main())
