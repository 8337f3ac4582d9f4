"""`locks pause`, `resume` and `limit`, and flow control in `list`, `show` and `metrics`."""

import json

import pytest

from celery_singleton_lock import Limit, Locks
from celery_singleton_lock.store.messages import CapacityReport, Heartbeat, QueueLoad
from harness.process import wait_until

from . import test_reasons
from .test_cancelling import create_request, create_task, enqueue_requests

run_command = test_reasons.run_command


def test_pause_and_resume(app, run_command):
    assert run_command("pause", "007") == "Key '007': paused. 0 holding, 0 waiting.\n"
    enqueue_requests(Locks(app)._store, [create_request("waiter", ("007", "other"))])

    heading, row, *_ = run_command("list").splitlines()
    assert heading.endswith("FLOW CONTROL") and row.split()[-2:] == ["1", "paused"]
    listed = json.loads(run_command("list", "--json"))[0]
    assert (listed["key"], listed["is_paused"], listed["paused_for"]) == ("007", True, None)
    assert "Flow control: paused." in run_command("show", "007")
    assert "position 1: key '007' is paused until" in run_command("show", "other")
    assert 'celery_lock_key_paused{key="007"} 1.0' in run_command("metrics")

    assert "not paused.\nSimilar paused keys: '007'" in run_command("resume", "00")
    assert "no pause" in run_command("resume", "007")
    assert 'key="007"' not in run_command("metrics")


@pytest.mark.parametrize(
    ("text", "seconds"), [("300", 300), ("5m", 300), ("1H 30m", 5400), ("1.5 days", 129_600)]
)
def test_a_pause_takes_a_duration_as_it_is_typed(app, run_command, text, seconds):
    assert "paused for" in run_command("pause", "k", "--for", text)
    assert seconds - 30 < Locks(app).status("k").paused_for <= seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "m", "5 moons", "1h30", "nan"])
def test_an_invalid_duration_pauses_nothing(app, run_command, text):
    assert "such as 30s, 5m" in run_command("pause", "k", "--for", text, status=2)
    assert Locks(app).list() == []


def test_limit_prompts_for_confirmation(app, run_command):
    assert "Let up to 5 bodies" in run_command("limit", "k", "5", reply="n\n", status=1)
    assert "N is 0" in run_command("limit", "k", "0", status=1)
    assert "either N or --reset" in run_command("limit", "k", status=2)
    assert Locks(app).list() == []

    run_command("limit", "k", "5", reply="y\n")
    assert "limit set to 5" in run_command("list")
    assert 'celery_lock_key_limit_override{key="k"} 5.0' in run_command("metrics")
    run_command("limit", "k", "--reset", "--yes")
    assert Locks(app).status("k").limit_override is None


def test_rates_are_shown(app, run_command):
    task = create_task(app, lock_rate="4/h")
    task()
    with Locks(app).hold("tenant:7", limit=Limit(1, rate="1/h")):
        pass
    enqueue_requests(Locks(app)._store, [create_request("waiter", ("tenant:7",))])

    assert "Flow control: 1 of 4/h." in run_command("show", "k")
    assert "1 of 1/h (next in " in run_command("list")
    [call] = json.loads(run_command("show", "--id", "waiter", "--json"))
    assert call["reason"] == "rate_limited" and call["seconds_left"] > 3500
    metrics = run_command("metrics", "--key", "tenant:7")
    assert 'celery_lock_key_rate_usage_ratio{key="k",rate="4/h"} 0.25' in metrics
    assert 'celery_lock_key_rate_usage_ratio{key="tenant:7",rate="1/h"} 1.0' in metrics


def test_metrics_have_every_paused_key_and_every_queue(app, run_command):
    app.conf.task_routes = {"job": {"queue": "routed"}}
    create_task(app)
    for index in range(60):
        Locks(app).pause_key(f"tenant:{index}")
    loads = (QueueLoad("undeclared", 7, 2),)
    Locks(app)._store.heartbeat(
        Heartbeat("worker", 60, capacity=CapacityReport("app", (), False, loads))
    )

    metrics = run_command("metrics")
    assert metrics.count('celery_lock_key_paused{key="tenant:') == 60
    for queue, counts in {"celery": (0, 0), "routed": (0, 0), "undeclared": (7, 2)}.items():
        assert f'celery_lock_queue_waiters{{queue="{queue}"}} {counts[0]}.0' in metrics
        assert f'celery_lock_queue_runnable_waiters{{queue="{queue}"}} {counts[1]}.0' in metrics


def test_metrics_say_that_redis_is_full(fleet, locks):
    wait_until(fleet.is_granting)
    assert "\ncelery_lock_redis_full 0.0" in locks("metrics")
    fleet.redis.client.config_set("maxmemory", 1)
    assert "\ncelery_lock_redis_full 1.0" in locks("metrics")
