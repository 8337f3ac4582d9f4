"""A message delivered twice runs once, and one that only resembles a duplicate still runs."""

import signal
import time
import uuid
from collections import Counter

import pytest

from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result


def disconnect_broker(fleet):
    fleet.redis.client.client_kill_filter(_type="normal", skipme=True)


def group_runs_by_task(fleet):
    return Counter(run.notes["id"] for run in fleet.execution_log.list_runs())


def test_a_body_that_celery_cancels_with_its_connection_runs_again(fleet):
    fleet.start_lock_redis()
    fleet.settings["worker_cancel_long_running_tasks_on_connection_loss"] = True
    fleet.task("job", acks_late=True)
    fleet.start()
    fleet["job"].delay("k", "job", None)
    fleet.wait_for_start("job")
    wait_until(lambda: any(fleet.app.control.inspect(limit=1, timeout=10).active().values()))
    disconnect_broker(fleet)
    fleet.wait_for_start("job", 2)


@pytest.mark.parametrize(("event", "seconds"), [("cut", 0), ("cut", 2), ("shutdown", 0)])
def test_a_task_that_was_in_transit_to_a_pool_process_runs_once(fleet, event, seconds):
    fleet.start_lock_redis()
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start()
    pool = set(worker.popen.children()) - {worker.get_watchdog()}
    for process in pool:
        process.suspend()
    fleet["job"].delay("k", "job", seconds)
    worker.wait_for_output("] received")
    wait_until(lambda: any(fleet.app.control.inspect(limit=1, timeout=10).reserved().values()))
    if event == "cut":
        disconnect_broker(fleet)
        wait_until(lambda: worker.logs().count("Connected to redis") == 2)
    else:
        worker.kill(signal.SIGTERM)
        worker.wait_for_output("Warm shutdown")
        fleet.start()
    for process in pool:
        process.resume()

    fleet.wait_for_finish("job")
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    wait_until(lambda: event == "cut" or worker.status == "exited")
    assert len(fleet.execution_log.list_runs()) == 1


def test_a_task_that_was_in_transit_to_a_process_that_died_still_runs(fleet):
    fleet.settings["worker_proc_alive_timeout"] = 60
    fleet.start_lock_redis()
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start(slots=1)
    [process] = set(worker.popen.children()) - {worker.get_watchdog()}
    process.suspend()
    fleet["job"].delay()
    wait_until(lambda: any(fleet.app.control.inspect(limit=1, timeout=10).reserved().values()))
    before = set(worker.popen.children())
    process.kill()
    deadline = time.monotonic() + 30
    while not (replacements := set(worker.popen.children()) - before):  # before it takes the task
        assert time.monotonic() < deadline
    [replacement] = replacements
    replacement.suspend()
    disconnect_broker(fleet)
    worker.wait_for_output("Connection to broker lost")
    time.sleep(0.5)  # Celery empties the pool's queues
    replacement.resume()
    fleet.wait_for_finish("job")


def test_a_cold_shutdown_raises_nothing(fleet):
    fleet.task("job", acks_late=True)
    [worker] = fleet.start(slots=1)
    fleet["job"].delay("k", "job", None)
    fleet.wait_for_start("job")
    worker.kill(signal.SIGQUIT)
    wait_until(lambda: worker.status == "exited")
    assert "Error on terminating" not in worker.logs()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_acknowledgements_that_a_redis_broker_lost_are_repeated(fleet, pool):
    fleet.start_lock_redis()
    fleet.task("job", ignore_result=True)
    fleet.start(pool, slots=4)
    with held_elsewhere(fleet.app, "k"):
        sent = [fleet["job"].delay("k", "job", 0.02).id for _ in range(60)]
        wait_until(lambda: fleet.locks.status("k").waiting == len(sent))
    for finished in (10, 25, 40):
        fleet.wait_for_finish("job", finished)
        disconnect_broker(fleet)

    fleet.wait_for_finish("job", len(sent), timeout=60)
    fleet.redeliver(*fleet.redis.client.hkeys("unacked"))
    wait_until(lambda: not fleet.redis.client.exists("celery", "unacked"))
    assert group_runs_by_task(fleet) == Counter(sent)


