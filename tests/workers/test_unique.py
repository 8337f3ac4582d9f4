"""lock_unique."""

import logging
import multiprocessing

import pytest
from celery import chain, chord, group
from kombu.exceptions import EncodeError

from celery_singleton_lock import LockDuplicate, LockedTask, LockLost
from harness import app as harness_app
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_stale_records


def count_queued_messages(fleet):
    return fleet.redis.client.llen("celery")


def send_many(settings, tasks):
    task = harness_app.build_app(settings, tasks).tasks["job"]
    return {task.delay().id for _ in range(25)}


def test_a_hundred_sends_from_four_processes_publish_once(fleet):
    fleet.task("job", lock_unique=True)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        ids = set().union(*pool.starmap(send_many, [(fleet.settings, fleet.tasks)] * 4))

    assert (len(ids), count_queued_messages(fleet)) == (1, 1)
    assert fleet["job"].apply_async(kwargs={"key": "k"}, countdown=5).id in ids
    assert fleet["job"].delay("other").id not in ids


@pytest.mark.parametrize("unique", [True, "queued"])
def test_a_send_during_a_run(fleet, unique):
    fleet.task("job", lock_unique=unique)
    fleet.start()
    running = fleet["job"].delay("k", "running", None)
    fleet.wait_for_start("running")
    edit = fleet["job"].delay("k", "edit")
    if unique == "queued":
        wait_until(lambda: edit.state == "RETRY")
    assert fleet["job"].delay("k", "edit").id == edit.id
    assert (edit.id == running.id) == (unique is True)

    fleet.open_gate("running")
    assert get_result(edit) == ("running" if unique is True else "edit")
    assert get_result(fleet["job"].delay("k", "afterwards")) == "afterwards"


def test_beat_sends_nothing_while_its_job_runs(fleet):
    fleet.task("job", lock_unique=True)
    [worker] = fleet.start()
    schedule = {"periodic": {"task": "job", "schedule": 0.05, "args": ["k", "periodic", None]}}
    arguments = "beat", "-l", "INFO", "-s", fleet.output_directory / "schedule"
    beat = fleet.start_celery("beat", *arguments, beat_schedule=schedule)
    fleet.wait_for_start("periodic")
    periodic_call_count = beat.logs().count("Sending due task")
    wait_until(lambda: beat.logs().count("Sending due task") > periodic_call_count + 10)
    assert get_result(fleet["echo"].delay(1)) == 1  # so whatever beat sent has arrived
    assert worker.logs().count("] received") == 2


def retry_once(self, key):
    if not self.request.retries:
        bodies.work(self, key, "first try", None)
        raise self.retry(countdown=0)
    return "retried"


@pytest.mark.parametrize("unique", [True, "queued"])
def test_its_own_retry_is_not_denied(fleet, unique):
    fleet.task("job", retry_once, lock_key="{key}", lock_unique=unique)
    fleet.start()
    result = fleet["job"].delay("k")
    fleet.wait_for_start("first try")
    fleet["job"].delay("k")  # under "queued", this takes the claim
    fleet.open_gate("first try")
    assert get_result(result) == "retried"


def count_down(self, n):
    bodies.work(self, "k", "counting")
    if n:
        self.delay(n - 1)


def test_a_body_may_send_its_own_next_run(fleet):
    fleet.task("job", count_down, lock_unique=True)
    fleet.start()
    fleet["job"].delay(3)
    fleet.wait_for_finish("counting", 4)


def test_a_member_of_a_canvas_is_never_suppressed(fleet):
    fleet.task("job", lock_unique=True)
    fleet.start()
    job, echo = fleet["job"], fleet["echo"]
    job.delay("k", "running", None)
    fleet.wait_for_start("running")
    results = [
        chain(job.si("k", "a"), job.si("k", "b")).delay(),
        group(job.si("k", "c"), job.si("k", "d")).delay(),
        chord([job.si("k", "e")], job.si("k", "f")).delay(),
        echo.apply_async((1,), link=job.si("k", "g")),
        job.apply_async(("k", "h"), task_id="chosen"),
    ]
    fleet.open_gate("running")

    assert [get_result(result) for result in results] == ["b", ["c", "d"], "f", 1, "h"]
    assert all(fleet.wait_for_finish(name) for name in "abcdefgh")


def test_a_failed_publish_leaves_no_claim(fleet):
    fleet.task("job", lock_unique=True)
    with pytest.raises(EncodeError):
        fleet["job"].delay(payload=object())
    assert fleet["job"].delay() and count_queued_messages(fleet) == 1


