"""A denied task waits with its message intact, or is dropped. All tests share one fleet."""

import signal
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from celery_singleton_lock import LockBusy, Locks, LockSkipped
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.nodes import NodeFleet
from harness.process import wait_until

from ..conftest import get_result

FAST_RETRY = {"lock_retry_delay": 0.05, "lock_retry_delay_max": 0.05}


def retry_once(self, key, linger=False):
    bodies.work(self, key, key)
    if not self.request.retries:
        retry = self.retry(countdown=0, throw=False)
        if linger:  # so that this holder blocks the retry
            bodies.work(self, "other", key, None)
        raise retry
    return self.request.retries, self.request.headers


def describe(self, *args, key):
    request = self.request
    names = "id root_id parent_id expires retries headers timelimit shadow reply_to compression"
    return {
        **{name: request.get(name) for name in [*names.split(), "argsrepr", "kwargsrepr"]},
        **{name: request.delivery_info[name] for name in ("priority", "routing_key")},
        "args": repr(args),
    }


def send_related_task(self, key, how):
    if how == "child":
        child = self.delay(key, "end")
        wait_until(lambda: child.state != "PENDING")
        return child.id
    if how == "end":
        return "ran"
    last = self.si(key, "end")
    try:
        return self.replace(last if how == "replace" else last | self.app.tasks["echo"].s())
    finally:
        wait_until(
            lambda: Locks(self.app).status(key).waiting
        )  # this holder has blocked the replacement


def countdown(self, key, n):
    return [n, *self(key, n - 1)] if n else []


def return_value(self, value=None, *, key):
    return value


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with NodeFleet(tmp_path_factory.mktemp("waiting")) as fleet:
        fleet.settings["accept_content"] = ["json", "pickle"]
        keyed = {"lock_key": "{key}"}
        fleet.task("job")
        fleet.task("quick", **FAST_RETRY)
        fleet.task("drop", lock_on_busy="drop", **FAST_RETRY)
        fleet.task("drop_acks_late", lock_on_busy="drop", acks_late=True, **FAST_RETRY)
        fleet.task("tracked", lock_limit=2, track_started=True, **FAST_RETRY)
        fleet.task("auto", autoretry_for=(Exception,), default_retry_delay=0, lock_max_retries=0)
        fleet.task("auto_drop", autoretry_for=(Exception,), lock_on_busy="drop")
        fleet.task("three_tries", lock_max_retries=2, **FAST_RETRY)
        fleet.task("block", lock_wait=20, lock_on_busy="drop")
        fleet.task("block_briefly", lock_wait=0.3, lock_on_busy="drop")
        fleet.task("retry_once", retry_once, max_retries=1, **keyed, **FAST_RETRY)
        fleet.task("retry_or_drop", retry_once, lock_on_busy="drop", **keyed)
        fleet.task("describe", describe, **keyed)
        fleet.task("related", send_related_task, lock_on_busy="drop", **keyed)
        fleet.task("countdown", countdown, lock_on_busy="drop", **keyed)
        fleet.task("pass", return_value, **keyed)
        fleet.task("pass_or_drop", return_value, lock_on_busy="drop", **keyed)
        fleet.task(
            "pass_or_skip", return_value, lock_on_busy="drop", lock_skip_result=None, **keyed
        )
        fleet.task("wait_or_skip", return_value, lock_skip_result="late", **keyed)
        fleet.start("prefork", "prefork", queues="celery,other")
        yield fleet
        assert fleet.execution_log.find_overlaps() == []


@pytest.fixture
def app(celery_setup):
    return celery_setup.app


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def count_log_lines(celery_setup):
    """Return a function that counts the workers' log lines with `text` about `result`."""

    def count(result, text):
        return sum(w.logs().count(f"[{result.id}] {text}") for w in celery_setup.worker_cluster)

    return count


def is_waiting(result):
    return wait_until(lambda: result.state == "RETRY")


def test_meeting_the_lock_ten_times_leaves_the_task_its_own_retry(app, key, count_log_lines):
    with held_elsewhere(app, key):
        result = app.tasks["retry_once"].delay(key)
        wait_until(lambda: count_log_lines(result, "found its lock busy") >= 10)
    assert get_result(result) == [1, None]  # and none of the library's headers reach the body


def test_lock_max_retries_ends_in_lock_busy(app, key, count_log_lines):
    with held_elsewhere(app, key):
        result = app.tasks["three_tries"].delay(key)
        with pytest.raises(LockBusy, match=r"lock_max_retries \(2\) is used up"):
            result.get(timeout=30)
        assert app.tasks["three_tries"].lock_status(key).waiting == 0
    assert (
        count_log_lines(result, "received"),
        count_log_lines(result, "found its lock busy"),
    ) == (1, 3)


