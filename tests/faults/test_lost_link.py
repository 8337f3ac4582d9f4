"""The holder cannot reach Redis, or loses a reply."""

import pytest

from celery_singleton_lock import LockLost
from harness import bodies
from harness.execution_log import now
from harness.process import wait_until
from harness.relay import get_script_sha

from ..conftest import POOLS, STATE, every_pool, get_result
from .conftest import LEASE


@pytest.fixture
def link(fleet):
    return fleet.start_relay(fleet.redis)


@pytest.mark.parametrize("pool", [*POOLS, "eventlet"])
def test_a_silent_link_stops_the_body_first(contention, link, pool):
    worker = contention.start(pool, lock_url=link.url)
    holder = contention.hold()
    link.stop_forwarding()

    assert isinstance(get_result(holder), LockLost)
    assert contention.wait_for_contender().start > contention.run.end
    assert contention.run.ending == "Interrupted"  # its `finally` ran
    assert worker.status == "running"


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent"])
def test_the_interrupt_ends_a_blocking_call(contention, link, pool):
    contention.start(pool, lock_url=link.url)
    holder = contention.hold(600, "nap")
    link.stop_forwarding()

    assert isinstance(get_result(holder), LockLost)
    assert contention.wait_for_contender() and contention.run.ending == "Interrupted"


def consume(self, items):
    first = items.pop()
    bodies.work(self, "k", "holder", None)
    return first


@every_pool
def test_on_lost_retry_runs_it_again_with_its_first_arguments(fleet, contention, link, pool):
    fleet.task("consume", consume, lock_key="k", lock_ttl=LEASE, lock_on_lost="retry")
    contention.start(pool, lock_url=link.url)
    holder = contention.send("holder", [1, 2], task="consume")
    fleet.wait_for_start("holder")
    contention.send_contender()
    link.stop_forwarding()
    contention.wait_for_contender()
    link.resume()
    fleet.open_gate("holder")

    assert get_result(holder) == 2
    assert [run.ending for run in fleet.execution_log.list_runs("holder")] == [
        "Interrupted",
        "finished",
    ]


def test_on_lost_continue_only_logs(fleet, contention, link):
    worker = contention.start(
        options={"lock_on_lost": "continue", "expected_limit": 2}, lock_url=link.url
    )
    holder = contention.hold()
    link.stop_forwarding()
    contention.wait_for_contender()  # concurrently: this option waives mutual exclusion
    fleet.open_gate("holder")

    assert get_result(holder) == "holder"
    worker.wait_for_output("lost its lock on 'k'")


@every_pool
@pytest.mark.parametrize("how", ["stubborn", "gil"])
def test_a_body_that_does_not_stop_is_killed_in_time(fleet, contention, link, pool, how):
    worker = contention.start(pool, lock_url=link.url)
    if pool == "prefork":
        bystander = contention.send("holder", "other", "bystander", None, task="plain")
        fleet.wait_for_start("bystander")
    holder = contention.hold(600, how)
    link.stop_forwarding()
    contention.wait_for_contender()

    assert contention.run.end is None
    wait_until(
        lambda: "because its lease could not be renewed in time, and did not stop" in worker.logs()
    )
    if pool == "prefork":
        assert isinstance(get_result(holder), LockLost)
        fleet.open_gate("bystander")
        assert get_result(bystander) == "bystander"
    else:
        wait_until(lambda: worker.list_process_tree() == [])


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_killed_body_is_run_again_if_configured(fleet, contention, link, acks_late):
    contention.start(options={"lock_on_lost": "retry", "acks_late": acks_late}, lock_url=link.url)
    holder = contention.hold(None, "stubborn")
    link.stop_forwarding()
    contention.wait_for_contender()
    link.resume()
    fleet.open_gate("holder")

    assert get_result(holder, timeout=60) == "holder"
    assert [run.ending for run in fleet.execution_log.list_runs("holder")] == [None, "finished"]


def test_an_interrupted_body_takes_its_subprocesses_with_it(contention, link):
    contention.start(lock_url=link.url)
    holder = contention.hold(None, "subprocess")
    link.stop_forwarding()

    assert isinstance(get_result(holder), LockLost)
    contention.wait_for_contender()


