"""Limits, several keys, coalescing, cooldowns, time bounds and revoking."""

import random
import time
from itertools import pairwise
from pathlib import Path

import pytest

from celery_singleton_lock import LockLost, LockSkipped
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.execution_log import count_max_concurrent, now
from harness.process import wait_until

from ..conftest import every_pool, get_result

SLOW_RETRY = {"lock_retry_delay": 500}


def test_a_limit_is_reached_and_never_passed(fleet):
    fleet.task("job", lock_limit=3, **SLOW_RETRY)
    fleet.start("prefork", "threads", slots=4)
    results = [fleet["job"].delay("k", "job", 0.1) for _ in range(40)]

    assert [get_result(result) for result in results] == ["job"] * 40
    assert count_max_concurrent(fleet.execution_log.list_runs()) == 3


def test_a_dead_holder_frees_only_its_own_permit(fleet):
    fleet.task("job", lock_limit=2, **SLOW_RETRY)
    [worker] = fleet.start(slots=4)
    for _ in range(4):
        fleet["job"].delay("k", "job", None)
    victim = fleet.wait_for_start("job", 2).pid
    wait_until(lambda: fleet.locks.status("k").waiting == 2)
    next(process for process in worker.list_process_tree() if process.pid == victim).kill()
    fleet.wait_for_start("job", 3)

    # A waiter can briefly re-enter the wait queue after its own grant.
    status = wait_until(lambda: (found := fleet.locks.status("k")).waiting == 1 and found)
    assert len(status.holders) == 2


def test_the_strictest_limit_wins_and_is_not_starved(fleet):
    fleet.task("reader", lock_limit=3, **SLOW_RETRY)
    fleet.task("writer", lock_limit=1, expected_limit=3, **SLOW_RETRY)
    fleet.start(slots=4)
    fleet["reader"].delay("k", "early", None)
    fleet.wait_for_start("early")
    for n, (task, name) in enumerate([("writer", "writer"), ("reader", "late")], 1):
        fleet[task].delay("k", name, 0.2)
        wait_until(lambda: fleet.locks.status("k").waiting == n)  # noqa: B023
    fleet.open_gate("early")
    fleet.wait_for_finish("late")

    assert [run.name for run in fleet.execution_log.list_runs()] == ["early", "writer", "late"]
    assert count_max_concurrent(fleet.execution_log.list_runs()) == 1


def transfer(self, source, target, amount):
    output_directory = Path(self.app.conf.harness_output_directory)
    balances = [int((output_directory / name).read_text()) for name in (source, target)]
    bodies.work(self, [source, target], "transfer", 0.002)
    (output_directory / source).write_text(str(balances[0] - amount))
    (output_directory / target).write_text(str(balances[1] + amount))


def get_account_keys(source, target):
    return [source, target]


@pytest.mark.parametrize(
    "rule", [["{source}", "{target}"], get_account_keys], ids=["list", "function"]
)
def test_transfers_neither_deadlock_nor_lose_money(fleet, rule):
    fleet.task("transfer", transfer, lock_key=rule, **SLOW_RETRY)
    fleet.start("prefork", "prefork")
    rng, accounts = random.Random(1), {f"account{n}": 1000 for n in range(6)}
    for name, balance in accounts.items():
        (fleet.output_directory / name).write_text(str(balance))
    results = []
    for _ in range(300):
        (source, target), amount = rng.sample(sorted(accounts), 2), rng.randrange(50)
        accounts[source] -= amount
        accounts[target] += amount
        results.append(fleet["transfer"].delay(source, target, amount))

    assert [get_result(result) for result in results] == [None] * 300
    assert {name: int((fleet.output_directory / name).read_text()) for name in accounts} == accounts


def test_several_keys_are_taken_all_or_none(fleet):
    fleet.task("job", lock_key=["a", "b"], **SLOW_RETRY)
    fleet.start()
    with held_elsewhere(fleet.app, "b"):
        result = fleet["job"].delay()
        wait_until(lambda: result.state == "RETRY")
        assert not fleet.locks.status("a").locked
    assert get_result(result) == "job"


def test_a_burst_during_a_run_gives_exactly_one_more_run(fleet):
    fleet.task("job", lock_max_waiting=1, **SLOW_RETRY)
    fleet.task("other", **SLOW_RETRY)
    fleet.start("prefork", "prefork")
    fleet["job"].delay("k", "first", None)
    fleet.wait_for_start("first")
    fleet["other"].delay("k", "other")  # the call is not coalesced into another task's waiter
    updates = [fleet["job"].delay("k", "update") for _ in range(100)]
    wait_until(lambda: sum(update.state == "REVOKED" for update in updates) == 99)
    last_dropped = now()
    fleet.open_gate("first")

    assert sorted(type(get_result(update)).__name__ for update in updates) == [
        "LockSkipped"
    ] * 99 + ["str"]
    [run] = fleet.execution_log.list_runs("update")
    assert run.start > last_dropped


@pytest.mark.parametrize("outcome", ["revoked", "dead"])
def test_a_waiter_that_will_not_run_releases_its_position(fleet, outcome):
    fleet.task("job", lock_max_waiting=1, **SLOW_RETRY)
    faulty_worker = fleet.launch(queues="faulty")
    fleet.start()
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].apply_async(queue="faulty")
        wait_until(lambda: "found its lock busy" in faulty_worker.logs())
        assert isinstance(get_result(fleet["job"].delay()), LockSkipped)
        if outcome == "revoked":
            waiter.revoke()
            wait_until(lambda: fleet.locks.status("k").waiting == 0)  # while the key is still held
        else:
            faulty_worker.teardown()
    wait_until(lambda: fleet.locks.status("k").waiting == 0)

    with held_elsewhere(fleet.app, "k"):
        successor = fleet["job"].delay("k", "successor")
        wait_until(lambda: successor.state != "PENDING")
    assert get_result(successor) == "successor"


