"""A backlog belongs to the fleet: any idle worker of its queue runs it."""

import signal
import time
import uuid
from collections import Counter

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_singleton_lock.store.capacity import read_queue_loads
from celery_singleton_lock.store.messages import QueueLoad
from celery_singleton_lock.testing import held_elsewhere
from harness.execution_log import count_max_concurrent
from harness.process import wait_until
from tests.conftest import get_result, on_rabbitmq

CLASSIC, QUORUM = (pytest.param(name, marks=on_rabbitmq) for name in ("classic", "quorum"))


@pytest.fixture
def queue(fleet, broker, request):
    """Return the name of a new queue on `broker`."""
    name = uuid.uuid4().hex
    if broker != "redis":
        fleet.settings |= {
            "lock_url": fleet.redis.url,
            "broker_url": request.getfixturevalue("rabbitmq").url,
            "task_queues": [Queue(name, queue_arguments={"x-queue-type": broker})],
        }
    fleet.settings["task_default_queue"] = name
    return name


def count_waiters(fleet):
    return sum(load.waiter_count for load in read_queue_loads(fleet.locks._store))


def count_receipts(fleet):
    return sum(worker.logs().count("] received") for worker in fleet.workers)


def fill_slots(fleet, name, count):
    """Start `count` plain tasks that run until the gate `name` opens."""
    for index in range(count):
        fleet["plain"].delay(f"{name}{index}", name, None)
    fleet.wait_for_start(name, count)


@pytest.mark.parametrize("broker", ["redis", QUORUM])
def test_readers_spread_over_workers_that_join(fleet, queue):
    fleet.task("read", lock_limit="shared", expected_limit=10, lock_retry_delay=500)
    fleet.start(queues=queue)
    with held_elsewhere(fleet.app, "k"):
        for _ in range(30):
            fleet["read"].delay("k", "read", None)
        wait_until(lambda: count_waiters(fleet) == 30)
        fleet.start("threads", "prefork", queues=queue, slots=3)

    fleet.wait_for_start("read", 8)
    runs_by_worker = Counter(run.notes["worker"] for run in fleet.execution_log.list_runs("read"))
    assert sorted(runs_by_worker.values()) == [2, 3, 3]
    fleet.open_gate("read")
    fleet.wait_for_finish("read", 30)
    wait_until(lambda: count_waiters(fleet) == 0)
    assert len(fleet.execution_log.list_runs("read")) == 30


@pytest.mark.parametrize(
    ("broker", "pool"),
    [
        ("redis", "prefork"),
        ("redis", "gevent"),
        pytest.param("classic", "threads", marks=on_rabbitmq),
    ],
)
def test_ordered_waiters_leave_a_full_worker_only_for_an_idle_one(fleet, queue, pool):
    fleet.task("job", lock_ordered=True, lock_retry_delay=500)
    fleet.start(pool, queues=queue)
    names = [str(index) for index in range(40)]
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay("k", name) for name in names]
        wait_until(lambda: count_waiters(fleet) == len(names))
        fill_slots(fleet, "first", 2)
    wait_until(lambda: read_queue_loads(fleet.locks._store) == [QueueLoad(queue, len(names), 1)])
    time.sleep(0.5)  # several times the timeout for a slot
    assert count_receipts(fleet) == len(names) + 2

    fleet.start(queues=queue)
    assert [get_result(result) for result in results] == names
    assert [run.name for run in fleet.execution_log.list_runs()][2:] == names

    fleet.open_gate("first")  # the first worker fetches again
    fleet.workers[1].kill()
    time.sleep(1.1)  # for its last fetch to end
    assert get_result(fleet["echo"].delay(1)) == 1


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_shutdown_returns_an_ordered_call_that_has_no_slot(fleet, pool):
    fleet.task("job", lock_ordered=True)
    [worker] = fleet.start(pool)
    fill_slots(fleet, "long", 2)
    results = [fleet["job"].delay("k", name) for name in "ab"]
    wait_until(lambda: count_receipts(fleet) == 4)
    worker.kill(signal.SIGTERM)
    worker.wait_for_output("Warm shutdown")

    fleet.start()
    assert [*map(get_result, results)] == ["a", "b"]
    assert worker.status == "running"


