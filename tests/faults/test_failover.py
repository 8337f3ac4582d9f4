"""The primary is replaced, or the locks move."""

from redis.crc import key_slot

from celery_singleton_lock import LockLost
from harness.process import wait_until
from harness.servers import Cluster, SentinelGroup

from ..conftest import get_result

SLOT = key_slot(b"celery-singleton-lock")


def test_a_sentinel_failover_that_loses_the_write(fleet, contention):
    group = SentinelGroup(fleet, through_relay=True)
    fleet.settings["lock_url"] = group.url
    contention.start(options={"lock_ttl": 60})
    # The replica stays connected but replicates no lock. The Sentinels' INFO has "state" too.
    group.link.discard_replies_from(b"}:state")
    holder = contention.hold()
    assert not group.replica.client.hexists("{celery-singleton-lock}:state", "k:k")
    with contention.let_contender_attempt_first():
        group.primary.teardown()
        group.link.drop_connections()
        wait_until(group.has_failed_over, timeout=60)

    assert get_result(contention.send("contender", "other", "other")) == "other"
    contention.finish(holder)


def test_a_worker_cut_off_with_the_old_primary_stops_acquiring_there(fleet, contention):
    """The holder reaches only the old primary. The contender reaches all the other nodes."""
    group = SentinelGroup(fleet, through_relay=True)
    fleet.settings["lock_url"] = group.url
    links = [fleet.start_relay(sentinel) for sentinel in group.sentinels]
    # The Sentinels announce the relay, so the partition must exclude the holder's connections.
    worker = contention.start(lock_url=group.build_url(links))
    holder = contention.hold()
    group.link.disconnect_all_except([process.pid for process in worker.list_process_tree()])
    for link in links:
        link.stop_forwarding()
    wait_until(group.has_failed_over, timeout=60)

    assert isinstance(get_result(holder), LockLost)
    contention.wait_for_contender()
    second = contention.send("contender", "k2", "second", None)
    fleet.wait_for_start("second")
    stray = contention.send("holder", "k2", "stray")
    wait_until(lambda: stray.state != "PENDING")
    assert "no majority of Sentinels" in str(stray.result)
    assert group.primary.client.role()[0] == "master"

    for link in links:
        link.resume()
    fleet.open_gate("second")
    assert (get_result(second), get_result(stray)) == ("second", "stray")


def test_a_cluster_failover_that_loses_the_write(fleet, contention):
    cluster = Cluster(fleet, SLOT)
    fleet.settings["lock_url"] = cluster.url
    contention.start(options={"lock_ttl": 60})
    cluster.owner.client.execute_command("ACL SETUSER default -psync -sync")
    cluster.owner.client.client_kill_filter(_type="slave")
    holder = contention.hold()
    with contention.let_contender_attempt_first():
        cluster.owner.teardown()
        wait_until(lambda: cluster.replica.client.role()[0] == "master", timeout=60)

    assert get_result(contention.send("contender", "other", "other"), timeout=60) == "other"
    contention.finish(holder)


def test_moving_the_cluster_slot(fleet, contention):
    cluster = Cluster(fleet, SLOT)
    cluster.tolerate_stalls()
    fleet.settings["lock_url"] = cluster.url
    contention.start(options={"lock_ttl": 60})
    holder = contention.hold()
    cluster.move_slot()

    assert get_result(contention.send("contender", "other", "other"), timeout=60) == "other"
    assert cluster.neighbour.client.hexists("{celery-singleton-lock}:state", "k:k")
    contention.finish(holder)
