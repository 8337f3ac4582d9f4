"""examples/keda.yaml, with a real Prometheus, real workers, and a model of KEDA."""

import json
import math
import signal
import subprocess
import time
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

from harness.process import ROOT, Process, find_executable, find_free_port, wait_until

RECIPE = yaml.safe_load((ROOT / "examples/keda.yaml").read_text())
BROKER_TRIGGER, WAITER_TRIGGER = (trigger["metadata"] for trigger in RECIPE["spec"]["triggers"])
POLLING_INTERVAL = 0.2  # seconds
COOLDOWN_POLL_COUNT = 25
MAX_WORKER_COUNT = 2


def test_the_query_counts_runnable_waiters_and_one_for_the_rest(tmp_path):
    def create_case(waiter_count, runnable_count, expected):
        counts = {"waiters": waiter_count, "runnable_waiters": runnable_count}
        series = [
            {"series": f'celery_lock_queue_{name}{{queue="celery",pod="{pod}"}}', "values": count}
            for name, count in counts.items()
            for pod in ("exporter", "replica")
        ]
        samples = [{"labels": "{}", "value": value} for value in expected]
        check = {"expr": WAITER_TRIGGER["query"], "eval_time": "0m", "exp_samples": samples}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    cases = [("0", "0", [0]), ("5000", "0", [1]), ("5000", "40", [41]), ("_", "_", [])]
    path = tmp_path / "tests.yml"
    path.write_text(yaml.safe_dump({"tests": [create_case(*case) for case in cases]}))
    subprocess.run([find_executable("promtool"), "test", "rules", path], check=True)


class Autoscaler:
    """Scales up at once, and down once it has needed fewer workers for the cooldown."""

    def __init__(self, fleet):
        self.workers = []
        self._fleet, self._low_poll_count = fleet, 0
        exporter_port, self._address = find_free_port(), f"127.0.0.1:{find_free_port()}"
        fleet.start_celery("exporter", "locks", "metrics", "--port", exporter_port)
        job = {"job_name": "locks", "static_configs": [{"targets": [f"127.0.0.1:{exporter_port}"]}]}
        config = fleet.output_directory / "prometheus.yml"
        config.write_text(
            yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        )
        options = {
            "config.file": config,
            "web.listen-address": self._address,
            "storage.tsdb.path": fleet.output_directory / "tsdb",
        }
        command = [
            find_executable("prometheus"),
            *(f"--{name}={value}" for name, value in options.items()),
        ]
        fleet.add_teardown(Process("prometheus", command, fleet.output_directory)).wait_for_output(
            "Server is ready"
        )

    def read_query(self):
        url = f"http://{self._address}/api/v1/query?{urlencode({'query': WAITER_TRIGGER['query']})}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
            samples = json.load(response)["data"]["result"]
        return float(samples[0]["value"][1]) if samples else None

    def scale_workers(self):
        """Poll the triggers once, and return the number of workers."""
        time.sleep(POLLING_INTERVAL)
        queue_length = self._fleet.redis.client.llen(BROKER_TRIGGER["listName"])
        if (value := self.read_query()) is None:
            return len(self.workers)
        loads = (
            queue_length / int(BROKER_TRIGGER["listLength"]),
            value / int(WAITER_TRIGGER["threshold"]),
        )
        needed_count = min(math.ceil(max(loads)), MAX_WORKER_COUNT)
        while len(self.workers) < needed_count:
            self.workers.append(self._fleet.launch("threads", slots=2))
        self._low_poll_count = self._low_poll_count + 1 if needed_count < len(self.workers) else 0
        if self._low_poll_count > COOLDOWN_POLL_COUNT:
            while len(self.workers) > needed_count:
                self.workers.pop().kill(signal.SIGTERM)
        return len(self.workers)


def test_workers_scale_from_zero_and_back_but_not_during_a_backlog(fleet):
    fleet.task("read", lock_limit=100)
    autoscaler = Autoscaler(fleet)
    wait_until(lambda: autoscaler.read_query() == 0, timeout=60)
    assert autoscaler.scale_workers() == 0

    with fleet.locks.hold("k"):
        for _ in range(6):
            fleet["read"].delay("k", "read", None)
        wait_until(lambda: autoscaler.scale_workers() == 1)
        wait_until(lambda: fleet.locks.status("k").waiting == 6, timeout=60)
        for _ in range(24):
            fleet["read"].delay("k", "read", None)
        wait_until(lambda: fleet.locks.status("k").waiting == 30)
        assert fleet.redis.client.llen("celery") == 0
        wait_until(lambda: autoscaler.read_query() == 1)
        for _ in range(COOLDOWN_POLL_COUNT + 5):
            assert autoscaler.scale_workers() == 1

    wait_until(lambda: autoscaler.scale_workers() == 2)
    fleet.open_gate("read")
    wait_until(lambda: autoscaler.scale_workers() == 0, timeout=60)
    assert len(fleet.execution_log.list_finished_runs("read")) == 30
