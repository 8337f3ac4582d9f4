"""`locks show`: why a call is not running."""

import json
import uuid

import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_singleton_lock import Locks
from celery_singleton_lock.cli import locks as command_group

from .test_cancelling import create_request, create_task, enqueue_requests


@pytest.fixture
def run_command(app):
    """Run `celery locks` in this process, on the locks in memory."""

    def run(*arguments, reply="", status=0):
        context = CLIContext(app, no_color=True, workdir=None)
        result = CliRunner().invoke(command_group, arguments, reply, obj=context)
        assert result.exit_code == status, (result.output, result.exception)
        return result.output

    return run


def test_a_call_that_its_other_key_blocks(app, run_command):
    store = Locks(app)._store
    store.acquire(create_request("holder", ("007",)))
    enqueue_requests(store, [create_request("first", ("007",))])
    enqueue_requests(store, [create_request("second", ("shared", "007"), limits=(3, 1))])

    expected = "position 2: key '007' is held by task[holder] on w for"
    assert expected in run_command("show", "shared")
    assert expected in run_command("show", "--id", "second")
    [call] = json.loads(run_command("show", "--id", "second", "--json"))
    assert (call["reason"], call["key"], call["position"]) == ("busy", "007", 2)
    assert json.loads(run_command("show", "shared", "--json"))["calls"][0]["key"] == "007"
    assert run_command("show", "--id", "holder").startswith("Running: task[holder]: it has key")


def test_a_call_behind_a_countdown(app, run_command):
    task = create_task(app, lock_ordered=True)
    delayed, behind = task.apply_async(countdown=7230), task.delay()

    assert "position 1: its countdown ends in 2h00m." in run_command("show", "--id", delayed.id)
    expected = f"position 2: key 'k' is reserved for job[{delayed.id}], whose countdown ends in 2h"
    assert expected in run_command("show", "--id", behind.id)
    assert expected in run_command("show", "k")


def test_a_call_whose_keys_are_free(app, run_command):
    task = create_task(app, lock_unique=True)
    assert "free, and no worker has its message" in run_command("show", "--id", task.delay().id)


def test_a_task_id_that_is_unknown_or_given_as_a_key(app, run_command):
    unknown_id = str(uuid.uuid4())
    Locks(app)._store.acquire(create_request("order/7"))

    assert "no record of task id" in run_command("show", "--id", unknown_id)
    for task_id in (unknown_id, "order/7"):
        assert f"Try: locks show --id {task_id}" in run_command("show", task_id)
    assert "Give one of" in run_command("show", "k", "--id", "order/7", status=2)
