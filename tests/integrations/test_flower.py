"""What stock Flower shows."""

import os
import re

import pytest

from celery_singleton_lock.testing import held_elsewhere
from harness.flower import Flower
from harness.process import ROOT, find_executable

from ..conftest import every_pool, get_result


def start_flower_and_workers(fleet, *pools):
    fleet.task("wait", lock_retry_delay=500)
    fleet.task("drop", lock_on_busy="drop")
    flower = Flower(fleet)
    fleet.start(*pools, words=["-E"])
    return flower


@every_pool
def test_a_drop_is_skipped_and_a_waiter_is_retry(fleet, pool):
    fleet.task("hold")
    flower = start_flower_and_workers(fleet, pool)
    fleet.start(queues="holder", words=["-E"])
    holder = fleet["hold"].apply_async(("account:7", "holder", None), queue="holder")
    fleet.wait_for_start("holder")
    secret = {"args": ("account:7",), "kwargs": {"payload": "hunter2"}, "kwargsrepr": "<redacted>"}
    dropped, waiting = fleet["drop"].apply_async(**secret), fleet["wait"].apply_async(**secret)

    reason = f"key 'account:7' is held by hold[{holder.id}] on worker2@fleet for"
    assert reason in flower.task(dropped, "SKIPPED")["result"]
    assert reason in flower.task(waiting, "RETRY")["exception"]

    fleet.open_gate("holder")
    assert flower.task(waiting, "SUCCESS")["kwargs"] == "<redacted>"
    assert "hunter2" not in flower.get("/api/tasks")


@every_pool
def test_a_task_notified_at_once_keeps_its_real_outcome(fleet, pool):
    flower = start_flower_and_workers(fleet, pool, pool)
    results = [fleet["wait"].delay("k", "job", 0.002, fail=n % 2) for n in range(60)]
    states = ["SUCCESS", "FAILURE"] * 30
    for result in results:
        get_result(result)
    last = fleet["plain"].delay("other", "last", 0.5)  # any late event has arrived by its end
    flower.task(last, "SUCCESS")

    assert [fleet.app.AsyncResult(result.id).state for result in results] == states
    assert all(flower.task(*pair) for pair in zip(results, states, strict=True))
    assert any("found its lock busy" in worker.logs() for worker in fleet.workers)


def test_the_alert_in_the_manual_uses_a_real_metric(fleet):
    flower = start_flower_and_workers(fleet)
    with held_elsewhere(fleet.app, "k"):
        flower.task(fleet["drop"].delay(), "SKIPPED")

    manual = (ROOT / "docs/production/monitoring.md").read_text()
    metric, label = re.search(r"increase\((\w+)\{(.+?)\}", manual).groups()
    [line] = [x for x in flower.get("/metrics").splitlines() if x.startswith(metric) and label in x]
    assert 'task="drop"' in line and line.endswith(" 1.0")


@pytest.mark.browser
def test_the_page_filters_on_skipped_and_shows_the_reason_as_text(fleet):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)  # the default timeout of `wait_until`
    flower = start_flower_and_workers(fleet)
    keys = ["account:7", "<img src=x onerror=alert(1)><b>bold</b>"]
    get_result(fleet["drop"].delay("account:3"))
    for key in keys:
        fleet["wait"].delay(key, key[:3], None)
        fleet.wait_for_start(key[:3])
        flower.task(fleet["drop"].apply_async((key,)), "SKIPPED")
        fleet.open_gate(key[:3])

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_executable("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1640, "height": 465})
        page.route(lambda url: not url.startswith(flower.url), lambda route: route.abort())
        page.goto(f"{flower.url}/tasks")
        rows = page.locator("#tasks-table tbody tr")
        expect(rows).to_have_count(5)
        page.locator("input[type=search]").fill("state:SKIPPED")
        expect(rows).to_have_count(2)
        for key in keys:
            expect(rows.filter(has_text=f"key {key!r} is held by wait[")).to_have_count(1)
        assert page.locator("#tasks-table img, #tasks-table b").count() == 0

        page.locator("input[type=search]").fill("state:SKIPPED account")
        expect(rows).to_have_count(1)
        if path := os.environ.get("FLOWER_SCREENSHOT"):
            page.screenshot(path=path)
        rows.get_by_role("link").nth(1).click()
        expect(page.get_by_text("on worker1@fleet for")).to_be_visible()