@pytest.mark.parametrize("broker", [CLASSIC])
def test_a_durable_fanout_queue_is_not_a_broadcast(fleet, queue):
    fleet.settings["task_queues"] = [Queue(queue, Exchange(queue, type="fanout"))]
    fleet.task("job")
    [worker] = fleet.start(queues=queue)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].apply_async(queue=queue)
        wait_until(lambda: waiter.state == "RETRY")
        worker.kill()

    fleet.start(queues=queue)
    assert get_result(waiter) == "job"


def test_the_pool_grows_for_waiters_that_become_runnable(fleet):
    fleet.task("read", lock_limit="shared", expected_limit=10, lock_retry_delay=500)
    [worker] = fleet.start(words=["--autoscale", "6,1"], env={"AUTOSCALE_KEEPALIVE": "500"})
    with held_elsewhere(fleet.app, "k"):
        for count in range(1, 9):  # one at a time, so that the pool does not grow for them now
            fleet["read"].delay("k", "read", None)
            wait_until(lambda: fleet.locks.status("k").waiting == count)  # noqa: B023
        assert worker.logs().count("Scaling up") < 5
    fleet.wait_for_start("read", 6)
    fleet.open_gate("read")


@pytest.mark.parametrize("broker", ["redis", CLASSIC])
def test_cancel_consumer_returns_the_waiters_in_order(fleet, queue):
    fleet.task("job", lock_retry_delay=500)
    fleet.start(queues=queue)
    names = [str(index) for index in range(20)]
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay("k", name) for name in names]
        wait_until(lambda: count_waiters(fleet) == len(names))
        wait_until(lambda: fleet.app.control.cancel_consumer(queue, reply=True, limit=1, timeout=3))
        wait_until(lambda: count_waiters(fleet) == 0)
    time.sleep(0.5)
    assert fleet.execution_log.list_runs() == []

    # After the queue positions of the requeued waiters expire.
    with fleet.locks.hold("k", wait=30):
        fleet.app.control.add_consumer(queue)
        wait_until(lambda: count_waiters(fleet) == len(names))
    assert [get_result(result) for result in results] == names
    assert [run.name for run in fleet.execution_log.list_runs()] == names


@pytest.mark.parametrize("broker", [CLASSIC])
def test_each_worker_runs_a_broadcast_unless_it_is_dropped(fleet, queue):
    fleet.settings["task_queues"] = [Broadcast(queue)]
    fleet.task("job")
    fleet.task("ordered", lock_ordered=True)
    fleet.task("drop", lock_on_busy="drop")
    workers = [fleet.launch(queues=queue, task_queues=[Broadcast(queue)]) for _ in range(2)]
    fleet.ready()

    def has_reached_both_workers():
        fleet["echo"].apply_async([1], queue=queue)
        return all("echo[" in worker.logs() for worker in workers)

    wait_until(has_reached_both_workers)
    for name in ("job", "ordered"):
        fleet[name].apply_async(("k", name, 0.3), queue=queue)
        fleet.wait_for_finish(name, 2)
        assert len({run.notes["worker"] for run in fleet.execution_log.list_runs(name)}) == 2
    assert count_max_concurrent(fleet.execution_log.list_runs()) == 1

    result = fleet["drop"].apply_async(("other", "drop", None), queue=queue)
    wait_until(lambda: any("Ignoring its duplicate" in worker.logs() for worker in workers))
    fleet.open_gate("drop")
    assert get_result(result) == "drop"
    assert len(fleet.execution_log.list_runs()) == 5


def test_a_backlog_that_fills_redis_drains(fleet):
    server = fleet.start_lock_redis().client
    fleet.task("job", lock_retry_delay=500, ignore_result=True)
    [worker] = fleet.start("threads", level="WARNING")
    with held_elsewhere(fleet.app, "k"):
        fleet["job"].delay()
        wait_until(lambda: server.pubsub_channels("*:standby"))
        server.config_set("maxmemory", server.info("memory")["used_memory"] // 2)
        for _ in range(599):
            fleet["job"].delay()
        wait_until(lambda: count_waiters(fleet) == 600)
        assert fleet.locks.status("k").waiting < 600
        fleet["job"].delay("other", "other key")
        fleet.wait_for_finish("other key")
    fleet.wait_for_finish("job", 600, timeout=40)
    assert worker.logs().count("is full") in (1, 2)
