"""lock_scope="workflow": the key is held until all that descends from the task has ended."""

import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import pytest
from celery import chain, chord, group

from celery_singleton_lock import (
    LockBusy,
    LockedTask,
    LockLost,
    Locks,
    LockSkipped,
    current_lock,
    detached,
)
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.execution_log import count_max_concurrent, now
from harness.process import wait_until

from ..conftest import get_result, is_granted, list_stale_records

WORKFLOW = {"lock_key": "import", "lock_scope": "workflow"}


def step(self, name, seconds=0.1, fail=False):
    assert current_lock().keys == ("import",)
    return bodies.work(self, self.request.id, name, seconds, fail=fail)


def retrying(self, name):
    if not self.request.retries:
        raise self.retry(countdown=0.5)
    return step(self, name)


def sending(self, name):
    self.app.tasks["step"].delay(name)


def start(self, shape, name):
    tasks = self.app.tasks
    one = tasks["step"].si(name)

    def build_steps():
        return [tasks["step"].si(name) for _ in range(3)]

    match shape:
        case "chain":
            chain(build_steps()).delay()
        case "group":
            group(tasks["step"].si(name, None) for _ in range(3)).delay()
        case "chord":
            chord(build_steps(), one).delay()
        case "chord in a chain":
            chain(one, chord(build_steps(), one.clone()), one.clone()).delay()
        case "replace":
            return self.replace(chord(build_steps(), one))
        case "retry":
            tasks["retrying"].delay(name)
        case "countdown":
            one.apply_async(countdown=0.7)
        case "grandchildren":
            tasks["sending"].delay(name)
        case "own retry" if not self.request.retries:
            raise self.retry(countdown=0.3)
        case "own retry":
            one.delay()
        case "failure":
            failing = tasks["step"].si("failing", fail=True)
            group(failing.on_error(one), tasks["step"].si(name, 0.3)).delay()
        case "expiry":
            group(tasks["step"].si("expired").set(countdown=1, expires=0.5), one).delay()
    return name


# The number of `step` runs for each shape.
SHAPES = {
    "chain": 3,
    "group": 3,
    "chord": 4,
    "chord in a chain": 6,
    "replace": 4,
    "retry": 1,
    "countdown": 1,
    "grandchildren": 1,
    "own retry": 1,
    "failure": 2,
    "expiry": 1,
}


def define_tasks(fleet, **options):
    fleet.task("import", start, **WORKFLOW, **options)
    for body in (step, retrying, sending):
        fleet.task(body.__name__, body, base=None)


def run_twice(fleet, shape):
    first, second = f"{shape} 1", f"{shape} 2"
    fleet["import"].delay(shape, first)
    wait_until(lambda: fleet.locks.status("import").locked or fleet.execution_log.list_runs(first))
    fleet["import"].delay(shape, second)
    if shape == "group":
        for name in (first, second):
            fleet.wait_for_start(name, 2)
            fleet.open_gate(name)
    fleet.wait_for_finish(second, SHAPES[shape])
    freed = wait_until(lambda: not fleet.locks.status("import").locked and now())

    runs = fleet.execution_log.list_runs
    assert len(runs(first)) == len(runs(second)) == SHAPES[shape], shape
    assert max(run.end for run in runs(first)) < min(run.start for run in runs(second)), shape
    return freed - max(run.end for run in runs(second))


def test_every_shape_holds_the_key_to_its_end_and_no_longer(fleet):
    define_tasks(fleet)
    fleet.start("prefork", "threads")
    for shape in SHAPES:
        assert run_twice(fleet, shape) < 2, shape
    assert count_max_concurrent(fleet.execution_log.list_runs("group 1")) > 1
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent"])
def test_one_slot_is_enough(fleet, pool):
    define_tasks(fleet)
    fleet.start(pool, slots=1)
    run_twice(fleet, "chord in a chain")


def test_with_a_database_as_the_result_backend(fleet):
    fleet.settings["result_backend"] = f"db+sqlite:///{fleet.output_directory}/results"
    define_tasks(fleet)
    fleet.app.backend.get_state("creates the tables")
    fleet.start()
    for shape in ("chord", "replace"):
        assert run_twice(fleet, shape) < 2


def send(self, task, *args, **options):
    return self.app.tasks[task].apply_async(args, **options).id


