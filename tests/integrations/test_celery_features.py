"""Locked tasks with Celery's other features, and with common third-party libraries."""

import os
import signal
from pathlib import Path

import pytest
import sentry_sdk
from celery import chord, group
from celery.exceptions import ChordError
from celery.worker.request import Request
from sentry_sdk.transport import Transport

from celery_singleton_lock import LockedTask, LockSkipped
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_run_names
from .test_no_harm import start_sentry


def send_as_waiter(fleet, name="job", *args, **options):
    with held_elsewhere(fleet.app, "k"):
        result = fleet[name].apply_async(args, **options)
        wait_until(lambda: fleet.locks.status("k").waiting)
    return result


def use_sentry(app):
    class ToFile(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                with (Path(app.conf.harness_output_directory) / "sentry").open("a") as file:
                    print(event["exception"]["values"][-1]["type"], file=file)

    sentry_sdk.init("http://key@127.0.0.1:1/1", transport=ToFile)


def send_through_sentry(self, name, *args):
    return self.app.tasks[name].delay(*args).id


def test_waits_and_skips_are_not_errors_to_sentry(fleet):
    fleet.task("job")
    fleet.task("drop", lock_on_busy="drop")
    fleet.task("send", send_through_sentry, base=None)
    fleet.start(prepare=use_sentry)
    with held_elsewhere(fleet.app, "k"):
        waiting, dropped = (
            fleet.app.AsyncResult(get_result(fleet["send"].delay(name))) for name in ("job", "drop")
        )
        assert isinstance(get_result(dropped), LockSkipped)
        wait_until(lambda: waiting.state == "RETRY")
    assert get_result(waiting) == "job"

    get_result(fleet["job"].delay(fail=True))
    wait_until((fleet.output_directory / "sentry").exists)
    assert wait_until((fleet.output_directory / "sentry").read_text).split() == ["ValueError"]


class RetriesBeforeStarting(LockedTask):
    def before_start(self, task_id, args, kwargs):
        if not self.request.retries:
            raise self.retry(countdown=0)


def test_a_retry_from_before_start(fleet):
    fleet.task("job", base=RetriesBeforeStarting, lock_key="k")
    fleet.start()
    assert get_result(send_as_waiter(fleet)) == "job"


def die_once(self):
    return self.request.retries or os.kill(os.getpid(), signal.SIGKILL)


def test_retry_on_worker_lost(fleet):
    fleet.task("job", die_once, lock_key="k", retry_on_worker_lost=True, default_retry_delay=0)
    fleet.start()
    assert get_result(send_as_waiter(fleet)) == 1


def retry_without_counting(self):
    bodies.work(self)
    if not (mark := Path(self.app.conf.harness_output_directory) / "retried").exists():
        mark.touch()
        self.request.retries -= 1
        retry = self.retry(countdown=0, throw=False)
        bodies.work(self, "other", "linger", None)
        raise retry
    return "retried"


def test_a_retry_that_is_not_counted_still_runs(fleet):
    fleet.task("job", retry_without_counting, lock_retry_delay=0.1)
    [worker] = fleet.start()
    result = fleet["job"].delay()
    worker.wait_for_output(
        "found its lock busy"
    )  # the retry has been denied, and resembles a duplicate of the holder
    fleet.open_gate("linger")
    assert get_result(result) == "retried"


def test_a_redelivered_message_is_not_dropped(fleet):
    fleet.task("job", lock_on_busy="drop")
    result = fleet["job"].delay()
    with fleet.app.connection_for_read() as broker, broker.SimpleQueue("celery") as queue:
        queue.get_nowait().requeue()
    with held_elsewhere(fleet.app, "k"):
        fleet.start()
        wait_until(lambda: result.state != "PENDING")
    assert get_result(result) == "job"


class Loud(Request):
    def on_accepted(self, *args, **kwargs):
        (Path(self.app.conf.harness_output_directory) / "accepted").touch()
        super().on_accepted(*args, **kwargs)


def test_a_request_class_routes_annotations_and_a_rate_limit(fleet):
    fleet.settings["task_routes"] = {"job": {"queue": "routed"}}
    fleet.settings["task_annotations"] = {"job": {"lock_ttl": "7", "rate_limit": "20/s"}}
    fleet.task("job", Request=Loud, lock_retry_delay=500)
    fleet.start(queues="routed", words=["--max-tasks-per-child", "1"])
    result = send_as_waiter(fleet, "job", "k", "job", None)
    fleet.wait_for_start("job")

    assert fleet.locks.status("k").holders[0].lease_left <= 7
    assert (fleet.output_directory / "accepted").exists()
    fleet.open_gate("job")
    assert get_result(result) == "job"


def test_only_a_run_counts_toward_a_rate_limit(fleet):
    fleet.task("job", rate_limit="1/h")
    fleet.start()
    with held_elsewhere(fleet.app, "k"):
        first = fleet["job"].delay("k", "first")  # denied in the pool
        wait_until(lambda: first.state == "RETRY")
        second = fleet["job"].delay("k", "second")  # and in the main process
        wait_until(lambda: second.state == "RETRY")
    assert get_result(first) == "first"
    with fleet.locks.hold("k", wait=10):  # once the second has been notified and deactivated
        assert fleet.execution_log.list_runs("second") == []


@pytest.mark.parametrize("backend", [None, "rpc://"])
def test_without_a_redis_result_backend(fleet, backend):
    fleet.settings["result_backend"] = backend
    fleet.task("job")
    fleet.task("drop", lock_on_busy="drop")
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        dropped = fleet["drop"].delay()
        wait_until(lambda: f"{dropped.id}] is skipped" in worker.logs())
    result = send_as_waiter(fleet)

    fleet.wait_for_finish("job")
    if backend:
        assert (get_result(result), type(get_result(dropped))) == ("job", LockSkipped)


def test_the_reason_for_killing_a_worker_reaches_its_log_file(fleet):
    fleet.task("job", lock_ttl=2)
    link = fleet.start_relay(fleet.redis)
    fleet.launch(
        "solo", words=["--logfile", fleet.output_directory / "%n.txt"], lock_url=link.url
    ).ready()
    fleet["job"].delay("k", "job", None, "stubborn")
    fleet.wait_for_start("job")
    link.stop_forwarding()
    wait_until(
        lambda: "in time, and did not stop" in (fleet.output_directory / "worker1.txt").read_text()
    )


def test_an_app_without_locks_gets_no_watchdog(fleet):
    worker = fleet.launch("solo")
    assert get_result(fleet["echo"].delay(1)) == 1
    assert len(worker.list_process_tree()) == 1
    assert fleet.redis.client.keys("*singleton*") == []


def add_error_callback(app):
    start_sentry(app)  # which wraps each task's __call__

    @app.task(name="on error", base=LockedTask, lock_key="k", shared=False)
    def on_error(request, error, traceback):
        bodies.work(on_error, "k", "errback")

    @app.task(name="clean up", base=LockedTask, lock_key="{key}", shared=False)
    def clean_up(key, name):
        bodies.work(clean_up, key, name)


def test_an_error_callback_that_celery_calls_in_place_waits_for_its_key(fleet):
    fleet.start(prepare=add_error_callback)
    with held_elsewhere(fleet.app, "k"):
        immutable = fleet.app.signature("clean up", ("k", "errback"), immutable=True)
        for n, errback in enumerate([fleet.app.signature("on error"), immutable]):
            fleet["plain"].apply_async((f"key{n}",), {"fail": True}, link_error=errback)
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
    wait_until(lambda: len(fleet.execution_log.list_runs("errback")) == 2)


def test_chunks_are_serialized(fleet):
    fleet.task("job")
    fleet.start()
    items = [("k", str(n), 0.1) for n in range(4)]
    assert get_result(fleet["job"].chunks(items, 2).delay()) == [["0", "1"], ["2", "3"]]


def test_a_map_and_a_call_that_needs_its_slot_both_run(fleet):
    fleet.task("job", lock_ordered=True)
    items = fleet["job"].starmap([("k", "item")] * 20).delay()
    later = fleet["job"].delay("k", "later")
    fleet.start(slots=1)
    assert get_result(items) == ["item"] * 20
    assert get_result(later) == "later"


def test_a_drop_leaves_no_part_of_its_canvas_pending(fleet):
    fleet.task("job", lock_on_busy="drop")
    fleet.start()
    dropped, echo = fleet["job"].si, fleet["echo"].si
    canvases = [
        dropped() | group(echo(1), echo(2) | echo(3)),
        dropped() | chord([echo(1), echo(2)], echo(3)),
        chord([chord([dropped(), echo(1)], echo(2)), echo(3)], echo(4)),
        chord([chord([dropped() | echo(0), echo(1)], echo(2)), echo(3)], echo(4)),
        chord([dropped() | group(echo(1), echo(2)), echo(3)], echo(4)),
        group(dropped(), echo(1)) | echo(2) | group(echo(3), echo(4)),
    ]
    with held_elsewhere(fleet.app, "k"):
        for canvas in canvases:
            with pytest.raises((LockSkipped, ChordError)):
                canvas.delay().get(timeout=30)


def send_a_stamped_member(self):
    member = self.app.tasks["echo"].si(1)
    member.stamp(batch="b1")
    member.apply_async(countdown=500)


def test_a_revoke_by_stamp_frees_positions_claims_and_workflows(fleet):
    fleet.task("ordered", lock_ordered=True)
    fleet.task("unique", lock_unique=True)
    fleet.task("job", lock_retry_delay=500)
    fleet.task("root", send_a_stamped_member, lock_key="import", lock_scope="workflow")
    fleet.start()
    with held_elsewhere(fleet.app, "job"):
        for name in ("ordered", "unique", "job"):
            call = fleet[name].si(name)
            call.stamp(batch="b1")
            call.apply_async(countdown=None if name == "job" else 500)
        get_result(fleet["root"].delay())
        wait_until(lambda: fleet.locks.status("job").waiting)
        assert len(fleet.locks.list()) == 4
        fleet.app.control.revoke_by_stamped_headers({"batch": "b1"})

        wait_until(lambda: [(key.key, key.waiting) for key in fleet.locks.list()] == [("job", 0)])
    assert fleet.execution_log.list_runs() == []


def test_an_error_callback_does_not_block_the_slot_that_an_earlier_call_needs(fleet):
    fleet.task("job", lock_ordered=True)
    fleet.start(slots=1, prepare=add_error_callback)
    errback = fleet.app.signature("on error")
    fleet["job"].apply_async(("k", "first", None), {"fail": True}, link_error=errback)
    fleet.wait_for_start("first")
    later = fleet["job"].delay("k", "later")
    fleet.open_gate("first")

    assert get_result(later) == "later"
    fleet.wait_for_finish("errback")
    assert list_run_names(fleet) == ["first", "later", "errback"]
