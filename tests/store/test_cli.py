"""`celery -A app locks`, run as an operator runs it, with no worker up."""

import json
import re
import time

import pytest

from celery_singleton_lock.store.messages import AcquireRequest, LockSpec
from harness.process import wait_until
from harness.servers import start_managed_redis


def test_show_explains_why_nothing_runs_with_no_worker_up(fleet, locks):
    fleet.task("cool", lock_min_hold=600)
    fleet.task("once", lock_unique=True)
    wait_until(fleet.is_granting)
    called = time.time()
    fleet["cool"]()
    queued = fleet["once"].delay()
    shown = locks("show", "k")
    [left] = re.findall(r"cooling down for another (\S+) s", shown)
    assert 599.9 - (time.time() - called) < float(left) < 600
    assert f"Unique claim: once[{queued.id}] is queued" in shown

    locks("revoke", "k", "--yes")
    assert locks("show", "k") == "Key 'k' is not held.\n"


def test_show_reports_a_quiet_period(fleet, locks):
    assert "Quiet period" in locks("show", "k")


def test_control_characters_never_reach_the_terminal(fleet, locks):
    key = "a\x1b]0;title\x07\r\n\u202eb"
    with fleet.locks.hold(key):
        outputs = [locks("list"), locks("show", key), locks("list", "--json")]
    assert all(line.isprintable() for output in outputs for line in output.split("\n"))
    assert len(outputs[0].splitlines()) == 2
    assert json.loads(outputs[2])[0]["key"] == key


@pytest.mark.load
def test_listing_many_keys_takes_many_short_calls(fleet, locks):
    wait_until(fleet.is_granting)
    for batch in range(1000):
        keys = [f"k{batch}:{n}" for n in range(100)]
        fleet.locks._store.acquire(
            AcquireRequest(LockSpec(ttl=300, limit=1, worker="w"), keys, token="t", process="p")
        )
    fleet.redis.client.config_resetstat()

    assert len(locks("list").splitlines()) == 1 + 100_000
    assert fleet.redis.client.info("commandstats")["cmdstat_hscan"]["calls"] > 100_000 / 500


def test_check_passes_a_valid_app_and_warns_of_an_unsafe_redis(fleet, locks):
    fleet.task("job")
    assert [line.split()[0] for line in locks("check").splitlines()] == ["ok", "ok"]

    fleet.redis.client.config_set("maxmemory", "1gb")
    fleet.redis.client.config_set("maxmemory-policy", "allkeys-lru")
    assert "Use noeviction" in locks("check")
    fleet.redis.client.execute_command("ACL SETUSER default -info resetchannels")
    report = locks("check")
    assert "Add +info" in report and "Allow the channels" in report


def test_check_reports_an_unread_environment_variable_once(fleet, locks, monkeypatch):
    fleet.task("job")
    monkeypatch.setenv("CELERY_LOCK_URL", "redis://:hunter2@127.0.0.1:1")
    [line] = locks("check", status=1).splitlines()
    assert "CELERY_LOCK_URL has no effect" in line and "hunter2" not in line


def test_check_lists_every_fault(fleet, locks):
    fleet.task("one", lock_ttl=0)
    fleet.task("two", lock_key="{nothing}")
    server = fleet.start_redis("--requirepass", "right")
    fleet.settings["lock_url"] = f"redis://:hunter2@127.0.0.1:{server.port}"

    report = locks("check", status=1)
    assert [line.split()[0] for line in report.splitlines()] == ["fault"] * 3
    assert "Task one: lock_ttl" in report and "Task two: lock_key" in report
    assert "hunter2" not in report + locks("list", status=1)


@pytest.mark.parametrize("info", ["denied", "run_id:0", "run_id_is_hidden:1"])
def test_check_says_when_the_script_gets_no_run_id(fleet, locks, info):
    fleet.settings["lock_url"] = start_managed_redis(fleet, info).url
    assert "INFO" in locks("check")


def test_a_claim_is_listed_and_its_key_is_suggested(fleet, locks):
    fleet.task("job", lock_unique=True)
    queued = fleet["job"].delay("shop.tasks.hung")

    _, row = (line.split() for line in locks("list").splitlines())
    assert [*row[:3], row[5]] == ["shop.tasks.hung", "job", queued.id, "claim"]
    [listed] = json.loads(locks("list", "--json"))
    shown = json.loads(locks("show", "shop.tasks.hung", "--json"))
    assert listed["claims"][0]["task_id"] == shown["claims"][0]["task_id"] == queued.id
    for near in ("Hung", "shop.task.hung"):
        assert "Similar keys in use: 'shop.tasks.hung'." in locks("show", near)
    assert "Similar" not in locks("show", "other")


def test_show_task_names_the_blocking_holders(fleet, locks):
    fleet.task("job", lock_ordered=True)
    with fleet.locks.hold(["wanted", "unrelated"]):
        fleet["job"].delay("wanted")
        [key] = json.loads(locks("show", "--task", "job", "--json"))["keys"]
    assert (key["key"], key["waiting"], key["holders"][0]["task_name"]) == ("wanted", 1, None)


def test_a_key_can_be_given_as_it_is_listed_in_any_encoding(fleet, locks, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    fleet.task("cool", lock_min_hold=600)
    wait_until(fleet.is_granting)
    fleet["cool"]("a\nb"), fleet["cool"]("茶")
    listed = [line.split()[0] for line in locks("list").splitlines()[1:]]

    assert listed == ["a\\nb", "\\u8336"]
    assert "cooling down" in locks("show", listed[0])
    locks("revoke", listed[0], "--yes")
    assert not fleet.locks.status("a\nb").locked


def test_a_mistyped_task_is_not_shown_as_one_that_never_ran(fleet, locks):
    fleet.task("shop.sync")
    assert "no locked task" not in locks("show", "--task", "shop.sync")
    assert "that name.\nSimilar tasks: 'shop.sync'" in locks("show", "--task", "shop.synk")