@pytest.mark.parametrize(("task", "error"), [("auto", LockBusy), ("auto_drop", LockSkipped)])
def test_autoretry_sends_no_extra_message(app, key, count_log_lines, task, error):
    with held_elsewhere(app, key):
        result = app.tasks[task].delay(key)
        assert isinstance(get_result(result), error)
    assert (count_log_lines(result, "received"), count_log_lines(result, "retry")) == (1, 0)


def test_the_message_survives_a_wait(app, key):
    options = {
        "queue": "other",
        "priority": 6,
        "headers": {"tenant": "acme"},
        "expires": datetime.now(UTC) + timedelta(hours=1),
        "soft_time_limit": 50,
        "shadow": "alias",
        "serializer": "pickle",
        "compression": "zlib",
        "argsrepr": "<redacted>",
        "kwargsrepr": "<hidden>",
    }

    def send():
        return app.tasks["describe"].apply_async(({1, 2}, b"\xff"), {"key": key}, **options)

    direct = get_result(send())
    with held_elsewhere(app, key):
        result = send()
        is_waiting(result)

    assert get_result(result) == {**direct, "id": result.id, "root_id": result.id}
    assert direct["headers"] == {"tenant": "acme"}
    assert (direct["priority"], direct["routing_key"]) == (6, "other")


def test_links_chains_and_chords_survive_a_wait(app, key):
    echo, locked = app.tasks["echo"], app.tasks["pass"]
    callback, errback = echo.s("linked"), echo.si("errback")
    linked, errbacked = callback.freeze(), errback.freeze()
    with held_elsewhere(app, key):
        locked.apply_async((1,), {"key": key}, link=callback)
        app.tasks["job"].apply_async((key,), {"fail": True}, link_error=errback)
        chained = chain(echo.s(2), locked.s(key=key), echo.s("chained")).delay()
        chorded = chord([locked.s(3, key=key), echo.s(4)], locked.s(key=key)).delay()
        wait_until(lambda: locked.lock_status(key=key).waiting == 4)

    assert [get_result(result) for result in (linked, errbacked, chained, chorded)] == [
        [1, "linked"],
        "errback",
        [2, "chained"],
        [3, 4],
    ]


def test_an_ignored_result_stays_ignored(app, key, fleet, count_log_lines):
    with held_elsewhere(app, key):
        result = app.tasks["quick"].apply_async((key, key), ignore_result=True)
        wait_until(lambda: count_log_lines(result, "found its lock busy") >= 20)  # RETRY is overdue
        assert app.AsyncResult(result.id).state == "PENDING"
    fleet.wait_for_finish(key)


def test_a_drop_says_why_and_is_a_revocation(app, key, celery_setup):
    with held_elsewhere(app, key):
        result = app.tasks["drop"].delay(key)
        with pytest.raises(TaskRevokedError, match=f"key '{key}' is held by Locks.hold on"):
            result.get(timeout=30)
    assert (result.state, type(result.result)) == ("REVOKED", LockSkipped)


@pytest.mark.parametrize("shape", ["chain", "group", "chord", "chain in a chord"])
def test_a_drop_ends_its_canvas_promptly(app, key, fleet, shape):
    echo, dropped = app.tasks["echo"], app.tasks["pass_or_drop"].s(key=key)
    after = app.tasks["plain"].si(key, key)
    canvas, error = {
        "chain": (chain(echo.s(1), dropped, echo.s(), after), LockSkipped),
        "group": (group(echo.s(1), dropped), LockSkipped),
        "chord": (chord([echo.s(1), dropped], after), ChordError),
        "chain in a chord": (chord([echo.s(1), chain(dropped, echo.s())], after), ChordError),
    }[shape]
    with held_elsewhere(app, key), pytest.raises((error, LockSkipped), match="is held by"):
        canvas.delay().get(timeout=15)
    assert fleet.execution_log.list_runs(key) == []


def test_skip_result_lets_a_chord_complete(app, key):
    echo = app.tasks["echo"]
    with held_elsewhere(app, key):
        result = chord([echo.s(1), app.tasks["pass_or_skip"].s(2, key=key)], echo.s()).delay()
        assert get_result(result) == [1, None]


def test_a_waiter_that_expires_ends_as_a_drop(app, key):
    echo = app.tasks["echo"]
    with held_elsewhere(app, key):
        dropped = chain(app.tasks["pass"].s(1, key=key).set(expires=2), echo.s()).delay()
        skipped = chain(app.tasks["wait_or_skip"].s(1, key=key).set(expires=2), echo.s()).delay()
        with pytest.raises(LockSkipped, match="expired"):
            dropped.get(timeout=15)
        assert get_result(skipped) == "late"
        wait_until(lambda: app.tasks["pass"].lock_status(key=key).waiting == 0)


