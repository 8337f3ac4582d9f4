"""Brokers on which a waiter could be lost are rejected."""

import pytest
from kombu.transport import memory

from celery_singleton_lock import LockConfigError, LockedTask
from celery_singleton_lock.cli.checks import run_checks


class KafkaTransport(memory.Transport):
    driver_type = "kafka"


class PubSubTransport(memory.Transport):
    driver_type = "gcpubsub"


def do_nothing():
    pass


@pytest.mark.parametrize("transport", ["KafkaTransport", "PubSubTransport"])
def test_a_worker_rejects_a_task_that_waits(app, transport):
    app.conf.broker_url, app.conf.broker_transport = None, f"{__name__}:{transport}"
    app.task(name="drops", base=LockedTask, shared=False, lock_on_busy="drop")(do_nothing)
    assert next(run_checks(app)).level == "ok"

    app.task(name="waits", base=LockedTask, shared=False)(do_nothing)
    assert next(run_checks(app)).level == "fault"
    with pytest.raises(LockConfigError, match=r'^waits: .* or set lock_on_busy="drop"'):
        app.WorkController(pool_cls="solo")
