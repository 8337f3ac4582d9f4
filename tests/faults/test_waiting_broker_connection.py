"""A Redis broker closes its clients' connections."""

import pytest

from celery_singleton_lock.testing import held_elsewhere
from celery_singleton_lock.worker.brokers.base import Broker
from harness.process import wait_until

from ..conftest import get_result


def test_kombu_loses_a_plain_task_whose_fetch_is_cut_off(fleet):
    """BRPOP removes the message, and only the worker that gets the reply writes it to `unacked`."""
    fleet.settings["broker_transport_options"] = {"polling_interval": 10}  # BRPOP's timeout
    [worker] = fleet.start()
    redis = fleet.redis.client
    lost = fleet["plain"].apply_async(queue="secondary")

    def has_just_begun_to_fetch(client):
        return client["cmd"] == "brpop" and "b" in client["flags"] and int(client["idle"]) < 5

    [fetcher] = wait_until(lambda: list(filter(has_just_begun_to_fetch, redis.client_list())))
    # In one write, so that Redis closes the connection before it has sent the reply.
    both = redis.pipeline(transaction=False)
    both.rpoplpush("secondary", "celery").client_kill_filter(_id=fetcher["id"]).execute()

    assert get_result(fleet["echo"].delay(1)) == 1
    wait_until(lambda: not redis.exists("secondary", "celery", "unacked"))
    assert lost.id not in worker.logs()
    assert lost.state == "PENDING"


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_queued_waiters_run_once_while_the_brokers_connections_are_killed(fleet, pool):
    fleet.start_lock_redis()
    fleet.task("job", ignore_result=True)
    [worker] = fleet.start(pool)
    with held_elsewhere(fleet.app, "k"):
        sent = [fleet["job"].delay("k", "job", 0.02).id for _ in range(100)]
        wait_until(lambda: fleet.locks.status("k").waiting == len(sent))

    for finished in range(5, len(sent), 10):
        fleet.wait_for_finish("job", finished)
        fleet.redis.client.client_kill_filter(_type="normal", skipme=True)

    fleet.wait_for_finish("job", len(sent))
    wait_until(lambda: fleet.locks.status("k").waiting == 0)
    assert sorted(run.notes["id"] for run in fleet.execution_log.list_runs()) == sorted(sent)
    # A requeued waiter must be fetched again, and kombu can lose a task during a fetch.
    # Only a task that has run may be redelivered, if its acknowledgement was lost.
    wait_until(
        lambda: (log := worker.logs()).count("] received") - log.count(" has run.") == len(sent)
    )


def republish_after_1_second(app):
    Broker.republish_after = 1


def test_any_other_transport_republishes_a_waiter(fleet):
    fleet.settings["broker_transport_options"] = {"ack_emulation": False}
    fleet.task("job")
    [worker] = fleet.start(prepare=republish_after_1_second)
    with held_elsewhere(fleet.app, "k"):
        result = fleet["job"].delay()
        wait_until(lambda: worker.logs().count("] received") > 2)

    assert get_result(result) == "job"
    assert len(fleet.execution_log.list_runs()) == 1