def test_its_own_retry_is_not_dropped(app, key, fleet, count_log_lines):
    result = app.tasks["retry_or_drop"].delay(key, linger=True)
    wait_until(lambda: count_log_lines(result, "found its lock busy"))
    fleet.open_gate(key)
    assert get_result(result) == [1, None]


@pytest.mark.parametrize("how", ["child", "replace", "replace with a chain"])
def test_its_child_or_replacement_is_not_dropped(app, key, how):
    value = get_result(app.tasks["related"].delay(key, how))
    assert (get_result(app.AsyncResult(value)) if how == "child" else value) == "ran"


def test_a_body_reenters_its_own_key(app, key):
    assert get_result(app.tasks["countdown"].delay(key, 3)) == [3, 2, 1]


def test_map_is_locked(app, key):
    with held_elsewhere(app, key):
        mapped = app.tasks["job"].map([key]).delay()
        wait_until(lambda: app.tasks["job"].lock_status(key).waiting)
    assert get_result(mapped) == ["job"]
    assert get_result(app.tasks["job"].map([key, key]).delay()) == ["job", "job"]


def send_again(fleet, result, task, key, **kwargs):
    """Publish the message of `result` again, as a parent task does that has run twice."""
    fleet.foreign_app.send_task(task, (key, key, None), kwargs, task_id=result.id, parent_id="p")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("task", ["drop", "tracked"])
def test_a_second_delivery_runs_neither_beside_nor_after_the_first(
    app, key, fleet, count_log_lines, task, fails
):
    first = app.tasks[task].delay(key, key, None, fail=fails)
    fleet.wait_for_start(key)
    state = wait_until(lambda: task == "drop" or first.state == "STARTED") and first.state
    send_again(fleet, first, task, key, fail=fails)
    wait_until(lambda: count_log_lines(first, "found its lock busy"))
    assert first.state == state

    fleet.open_gate(key)
    wait_until(lambda: any(f"{first.id} has run. Ignoring" in w.logs() for w in fleet.workers))
    wait_until(first.ready)  # the key is released before the result is stored
    assert app.AsyncResult(first.id).state == ("FAILURE" if fails else "SUCCESS")
    assert len(fleet.execution_log.list_runs(key)) == 1


@pytest.mark.parametrize("task", ["drop", "drop_acks_late"])
def test_a_second_delivery_of_a_dead_run_runs_only_under_acks_late(
    app, key, fleet, count_log_lines, task
):
    first = app.tasks[task].delay(key, key, None)
    victim = fleet.wait_for_start(key).pid
    send_again(fleet, first, task, key)
    wait_until(lambda: count_log_lines(first, "found its lock busy"))

    [process] = [
        p for worker in fleet.workers for p in worker.list_process_tree() if p.pid == victim
    ]
    process.send_signal(signal.SIGKILL)
    if task == "drop":
        wait_until(lambda: count_log_lines(first, "raised unexpected: LockLost"))
        assert len(fleet.execution_log.list_runs(key)) == 1
    else:
        wait_until(lambda: len(fleet.execution_log.list_runs(key)) == 2)
        fleet.open_gate(key)
        assert fleet.wait_for_finish(key).pid != victim


def test_lock_wait_blocks_and_then_the_policy_applies(app, key, count_log_lines):
    with held_elsewhere(app, key):
        waiter = app.tasks["block"].delay(key, "waiter")
        wait_until(lambda: app.tasks["block"].lock_status(key).waiting == 1)
        assert isinstance(get_result(app.tasks["block_briefly"].delay(key)), LockSkipped)
        wait_until(lambda: app.tasks["block"].lock_status(key).waiting == 1)
    assert get_result(waiter) == "waiter"
    assert count_log_lines(waiter, "received") == 1


def test_a_first_format_header_is_read_whole(app, key, count_log_lines):
    header = '{"format":1,"since":1.5,"refusals":2,"delay":0.01,"reason":"x","ticket":"1000000000000001"}'  # noqa: E501
    with held_elsewhere(app, key):
        result = app.tasks["three_tries"].apply_async((key,), headers={"singleton_lock": header})
        assert isinstance(get_result(result), LockBusy)
    assert count_log_lines(result, "received") == 1


def test_an_unreadable_header_does_not_stop_the_worker(app, key):
    result = app.tasks["job"].apply_async((key,), headers={"singleton_lock": "[not ours"})
    assert get_result(result) == "job"
