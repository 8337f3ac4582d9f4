"""Wait queues with many waiters, short retry delays or large payloads."""

import resource
import signal

from celery_singleton_lock.testing import held_elsewhere
from celery_singleton_lock.worker.brokers import spill
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_run_names

KB, MB = 1000, 1000**2


def record_payload_size(self, key, payload):
    bodies.work(self, key, f"{len(payload) // KB} kB")


def assert_each_ran_once(fleet, sent, timeout):
    wait_until(
        lambda: len(fleet.execution_log.list_finished_runs()) >= len(sent),
        timeout,
        "the whole wait queue to run",
    )
    return sorted(run.notes["id"] for run in fleet.execution_log.list_runs()) == sorted(sent)


def test_short_retry_delays_do_not_starve_a_long_wait_queue(fleet):
    fleet.task("job", lock_retry_delay=0.2, lock_retry_delay_max=0.5, ignore_result=True)
    fleet.start(slots=4, level="WARNING")
    with held_elsewhere(fleet.app, "k"):
        sent = [fleet["job"].delay("k", "job", 0.005).id for _ in range(1000)]
        wait_until(lambda: fleet.locks.status("k").waiting == len(sent), timeout=90)

    assert assert_each_ran_once(fleet, sent, timeout=45)  # the bodies take 5 s


def test_a_worker_stays_small_however_large_and_many_its_waiters(fleet):
    fleet.task("job", record_payload_size, lock_key="{key}", ignore_result=True)
    [worker] = fleet.start(level="WARNING")
    assert get_result(fleet["echo"].delay(1)) == 1
    sent = []

    def measure_memory_growth(count, size):
        before = worker.popen.memory_info().rss
        sent.extend(fleet["job"].delay("k", "x" * size).id for _ in range(count))
        wait_until(lambda: fleet.locks.status("k").waiting == len(sent), timeout=90)
        assert get_result(fleet["echo"].delay(1)) == 1
        return worker.popen.memory_info().rss - before

    with held_elsewhere(fleet.app, "k"):
        assert measure_memory_growth(1000, 300 * KB) < 100 * MB
        assert (
            measure_memory_growth(3000, 4 * KB) < 3000 * 4 * KB
        )  # each is smaller than its argument

    assert assert_each_ran_once(fleet, sent, timeout=120)
    assert len(fleet.execution_log.list_runs("300 kB")) == 1000


def limit_memory_and_disk(app):
    spill._BUDGET = 1 * MB
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MB, 4 * MB))


def test_a_full_disk_strands_no_waiter_and_a_shutdown_keeps_their_order(fleet):
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start(slots=1, prepare=limit_memory_and_disk)
    names = [f"job{index}" for index in range(60)]
    with held_elsewhere(fleet.app, "k"):
        for name in names:
            fleet["job"].delay("k", name, payload="x" * 100 * KB)
            wait_until(lambda: fleet.locks.status("k").waiting)
        wait_until(lambda: fleet.locks.status("k").waiting == len(names))
        worker.wait_for_output("Waiting tasks stay in memory")
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status == "exited")
        assert fleet.redis.client.llen("celery") == len(names)
        [worker] = fleet.start(slots=1, prepare=limit_memory_and_disk)
        wait_until(lambda: worker.logs().count("] received") == len(names))

    fleet.wait_for_finish(names[-1])
    assert list_run_names(fleet) == names
