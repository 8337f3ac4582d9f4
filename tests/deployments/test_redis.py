"""The lock store connects with the settings of Celery's Redis broker, and needs no others."""

import os
import ssl
import tempfile
import threading
import time

import pytest
import redis
from redis.crc import key_slot

from harness.process import ROOT, find_free_port, wait_until
from harness.relay import DelayingRelay
from harness.servers import Cluster, SentinelGroup, make_certificate

from ..conftest import STATE, get_result


def check_locking_and_notification(fleet, pool="prefork"):
    """Assert that a lease is renewed, and that a waiter runs long before its retry is due."""
    fleet.task("job", lock_ttl=3, lock_retry_delay=500)
    [worker] = fleet.start(pool)
    holder = fleet["job"].delay("k", "holder", 3.5)
    fleet.wait_for_start("holder")
    waiter = fleet["job"].delay("k", "waiter")

    assert (get_result(holder), get_result(waiter)) == ("holder", "waiter")
    assert "found its lock busy" in worker.logs()
    assert "hunter2" not in worker.logs()


def acl_server(fleet, *rules):
    config = f"user app on >hunter2 ~* &* +@all {' '.join(rules)}\nuser default off\n"
    return fleet.start_redis(config=config)


def test_a_password(fleet):
    server = fleet.start_redis("--requirepass", "hunter2@/")
    fleet.settings["broker_url"] = f"redis://:hunter2%40%2F@127.0.0.1:{server.port}/3"
    check_locking_and_notification(fleet)
    assert redis.Redis(port=server.port, db=3, password="hunter2@/").exists(STATE)


@pytest.mark.parametrize("rules", ["", "-info -config -@dangerous"])
def test_an_acl(fleet, rules):
    fleet.settings["broker_url"] = f"redis://app:hunter2@127.0.0.1:{acl_server(fleet, rules).port}"
    check_locking_and_notification(fleet)


def test_the_smallest_acl_that_the_manual_gives(fleet):
    [line] = [
        x for x in (ROOT / "docs/production/redis.md").read_text().splitlines() if "SETUSER" in x
    ]
    rules = line.split("SETUSER locks")[1].replace("PASSWORD", "hunter2")
    server = fleet.start_redis(config=f"user locks {rules}\nuser default off\n")
    fleet.settings["lock_url"] = f"redis://locks:hunter2@127.0.0.1:{server.port}/1"
    check_locking_and_notification(fleet)
    with fleet.locks.hold("k"):
        assert len(fleet.locks.list()) == 1


def test_an_acl_without_channels_leaves_plain_backoff(fleet):
    server = acl_server(fleet, "resetchannels")
    fleet.settings["lock_url"] = f"redis://app:hunter2@127.0.0.1:{server.port}"
    fleet.task("job", lock_retry_delay=0.2)
    fleet.start()
    results = [fleet["job"].delay("k", "job", 0.1) for _ in range(4)]
    assert [get_result(result) for result in results] == ["job"] * 4


class Provider(redis.CredentialProvider):
    def __init__(self):
        self._mutex = threading.Lock()  # which cannot be pickled

    def get_credentials(self):
        return "app", "hunter2"


def test_a_credential_provider(fleet):
    server = acl_server(fleet)
    fleet.settings["broker_url"] = f"{server.url}?credential_provider={__name__}.Provider"
    check_locking_and_notification(fleet)


@pytest.mark.parametrize("through", ["broker_use_ssl", "broker URL", "lock_url", "backend"])
def test_tls(fleet, through):
    certificate, key = map(str, make_certificate(fleet.output_directory))
    port = find_free_port()
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate
    server = fleet.start_redis("--tls-port", port, *files)
    client = {"ssl_ca_certs": certificate, "ssl_certfile": certificate, "ssl_keyfile": key}
    query = "&".join(f"{name}={path}" for name, path in client.items())
    url = f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=CERT_REQUIRED&{query}"
    fleet.settings |= {
        "broker_use_ssl": {
            "broker_url": f"redis://127.0.0.1:{port}",
            "broker_use_ssl": {**client, "ssl_cert_reqs": ssl.CERT_REQUIRED},
        },
        "broker URL": {"broker_url": url},
        "lock_url": {"lock_url": url},
        "backend": {"lock_url": url, "result_backend": url},
    }[through]
    check_locking_and_notification(fleet)
    assert server.client.exists(STATE)


