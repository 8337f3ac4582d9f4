"""Connections are dropped silently, or a Cluster's nodes are replaced behind its endpoint."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from celery_singleton_lock.testing import held_elsewhere
from harness.process import find_free_port, wait_until
from harness.servers import SentinelGroup

from ..conftest import get_result, is_granted

SLOT_COUNT = 16384


def start_cluster_node(fleet):
    """Return a Cluster of one node, and the relay that it announces as its address."""
    node = fleet.start_redis("--cluster-enabled", "yes", "--cluster-port", find_free_port())
    relay = fleet.start_relay(node)
    node.client.config_set("cluster-announce-ip", "127.0.0.1", "cluster-announce-port", relay.port)
    node.client.execute_command("cluster", "ADDSLOTSRANGE", 0, SLOT_COUNT - 1)
    wait_until(lambda: "cluster_state:ok" in node.client.execute_command("cluster", "INFO"))
    return node, relay


def connect_through_relays(fleet, topology):
    """Set lock_url, and return the relays that carry all of the lock's connections."""
    if topology == "single":
        relay = fleet.start_relay(fleet.redis)
        fleet.settings["lock_url"] = relay.url
        return [relay]
    if topology == "cluster":
        _, relay = start_cluster_node(fleet)
        fleet.settings["lock_url"] = f"redis+cluster://127.0.0.1:{relay.port}"
        return [relay]
    group = SentinelGroup(fleet, through_relay=True)
    group.tolerate_stalls()
    relays = [fleet.start_relay(sentinel) for sentinel in group.sentinels]
    fleet.settings["lock_url"] = group.build_url(relays)
    return [group.link, *relays]


@pytest.mark.parametrize("topology", ["single", "sentinel", "cluster"])
def test_the_first_hold_after_a_silent_drop_succeeds(fleet, topology):
    relays = connect_through_relays(fleet, topology)
    wait_until(fleet.is_granting)
    with ThreadPoolExecutor(4) as executor:  # which leaves several connections idle
        list(executor.map(fleet.locks.status, "k" * 40))
    for relay in relays:
        relay.drop_connections_silently()

    assert is_granted(fleet.app, "k")


@pytest.mark.parametrize("topology", ["single", "cluster"])
def test_a_worker_runs_tasks_and_notifies_waiters_after_a_silent_drop(fleet, topology):
    [relay] = connect_through_relays(fleet, topology)
    fleet.task("job", lock_retry_delay=500)
    fleet.start(slots=1)
    relay.requests = []

    def list_subscriptions():
        pattern = rb"(?s)\r\nSUBSCRIBE\r\n.*:standby"
        connections = [each for each in relay.accepted if not each.is_dropped]
        return [each for each in connections if re.search(pattern, each.sent)]

    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].delay("k", "waiter")
        [subscription] = wait_until(list_subscriptions)
        subscription.is_dropped = True
        wait_until(list_subscriptions, timeout=15)
        relay.drop_connections_silently()
        assert get_result(fleet["job"].delay("other")) == "job"
        wait_until(list_subscriptions, timeout=15)
    assert get_result(waiter) == "waiter"


def test_cluster_nodes_are_replaced_behind_one_endpoint(fleet):
    old_node, _ = start_cluster_node(fleet)
    new_node, _ = start_cluster_node(fleet)
    endpoint = fleet.start_relay(old_node)
    fleet.settings["lock_url"] = f"redis+cluster://127.0.0.1:{endpoint.port}"
    wait_until(fleet.is_granting)
    assert is_granted(fleet.app, "k")
    endpoint.move_to(new_node.port)
    old_node.teardown()

    wait_until(fleet.is_granting, timeout=15)
    assert is_granted(fleet.app, "k")


def test_connections_that_use_the_brokers_settings_have_tcp_keepalive(fleet):
    fleet.locks.status("k")
    connections = psutil.Process().net_connections()
    client_ports = {
        int(client["addr"].rpartition(":")[2])
        for client in fleet.redis.client.client_list()
        if client["cmd"].startswith("eval")
    }
    [fd] = [each.fd for each in connections if each.laddr.port in client_ports]

    with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        assert duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