@pytest.mark.parametrize(
    "outcome", ["revoked", "expired", "dropped", "killed", "purged and revoked"]
)
def test_a_message_that_does_not_finish_frees_its_claim(fleet, outcome):
    fleet.task("job", lock_unique=True, lock_on_busy="drop")
    [worker] = fleet.start()
    job = fleet["job"]
    if outcome == "revoked":
        get_result(fleet["echo"].delay(1))  # a worker is ready before it listens for broadcasts
        first = job.apply_async(queue="secondary")
        assert job.delay().id == first.id
        first.revoke()
        worker.wait_for_output("flagged as revoked")
        fleet.redis.client.rename("secondary", "celery")
        wait_until(lambda: job.lock_status().claims == ())
    elif outcome == "expired":
        first = job.apply_async(queue="nobody", expires=0.5)
        wait_until(
            lambda: job.lock_status().claims == ()
        )  # a call that never expires is not merged
    elif outcome == "dropped":
        with fleet.locks.hold("k"):
            get_result(first := job.delay())
    elif outcome == "killed":
        first = job.delay("k", "victim", None)
        victim = fleet.wait_for_start("victim").pid
        next(process for process in worker.list_process_tree() if process.pid == victim).kill()
    else:
        first = job.apply_async(queue="nobody")
        fleet.redis.client.delete("nobody")
        [claim] = fleet.locks.status("k").claims
        assert (claim.task_id, round(claim.seconds_left, -1)) == (first.id, 600)
        fleet.locks.revoke("k")

    assert (
        get_result(wait_until(lambda: (sent := job.delay()).id != first.id and [sent])[0]) == "job"
    )


def test_with_redis_down_it_still_publishes(fleet):
    fleet.start_lock_redis().teardown()
    fleet.task("job", lock_unique=True)
    assert fleet["job"].delay().id != fleet["job"].delay().id
    assert count_queued_messages(fleet) == 2


class FailsFirst(LockedTask):
    def before_start(self, task_id, args, kwargs):
        if "faulty" in args:
            raise ValueError


def test_a_call_that_fails_before_its_lock_takes_its_claim_with_it(fleet):
    fleet.task("job", base=FailsFirst, lock_key="{key}", lock_unique=True)
    fleet.start()
    assert isinstance(get_result(fleet["job"].delay("k", "faulty")), ValueError)
    assert get_result(fleet["job"].delay()) == "job"
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


@pytest.mark.parametrize(
    ("first", "second", "merges"),
    [
        ({"countdown": 86400}, {}, False),
        ({"countdown": 5}, {"countdown": 50}, True),
        ({"expires": 2}, {}, False),
        ({"expires": 60}, {"expires": 60}, False),
        ({"expires": 60}, {"expires": 30}, True),
        ({"ignore_result": True}, {}, False),
        ({}, {"ignore_result": True}, True),
    ],
)
def test_a_call_is_merged_only_into_one_that_does_all_it_requested(fleet, first, second, merges):
    fleet.task("job", lock_unique=True)
    ids = [fleet["job"].apply_async(**options).id for options in (first, second)]
    assert (ids[0] == ids[1], count_queued_messages(fleet)) == (merges, 2 - merges)


def test_a_call_that_is_revoked_before_it_is_due_claims_nothing(fleet):
    fleet.settings["result_backend"] = None
    fleet.task("job", lock_unique=True)
    [worker] = fleet.start()
    first = fleet["job"].apply_async(countdown=500)
    wait_until(lambda: "received" in worker.logs())
    first.revoke()
    wait_until(lambda: fleet["job"].lock_status().claims == ())
    assert fleet["job"].apply_async(countdown=600).id != first.id


@pytest.mark.parametrize("outcome", ["purged", "killed while it ran"])
def test_a_caller_that_was_merged_into_a_lost_task_is_notified(fleet, outcome):
    fleet.task("job", lock_unique=True, lock_ttl=3, lock_missing_after=2)
    faulty_worker = fleet.launch(queues="faulty")
    fleet.start()
    first = fleet["job"].apply_async(("k", "first", None), queue="secondary")
    if outcome != "purged":
        fleet.redis.client.rename("secondary", "faulty")
        fleet.wait_for_start("first")
        wait_until(lambda: not fleet.redis.client.exists("unacked"))
        faulty_worker.signal_all("SIGSTOP")
        faulty_worker.teardown()
    else:
        fleet.purge("secondary")
    merged = fleet["job"].delay()

    assert merged.id == first.id
    assert isinstance(get_result(merged), LockLost)
    assert get_result(fleet["job"].delay()) == "job"


def test_a_call_that_a_killed_worker_had_fetched_still_runs(fleet):
    fleet.task("job", lock_unique=True, lock_ttl=3)
    [faulty_worker] = fleet.start(slots=1)
    fleet["plain"].delay("other", "long", None)
    fleet.wait_for_start("long")
    first = fleet["job"].delay()
    wait_until(lambda: fleet.redis.client.zlexcount("{celery-singleton-lock}:index", "[m", "(n"))
    faulty_worker.teardown()
    fleet.start()
    assert get_result(first) == "job"


def test_a_duplicate_is_logged_and_shown_and_may_raise(fleet, caplog):
    caplog.set_level(logging.INFO)
    fleet.task("job", lock_unique=True, lock_on_duplicate="raise")
    first = fleet["job"].delay()
    with pytest.raises(LockDuplicate, match="already queued") as raised:
        fleet["job"].delay()

    assert raised.value.task_id == first.id
    assert first.id in caplog.text
    assert [claim.task_id for claim in fleet["job"].lock_status().claims] == [first.id]
