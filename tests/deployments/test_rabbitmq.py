"""RabbitMQ as the broker, with the locks in the result backend's Redis."""

import signal
import uuid
from types import SimpleNamespace

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_singleton_lock import LockSkipped
from celery_singleton_lock.celery_compat.channels import get_message_queue
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import every_pool, get_result

pytestmark = pytest.mark.xdist_group("rabbitmq")


@pytest.fixture
def queue(fleet, rabbitmq):
    name = uuid.uuid4().hex
    fleet.settings.update(broker_url=rabbitmq.url, task_default_queue=name)
    return name


def use_quorum(fleet, queue, exchange_type):
    exchange = Exchange(queue, type=exchange_type)
    arguments = {"x-queue-type": "quorum"}
    fleet.settings["task_queues"] = [Queue(queue, exchange, queue, queue_arguments=arguments)]
    fleet.settings["broker_transport_options"] = {"confirm_publish": True}


@every_pool
def test_a_classic_queue_notifies_its_waiters_in_order(fleet, queue, pool):
    fleet.task("job", lock_retry_delay=500)
    fleet.start(pool, queues=queue)
    with held_elsewhere(fleet.app, "k"):
        for n in range(20):
            fleet["job"].delay("k", f"job{n}")
            wait_until(lambda: fleet.locks.status("k").waiting == n + 1)  # noqa: B023

    fleet.wait_for_finish("job19")
    assert [run.name for run in fleet.execution_log.list_runs()] == [f"job{n}" for n in range(20)]


def test_a_waiter_that_expires_does_not_vanish(fleet, queue):
    fleet.task("job")
    fleet.start(queues=queue)
    with held_elsewhere(fleet.app, "k"):
        assert isinstance(get_result(fleet["job"].apply_async(expires=2)), LockSkipped)


def test_a_broadcast_waits_through_a_quiet_period(fleet, queue):
    fleet.settings["task_queues"] = [Broadcast(queue)]
    server = fleet.start_lock_redis()
    fleet.task("job")
    fleet.start(queues=queue)
    server.client.flushall()
    assert get_result(fleet["job"].apply_async(queue=queue)) == "job"


def test_a_draining_worker_requeues_its_waiters(fleet, queue):
    fleet.task("job", lock_retry_delay=500)
    [old] = fleet.start(queues=queue)
    fleet["plain"].delay("other", "long", None)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay()
        wait_until(lambda: waiter.state == "RETRY")
        fleet.start(queues=queue)
        old.kill(signal.SIGTERM)
        old.wait_for_output("Warm shutdown")  # otherwise this worker could still run the waiter

    assert get_result(waiter) == "job"
    assert old.status == "running"


@pytest.mark.parametrize("exchange_type", ["topic", "direct"])
def test_waiters_on_a_quorum_queue_starve_nothing(fleet, queue, exchange_type):
    use_quorum(fleet, queue, exchange_type)
    fleet.task("job", **({"lock_retry_delay_max": 2} if exchange_type == "topic" else {}))
    [worker] = fleet.start(queues=queue)
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay() for _ in range(30)]  # the prefetch count is 8
        wait_until(lambda: fleet.locks.status("k").waiting == 30)
        assert get_result(fleet["echo"].delay(1)) == 1

    assert [get_result(result, timeout=90) for result in results] == ["job"] * 30
    assert len(fleet.execution_log.list_runs()) == 30
    assert "Direct exchanges are not supported" not in worker.logs()


@pytest.mark.parametrize("pool", ["gevent", "threads"])
def test_a_full_pool_shuts_down_while_messages_keep_coming(fleet, queue, pool):
    fleet.settings["broker_transport_options"] = {"confirm_publish": True}
    fleet.task("job")
    [worker] = fleet.start(pool, slots=2, queues=queue)
    with held_elsewhere(fleet.app, "k"):
        # So that the message is republished.
        fleet["job"].apply_async(("k", "waiter"), expires=600)
        wait_until(lambda: fleet.locks.status("k").waiting)
        for n in range(40):
            fleet["job"].apply_async((f"k{n}", "other", 0.3), ignore_result=True)
        fleet.wait_for_start("other", 3)
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status != "running")


def test_compat_names_the_queue_that_a_message_came_from(fleet, queue):
    with fleet.app.connection() as broker, broker.SimpleQueue(queue) as simple:
        simple.put("message")
        consumer = SimpleNamespace(task_consumer=simple.consumer)
        assert get_message_queue(consumer, simple.get(timeout=10)) == queue
