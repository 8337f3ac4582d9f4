"""Periodic calls of one task with the same arguments do not accumulate."""

import itertools
import subprocess
import sys
import time

import pytest
from celery import current_task
from celery.signals import before_task_publish

from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import CELERY, Process, wait_until

from ..conftest import get_result

SCHEDULERS = {
    "celery": "celery.beat:PersistentScheduler",
    "django": "django_celery_beat.schedulers:DatabaseScheduler",
    "redbeat": "redbeat.RedBeatScheduler",
}

BEAT_APP = """
import os
from celery import Celery
from celery_singleton_lock import LockedTask

INSTALLED_APPS, USE_TZ, TIME_ZONE = ["django_celery_beat"], True, "UTC"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
app = Celery(broker=os.environ["URL"])
app.conf.update(beat_max_loop_interval=0.1, redbeat_lock_timeout=60)
app.conf.beat_schedule = {"periodic": {"task": "job", "schedule": 1, "args": ["k", "periodic"]}}
if os.environ["IMPORTS"]:
    @app.task(name="job", base=LockedTask, lock_key="{key}")
    def job(key, name): ...
"""


def start_beat(fleet, scheduler, imports_the_task):
    (fleet.output_directory / "clock.py").write_text(BEAT_APP)
    env = {"URL": fleet.redis.url, "IMPORTS": "yes" * imports_the_task}
    if scheduler == "django":
        (fleet.output_directory / "settings.py").write_text(
            BEAT_APP.split("\n\n")[1].split("app =")[0]
        )
        env["DJANGO_SETTINGS_MODULE"] = "settings"
        migrate = [sys.executable, "-m", "django", "migrate", "--settings", "settings"]
        subprocess.run(migrate, cwd=fleet.output_directory, check=True, capture_output=True)
    command = [*CELERY, "-A", "clock", "beat", "-S", SCHEDULERS[scheduler]]
    return fleet.add_teardown(
        Process("beat", command, fleet.output_directory, env, cwd=fleet.output_directory)
    )


@pytest.mark.parametrize(
    ("scheduler", "imports_the_task"), [*((name, True) for name in SCHEDULERS), ("celery", False)]
)
def test_one_periodic_call_waits_and_the_rest_are_skipped(fleet, scheduler, imports_the_task):
    fleet.task("job")
    [worker] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        beat = start_beat(fleet, scheduler, imports_the_task)
        wait_until(lambda: worker.logs().count("is skipped") >= 2)
        beat.teardown()
        get_result(fleet["echo"].delay(1))  # so the last periodic call has arrived
        wait_until(lambda: fleet.redis.client.hlen("unacked") == 1)
        assert fleet.locks.status("k").waiting == 1
    fleet.wait_for_finish("periodic")
    assert len(fleet.execution_log.list_runs()) == 1


def enqueue_periodic_calls(fleet, count, *more, options=({},), **settings):
    entries = [{"args": args, "options": o} for args in [["k", "periodic"], *more] for o in options]
    schedule = {str(entry): {"task": "job", "schedule": 0.05, **entry} for entry in entries}
    arguments = "beat", "beat", "-s", fleet.output_directory / "schedule"
    beat = fleet.start_celery(*arguments, beat_schedule=schedule, **settings)
    wait_until(lambda: fleet.redis.client.llen("celery") >= count * len(entries))
    beat.kill("SIGTERM")
    wait_until(lambda: beat.status == "exited")
    return fleet.redis.client.llen("celery")


def drain_queue(fleet):
    fleet.start("solo")
    get_result(fleet["echo"].delay(1))  # during a fetch, the message is in neither Redis key
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    get_result(fleet["echo"].delay(1))  # a call may be acknowledged before its body ends
    return sorted(run.name for run in fleet.execution_log.list_runs())


@pytest.mark.parametrize("on_busy", ["retry", "drop"])
def test_periodic_calls_that_queued_up_run_once_for_each_set_of_arguments(fleet, on_busy):
    fleet.task("job", lock_on_busy=on_busy)
    wait_until(fleet.is_granting)
    enqueue_periodic_calls(fleet, 7, ["other", "other"])
    assert drain_queue(fleet) == ["other", "periodic"]


def test_an_explicit_limit_keeps_every_periodic_call(fleet):
    fleet.task("job", lock_max_waiting=1000)
    sent = enqueue_periodic_calls(fleet, 7)
    assert len(drain_queue(fleet)) == sent


def test_a_purged_periodic_call_coalesces_no_later_call(fleet):
    fleet.task("job")
    enqueue_periodic_calls(fleet, 2)
    fleet.redis.client.rpop("celery")
    assert "periodic" in drain_queue(fleet)
    assert not fleet.locks.status("k").claims


def run_for_tenant(self, key, name):
    bodies.work(self, self.request.tenant, self.request.tenant)


def get_tenant_key():
    return f"tenant:{current_task.request.tenant}"


def add_tenant_and_trace_headers(app):
    """Add headers after routing, as multi-tenancy and tracing libraries do."""
    tenants = itertools.cycle("ab")

    def add_headers(headers, **_):
        if "tenant" not in headers:
            headers["tenant"] = next(tenants)
        headers["traceparent"] = str(time.time())

    before_task_publish.connect(add_headers, weak=False)


@pytest.mark.parametrize("lock_key", [get_tenant_key, "one key"])
def test_periodic_calls_that_queued_up_run_once_for_each_tenant(fleet, lock_key):
    fleet.task("job", run_for_tenant, lock_key=lock_key)
    wait_until(fleet.is_granting)
    options = [{}, {"headers": {"tenant": "c"}}, {"headers": {"tenant": "d"}}]
    enqueue_periodic_calls(fleet, 7, options=options, prepare=add_tenant_and_trace_headers)
    assert drain_queue(fleet) == ["a", "b", "c", "d"]


def test_periodic_calls_that_expire_run_once_on_each_queue(fleet):
    fleet.task("job")
    wait_until(fleet.is_granting)
    enqueue_periodic_calls(
        fleet, 10, options=[{"expires": 900}, {"expires": 900, "queue": "other"}]
    )
    while fleet.redis.client.rpoplpush("other", "celery"):
        pass
    assert drain_queue(fleet) == ["periodic", "periodic"]


def test_periodic_calls_that_are_sent_during_a_run_on_the_solo_pool_are_dropped(fleet):
    fleet.task("job", lock_on_busy="drop")
    fleet.start("solo")
    schedule = {"periodic": {"task": "job", "schedule": 0.05, "args": ["k", "periodic", None]}}
    beat = fleet.start_celery(
        "beat", "beat", "-s", fleet.output_directory / "schedule", beat_schedule=schedule
    )
    fleet.wait_for_start("periodic")
    backlog = fleet.redis.client.llen("celery")
    wait_until(lambda: fleet.redis.client.llen("celery") > backlog + 5)
    beat.teardown()
    fleet.open_gate("periodic")
    assert get_result(fleet["echo"].delay(1)) == 1
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    assert len(fleet.execution_log.list_runs()) == 1
