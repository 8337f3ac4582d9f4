"""Waiters are requeued to RabbitMQ at a shutdown, and before its consumer timeout."""

import json
import math
import signal
import uuid
from pathlib import Path

import pytest
from kombu import Exchange, Queue

from celery_singleton_lock.store import clock
from celery_singleton_lock.testing import held_elsewhere
from celery_singleton_lock.worker.brokers.rabbitmq import RabbitMQ
from harness.process import wait_until

from ..conftest import get_result, list_run_names
from .test_rabbitmq_prefetch import get_queue_status

pytestmark = pytest.mark.xdist_group("rabbitmq")


def use_queue(fleet, rabbitmq, arguments):
    name = uuid.uuid4().hex
    queue = Queue(name, Exchange(name, "topic"), name, queue_arguments=arguments)
    fleet.settings.update(broker_url=rabbitmq.url, task_default_queue=name, task_queues=[queue])
    fleet.task("job", lock_retry_delay=500)
    return name


def send_in_order(fleet, names):
    for name in names:
        fleet["job"].apply_async(("k", name), ignore_result=True)
        wait_until(lambda: fleet.locks.status("k").waiting)
    wait_until(lambda: fleet.locks.status("k").waiting == len(names))


def count_deliveries(worker, result):
    return worker.logs().count(f"{result.id}] received")


def republish_once_the_gate_is_open(app):
    gate = Path(app.conf.harness_output_directory) / "republish.gate"
    RabbitMQ.get_republish_time = lambda *_: 0 if gate.exists() else clock.now() + 0.1


def republish_only_after_a_late_start(app):
    """Republish a message only if over 1 s has been counted for it when it starts to wait."""

    def get_first_renewal_time(broker, tracked):
        return 0 if clock.now() - tracked.fetched_at > 1 else math.inf

    RabbitMQ.republish_after, RabbitMQ.get_first_renewal_time = 0, get_first_renewal_time


def test_a_shutdown_keeps_the_order_and_uses_no_delivery_limit(fleet, rabbitmq):
    queue = use_queue(fleet, rabbitmq, {"x-queue-type": "quorum", "x-delivery-limit": 0})
    # RabbitMQ counts a delivery that is in transit to a consumer that is being replaced.
    fleet.settings["worker_prefetch_multiplier"] = 0
    names = [f"job{index}" for index in range(20)]
    [worker] = fleet.start(slots=1, queues=queue)
    with held_elsewhere(fleet.app, "k"):
        send_in_order(fleet, names)
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status == "exited")
    fleet.start(slots=1, queues=queue)

    fleet.wait_for_finish(names[-1])
    assert list_run_names(fleet) == names


def use_small_batches(app):
    RabbitMQ.batch_size = 2


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_requeues_continue_while_a_body_runs_and_end_with_the_channel(fleet, rabbitmq, pool):
    queue = use_queue(fleet, rabbitmq, {})
    names = [f"job{index}" for index in range(30)]
    [worker] = fleet.start(pool, queues=queue, prepare=use_small_batches)
    fleet["plain"].delay("other", "long", None)
    fleet.wait_for_start("long")
    with held_elsewhere(fleet.app, "k"):
        send_in_order(fleet, names)
        worker.kill(signal.SIGTERM)
        wait_until(lambda: get_queue_status(fleet, queue).message_count >= 6)
        fleet.open_gate("long")
        wait_until(lambda: worker.status == "exited")

    wait_until(lambda: get_queue_status(fleet, queue).message_count == len(names))
    with fleet.app.connection() as connection:
        messages = [connection.default_channel.basic_get(queue) for _ in names]
    assert [json.loads(message.body)[0][1] for message in messages] == names


def test_a_resource_alarm_does_not_stop_consuming(fleet, rabbitmq):
    queue = use_queue(fleet, rabbitmq, {})
    fleet.settings.update(worker_prefetch_multiplier=1)
    fleet.task("late", base=None, acks_late=True)
    [worker] = fleet.start(slots=1, queues=queue, prepare=republish_once_the_gate_is_open)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay()
        wait_until(lambda: waiter.state == "RETRY")
        fleet["late"].delay("other", "first", None)
        fleet.wait_for_start("first")
        queued = [fleet["late"].delay("other", "queued") for _ in range(5)]
        rabbitmq.run_command("set_vm_memory_high_watermark", "0.000001")
        try:
            fleet.open_gate("republish")
            worker.wait_for_output("Could not republish", timeout=30)
            fleet.open_gate("first")
            assert [get_result(result) for result in queued] == ["queued"] * 5
        finally:
            rabbitmq.run_command("set_vm_memory_high_watermark", "0.6")
        wait_until(lambda: count_deliveries(worker, waiter) > 1)
        (fleet.output_directory / "republish.gate").unlink()

    assert get_result(waiter) == "job"
    assert len(fleet.execution_log.list_runs("job")) == 1


def test_a_full_queue_loses_no_waiter(fleet, rabbitmq):
    queue = use_queue(fleet, rabbitmq, {"x-max-length": 1, "x-overflow": "reject-publish"})
    [worker] = fleet.start(
        queues=queue, slots=1, worker_prefetch_multiplier=1, prepare=republish_once_the_gate_is_open
    )
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay()
        wait_until(lambda: waiter.state == "RETRY")
        fleet["plain"].delay("other", "fills the slot", None)
        fleet.wait_for_start("fills the slot")
        prefetched = fleet["echo"].delay("fills the prefetch count")
        wait_until(lambda: count_deliveries(worker, prefetched))
        fleet["echo"].delay("fills the queue")
        wait_until(lambda: get_queue_status(fleet, queue).message_count)
        fleet.open_gate("republish")
        worker.wait_for_output("Could not republish", timeout=30)
        fleet.open_gate("fills the slot")
        (fleet.output_directory / "republish.gate").unlink()

    assert get_result(waiter) == "job"


def test_the_time_until_a_republish_includes_the_eta(fleet, rabbitmq):
    queue = use_queue(fleet, rabbitmq, {})
    [worker] = fleet.start(queues=queue, prepare=republish_only_after_a_late_start)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].apply_async(countdown=4)
        wait_until(lambda: count_deliveries(worker, waiter) > 1)
    assert get_result(waiter) == "job"