def start_with(fleet, task, *args, **options):
    """Start a workflow with one member, and return that member's result."""
    return fleet.app.AsyncResult(get_result(fleet["send"].delay(task, *args, **options)))


def define_sender(fleet, **options):
    define_tasks(fleet)
    fleet.task("send", send, **{**WORKFLOW, **options})


def test_the_rest_of_its_own_chain_is_part_of_it(fleet):
    define_tasks(fleet)
    fleet.start()
    chain(fleet["import"].si("", ""), fleet["step"].si("rest", None)).delay()
    fleet.wait_for_start("rest")
    assert not is_granted(fleet.app, "import")


def test_contenders_wait_are_dropped_or_are_merged_for_the_whole_span(fleet, locks):
    define_sender(fleet, lock_unique=True)
    fleet.task("dropping", start, lock_on_busy="drop", **WORKFLOW)
    fleet.task("job")
    fleet.start()
    root = fleet["send"].delay("step", "member", None)
    member = get_result(root)
    fleet.wait_for_start("member")
    wait_until(lambda: fleet.locks.status("import").member_count == 1)  # the root has ended

    assert fleet["send"].delay("step", "again").id == root.id
    assert isinstance(get_result(fleet["dropping"].delay("group", "dropped")), LockSkipped)
    with pytest.raises(LockBusy), fleet.locks.hold("import"):
        pass
    plain = fleet["job"].delay("import", "plain")
    assert f"1 outstanding:\n  step[{member}]" in locks("show", "import")
    assert fleet.execution_log.list_runs("plain") == []
    fleet.open_gate("member")
    assert get_result(plain) == "plain"


def fan_out(self):
    for _ in range(4):
        self.app.tasks["job"].delay("import", "locked", 0.05)


def test_members_that_lock_the_same_key_are_admitted_one_at_a_time(fleet):
    fleet.task("fan", fan_out, **WORKFLOW)
    fleet.task("job")
    fleet.start(slots=4)
    for _ in range(2):
        fleet["fan"].delay()
    fleet.wait_for_finish("locked", 8)
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def send_next(self, how):
    if how == "detached":
        with detached():
            self.app.tasks["plain"].delay("other", "outside", None)
    elif how == "next":
        self.apply_async(("end",), countdown=500)


@pytest.mark.parametrize("how", ["detached", "next"])
def test_what_is_detached_or_is_the_next_workflow_is_no_member(fleet, how):
    fleet.task("root", send_next, **WORKFLOW)
    fleet.start()
    get_result(fleet["root"].delay(how))
    wait_until(lambda: is_granted(fleet.app, "import"))


@pytest.mark.parametrize("outcome", ["revoked", "dropped", "killed"])
def test_a_member_that_does_not_finish_frees_the_key(fleet, outcome):
    define_sender(fleet)
    fleet.task("drop", lock_on_busy="drop")
    [worker] = fleet.start()
    if outcome == "revoked":
        member = start_with(fleet, "step", "member", countdown=500)
        worker.wait_for_output(f"{member.id}] received")
        member.revoke()
    elif outcome == "dropped":
        with held_elsewhere(fleet.app, "k"):
            assert isinstance(get_result(start_with(fleet, "drop")), LockSkipped)
    else:
        start_with(fleet, "step", "member", None)
        victim = fleet.wait_for_start("member").pid
        next(process for process in worker.list_process_tree() if process.pid == victim).kill()
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_a_missing_member_that_arrives_late_runs_if_no_contender_has_come(fleet):
    define_sender(fleet, lock_missing_after=1, lock_ttl=2)
    [worker] = fleet.start()
    member = start_with(fleet, "step", "member", queue="later")
    deliver_late = fleet.purge("later")
    # But no contender acquires the key.
    wait_until(lambda: not fleet.locks.status("import").locked)
    worker.kill(signal.SIGTERM)
    fleet.start()
    deliver_late()
    assert get_result(member) == "member"
    wait_until(lambda: list_stale_records(fleet.redis.client) == [])


def send_and_linger(self, *args, **options):
    member = send(self, *args, **options)
    bodies.work(self, "root", "root", None)
    return member


