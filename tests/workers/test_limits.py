"""Readers and writers, a limit for each key, and calls that need no lock."""

from itertools import pairwise

from celery_singleton_lock import current_lock
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.execution_log import count_max_concurrent
from harness.process import wait_until

from ..conftest import get_result, list_stale_records


def test_readers_share_and_a_writer_is_alone_in_fair_order(fleet):
    fleet.task("report", lock_limit="Shared", expected_limit=50)
    fleet.task("migrate", expected_limit=50)
    fleet.start("threads", "threads", slots=6)
    names = [*["early"] * 4, "first writer", *["late"] * 4, "second writer"]
    with fleet.locks.hold("k"):
        for number, name in enumerate(names, 1):
            task, seconds = ("migrate", 0.3) if "writer" in name else ("report", None)
            fleet[task].delay("k", name, seconds)
            wait_until(lambda: fleet.locks.status("k").waiting == number)  # noqa: B023
    for readers, behind in [("early", 6), ("late", 1)]:
        fleet.wait_for_start(readers, 4)
        wait_until(lambda: fleet.locks.status("k").waiting == behind)  # noqa: B023
        fleet.open_gate(readers)
    fleet.wait_for_finish("second writer")

    runs = fleet.execution_log.list_runs()
    assert [run.name for run in runs] == names
    assert [count_max_concurrent(runs[a:b]) for a, b in [(0, 4), (3, 6), (5, 9), (8, 10)]] == [
        4,
        1,
        4,
        1,
    ]


def call_api(self, user, seconds=None):
    bodies.work(self, f"user:{user}", user, seconds)


def test_three_run_in_all_and_one_for_each_user_beside_one_users_long_wait_queue(fleet):
    fleet.task("api", call_api, lock_key={"api": 3, "api:{user}": 1})
    fleet.start("prefork", "threads", slots=4)
    results = [fleet["api"].delay("heavy") for _ in range(50)]
    wait_until(lambda: fleet.locks.status("api:heavy").waiting == 49)
    results += [fleet["api"].delay(user) for user in "abcd" * 2]
    wait_until(
        lambda: (
            len(fleet.execution_log.list_runs()) == 3 and fleet.locks.status("api").waiting == 55
        )
    )
    for user in ["heavy", *"abcd"]:
        fleet.open_gate(user)

    assert [get_result(result) for result in results] == [None] * 58
    assert count_max_concurrent(fleet.execution_log.list_runs()) == 3
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def get_limits_by_plan(key):
    return {} if key == "free" else {key: {"gold": 3, "basic": "1"}[key]}


def test_a_key_function_gives_the_limit(fleet):
    fleet.task("job", lock_key=get_limits_by_plan, expected_limit=3)
    fleet.start("threads", slots=8)
    results = [fleet["job"].delay(plan, plan, None) for plan in ["gold", "basic"] * 5]
    for plan, limit in [("gold", 3), ("basic", 1)]:
        fleet.wait_for_start(plan, limit)
        wait_until(lambda: fleet.locks.status(plan).waiting == 5 - limit)  # noqa: B023
        fleet.open_gate(plan)
    assert all(map(get_result, results))
    assert [
        count_max_concurrent(fleet.execution_log.list_runs(plan)) for plan in ("gold", "basic")
    ] == [
        3,
        1,
    ]


def unlocked(self, key):
    bodies.work(self, "other", "unlocked", None)
    return current_lock().keys


def test_a_call_with_no_keys_needs_no_redis_and_is_acknowledged_as_it_starts(fleet):
    fleet.start_lock_redis().teardown()
    fleet.task("job", unlocked, lock_key=get_limits_by_plan, lock_ordered=True)
    fleet.launch().ready()
    result = fleet["job"].delay("free")
    fleet.wait_for_start("unlocked")
    wait_until(lambda: not fleet.redis.client.exists("unacked"))
    fleet.open_gate("unlocked")
    assert get_result(result) == []


def test_a_limit_with_a_cooldown_is_a_rate_limit_for_each_key(fleet):
    fleet.task("job", lock_limit=2, lock_min_hold=0.5)
    fleet.start(slots=4)
    with held_elsewhere(fleet.app, ["a", "b"]):
        results = [fleet["job"].delay(key, key) for key in "ab" * 6]
    assert all(map(get_result, results))

    for key in "ab":
        grants = sorted(run.fence / 1e6 for run in fleet.execution_log.list_runs(key))
        assert all(later - earlier > 0.499 for earlier, later in pairwise(grants[::2]))
        assert any(later - earlier < 0.499 for earlier, later in pairwise(grants))  # it is not 1
