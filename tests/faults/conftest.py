"""In every scenario a contender on another worker attempts the key throughout, and must run last.

The `fleet` fixture fails any test in which bodies overlapped or a fencing token fell.
"""

from contextlib import contextmanager

import pytest

from harness.execution_log import now
from harness.process import wait_until

from ..conftest import get_result

LEASE = 3
FAST_RETRY = {"lock_retry_delay": 0.1, "lock_retry_delay_max": 0.1}


class ContentionScenario:
    def __init__(self, fleet):
        self.fleet = fleet
        self.contender = None

    def start(self, pool="prefork", options=None, contender_settings=None, **holder_settings):
        fleet = self.fleet
        fleet.task("job", **{"lock_ttl": LEASE, **FAST_RETRY, **(options or {})})
        self.worker = fleet.launch(pool, queues="holder", **holder_settings)
        self.contender_worker = fleet.launch(
            "solo", queues="contender", **(contender_settings or {})
        )
        fleet.ready()
        return self.worker

    def send(self, queue, *args, task="job", **options):
        return self.fleet[task].apply_async(args, queue=queue, **options)

    def hold(self, seconds=None, how="sleep", **options):
        result = self.send("holder", "k", "holder", seconds, how, **options)
        self.run = self.fleet.wait_for_start("holder")
        self.send_contender()
        return result

    def send_contender(self):
        self.contender = self.send("contender", "k", "contender")
        wait_until(lambda: "found its lock busy" in self.contender_worker.logs())

    def finish(self, holder):
        """Assert that `holder` succeeds uninterrupted, and that the contender runs after it."""
        assert self.fleet.execution_log.list_runs("contender") == []
        self.fleet.open_gate("holder")
        assert get_result(holder) == "holder"
        assert self.wait_for_contender().start > self.run.start

    @contextmanager
    def let_contender_attempt_first(self):
        """Suspend the holder's watchdog until a contender has been denied by the new server."""
        watchdog = self.worker.get_watchdog()
        watchdog.suspend()
        yield
        contender = self.send("contender", "k", "contender")
        wait_until(
            lambda: "reclaim theirs" in str(contender.result) or contender.ready(), timeout=40
        )
        watchdog.resume()

    def wait_for_contender(self):
        return self.fleet.wait_for_finish("contender", timeout=60)

    def wait_past_lease(self, leases=1.5):
        """Wait for `leases` lease durations, so that an unrenewed lock would expire."""
        deadline = now() + leases * LEASE
        wait_until(lambda: now() > deadline or self.fleet.execution_log.list_runs("contender"))


@pytest.fixture
def contention(fleet):
    return ContentionScenario(fleet)
