"""Valkey and Cluster report a script's error with its Lua file and line too."""

from redis.crc import key_slot

from celery_singleton_lock.store import clients
from harness.servers import Cluster

from ..store.test_script_errors import check_error_locations


def test_an_error_on_valkey_names_its_source_line(fleet):
    server = fleet.start_redis(server="valkey-server")
    check_error_locations(clients.create_server_client({"host": "127.0.0.1", "port": server.port}))


def test_an_error_on_a_cluster_names_its_source_line(fleet):
    cluster = Cluster(fleet, key_slot(b"errors"))
    cluster.tolerate_stalls()
    check_error_locations(clients.create_cluster_client({}, [("127.0.0.1", cluster.owner.port)]))
