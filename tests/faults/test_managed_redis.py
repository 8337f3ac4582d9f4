"""A managed Redis: one address, servers that change behind it, and a restricted INFO."""

import pytest

from harness.process import wait_until
from harness.servers import start_managed_redis

from ..conftest import STATE, get_result


@pytest.mark.parametrize("info", ["denied", "run_id:0"])
def test_a_failover_that_loses_the_write_and_keeps_the_script_cache(fleet, contention, info):
    primary, replica = (start_managed_redis(fleet, info) for _ in range(2))
    address, replication = fleet.start_relay(replica), fleet.start_relay(primary)

    def move_to(server):
        address.move_to(server.port)
        address.drop_connections()

    def run_a_task_on_each_worker():
        for queue in ("holder", "contender"):
            assert get_result(contention.send(queue, "warm", "warm")) == "warm"

    # The replica was the primary once, so it has run the scripts.
    fleet.settings["lock_url"] = address.url
    contention.start(options={"lock_ttl": 60})
    run_a_task_on_each_worker()
    move_to(primary)
    run_a_task_on_each_worker()
    replica.client.replicaof("127.0.0.1", replication.port)
    primary.client.hset("probe", "replicated", 1)
    wait_until(lambda: replica.client.role()[3] == "connected" and replica.client.exists("probe"))

    replication.stop_forwarding()
    holder = contention.hold()
    assert not replica.client.hexists(STATE, "k:k")
    with contention.let_contender_attempt_first():
        primary.teardown()
        replica.client.replicaof("NO", "ONE")
        move_to(replica)

    assert get_result(contention.send("contender", "other", "other")) == "other"
    contention.finish(holder)
