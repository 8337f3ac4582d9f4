"""A worker that receives many locked tasks at once, or gets SIGQUIT while it receives them."""

import itertools
import os
import re
import signal
from collections import Counter

import pytest

from celery_singleton_lock.signals import lock_busy
from harness.process import wait_until


def count_acknowledgement_errors(worker):
    return sum(worker.logs().count(text) for text in ("Couldn't ack", "Could not acknowledge"))


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_gevent_worker_runs_and_acknowledges_each_task_of_a_burst(fleet, acks_late):
    fleet.task("job", ignore_result=True, acks_late=acks_late)
    sent = [fleet["job"].delay(f"k{n}", "job", 0.2).id for n in range(1500)]
    [worker] = fleet.start("gevent", slots=200, level="WARNING")

    fleet.wait_for_finish("job", len(sent), timeout=120)
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    assert Counter(run.notes["id"] for run in fleet.execution_log.list_runs()) == Counter(sent)
    assert count_acknowledgement_errors(worker) == 0


def quit_in_a_receiver(app):
    """A signal at an arbitrary time can hang plain Celery, if it interrupts a write to the pool."""
    worker_pid, call_numbers = os.getpid(), itertools.count(1)

    def send_sigquit(**_):
        if os.getpid() == worker_pid and next(call_numbers) == 50:
            signal.raise_signal(signal.SIGQUIT)

    lock_busy.connect(send_sigquit, weak=False)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_sigquit_under_load_is_a_clean_exit(fleet, pool):
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start(pool, level="WARNING", prepare=quit_in_a_receiver)
    for number in range(300):
        fleet["job"].delay(f"k{number % 3}", "job", 0.05)

    wait_until(lambda: worker.status == "exited")
    assert "will terminate all running tasks" in worker.logs()
    # Celery's own NotImplementedError for the threads pool passes through Request.cancel.
    assert not re.findall(r"celery_singleton_lock/.*, in (?!cancel$)\w+$", worker.logs(), re.M)