def test_an_outage_of_most_of_a_lease_goes_unnoticed_and_is_logged_once(fleet, contention):
    lease = 10
    link = fleet.start_relay(fleet.redis)
    worker = contention.start(options={"lock_ttl": lease}, lock_url=link.url)
    holder = contention.hold()
    link.stop_forwarding()
    wait_until(
        lambda: now() > contention.run.start + 0.6 * lease
    )  # the grant may be its last renewal
    link.resume()
    contention.wait_past_lease(leases=2)

    contention.finish(holder)
    assert (worker.logs().count("Locks are paused"), worker.logs().count("Locks resume")) == (1, 1)


@pytest.mark.parametrize("disconnect", [True, False], ids=["closed", "silent"])
@pytest.mark.parametrize("operation", ["acquire", "release"])
def test_a_lost_reply_strands_nothing(fleet, contention, link, operation, disconnect):
    contention.start(options={"lock_ttl": 300}, lock_url=link.url, slots=1)
    get_result(
        contention.send("holder", "other")
    )  # so that the call is made on a connection in use
    link.drop_reply(get_script_sha(operation), disconnect=disconnect)

    assert get_result(contention.send("holder", "k", "holder")) == "holder"
    assert get_result(contention.send("contender", "k", "contender")) == "contender"
    assert link.pending_reply_faults == 0
    assert len(fleet.execution_log.list_runs("holder")) == 1


@pytest.mark.parametrize(
    ("operation", "expected"), [("acquire", "SoftTimeLimitExceeded"), ("release", "str")]
)
def test_a_soft_time_limit_inside_a_call_strands_nothing(
    fleet, contention, link, operation, expected
):
    contention.start(options={"lock_ttl": 300}, lock_url=link.url, slots=1)
    link.drop_reply(get_script_sha(operation), disconnect=False)

    assert (
        type(get_result(contention.send("holder", "k", "holder", soft_time_limit=1))).__name__
        == expected
    )
    assert len(fleet.execution_log.list_runs("holder")) == (operation == "release")
    assert get_result(contention.send("contender", "k", "contender")) == "contender"
    assert (
        get_result(contention.send("holder", "k", "next")) == "next"
    )  # which reads no stale reply


def test_a_release_that_never_arrives_is_retried(fleet, contention, link):
    contention.start(options={"lock_ttl": 300}, lock_url=link.url)
    holder = contention.hold()
    link.refuse_connections()
    fleet.open_gate("holder")
    assert get_result(holder) == "holder"

    link.resume()
    contention.wait_for_contender()


@pytest.mark.parametrize("policy", [{"lock_on_busy": "drop"}, {"lock_max_retries": 0}])
def test_an_outage_is_not_contention(fleet, contention, link, policy):
    contention.start(options=policy, lock_url=link.url)
    link.refuse_connections()
    result = contention.send("holder")
    wait_until(lambda: result.state == "RETRY")  # after several attempts

    link.resume()
    assert get_result(result) == "job"


def test_a_rerun_is_not_lost_while_the_broker_rejects_it(fleet, contention, link):
    worker = contention.start(options={"lock_on_lost": "retry"}, lock_url=link.url)
    holder = contention.hold()
    fleet.redis.client.execute_command("ACL SETUSER default -lpush")
    link.stop_forwarding()
    wait_until(lambda: "Could not republish" in worker.logs())
    fleet.redis.client.execute_command("ACL SETUSER default +lpush")
    wait_until(lambda: worker.logs().count(f"{holder.id}] received") == 2)
    link.resume()
    fleet.open_gate("holder")

    assert get_result(holder) == "holder"
    assert [run.ending for run in fleet.execution_log.list_runs("holder")] == [
        "Interrupted",
        "finished",
    ]


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_waiting_does_not_count_toward_time_limits(fleet, contention, pool):
    worker = contention.start(pool, options={"soft_time_limit": 1, "time_limit": 2})
    with fleet.locks.hold("k"):
        waiter = contention.send("holder", "k", "waiter")
        wait_until(lambda: worker.logs().count("found its lock busy") > 50)  # 2.5 s at the least

    assert get_result(waiter) == "waiter"
    assert len(fleet.execution_log.list_runs("waiter")) == 1


def test_a_body_whose_lease_redis_has_dropped_is_not_given_a_whole_lease_to_stop(fleet):
    fleet.task("job", lock_ttl=20)
    fleet.start()
    holder = fleet["job"].delay("k", "holder", None, "stubborn")
    fleet.wait_for_start("holder")
    fleet.redis.client.hdel(STATE, "k:k")

    assert isinstance(get_result(holder, timeout=14), LockLost)  # its lease would allow 17 s
