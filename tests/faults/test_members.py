"""Members of a workflow, when Redis is unavailable or a message is delivered twice."""

import json
import signal

import pytest
from celery import Task
from celery.exceptions import TaskRevokedError

from celery_singleton_lock import LockedTask, LockLost, Locks
from celery_singleton_lock.store.messages import Batch, Withdrawal
from harness.execution_log import now
from harness.process import wait_until

from ..conftest import every_pool, get_result, is_granted, list_stale_records


def send(self, *calls):
    tasks = self.app.tasks
    return [tasks[task].apply_async(args, queue="secondary").id for task, *args in calls]


def start_workflow(fleet, *calls):
    """Start a workflow whose members stay in an unconsumed queue until deliver()."""
    ids = get_result(fleet["root"].delay(*calls))
    wait_until(lambda: fleet.locks.status("import").member_count == len(ids))  # the root has ended
    return [fleet.app.AsyncResult(id) for id in ids]


def deliver(fleet, queue="celery"):
    fleet.redis.client.rename("secondary", queue)


@pytest.fixture(autouse=True)
def _root(fleet):
    fleet.task("root", send, lock_key="import", lock_scope="workflow")


@every_pool
def test_members_wait_through_an_outage_without_a_slot(fleet, pool):
    server = fleet.start_redis()
    link = fleet.start_relay(server)
    fleet.settings["lock_url"] = server.url
    fleet.task("job")
    fleet.start(pool, slots=1, lock_url=link.url)
    members = start_workflow(
        fleet, *[(task, f"{task}{n}", task) for n in range(3) for task in ("plain", "job")]
    )
    link.disconnect_all_except([])
    deliver(fleet)

    wait_until(lambda: all(member.state == "RETRY" for member in members))
    assert get_result(fleet["echo"].delay("unrelated")) == "unrelated"
    assert fleet.execution_log.list_runs() == []
    link.resume()
    assert [get_result(member) for member in members] == ["plain", "job"] * 3
    wait_until(lambda: list_stale_records(server.client) == [])
    assert len(fleet.execution_log.list_runs()) == 6


