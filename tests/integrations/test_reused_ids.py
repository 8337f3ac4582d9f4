"""Calls for which the caller chose one id are still separate calls."""

import pytest

from celery_singleton_lock import LockedTask
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import list_run_names, list_stale_records

QUICK = {"lock_retry_delay": 0.5, "lock_retry_delay_max": 0.5}


def retry_once(self, *args):
    if not self.request.retries:
        raise self.retry(countdown=0)
    bodies.work(self, *args)


@pytest.mark.parametrize("option", ["lock_ordered", "lock_unique", None])
def test_each_runs_although_their_arguments_are_the_same(fleet, option):
    fleet.task("job", **({option: True, "lock_retry_delay": 500} if option else QUICK))
    [worker] = fleet.start()
    for count in range(3):
        fleet["job"].apply_async(("k", "call", None), task_id="sync-7")
        fleet.wait_for_start("call")
        wait_until(lambda count=count: worker.logs().count("found its lock busy") >= count)
    fleet.open_gate("call")

    wait_until(lambda: list_run_names(fleet) == ["call"] * 3)
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def test_each_retry_with_a_reused_id_runs(fleet):
    fleet.task("job", retry_once, lock_key="k", lock_limit=2)
    fleet.start(slots=3)
    for count in (1, 2):
        fleet["job"].apply_async(("k", "call", None), task_id="sync-7")
        wait_until(lambda count=count: len(list_run_names(fleet)) == count)
    fleet.open_gate("call")


def test_a_message_from_send_task_is_distinguished_by_its_arguments(fleet):
    fleet.task("job")
    fleet.start()
    fleet.foreign_app.send_task("job", ("k", "first", None), task_id="sync-7")
    fleet.wait_for_start("first")
    fleet.foreign_app.send_task("job", ("k", "second"), task_id="sync-7")
    wait_until(lambda: fleet.locks.status("k").waiting)
    fleet.open_gate("first")
    fleet.wait_for_finish("second")


def test_an_ordered_canvas_step_is_distinguished_by_its_arguments(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.start()
    echo, job = fleet["echo"].si, fleet["job"].si
    (echo(1) | job("k", "first", None)).apply_async(task_id="sync-7")
    fleet.wait_for_start("first")
    (echo(1) | job("k", "second")).apply_async(task_id="sync-7")
    wait_until(lambda: fleet.locks.status("k").waiting)
    fleet.open_gate("first")
    fleet.wait_for_finish("second")


def test_a_step_that_is_sent_twice_is_one_call(fleet):
    fleet.task("job", lock_ordered=True)
    step = fleet["job"].si("k", "step")
    step.freeze()
    for _ in range(2):
        step.apply_async(parent_id="redelivered")
    assert fleet.locks.status("k").waiting == 1


def test_a_newer_call_preempts_the_running_one(fleet):
    fleet.task("job", lock_on_busy="preempt")
    fleet.start()
    fleet["job"].apply_async(("k", "old", None), task_id="preview-7")
    fleet.wait_for_start("old")
    fleet["job"].apply_async(("k", "new"), task_id="preview-7")
    fleet.wait_for_finish("new")


def test_only_the_newest_runs(fleet):
    fleet.task("job", lock_on_busy="supersede")
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        for n in range(4):
            fleet["job"].apply_async(("k", f"edit{n}"), task_id="draft-7")
        wait_until(lambda: worker.logs().count("is skipped") == 3)
    wait_until(lambda: list_run_names(fleet) and list_stale_records(fleet.redis.client) == [])
    assert list_run_names(fleet) == ["edit3"]


class SendsAgain(LockedTask):
    def on_failure(self, error, task_id, *_):
        self.apply_async(("k", "again"), task_id=task_id, queue="secondary")


def test_the_end_of_a_call_leaves_the_next_with_that_id_its_position(fleet):
    fleet.task("job", base=SendsAgain, lock_key="{key}", lock_ordered=True)
    fleet.start(slots=1)
    fleet["job"].apply_async(("k", "first"), {"fail": True}, task_id="sync-7")
    wait_until(lambda: fleet.redis.client.llen("secondary"))
    fleet["job"].delay("other", "later")
    fleet.wait_for_finish("later")  # by now the worker has reported the first one's end
    fleet.redis.client.rename("secondary", "celery")
    fleet.wait_for_finish("again")


def retry_later(self, name):
    if not self.request.retries:
        raise self.retry(countdown=500 if name == "old" else 0)
    bodies.work(self, "k", name)


def test_the_newest_calls_retry_is_not_taken_for_an_older_ones(fleet):
    fleet.task("job", retry_later, lock_key="k", lock_on_busy="supersede")
    fleet.start()
    old = fleet["job"].apply_async(["old"], task_id="draft-7")
    wait_until(lambda: old.state == "RETRY")
    fleet["job"].apply_async(["new"], task_id="draft-7")
    fleet.wait_for_finish("new")