@pytest.mark.xdist_group("rabbitmq")
def test_rabbitmq_delivers_again_what_has_run_and_it_runs_once(fleet, rabbitmq):
    link, queue = fleet.start_relay(rabbitmq), uuid.uuid4().hex
    fleet.settings.update(broker_url=rabbitmq.url, task_default_queue=queue)
    fleet.task("job", ignore_result=True)
    url = rabbitmq.url.replace(str(rabbitmq.port), str(link.port))
    fleet.start(slots=4, queues=queue, broker_url=url)
    with held_elsewhere(fleet.app, "k"):
        sent = [fleet["job"].delay("k", "job", 0.02).id for _ in range(100)]
        wait_until(lambda: fleet.locks.status("k").waiting == len(sent))
    for finished in (10, 30, 50, 70):
        fleet.wait_for_finish("job", finished)
        link.drop_connections()

    wait_until(lambda: len(group_runs_by_task(fleet)) == len(sent), timeout=60)
    wait_until(lambda: fleet.locks.list() == [])
    assert group_runs_by_task(fleet) == Counter(sent)


def test_another_message_with_the_same_id_is_no_duplicate(fleet):
    fleet.task("job", lock_retry_delay=0.5, lock_retry_delay_max=0.5)
    fleet.start()
    with held_elsewhere(fleet.app, "a"):
        fleet["job"].apply_async(("a", "first"), task_id="sync")
        wait_until(lambda: fleet.locks.status("a").waiting)
        fleet["job"].apply_async(("b", "second"), task_id="sync")
        fleet.wait_for_finish("second")
    fleet.wait_for_finish("first")


def replace_itself(self, key, name):
    bodies.work(self, key, name)
    return self.replace(self.app.tasks["echo"].s(1))


def freeze_a_waiter(fleet, *args, **options):
    """Return a waiter's result and its frozen worker, after redelivery to another worker."""
    [frozen] = fleet.start()
    other = fleet.launch(queues="other")
    with held_elsewhere(fleet.app, "k"):
        other.ready()
        result = fleet["job"].apply_async(args, **options)
        wait_until(lambda: result.state == "RETRY")
        frozen.kill(signal.SIGSTOP)
        fleet.app.control.add_consumer("celery", destination=["worker2@fleet"])
        other.wait_for_output(f"{result.id}] received")
    return result, frozen


def test_a_resumed_worker_does_not_rerun_a_task_that_replaced_itself(fleet):
    fleet.task("job", replace_itself, lock_key="{key}", lock_ttl=3)
    _, frozen = freeze_a_waiter(fleet, "k", "job")
    fleet.wait_for_finish("job")
    frozen.kill(signal.SIGCONT)
    frozen.wait_for_output("Ignoring its duplicate")
    assert len(fleet.execution_log.list_runs()) == 1


def test_a_resumed_worker_does_not_expire_a_task_that_runs_elsewhere(fleet):
    fleet.task("job", lock_ttl=3)
    result, frozen = freeze_a_waiter(fleet, "k", "job", None, expires=9)
    fleet.wait_for_start("job")
    time.sleep(8)  # the message is over a second old by now
    frozen.kill(signal.SIGCONT)
    frozen.wait_for_output(f"is held by job[{result.id}]")
    assert result.state != "REVOKED"
    fleet.open_gate("job")
    assert get_result(result) == "job"


def test_a_waiter_that_was_spilled_expires_as_a_small_one_does(fleet):
    fleet.task("job", lock_skip_result="skipped")
    fleet.start()
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].apply_async(kwargs={"payload": "x" * 7_000_000}, expires=3)
        assert get_result(result) == "skipped"


def test_a_resumed_worker_does_not_rerun_what_another_ran_after_a_data_loss(fleet):
    server = fleet.start_lock_redis()
    fleet.task("job", lock_ttl=3)
    [frozen] = fleet.start()
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].delay()
        wait_until(lambda: result.state == "RETRY")
        frozen.kill(signal.SIGSTOP)
        fleet.start(queues="other")
        wait_until(lambda: fleet.redis.client.llen("celery"))
    server.client.flushall()
    fleet.start()
    assert get_result(result) == "job"
    frozen.kill(signal.SIGCONT)
    wait_until(
        lambda: "Ignoring its duplicate" in frozen.logs() or fleet.execution_log.list_runs()[1:]
    )
    assert len(fleet.execution_log.list_runs()) == 1
