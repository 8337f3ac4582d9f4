"""Waiters leave RabbitMQ's prefetch count to other tasks, also where it is fixed per consumer."""

import uuid

import pytest
from celery.worker.consumer.tasks import Tasks
from kombu import Queue, common

from celery_singleton_lock.testing import held_elsewhere
from celery_singleton_lock.worker.brokers import rabbitmq as rabbitmq_broker
from harness.process import wait_until

from ..conftest import get_result

pytestmark = pytest.mark.xdist_group("rabbitmq")
WAITER_COUNT = 30


@pytest.fixture
def queue(fleet, rabbitmq):
    name = uuid.uuid4().hex
    fleet.settings.update(broker_url=rabbitmq.url, task_default_queue=name)
    fleet.task("job", lock_retry_delay=500)
    return name


def send_waiters(fleet, queue, count=WAITER_COUNT):
    expected_count = fleet.locks.status("k").waiting + count
    results = [fleet["job"].apply_async(queue=queue) for _ in range(count)]
    wait_until(lambda: fleet.locks.status("k").waiting == expected_count)
    return results


def get_queue_status(fleet, queue):
    with fleet.app.connection() as connection:
        return connection.default_channel.queue_declare(queue, passive=True)


def send_member(self):
    return self.app.tasks["plain"].delay("other", "member").id


@pytest.mark.parametrize(("pool", "multiplier"), [("prefork", 4), ("prefork", 1), ("gevent", 1)])
def test_other_tasks_run_behind_waiters_on_each_queue(fleet, queue, pool, multiplier):
    temporary = f"{queue}-temporary"  # RabbitMQ deletes it with its last consumer
    fleet.settings["task_queues"] = [
        Queue(queue, routing_key=queue),
        Queue(temporary, routing_key=temporary, auto_delete=True),
    ]
    fleet.task("root", send_member, lock_key="other", lock_scope="workflow")
    [worker] = fleet.start(
        pool, queues=f"{queue},{temporary}", worker_prefetch_multiplier=multiplier
    )
    with held_elsewhere(fleet.app, "k"):
        results = send_waiters(fleet, queue) + send_waiters(fleet, temporary)
        for name in (queue, temporary):
            assert get_result(fleet["echo"].apply_async((name,), queue=name)) == name
        assert get_result(fleet.app.AsyncResult(get_result(fleet["root"].delay()))) == "member"

        control = {"reply": True, "limit": 1, "timeout": 30}
        assert fleet.app.control.cancel_consumer(queue, **control)
        wait_until(lambda: get_queue_status(fleet, queue).consumer_count == 0)
        unfetched = fleet["echo"].delay("unfetched")
        results += send_waiters(fleet, temporary, 10)
        # Message count and consumer count. The queue's waiters have been requeued.
        wait_until(lambda: get_queue_status(fleet, queue)[1:] == (31, 0))

        assert fleet.app.control.add_consumer(queue, **control)
        assert get_result(unfetched) == "unfetched"
        results += send_waiters(fleet, queue, 10)

    assert [get_result(result) for result in results] == ["job"] * len(results)
    assert len(fleet.execution_log.list_runs("job")) == len(results)
    assert "Connection to broker lost" not in worker.logs()


def test_one_waiter_leaves_no_slot_idle(fleet, queue):
    fleet.task("late", base=None, acks_late=True)
    fleet.start("threads", slots=4, queues=queue, worker_prefetch_multiplier=1)
    with held_elsewhere(fleet.app, "k"):
        send_waiters(fleet, queue, 1)
        for index in range(4):
            fleet["late"].delay(f"other{index}", "late", None)
        fleet.wait_for_start("late", 4)


def use_global_qos(app):
    """Select the mode that Celery selects for RabbitMQ 3."""
    Tasks.qos_global = lambda self, consumer: True


@pytest.mark.parametrize(
    ("pool", "prepare"), [("prefork", None), ("gevent", None), ("prefork", use_global_qos)]
)
def test_a_reconnect_restores_the_configured_prefetch_count(fleet, rabbitmq, queue, pool, prepare):
    relay = fleet.start_relay(rabbitmq)
    broker_url = rabbitmq.url.replace(str(rabbitmq.port), str(relay.port))
    fleet.task("late", base=None, acks_late=True)
    [worker] = fleet.start(pool, queues=queue, broker_url=broker_url, prepare=prepare)
    fleet["plain"].delay("other", "running", None)  # so that Celery reduces a global count
    fleet.wait_for_start("running")
    with held_elsewhere(fleet.app, "k"):
        results = send_waiters(fleet, queue)
        relay.drop_connections()
        wait_until(lambda: worker.logs().count("] received") == 1 + 2 * WAITER_COUNT)
        assert get_result(fleet["echo"].delay(1)) == 1
        fleet.open_gate("running")

    assert [get_result(result) for result in results] == ["job"] * WAITER_COUNT
    assert len(fleet.execution_log.list_runs("job")) == WAITER_COUNT
    [stats] = fleet.app.control.inspect(limit=1, timeout=30).stats().values()
    assert stats["prefetch_count"] == 8
    if pool == "prefork":  # a full gevent pool stops reading from the broker
        for index in range(20):
            fleet["late"].delay(f"other{index}", "late", None)
        fleet.wait_for_start("late", 2)
        wait_until(lambda: get_queue_status(fleet, queue).message_count == 20 - 8)


def lower_the_maximum_global_prefetch(app):
    use_global_qos(app)
    common.PREFETCH_COUNT_MAX, rabbitmq_broker._MAX_GLOBAL_PREFETCH = 25, 20


def test_the_prefetch_limit_outlasts_more_waiters_than_amqp_can_count(fleet, queue):
    fleet.task("late", base=None, acks_late=True)
    [worker] = fleet.start(queues=queue, prepare=lower_the_maximum_global_prefetch)
    with held_elsewhere(fleet.app, "k"):
        results = send_waiters(fleet, queue, 50)
        for index in range(40):
            fleet["late"].delay(f"other{index}", "late", None)
        fleet.wait_for_start("late", 2)
        # A replaced consumer may leave one more prefetch count of messages with the worker.
        wait_until(lambda: 40 - 2 * 8 <= get_queue_status(fleet, queue).message_count <= 40 - 2)
        fleet.open_gate("late")

    assert [get_result(result) for result in results] == ["job"] * 50
    assert "QoS: Disabled" not in worker.logs()
