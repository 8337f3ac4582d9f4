"""`celery -A app locks`, run as an operator runs it."""

import json
import signal

from celery_singleton_lock import LockLost
from harness.process import wait_until

from ..conftest import get_result, is_granted


def test_list_show_and_revoke(fleet, locks):
    fleet.task("job", lock_retry_delay=500)
    assert locks("list") == "No key is held.\n"
    fleet.start()
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    waiter = fleet["job"].delay()
    wait_until(lambda: waiter.state == "RETRY")

    heading, row = (line.split() for line in locks("list").splitlines())
    assert heading == ["KEY", "TASK", "ID", "WORKER", "AGE", "LEASE", "WAITING"]
    assert [*row[:4], row[6]] == ["k", "job", holder.id, "worker1@fleet", "1"]
    [listed] = json.loads(locks("list", "--json"))
    assert (listed["key"], listed["waiting"], listed["holders"][0]["task_id"]) == (
        "k",
        1,
        holder.id,
    )
    shown = locks("show", "k")
    assert f"held by job[{holder.id}] on worker1@fleet for" in shown
    assert f"1 waiting:\n  job[{waiter.id}] since" in shown

    assert "Aborted" in locks("revoke", "k", answer="n\n", status=1)
    assert not fleet.locks.status("k").holders[0].revoked
    assert "Revoked" in locks("revoke", "k", answer="y\n")
    assert isinstance(get_result(holder), LockLost)
    assert get_result(waiter) == "job"
    assert "nothing to revoke" in locks("revoke", "k", "--yes", status=1)


def fan_out(self, key):
    self.app.tasks["plain"].apply_async((key, "member"), queue="later")


def test_clear_undoes_what_a_purge_left_and_nothing_else(fleet, locks):
    fleet.task("ordered", lock_ordered=True)
    fleet.task("unique", lock_unique=True)
    fleet.task("import", fan_out, lock_key="{key}", lock_scope="workflow")
    fleet.start()
    assert "Nothing waits" in locks("clear")
    purged = [fleet["ordered"].apply_async(("line",), queue="later") for _ in range(120)]
    claimed = fleet["unique"].apply_async(("claimed",), queue="later", countdown=500)
    assert fleet["unique"].apply_async(("claimed",), countdown=600).id == claimed.id
    get_result(fleet["import"].delay("feed"))
    fleet.redis.client.delete("later")

    behind = fleet["ordered"].delay("line", "behind")
    running = fleet["ordered"].delay("busy", "running", None)
    waiting = fleet["ordered"].delay("busy", "waiting")
    not_yet_due = fleet["unique"].apply_async(("due",), countdown=500)
    wait_until(lambda: waiting.state == behind.state == "RETRY")
    wait_until(
        lambda: not_yet_due.id not in [one.task_id for one in fleet.locks._store.find_missing()]
    )
    assert "No worker has any of its members" in locks("show", "feed")
    assert [key.key for key in fleet.locks.list() if key.members_expected_within] == ["feed"]
    [row] = [row.split() for row in locks("list").splitlines() if row.startswith("line")]
    assert row[1:3] + row[-3::2] == ["ordered", purged[0].id, "position", "121"]
    assert "Aborted" in locks("clear", answer="n\n", status=1)
    assert behind.state == "RETRY"

    _, *rows, summary = locks("clear", "--yes").splitlines()
    assert summary == "Cleared 122."
    assert [row.split()[2] for row in rows if row.endswith("position")] == [
        call.id for call in purged
    ]
    assert get_result(behind) == "behind"
    assert isinstance(get_result(claimed), LockLost)
    assert get_result(fleet["unique"].delay("claimed")) == "job"
    assert is_granted(fleet.app, "feed")
    assert fleet["unique"].apply_async(("due",), countdown=600).id == not_yet_due.id
    fleet.open_gate("running")
    assert [get_result(running), get_result(waiting)] == ["running", "waiting"]


def test_clear_spares_a_message_that_has_arrived_since_its_scan(fleet):
    fleet.task("ordered", lock_ordered=True)
    call = fleet["ordered"].delay("k", "late", None)
    [missing] = fleet.locks._store.find_missing()
    fleet.start()
    fleet.wait_for_start("late")
    assert fleet.locks._store.clear([missing]) == 0
    fleet.open_gate("late")
    assert get_result(call) == "late"


def test_calls_that_a_stopped_worker_had_prefetched_count_as_missing(fleet):
    fleet.task("ordered", lock_ordered=True)
    [worker] = fleet.start(slots=1, level="DEBUG")
    fleet["plain"].delay("other", "long", None)
    fleet.wait_for_start("long")
    fleet["ordered"].delay()
    wait_until(lambda: not fleet.locks._store.find_missing())
    worker.kill(signal.SIGTERM)
    # The worker stops consuming, and waits for the long task.
    worker.wait_for_output("Stopping Pool")
    fleet.open_gate("long")
    wait_until(lambda: worker.status == "exited")
    assert fleet.execution_log.list_runs("job") == []
    assert len(fleet.locks._store.find_missing()) == 1


def test_a_dead_workers_lease_is_shown_as_silent(fleet, locks):
    fleet.task("job", lock_ttl=60)
    [worker] = fleet.start()
    fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    wait_until(lambda: fleet.locks.status("k").holders[0].silent_for < 1)
    # Otherwise the watchdog may release the key before it is killed.
    worker.signal_all(signal.SIGSTOP)
    worker.teardown()
    wait_until(lambda: fleet.locks.status("k").holders[0].silent_for > 3)

    assert "(silent)" in locks("list")
    assert "If its process is dead, the key is free in" in locks("show", "k")