@pytest.mark.parametrize("setting", ["broker_url", "lock_url"])
def test_a_unix_socket(fleet, setting):
    with tempfile.TemporaryDirectory() as short_path:
        server = fleet.start_redis("--unixsocket", f"{short_path}/redis.sock")
        fleet.settings[setting] = f"redis+socket://{short_path}/redis.sock?virtual_host=2"
        check_locking_and_notification(fleet)
    assert "db2" in server.client.info("keyspace")


@pytest.mark.parametrize("role", ["broker", "backend"])
def test_sentinel(fleet, role):
    group = SentinelGroup(fleet)
    group.tolerate_stalls()
    url, options = group.url.partition("?")[0], {"master_name": group.name}
    if role == "broker":
        fleet.settings.update(broker_url=url, broker_transport_options=options)
    else:
        fleet.settings.update(lock_url=url, result_backend=url)
        fleet.settings.update(result_backend_transport_options=options)
    check_locking_and_notification(fleet)
    assert group.primary.client.exists(STATE)


def test_cluster(fleet):
    cluster = Cluster(fleet, key_slot(b"shop"))
    cluster.tolerate_stalls()
    fleet.settings.update(lock_url=cluster.url, lock_namespace="shop")
    check_locking_and_notification(fleet)
    assert cluster.owner.client.exists("{shop}:state")


def make_client():
    return redis.Redis(port=int(os.environ["LOCK_PORT"]), decode_responses=True)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_client_factory(fleet, monkeypatch, pool):
    server = fleet.start_redis()
    monkeypatch.setenv("LOCK_PORT", str(server.port))
    fleet.settings["lock_client_factory"] = f"{__name__}:make_client"
    check_locking_and_notification(fleet, pool)
    assert server.client.exists(STATE)


def test_a_global_keyprefix(fleet):
    fleet.settings["broker_transport_options"] = {"global_keyprefix": "shop:"}
    check_locking_and_notification(fleet)
    keys = set(fleet.redis.client.keys("*singleton*"))
    assert "shop:{celery-singleton-lock}:state" in keys
    others = {key for key in keys if not key.startswith("shop:{celery-singleton-lock}:")}
    assert others == {"shop:celery-singleton-lock"}  # the broker's name


def test_valkey(fleet):
    server = fleet.start_redis(server="valkey-server")
    fleet.settings["broker_url"] = server.url
    check_locking_and_notification(fleet)
    assert server.client.info()["server_name"] == "valkey"


def test_a_worker_starts_while_its_redis_is_down(fleet):
    server = fleet.start_lock_redis()
    server.teardown()
    fleet.task("job")
    fleet.launch().ready()
    result = fleet["job"].delay()
    wait_until(lambda: result.state == "RETRY")
    server.restart()
    assert get_result(result) == "job"


def test_a_pool_that_spawns_its_processes(fleet):
    fleet.start(worker_pool_start_method="spawn", imports=["tests.deployments.spawned"])
    results = [fleet.app.send_task("job", ("k", "job", 4, "gil")) for _ in range(2)]
    assert [get_result(result) for result in results] == ["job"] * 2


def test_an_idle_worker_far_from_its_redis_keeps_its_connections(fleet):
    server = fleet.start_redis("--requirepass", "secret")
    delaying_relay = fleet.add_teardown(
        DelayingRelay(fleet.output_directory, server.port, round_trip=0.2)
    )
    delaying_relay.ready()
    fleet.task("job")
    fleet.launch(lock_url=f"redis://:secret@127.0.0.1:{delaying_relay.port}/1").ready()

    def opens_no_connection():
        before = direct_client.info("stats")["total_connections_received"]
        time.sleep(3)
        return direct_client.info("stats")["total_connections_received"] == before

    with redis.Redis("127.0.0.1", server.port, password="secret") as direct_client:
        wait_until(opens_no_connection, timeout=12)
        assert get_result(fleet["job"].delay()) == "job"
        wait_until(opens_no_connection, timeout=12)