def test_a_member_that_a_live_worker_has_keeps_the_key(fleet):
    define_tasks(fleet)
    fleet.task("root", send_and_linger, lock_missing_after=1, **WORKFLOW)
    fleet.launch(queues="slow", slots=1)
    fleet.start()
    fleet["plain"].apply_async(("other", "long", None), queue="slow")
    fleet.wait_for_start("long")
    root = fleet["root"].delay("step", "member", queue="slow")
    # The root holds the key until the store records that a worker has received the member.
    wait_until(lambda: fleet.redis.client.zlexcount("{celery-singleton-lock}:index", "[g", "(h"))
    fleet.open_gate("root")
    member = fleet.app.AsyncResult(get_result(root))
    with pytest.raises(LockBusy), fleet.locks.hold("import", wait=3):
        pass
    fleet.open_gate("long")
    assert get_result(member) == "member"


def test_a_lost_member_yields_the_key_to_a_contender_and_then_does_not_run(fleet):
    define_sender(fleet, lock_missing_after=2)
    fleet.start()
    sent = now()
    lost = start_with(fleet, "step", "lost", queue="nobody")
    deliver_late = fleet.purge("nobody")
    assert get_result(start_with(fleet, "step", "contender")) == "contender"
    assert fleet.wait_for_start("contender").start - sent > 1.99

    deliver_late()
    assert isinstance(get_result(lost), LockLost)
    assert fleet.execution_log.list_runs("lost") == []


def long_chain(self):
    steps = self.app.tasks["step"]
    steps.apply_async(("later",), queue="later")
    return steps.delay("running", None).id


@pytest.mark.parametrize("how", ["revoke", "lock_max_hold"])
def test_stopping_it_stops_its_running_members_and_fails_the_rest(fleet, how):
    define_tasks(fleet)
    fleet.task("root", long_chain, lock_max_hold=2 if how != "revoke" else None, **WORKFLOW)
    [worker] = fleet.start()
    running = fleet.app.AsyncResult(get_result(fleet["root"].delay()))
    run = fleet.wait_for_start("running")
    if how == "revoke":
        fleet.locks.revoke("import")
    with fleet.locks.hold("import", wait=20):
        assert fleet.execution_log.list_runs() and run.ending == "Interrupted"

    assert how in str(get_result(running))
    fleet.redis.client.rename("later", "celery")
    worker.wait_for_output("so it did not run")
    assert fleet.execution_log.list_runs("later") == []


def start_long_chain(fleet):
    """Return the lock server and the worker, once the first member runs."""
    server = fleet.start_lock_redis()
    define_sender(fleet)
    fleet.task("root", long_chain, **WORKFLOW)
    [worker] = fleet.start()
    get_result(fleet["root"].delay())
    fleet.wait_for_start("running")
    return server, worker


@pytest.mark.parametrize("running", [True, False])
def test_after_a_data_loss_only_a_running_member_reclaims_the_key(fleet, running):
    server, worker = start_long_chain(fleet)
    if not running:
        fleet.open_gate("running")
        wait_until(lambda: fleet.locks.status("import").member_count == 1)
    server.client.flushall()
    wait_until(fleet.is_granting)
    time.sleep(0.1)

    assert is_granted(fleet.app, "import") != running
    fleet.open_gate("running")
    fleet.wait_for_finish("running")
    fleet.redis.client.rename("later", "celery")
    assert (
        fleet.wait_for_finish("later") if running else worker.wait_for_output("so it did not run")
    )


@pytest.mark.parametrize("loss_count", [1, 2])
def test_a_second_data_loss_does_not_hide_a_contender_from_a_member(fleet, loss_count):
    server, worker = start_long_chain(fleet)
    fleet.open_gate("running")
    wait_until(lambda: fleet.locks.status("import").member_count == 1)
    for index in range(loss_count):
        assert index == 0 or is_granted(fleet.app, "import")
        server.client.flushall()
        wait_until(fleet.is_granting)

    fleet.redis.client.rename("later", "celery")
    assert (
        fleet.wait_for_finish("later")
        if loss_count == 1
        else worker.wait_for_output("so it did not run")
    )