def test_a_member_that_waits_outlives_its_worker(fleet):
    server = fleet.start_redis()
    link = fleet.start_relay(server)
    fleet.settings["lock_url"] = server.url
    [worker] = fleet.start(lock_url=link.url)
    [member] = start_workflow(fleet, ("plain", "k", "member"))
    link.disconnect_all_except([])
    deliver(fleet)
    wait_until(lambda: member.state == "RETRY")
    worker.kill(signal.SIGTERM)

    fleet.start(queues="secondary")
    assert get_result(member) == "member"
    assert len(fleet.execution_log.list_runs()) == 1
    wait_until(lambda: is_granted(fleet.app, "import"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_member_that_is_delivered_twice_runs_once_and_ends(fleet, workers):
    fleet.task("late", base=None, acks_late=True)
    fleet.launch(queues="celery,again" if workers == 1 else "celery", slots=3)
    second = fleet.launch(queues="again") if workers == 2 else fleet.workers[0]
    fleet.ready()
    member, _ = start_workflow(fleet, ("late", "k", "member", None), ("plain", "l", "last", None))
    message = fleet.redis.client.lindex("secondary", -1)
    deliver(fleet)
    fleet.wait_for_start("member"), fleet.wait_for_start("last")
    fleet.redis.client.lpush("again", message)
    second.wait_for_output("found its lock busy")
    fleet.open_gate("member")
    second.wait_for_output("Ignoring its duplicate delivery")

    assert get_result(member) == "member"
    assert not is_granted(fleet.app, "import")
    fleet.open_gate("last")
    wait_until(lambda: is_granted(fleet.app, "import"))
    assert len(fleet.execution_log.list_runs("member")) == 1


def test_a_member_that_is_redelivered_after_it_has_run_leaves_the_workflow(fleet):
    [worker] = fleet.start()
    start_workflow(fleet, ("plain", "k", "member"))
    message = json.loads(fleet.redis.client.lindex("secondary", -1))
    member = json.loads(message["headers"]["singleton_workflows"])["member"]
    # A worker logs this after it loses the connection that carried its acknowledgement.
    has_run = Withdrawal(member, "other", has_run=True, tag=message["properties"]["delivery_tag"])
    fleet.locks._store.enqueue(Batch("", withdrawals=(has_run,)))
    deliver(fleet)

    worker.wait_for_output("Ignoring its duplicate delivery")
    wait_until(lambda: is_granted(fleet.app, "import"))
    assert fleet.execution_log.list_runs() == []


def test_a_member_is_acknowledged_as_it_starts_and_does_not_run_again(fleet):
    [worker] = fleet.start()
    start_workflow(fleet, ("plain", "k", "member", None))
    message = fleet.redis.client.lindex("secondary", -1)
    deliver(fleet)
    fleet.wait_for_start("member")
    wait_until(lambda: not fleet.redis.client.exists("unacked"))
    worker.kill()
    wait_until(lambda: worker.list_process_tree() == [])

    worker = fleet.start()[0]
    again = message.replace('"delivery_info": {', '"delivery_info": {"redelivered": true, ')
    fleet.redis.client.lpush("celery", again)  # as if the acknowledgement had been lost
    worker.wait_for_output(LockLost.__name__)
    assert len(fleet.execution_log.list_runs("member")) == 1


def test_a_killed_workers_acks_late_member_runs_on_another(fleet):
    fleet.task("late", base=None, acks_late=True)
    fleet.settings["lock_ttl"] = 6
    [worker] = fleet.start()
    [member] = start_workflow(fleet, ("late", [], "member", None))  # both runs have one token
    deliver(fleet)
    fleet.wait_for_start("member")
    fleet.start(queues="secondary")
    worker.kill()

    fleet.wait_for_start("member", 2)
    fleet.open_gate("member")
    assert get_result(member) == "member"
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_started_is_stored_for_each_run_and_never_by_a_duplicate(fleet):
    fleet.task("late", base=None, acks_late=True, track_started=True)
    [worker] = fleet.start("threads", queues="celery,again", slots=3)
    [member] = start_workflow(fleet, ("late", "k", "member", None, "sleep", True))
    message = fleet.redis.client.lindex("secondary", -1)
    deliver(fleet)
    fleet.wait_for_start("member")
    outsider = fleet["late"].delay("other", "outsider", None)
    fleet.wait_for_start("outsider")
    assert [member.state, outsider.state] == ["STARTED", "STARTED"]

    fleet.redis.client.lpush("again", message)
    worker.wait_for_output("found its lock busy")
    fleet.open_gate("member")
    worker.wait_for_output("Ignoring its duplicate delivery")
    assert isinstance(get_result(fleet.app.AsyncResult(member.id)), ValueError)


def send_expiring(self, **options):
    return self.app.tasks["late"].apply_async(("k", "member", None), **options).id


def test_celery_revokes_a_member_that_expires_before_it_is_due(fleet):
    fleet.task("late", base=None)
    fleet.task("root", send_expiring, lock_scope="workflow")
    fleet.start()
    member = get_result(fleet["root"].delay(countdown=1.5, expires=1))
    assert type(get_result(fleet.app.AsyncResult(member))) is TaskRevokedError


def test_a_duplicate_that_expires_leaves_the_running_member_alone(fleet):
    fleet.task("late", base=None, acks_late=True)
    fleet.task("root", send_expiring, lock_scope="workflow")
    [worker] = fleet.start(queues="celery,again", slots=3)
    member = fleet.app.AsyncResult(get_result(fleet["root"].delay(queue="secondary", expires=5)))
    expired = now() + 5
    message = fleet.redis.client.lindex("secondary", -1)
    deliver(fleet)
    fleet.wait_for_start("member")
    fleet.redis.client.lpush("again", message)
    worker.wait_for_output("found its lock busy")
    wait_until(lambda: now() > expired + 0.5)

    assert member.state == "PENDING"
    fleet.open_gate("member")
    assert get_result(member) == "member"


class Progress(Task):
    def update_state(self, task_id=None, state=None, meta=None, **options):
        meta = {**meta, "percent": 100 * meta["done"] // meta["total"]}
        super().update_state(task_id, state, meta, **options)


def test_track_started_does_not_call_a_tasks_own_update_state(fleet):
    fleet.task("tracked", base=Progress, track_started=True)
    fleet.start(slots=1)
    before = get_result(fleet["tracked"].delay("k", "before"))
    [member] = start_workflow(fleet, ("tracked", "k", "member"))
    deliver(fleet)
    during = get_result(member)
    after = get_result(fleet["tracked"].delay("k", "after"))

    assert [before, during, after] == ["before", "member", "after"]


def send_with_an_error_callback(self):
    tasks = self.app.tasks
    errback = tasks["plain"].si("e", "errback")
    return (
        tasks["late"].apply_async(("k", "member", None), queue="secondary", link_error=errback).id
    )


def start_inner_workflow(self):
    return self.app.tasks["inner"].delay().id


@pytest.mark.parametrize(("workflows", "base"), [(1, None), (2, None), (1, LockedTask)])
def test_a_duplicate_of_a_member_that_has_succeeded_does_not_fail(fleet, workflows, base):
    fleet.task("late", base=base, acks_late=True)
    fleet.task("inner", send_with_an_error_callback, lock_key="inner", lock_scope="workflow")
    fleet.task("outer", start_inner_workflow, lock_key="outer", lock_scope="workflow")
    [worker] = fleet.start(queues="celery,again", slots=3)
    fleet["inner" if workflows == 1 else "outer"].delay()
    message = wait_until(lambda: fleet.redis.client.lindex("secondary", -1))
    deliver(fleet)
    fleet.wait_for_start("member")
    fleet.redis.client.lpush("again", message)
    worker.wait_for_output("found its lock busy")
    fleet.open_gate("member")
    fleet.wait_for_finish("member")
    wait_until(lambda: any(end in worker.logs() for end in ("Ignoring its duplicate", "LockLost")))

    assert [line for line in worker.logs().splitlines() if "LockLost" in line] == []


def hold_a_key(self):
    with Locks(self.app).hold("any", wait=10):
        pass


def drop_locked_tasks(app):
    del app.tasks["root"]


def test_a_member_is_acknowledged_as_it_starts_in_a_process_with_its_own_watchdog(fleet):
    fleet.task("holds", hold_a_key, base=None)
    fleet.launch("solo")
    fleet.launch("prefork", slots=1, queues="other", prepare=drop_locked_tasks)
    fleet.ready()
    assert get_result(fleet["holds"].apply_async(queue="other")) is None
    start_workflow(fleet, ("plain", "k", "member", None))
    deliver(fleet, "other")
    fleet.wait_for_start("member")

    wait_until(lambda: not fleet.redis.client.exists("unacked"), 15, "the member's acknowledgement")