def test_two_beats_give_one_run_per_period_and_the_cooldown_takes_no_slot(fleet):
    fleet.task("job", lock_on_busy="drop", lock_min_hold=1.5)
    [worker] = fleet.start(slots=1)
    schedule = {"periodic": {"task": "job", "schedule": 2, "args": ["k", "periodic", 0.01]}}
    for name in ("beat1", "beat2"):
        fleet.start_celery(
            name, "beat", "-s", fleet.output_directory / name, beat_schedule=schedule
        )
    fleet.wait_for_finish("periodic", 4)
    assert get_result(fleet["echo"].delay(1)) == 1

    wait_until(
        lambda: worker.logs().count("is skipped") >= 2
    )  # for the cooldown, or an earlier periodic call
    grants = [run.fence / 1e6 for run in fleet.execution_log.list_runs()]
    assert all(later - earlier > 1.499 for earlier, later in pairwise(grants))


def test_a_waiter_runs_when_the_cooldown_ends(fleet):
    fleet.task("job", lock_min_hold=0.3, **SLOW_RETRY)
    fleet.start()
    for _ in range(4):
        fleet["job"].delay()
    fleet.wait_for_finish("job", 4)

    fencing_tokens = [
        run.fence / 1e6 for run in fleet.execution_log.list_runs()
    ]  # when each was granted
    assert all(later - earlier > 0.299 for earlier, later in pairwise(fencing_tokens))


@every_pool
def test_a_hung_body_is_interrupted(fleet, pool):
    fleet.task("job", lock_max_hold=0.5, lock_on_lost="retry", **SLOW_RETRY)
    fleet.task("unbounded", **SLOW_RETRY)
    fleet.start(pool)
    hung, waiter = fleet["job"].delay("k", "hung", None), fleet["unbounded"].delay("k", "waiter")

    with pytest.raises(LockLost, match="lock_max_hold"):
        hung.get(timeout=30)
    assert get_result(waiter) == "waiter"
    assert [run.ending for run in fleet.execution_log.list_runs("hung")] == ["Interrupted"]


@every_pool
def test_max_hold_kills_only_a_process_that_no_other_task_shares(fleet, pool):
    fleet.task("job", lock_max_hold=0.3, lock_ttl=2, **SLOW_RETRY)
    fleet.task("unbounded", **SLOW_RETRY)
    worker = fleet.launch(pool, queues="holder")
    fleet.start("solo")
    hung = fleet["job"].apply_async(("k", "hung", 5, "stubborn"), queue="holder")
    run = fleet.wait_for_start("hung")
    waiter = fleet["unbounded"].delay("k", "waiter")

    assert "lock_max_hold" in str(get_result(hung))
    assert get_result(waiter) == "waiter"
    assert fleet.execution_log.list_runs() and run.ending == (
        None if pool == "prefork" else "finished"
    )
    assert worker.status == "running"


@every_pool
@pytest.mark.parametrize("on_lost", ["retry", "continue"])
def test_revoking_stops_the_holder_permanently(fleet, pool, on_lost):
    fleet.task("job", lock_on_lost=on_lost, lock_min_hold=500, **SLOW_RETRY)
    fleet.start(pool)
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    waiter = fleet["job"].delay("k", "waiter")

    assert fleet.locks.revoke("k").holders[0].task_id == holder.id
    with pytest.raises(LockLost, match="revoked"):
        holder.get(timeout=30)
    assert get_result(waiter) == "waiter"
    assert len(fleet.execution_log.list_runs("holder")) == 1


def test_a_revoked_key_is_not_free_until_its_holder_has_stopped(fleet):
    fleet.task("job", lock_ttl=4, **SLOW_RETRY)
    fleet.start()
    holder = fleet["job"].delay("k", "holder", None, "stubborn")
    fleet.wait_for_start("holder")
    waiter = fleet["job"].delay("k", "waiter")
    fleet.locks.revoke("k")
    wait_until(lambda: "because it was revoked" in fleet.workers[0].logs())
    # Not even if Redis loses the lock.
    fleet.redis.client.delete("{celery-singleton-lock}:state")

    assert "revoked, and did not stop" in str(get_result(holder))
    assert get_result(waiter) == "waiter"


def test_revoking_clears_a_cooldown(fleet):
    fleet.task("job", lock_min_hold=500, **SLOW_RETRY)
    fleet.start()
    get_result(fleet["job"].delay())
    waiter = fleet["job"].delay()
    wait_until(lambda: waiter.state == "RETRY")
    assert "cooling down" in str(waiter.result)

    fleet.locks.revoke("k")
    assert get_result(waiter) == "job"


def test_status_is_enough_for_a_page(fleet):
    fleet.task("job", **SLOW_RETRY)
    fleet.start()
    sent = time.time()
    holder = fleet["job"].delay("k", "holder", None)
    run = fleet.wait_for_start("holder")
    waiters = [fleet["job"].delay() for _ in range(4)]
    status = wait_until(lambda: (found := fleet["job"].lock_status("k")).waiting == 4 and found)

    [held] = status.holders
    assert (held.task_name, held.task_id, held.worker) == ("job", holder.id, "worker1@fleet")
    assert sent - 0.01 <= held.since.timestamp() <= time.time()
    assert held.fencing_token == run.fence
    assert {waiter.task_id for waiter in status.waiters} == {waiter.id for waiter in waiters}
    assert not fleet["job"].lock_status("other").locked