def test_a_member_runs_on_a_worker_that_has_no_locked_task(fleet):
    fleet.task("step", step, base=None)
    fleet.launch(queues="bare").ready()
    define_sender(fleet)
    fleet.start()
    member = start_with(fleet, "step", "member", None, queue="bare")
    fleet.wait_for_start("member")
    assert not is_granted(fleet.app, "import")
    fleet.open_gate("member")
    assert get_result(member) == "member"
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_a_direct_call_starts_a_workflow_too(fleet):
    define_sender(fleet)
    member = fleet.app.AsyncResult(fleet["send"]("step", "member"))
    with pytest.raises(LockBusy):
        fleet["send"]("step", "contender")
    fleet.start()
    assert get_result(member) == "member"
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_a_workflow_within_another_holds_both_keys(fleet):
    define_sender(fleet, lock_key="outer")
    fleet.task("inner", send, **WORKFLOW)
    fleet.start()
    start_with(fleet, "inner", "plain", "other", "member", None)
    fleet.wait_for_start("member")
    assert [is_granted(fleet.app, key) for key in ("outer", "import")] == [False, False]
    fleet.open_gate("member")
    wait_until(lambda: fleet.locks.list() == [])


SENDERS = ThreadPoolExecutor(1)  # its thread outlives each body


def send_from_a_thread(self, name, how):
    send = partial(self.app.tasks["plain"].delay, name, name, None)
    if how == "executor":
        SENDERS.submit(send).result()
    elif how == "callback":
        with ThreadPoolExecutor() as executor:
            executor.submit(time.sleep, 0.05).add_done_callback(lambda _: send())
    elif how == "greenlet":
        sys.modules["gevent"].spawn(send).get()
    elif how == "detached":
        with detached():
            SENDERS.submit(send).result()
    else:
        thread = threading.Thread(target=send)
        thread.start(), thread.join()


@pytest.mark.parametrize(
    ("pool", "inherits"), [("prefork", "0"), ("threads", "1"), ("gevent", "0")]
)
def test_what_the_threads_of_a_body_send_are_members(fleet, pool, inherits):
    fleet.settings["task_routes"] = {"root": "roots"}
    fleet.task("root", send_from_a_thread, **WORKFLOW)
    fleet.launch(pool, slots=1, queues="roots", env={"PYTHON_THREAD_INHERIT_CONTEXT": inherits})
    fleet.start("threads")
    mechanisms = ["thread", "executor", "executor", "callback", "detached"]
    for number, how in enumerate(mechanisms + ["greenlet"] * (pool == "gevent")):
        name = f"sent{number}"
        get_result(fleet["root"].delay(name, how))
        assert bool(fleet.wait_for_start(name).fence) == (how != "detached")
        fleet.open_gate(name)
        wait_until(lambda: is_granted(fleet.app, "import"))


def start_background_thread(self):
    def job():
        bodies.work(self, "job", "left behind", None)
        self.app.tasks["plain"].delay("other", "unrelated", None)

    SENDERS.submit(job)


def test_what_another_tasks_thread_sends_concurrently_is_no_member(fleet):
    fleet.settings["task_routes"] = {"root": "roots", "earlier": "roots"}
    fleet.task("earlier", start_background_thread, base=None)
    fleet.task("root", **WORKFLOW)
    fleet.launch(slots=1, queues="roots")
    fleet.start("solo")
    get_result(fleet["root"].delay("first"))
    get_result(fleet["earlier"].delay())
    fleet["root"].delay("root", "root", None)
    fleet.wait_for_start("root")
    fleet.open_gate("left behind")
    assert fleet.wait_for_start("unrelated").fence is None


def get_hold_outcome(app, key):
    try:
        with Locks(app).hold(key):
            return "granted"
    except LockBusy:
        return "busy"


def test_a_copy_of_a_workflows_context_takes_the_real_key(app):
    contexts = []

    @app.task(base=LockedTask, lock_key="import", lock_scope="workflow", shared=False)
    def root():
        async def hold_in_awaited_task():
            return get_hold_outcome(app, "import")

        contexts.append(copy_context())
        with ThreadPoolExecutor(1) as pool:
            in_thread = pool.submit(copy_context().run, get_hold_outcome, app, "import").result()
        return get_hold_outcome(app, "import"), asyncio.run(hold_in_awaited_task()), in_thread

    assert root() == ("granted", "granted", "busy")
    with held_elsewhere(app, "import"):
        assert contexts[0].run(get_hold_outcome, app, "import") == "busy"
