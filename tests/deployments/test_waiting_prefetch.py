"""A long wait queue that the worker cannot retain, as waiters cannot raise its prefetch count."""

import time
import uuid

import pytest
from kombu import Exchange, Queue

from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import get_result

WAITER_COUNT = 100
MEASUREMENT_SECONDS = 8  # seconds
MAX_CPU_SHARE = 0.05
MAX_MESSAGES_PER_SECOND = 25  # at 2 ms per message, the same CPU share


def get_cpu_seconds(worker):
    return sum(sum(process.cpu_times()[:2]) for process in worker.list_process_tree())


def count_received_messages(worker):
    return worker.logs().count("] received")


def check_blocked_wait_queue(fleet, queue):
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start(queues=queue)
    with held_elsewhere(fleet.app, "k"):
        sent = [fleet["job"].delay().id for _ in range(WAITER_COUNT)]
        wait_until(lambda: fleet.locks.status("k").waiting == WAITER_COUNT, timeout=60)
        assert get_result(fleet["echo"].delay(1)) == 1

        cpu_before, messages_before = get_cpu_seconds(worker), count_received_messages(worker)
        time.sleep(MEASUREMENT_SECONDS)
        share = (get_cpu_seconds(worker) - cpu_before) / MEASUREMENT_SECONDS
        rate = (count_received_messages(worker) - messages_before) / MEASUREMENT_SECONDS
        assert share < MAX_CPU_SHARE and rate < MAX_MESSAGES_PER_SECOND, (share, rate)
        assert get_result(fleet["echo"].delay(2)) == 2

    fleet.wait_for_finish("job", WAITER_COUNT, timeout=90)
    wait_until(lambda: fleet.locks.status("k").waiting == 0)
    assert sorted(run.notes["id"] for run in fleet.execution_log.list_runs()) == sorted(sent)


@pytest.mark.xdist_group("rabbitmq")
@pytest.mark.parametrize("exchange_type", ["topic", "direct"])
def test_a_blocked_wait_queue_on_a_quorum_queue_is_cheap_and_trips_no_delivery_limit(
    fleet, rabbitmq, exchange_type
):
    name = uuid.uuid4().hex
    # RabbitMQ discards a message that is requeued more often than this.
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 1}
    fleet.settings.update(
        broker_url=rabbitmq.url,
        broker_transport_options={"confirm_publish": True},
        task_default_queue=name,
        task_queues=[Queue(name, Exchange(name, exchange_type), name, queue_arguments=arguments)],
    )
    check_blocked_wait_queue(fleet, name)


def test_a_blocked_wait_queue_under_worker_eta_task_limit_is_cheap(fleet):
    fleet.settings["worker_eta_task_limit"] = 10
    check_blocked_wait_queue(fleet, "celery")
