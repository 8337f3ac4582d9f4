"""History, metrics, Sentry Crons and OpenTelemetry."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import sentry_sdk
from celery.signals import worker_process_init
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from prometheus_client.parser import text_string_to_metric_families
from sentry_sdk.transport import Transport

from celery_singleton_lock import LockLost, LockSkipped
from celery_singleton_lock.store.history import TaskHistory
from celery_singleton_lock.testing import held_elsewhere
from harness.process import find_free_port, wait_until

from ..conftest import ROOT, get_result


def parse_samples(text, task=None):
    return {
        sample.name.removeprefix("celery_lock_") + sample.labels.get("le", ""): sample.value
        for metric_family in text_string_to_metric_families(text)
        for sample in metric_family.samples
        if sample.labels.get("task") in (task, None)
    }


def get_history(fleet, task):
    known = {history.task: history for history in fleet.locks._store.read_fleet_history().tasks}
    return known.get(task) or TaskHistory(task)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_tasks_history_and_metrics_cover_the_fleet(fleet, locks, pool):
    fleet.task("shop.job")
    fleet.task("skips", lock_on_busy="drop", lock_skip_result="skipped")
    fleet.start(pool, pool)
    succeeded = fleet["shop.job"].delay("k", "first", None)
    fleet.wait_for_start("first")
    wait_until(lambda: not fleet.redis.client.exists("unacked"))  # its worker is timing it
    time.sleep(0.15)  # past the first bucket
    fleet.open_gate("first")
    get_result(succeeded)
    holder = fleet["shop.job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    waiter = fleet["shop.job"].delay("k", "waiter", fail=True)
    assert get_result(fleet["skips"].delay("k")) == "skipped"
    wait_until(lambda: get_history(fleet, "shop.job").load[:2] == (1, 1))
    wait_until(
        lambda: (
            get_history(fleet, "skips").counts and get_history(fleet, "shop.job").counts["waits"]
        )
    )

    # Each worker reports independently, and the first task may have run on the other.
    wait_until(lambda: get_history(fleet, "shop.job").get_histogram("hold")[0][float("inf")])
    output = locks("metrics")
    now = parse_samples(output, "shop.job")
    assert [now[name] for name in ("holders", "waiters", "redis_up", "quiet_period")] == [
        1,
        1,
        1,
        0,
    ]
    assert 0 < now["oldest_holder_age_seconds"] < 60 and 0 < now["oldest_waiter_age_seconds"] < 60
    assert (now["hold_seconds_bucket0.1"], now["hold_seconds_bucket+Inf"]) == (0, 1)
    assert 0 < time.time() - now["last_success_timestamp_seconds"] < 60
    skips = parse_samples(output, "skips")
    assert (skips["skips_total"], skips["runs_total"]) == (1, 0)
    assert skips["last_success_timestamp_seconds"] == 0
    shown = locks("show", "--task", "shop.job")
    assert "Waiting now: 1" in shown and holder.id in shown.splitlines()[-1]

    fleet.locks.revoke("k")
    assert isinstance(get_result(holder), LockLost) and isinstance(get_result(waiter), ValueError)
    wait_until(lambda: get_history(fleet, "shop.job").get_histogram("hold")[0][float("inf")] == 3)
    wait_until(lambda: get_history(fleet, "shop.job").load[:2] == (0, 0))
    report = json.loads(locks("show", "--task", "shop.job", "--json"))
    assert report["counts"] == {"runs": 3, "waits": 1, "skipped": 0, "lost": 1}
    assert report["last"]["start"]["task_id"] == waiter.id
    assert report["last"]["success"]["task_id"] == succeeded.id
    end = report["last"]["end"]
    assert (end["task_id"], end["outcome"]) in [(waiter.id, "failure"), (holder.id, "lost")]


def test_a_worker_reports_as_it_shuts_down(fleet, locks):
    fleet.task("shop.job")
    [worker] = fleet.start()
    get_result(fleet["shop.job"].delay())
    worker.kill(signal.SIGTERM)
    wait_until(lambda: worker.list_process_tree() == [])
    assert get_history(fleet, "shop.job").counts["runs"] == 1
    assert "Similar tasks: 'shop.job'" in locks("show", "--task", "job")


def test_a_report_that_is_sent_twice_counts_once_and_every_task_is_read(fleet):
    store, pending_stats = fleet.locks._store, [TaskHistory(f"täsk {n}") for n in range(120)]
    for history in pending_stats:
        history.counts["runs"] = 2
    for number in (1, 1, 2):
        store.add_history("worker", number, 60, pending_stats)
    assert [history.counts["runs"] for history in store.read_fleet_history().tasks] == [4] * 120


def test_the_exporter_serves_through_an_outage(fleet):
    server, port = fleet.start_lock_redis(), find_free_port()
    command, env = fleet.build_command("exporter", "locks", "metrics", "--port", str(port))

    def scrape_metrics():
        try:
            with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/") as page:
                return parse_samples(page.read().decode())
        except OSError:
            return {}

    with subprocess.Popen(command, env=os.environ | env, cwd=ROOT) as exporter:
        try:
            assert wait_until(scrape_metrics)["redis_up"] == 1
            server.teardown()
            assert scrape_metrics() == {"redis_up": 0}
        finally:
            exporter.kill()


def use_sentry(app):
    class ToFile(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "check_in":
                    Path(app.conf.harness_output_directory, "check-in").write_text(
                        json.dumps(item.payload.json)
                    )

    sentry_sdk.init("http://key@127.0.0.1:1/1", transport=ToFile)


def test_a_dropped_periodic_call_closes_its_check_in(fleet):
    fleet.task("job", lock_on_busy="drop")
    fleet.start(prepare=use_sentry)
    headers = {"sentry-monitor-slug": "nightly", "sentry-monitor-check-in-id": "abc"}
    with held_elsewhere(fleet.app, "k"):
        assert isinstance(get_result(fleet["job"].apply_async(headers=headers)), LockSkipped)
    sent = json.loads((fleet.output_directory / "check-in").read_text())
    assert (sent["monitor_slug"], sent["check_in_id"], sent["status"]) == ("nightly", "abc", "ok")


def use_opentelemetry(app):
    @worker_process_init.connect(weak=False)
    def instrument(**_):
        exporter = ConsoleSpanExporter(
            out=Path(app.conf.harness_output_directory, "spans").open("a"),  # noqa: SIM115
            formatter=lambda span: json.dumps(dict(span.attributes)) + "\n",
        )
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        CeleryInstrumentor().instrument(tracer_provider=provider, skip_dep_check=True)


def test_a_span_has_the_keys_the_wait_and_the_outcome(fleet):
    fleet.task("job", lock_retry_delay=500)
    fleet.start(prepare=use_opentelemetry)
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].delay()
        wait_until(lambda: result.state == "RETRY")
    get_result(result)

    wait_until(lambda: "acquired" in (fleet.output_directory / "spans").read_text())
    [span] = map(json.loads, (fleet.output_directory / "spans").read_text().splitlines())
    assert span["celery.lock.outcome"] == "acquired"
    assert span["celery.lock.keys"] == ["k"] and span["celery.lock.waited"] > 0.7


def replace_self(self):
    return self.replace(self.app.tasks["echo"].s("done"))


def test_a_body_that_replaces_itself_has_succeeded_and_an_idle_task_has_series(fleet, locks):
    fleet.task("import", replace_self, lock_key="k", lock_scope="workflow")
    fleet.task("idle")
    fleet.start()
    result = fleet["import"].delay()
    assert get_result(result) == "done"
    last = wait_until(
        lambda: json.loads(locks("show", "--task", "import", "--json"))["last"].get("end")
    )

    assert (last["task_id"], last["outcome"]) == (result.id, "replaced")
    output = locks("metrics")
    assert 'last_success_timestamp_seconds{task="import"} 0.0' not in output
    assert 'last_success_timestamp_seconds{task="idle"} 0.0' in output
