"""Locked error callbacks that Celery calls in place, with (request, exc, traceback)."""

import json
import os
import signal
from pathlib import Path

import pytest
from celery import chord

from celery_singleton_lock import LockedTask
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_run_names


class PaymentError(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code

    def __reduce__(self):
        return type(self), (self.code,)


def fail(self, how, secret=None):
    if how == "timeout":
        bodies.work(self, "unlocked", "timeout", None)
    if how == "lost":
        os.kill(os.getpid(), signal.SIGKILL)
    raise PaymentError(51)


def add_errbacks(app):
    def add_errback(name, **options):
        @app.task(name=name, shared=False, **options)
        def errback(request, exc, traceback, label):
            bodies.work(errback, name, f"{name} {label}")
            arguments = {
                "request": [type(request).__name__, request.id, request.task, request.args],
                "kwargs": request.kwargs,
                "exc": [type(exc).__module__, type(exc).__name__, str(exc)],
                "code": getattr(exc, "code", None),
                "cause": repr(exc.__cause__),
                "traceback": traceback,
            }
            path = Path(app.conf.harness_output_directory) / f"{name} {label}.json"
            path.with_suffix(".tmp").write_text(json.dumps(arguments))
            path.with_suffix(".tmp").rename(path)

    add_errback("control")
    add_errback("locked", base=LockedTask, lock_key="k")
    add_errback(
        "template", base=LockedTask, lock_key="{request.args[0]}:{request.id}:{exc.args[0]}"
    )
    add_errback("function", base=LockedTask, lock_key=lambda request: request.id)


def link_errbacks(signature, label, *names):
    for name in names or ("control", "locked"):
        signature.link_error(signature.app.signature(name, (label,)))
    return signature


def read_arguments(fleet, name):
    path = fleet.output_directory / f"{name}.json"
    wait_until(path.exists)
    return json.loads(path.read_text())


def list_waiting_headers(fleet):
    """Return the headers that Flower and the logs show for the unacknowledged messages."""
    messages = [json.loads(entry)[0] for entry in fleet.redis.client.hvals("unacked")]
    assert messages
    return [message["headers"] for message in messages]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_an_errback_waits_without_a_slot_and_gets_the_arguments_of_plain_celery(fleet, serializer):
    fleet.settings.update(
        task_serializer=serializer, accept_content=[serializer], result_accept_content=["json"]
    )
    fleet.settings["task_routes"] = {name: {"queue": "work"} for name in ("fail", "echo", "drop")}
    fleet.task("fail", fail, base=None)
    fleet.task("drop", lock_on_busy="drop")
    # No worker consumes the default queue, which is the errback's own route.
    fleet.start(slots=1, queues="work", prepare=add_errbacks, env={"C_FORCE_ROOT": "yes"})
    failing, echo = fleet["fail"].si, fleet["echo"].si
    redacted = failing("error", secret="hunter2").set(kwargsrepr="redacted")
    labels = ["error", "timeout", "lost", "chord", "drop"]
    with held_elsewhere(fleet.app, "k"):
        link_errbacks(redacted, "error").delay()
        link_errbacks(failing("timeout").set(time_limit=0.5), "timeout").delay()
        link_errbacks(failing("lost"), "lost").delay()
        chord([failing("error")], link_errbacks(echo(1), "chord")).delay()
        chord([fleet["drop"].si()], link_errbacks(echo(1), "drop")).delay()
        wait_until(lambda: fleet.locks.status("k").waiting == len(labels))
        assert get_result(echo("the slot is free").delay()) == "the slot is free"
        assert "hunter2" not in str(list_waiting_headers(fleet))
        assert not [name for name in list_run_names(fleet) if name.startswith("locked")]

    for label in labels:
        assert read_arguments(fleet, f"locked {label}") == read_arguments(fleet, f"control {label}")
    wait_until(lambda: not fleet.locks.list())
    assert [len(fleet.execution_log.list_runs(f"locked {label}")) for label in labels] == [1] * len(
        labels
    )


def test_keys_come_from_the_decoded_arguments_and_an_outage_only_delays(fleet):
    lock_redis = fleet.start_lock_redis()
    fleet.task("fail", fail, base=None)
    relay = fleet.start_relay(lock_redis)
    fleet.launch(slots=1, prepare=add_errbacks, lock_url=relay.url)
    fleet.ready()
    timeout = fleet["fail"].si("timeout").set(time_limit=1, task_id="t1")
    with held_elsewhere(fleet.app, "timeout:t1:1"), held_elsewhere(fleet.app, "t1"):
        link_errbacks(timeout, "busy", "template", "function").delay()
        wait_until(lambda: all(fleet.locks.status(key).waiting for key in ("timeout:t1:1", "t1")))
    for name in ("template busy", "function busy"):
        assert read_arguments(fleet, name)["request"][1] == "t1"

    relay.refuse_connections()
    link_errbacks(fleet["fail"].si("lost"), "lost").delay()
    link_errbacks(fleet["fail"].si("error"), "error").delay()
    expected = [read_arguments(fleet, f"control {label}") for label in ("lost", "error")]
    assert get_result(fleet["echo"].delay("the slot is free")) == "the slot is free"
    relay.resume()
    assert [read_arguments(fleet, f"locked {label}") for label in ("lost", "error")] == expected


def start_failing_members(self):
    for how in ("lost", "error"):
        link_errbacks(self.app.tasks["fail"].si(how), how).delay()


def test_a_waiting_errback_keeps_its_workflow_open(fleet):
    fleet.task("fail", fail, base=None)
    fleet.task("root", start_failing_members, lock_key="import", lock_scope="workflow")
    fleet.task("job")
    fleet.start(prepare=add_errbacks)
    with held_elsewhere(fleet.app, "k"):
        fleet["root"].delay()
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
        contender = fleet["job"].delay("import", "contender")
        wait_until(lambda: contender.state == "RETRY")

    assert get_result(contender) == "contender"
    assert sorted(list_run_names(fleet)[-3:-1]) == ["locked error", "locked lost"]


def test_an_eager_errback_runs_in_place(app):
    app.conf.task_always_eager = True
    calls = []

    @app.task(base=LockedTask, lock_key="{request.args[0]}", shared=False)
    def errback(request, exc, traceback):
        calls.append((request.args[0], type(exc)))

    app.task(bind=True, shared=False)(fail).apply_async(("error",), link_error=errback.s())
    assert calls == [("error", PaymentError)]


def start_member_that_times_out(self):
    link_errbacks(self.app.tasks["fail"].si("timeout").set(time_limit=2), "timeout").delay()


def test_the_errback_of_a_member_does_not_block_the_main_process_in_an_outage(fleet):
    relay = fleet.start_relay(fleet.start_lock_redis())
    fleet.task("fail", fail, base=None)
    fleet.task("root", start_member_that_times_out, lock_key="import", lock_scope="workflow")
    fleet.start(prepare=add_errbacks, lock_url=relay.url)
    fleet["root"].delay()
    fleet.wait_for_start("timeout")
    relay.refuse_connections()
    fleet.wait_for_start("control timeout")
    assert get_result(fleet["echo"].delay("not blocked"), timeout=15) == "not blocked"
    relay.resume()
    fleet.wait_for_finish("locked timeout")
    wait_until(lambda: not fleet.locks.status("import").locked)


class GatewayError(Exception):
    """An exception that can be pickled, but not unpickled."""

    def __init__(self, host, status):
        super().__init__(f"{host} replied {status}")


def fail_with_cause(self):
    raise PaymentError(51) from ConnectionError(GatewayError("bank", 503))


def test_an_errback_runs_although_the_cause_cannot_be_unpickled(fleet):
    fleet.settings.update(
        task_serializer="pickle", accept_content=["pickle"], result_accept_content=["json"]
    )
    fleet.task("fail", fail_with_cause, base=None)
    fleet.start("solo", prepare=add_errbacks, env={"C_FORCE_ROOT": "yes"})
    with held_elsewhere(fleet.app, "k"):
        link_errbacks(fleet["fail"].si(), "error").delay()
        wait_until(lambda: fleet.locks.status("k").waiting, timeout=15)
    assert "bank replied 503" in read_arguments(fleet, "locked error")["cause"]
