"""A busy task's message stays with the worker that received it."""

import json
import threading
from contextlib import contextmanager, suppress

from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import every_pool, get_result


@contextmanager
def capture_events(fleet):
    """Yield a list that collects the fleet's events, as Flower receives them."""
    events, done = [], threading.Event()

    def listen():
        with fleet.app.connection_for_read() as broker:
            receiver = fleet.app.events.Receiver(broker, handlers={"*": events.append})
            with receiver.consumer_context(wakeup=False) as (connection, _, _):
                while not done.is_set():
                    with suppress(TimeoutError):
                        connection.drain_events(timeout=0.1)

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        wait_until(lambda: fleet["echo"].delay(0).get(timeout=30) or events)
        yield events
    finally:
        done.set()
        listener.join()


def wait_on_worker_timer(fleet, seconds):
    """Wait `seconds` on the worker's own timer, so that all of its earlier timers have fired."""
    assert get_result(fleet["echo"].apply_async((1,), countdown=seconds)) == 1


@every_pool
def test_a_waiter_is_one_message_however_many_attempts_it_makes(fleet, pool):
    fleet.task("job", lock_retry_delay=0.1, lock_retry_delay_max=0.1)
    redis = fleet.redis.client
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay()
        tag = json.loads(redis.lindex("celery", 0))["properties"]["delivery_tag"]
        [worker] = fleet.start(pool)
        wait_until(lambda: waiter.state == "RETRY")
        wait_on_worker_timer(fleet, 1)

        assert worker.logs().count(f"{waiter.id}] received") == 1
        wait_until(lambda: redis.hkeys("unacked") == [tag])
        assert fleet.locks.status("k").waiting == 1
        assert f"{waiter.id}] found its lock busy" in worker.logs()
        inspect = fleet.app.control.inspect(limit=1, timeout=5)
        wait_until(lambda: waiter.id in str(inspect.scheduled()))

    assert get_result(waiter) == "job"
    assert worker.logs().count(f"{waiter.id}] received") == 1
    wait_until(lambda: not redis.exists("unacked"))


def test_one_denial_is_one_retried_event(fleet):
    fleet.task("job", lock_retry_delay=500)
    fleet.start(words=["-E"])

    def list_event_types(result):
        return [event["type"] for event in events if event.get("uuid") == result.id]

    with capture_events(fleet) as events:
        with held_elsewhere(fleet.app, "k"):
            first = fleet["job"].delay()
            wait_until(lambda: "task-retried" in list_event_types(first))
            second = fleet["job"].delay()  # it joins an existing wait queue
            wait_until(lambda: "task-retried" in list_event_types(second))
            wait_on_worker_timer(fleet, 1)
        wait_until(
            lambda: (
                "task-succeeded" in list_event_types(first)
                and "task-succeeded" in list_event_types(second)
            )
        )

    assert [list_event_types(result).count("task-retried") for result in (first, second)] == [1, 1]


def test_waiters_run_in_order_when_each_task_gets_a_new_process(fleet):
    fleet.task("job", lock_retry_delay=500)
    [worker] = fleet.start(words=["--max-tasks-per-child=1"])
    names = [f"job{n}" for n in range(6)]
    with held_elsewhere(fleet.app, "k"):
        for count, name in enumerate(names, 1):
            fleet["job"].delay("k", name)
            wait_until(lambda: fleet.locks.status("k").waiting == count)  # noqa: B023

    wait_until(lambda: len(fleet.execution_log.list_finished_runs()) == len(names), timeout=90)
    assert [run.name for run in fleet.execution_log.list_runs()] == names
    assert worker.logs().count("] received") == len(names)
