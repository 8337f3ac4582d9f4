"""What works in plain Celery works with a lock."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery.signals import worker_process_init

from celery_singleton_lock import LockedTask
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import get_result


def start_a_session(app):
    worker_process_init.connect(lambda **_: os.setsid(), weak=False)


def start_a_group(app):
    worker_process_init.connect(lambda **_: os.setpgrp(), weak=False)


@pytest.mark.parametrize("prepare", [start_a_session, start_a_group])
def test_a_pool_process_that_detaches_itself(fleet, prepare):
    fleet.task("job")
    fleet.start(prepare=prepare)
    results = [fleet["job"].delay("k", "job", 0.05) for _ in range(3)]
    assert [get_result(result) for result in results] == ["job"] * 3


def send_a_child(self):
    self.app.tasks["job"].delay("k", "child")


def test_a_task_id_that_is_a_uuid_object(fleet):
    fleet.settings["task_ignore_result"] = True
    fleet.task("job")
    fleet.task("once", lock_unique=True)
    fleet.task("parent", send_a_child, base=None)
    fleet.start()
    fleet["job"].apply_async(("free", "free"), task_id=uuid.uuid4())
    fleet.wait_for_finish("free", timeout=10)
    wait_until(lambda: not fleet.locks.status("free").locked)
    fleet["job"].apply(("free", "applied"), task_id=uuid.uuid4(), throw=True)

    with held_elsewhere(fleet.app, "k"):
        for name in ("job", "once"):
            fleet[name].apply_async(("k", name), task_id=uuid.uuid4())
        fleet["parent"].apply_async(task_id=uuid.uuid4())
        wait_until(lambda: fleet.locks.status("k").waiting == 3)
    for name in ("job", "once", "child"):
        fleet.wait_for_finish(name)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_the_first_locked_task_is_registered_after_the_start(fleet, pool):
    [worker] = fleet.start(pool, worker_pool_restarts=True)
    modules = ["tests.deployments.spawned"]
    [reply] = fleet.app.control.pool_restart(modules, reply=True, limit=1, timeout=20)
    assert "ok" in reply["worker1@fleet"]

    def is_task_registered():
        """A pool process is replaced only when it finishes its current task."""
        probe = fleet.app.send_task("job", ("k", "probe"))
        wait_until(lambda: probe.ready() or worker.status != "running")
        assert worker.status == "running"
        return "NotRegistered" not in repr(probe.result)

    wait_until(is_task_registered)
    with held_elsewhere(fleet.app, "job"):
        results = [fleet.app.send_task("job", ("k", "job", 0.05)) for _ in range(2)]
        wait_until(lambda: fleet.locks.status("job").waiting == 2)
    assert [get_result(result) for result in results] == ["job"] * 2
    assert worker.get_watchdog()


def start_sentry(app):
    import sentry_sdk

    sentry_sdk.init()


def use_threads(self):
    results = []
    thread = threading.Thread(target=results.append, args=["thread"])
    thread.start(), thread.join()
    with ThreadPoolExecutor() as executor:
        return [*results, executor.submit(dict, job="kept").result()]


def test_a_workflows_threads_work_beside_sentrys_wrappers(fleet):
    fleet.task("root", use_threads, lock_scope="workflow")
    fleet.start(prepare=start_sentry)
    assert get_result(fleet["root"].delay()) == ["thread", {"job": "kept"}]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_routes_headers_are_sent(app, ordered):
    app.conf.task_routes = {"job": {"queue": "routed", "headers": {"tenant": "a"}}}

    @app.task(name="job", base=LockedTask, lock_ordered=ordered, shared=False)
    def job():
        pass

    job.apply_async(task_id="order-7")
    with app.connection() as broker:
        assert broker.default_channel.basic_get("routed", no_ack=True).headers["tenant"] == "a"
