"""Redis alone, behind Sentinels and as a Cluster; RabbitMQ; and PostgreSQL."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .process import Process, find_executable, find_free_port, wait_until


class Redis(Process):
    def __init__(self, output_directory, *options, server="redis-server", config="", env=None):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.celeryconfig = {"url": self.url, "host_url": self.url}
        self.output_directory = Path(output_directory) / f"redis-{self.port}"
        self.output_directory.mkdir()
        (self.output_directory / "redis.conf").write_text(config)
        command = [
            find_executable(server),
            self.output_directory / "redis.conf",
            *options,
            "--port",
            self.port,
        ]
        command += ["--bind", "127.0.0.1", "--save", "", "--dir", self.output_directory]
        super().__init__(self.output_directory.name, command, output_directory, env)
        self.client = redis.Redis(
            "127.0.0.1", self.port, decode_responses=True, protocol=2, retry=Retry(NoBackoff(), 1)
        )

    def ready(self):
        def is_responding():
            assert self.status == "running", self.logs()
            try:
                return self.client.ping()
            except redis.AuthenticationError, redis.ResponseError:
                return True
            except redis.ConnectionError:
                return False

        return wait_until(is_responding)


def start_managed_redis(fleet, info):
    """Start a Redis with `info` as the run id line of INFO. "denied" disables INFO."""
    options = "--repl-diskless-sync-delay", 0
    if info == "denied":
        return fleet.start_redis(*options, config="user default on nopass ~* &* +@all -info\n")
    # GET is renamed to INFO, so `INFO server` reads the key "server", also in a script.
    server = fleet.start_redis(*options, config='rename-command INFO ""\nrename-command GET INFO\n')
    text = f"redis_version:7.0.0\r\n{info}\r\ntcp_port:6379\r\nredis_mode:standalone\r\nhz:10\r\n"
    server.client.mset({"server": text, "memory": "maxmemory:0", "replication": "role:master"})
    return server


class SentinelGroup:
    """A primary, a replica and three Sentinels."""

    name = "locks"

    def __init__(self, fleet, through_relay=False):
        self.primary = fleet.start_redis("--repl-diskless-sync-delay", 0)
        # Through relays, replication and monitoring can be cut while clients are not.
        self.link = fleet.start_relay(self.primary) if through_relay else self.primary
        self.replica = fleet.start_redis("--replicaof", "127.0.0.1", self.link.port)
        wait_until(lambda: self.replica.client.info()["master_link_status"] == "up")
        config = (
            f"sentinel monitor {self.name} 127.0.0.1 {self.link.port} 2\n"
            f"sentinel down-after-milliseconds {self.name} 1000\n"
            f"sentinel failover-timeout {self.name} 2000\n"
        )
        self.sentinels = [fleet.start_redis("--sentinel", config=config) for _ in range(3)]
        wait_until(lambda: all(map(self._has_discovered_all, self.sentinels)))
        self.url = self.build_url(self.sentinels)

    def _has_discovered_all(self, sentinel):
        state = sentinel.client.sentinel_master(self.name)
        return state["num-other-sentinels"] == 2 and state["num-slaves"] == 1

    def build_url(self, sentinels):
        urls = ";".join(f"sentinel://127.0.0.1:{sentinel.port}" for sentinel in sentinels)
        return f"{urls}?master_name={self.name}"

    def tolerate_stalls(self):
        """Raise the failure detection timeout, so that a 1 s stall starts no failover."""
        for sentinel in self.sentinels:
            sentinel.client.sentinel_set(self.name, "down-after-milliseconds", 60_000)

    def has_failed_over(self):
        primary_ports = [s.client.sentinel_master(self.name)["port"] for s in self.sentinels]
        return primary_ports == [self.replica.port] * 3


class Cluster:
    """Three primaries. The one that holds `slot` has a replica."""

    def __init__(self, fleet, slot):
        bus_ports = [find_free_port() for _ in range(4)]
        options = "--cluster-enabled", "yes", "--cluster-node-timeout", 1000
        options += "--repl-diskless-sync-delay", 0, "--cluster-replica-validity-factor", 0
        self.nodes = [
            fleet.start_redis(*options, "--cluster-port", bus_port) for bus_port in bus_ports
        ]
        self.owner, self.neighbour, third, self.replica = self.nodes
        self.slot = slot
        others = [other for other in range(16384) if other != slot]
        slot_ranges = [slot, others[0]], others[1:8000], others[8000:]
        for epoch, (node, slot_range) in enumerate(zip(self.nodes, slot_ranges, strict=False), 1):
            self._run_cluster_command(node, "SET-CONFIG-EPOCH", epoch)
            self._run_cluster_command(node, "ADDSLOTS", *slot_range)
        for node, bus_port in zip(self.nodes, bus_ports, strict=True):
            for other in self.nodes:
                self._run_cluster_command(other, "MEET", "127.0.0.1", node.port, bus_port)
        wait_until(
            lambda: all(
                "cluster_state:ok" in self._run_cluster_command(n, "INFO") for n in self.nodes
            )
        )
        self._run_cluster_command(
            self.replica, "REPLICATE", self._run_cluster_command(self.owner, "MYID")
        )
        wait_until(lambda: self.replica.client.info().get("master_link_status") == "up")
        wait_until(
            lambda: all("slave" in self._run_cluster_command(node, "NODES") for node in self.nodes)
        )
        self.url = f"redis+cluster://127.0.0.1:{third.port}"

    @staticmethod
    def _run_cluster_command(node, *arguments):
        return node.client.execute_command("cluster", *arguments)

    def tolerate_stalls(self):
        """Raise the failure detection timeout, so that a 1 s stall starts no failover."""
        for node in self.nodes:
            node.client.config_set("cluster-node-timeout", 60_000)

    def move_slot(self):
        source, target = self.owner, self.neighbour
        self._run_cluster_command(
            target, "SETSLOT", self.slot, "IMPORTING", self._run_cluster_command(source, "MYID")
        )
        self._run_cluster_command(
            source, "SETSLOT", self.slot, "MIGRATING", self._run_cluster_command(target, "MYID")
        )
        while keys := self._run_cluster_command(source, "GETKEYSINSLOT", self.slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000, replace=True)
        for node in (target, source):
            self._run_cluster_command(
                node, "SETSLOT", self.slot, "NODE", self._run_cluster_command(target, "MYID")
            )


class RabbitMQ(Process):
    def __init__(self, output_directory):
        self.port, output_directory = find_free_port(), Path(output_directory)
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        (output_directory / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        (output_directory / "plugins").write_text("[].")
        env = {
            "HOME": str(output_directory),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(find_free_port()),
            "RABBITMQ_NODENAME": f"locks{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(output_directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(output_directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(output_directory / "data"),
            "RABBITMQ_LOG_BASE": str(output_directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+sbwt none +sbwtdcpu none +sbwtdio none "
                "-kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        server = find_executable("rabbitmq-server")
        if server == "/usr/sbin/rabbitmq-server":  # Debian's wrapper requires the user rabbitmq
            server = "/usr/lib/rabbitmq/bin/rabbitmq-server"
        env["PATH"] = os.pathsep.join([os.path.dirname(server), os.environ["PATH"]])  # for erl
        # Erlang would start this as a daemon, which nothing would end.
        self._epmd = Process(
            "epmd", [shutil.which("epmd", path=env["PATH"])], output_directory, env
        )
        self._control = os.path.join(os.path.dirname(server), "rabbitmqctl")
        super().__init__("rabbitmq", [server], output_directory, env, cwd=output_directory)

    def run_command(self, *arguments):
        """Run `rabbitmqctl` on this server."""
        subprocess.run([self._control, *arguments], env=self._env, check=True, capture_output=True)

    def ready(self):
        return self.wait_for_output("Server startup complete", timeout=150)

    def teardown(self):
        with suppress(TimeoutError):
            super().teardown()
        self._epmd.teardown()


class PostgreSQL(Process):
    def __init__(self, output_directory):
        self.port = find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        # PostgreSQL does not run as root, and other users cannot enter root's test directories.
        user = "nobody" if os.getuid() == 0 else None
        self._data = tempfile.mkdtemp(prefix="postgresql-")
        if user:
            shutil.chown(self._data, user)
        create = [find_executable("initdb"), "-U", "postgres", "-A", "trust", "-E", "UTF8"]
        create += ["--no-locale", "--no-sync", self._data]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, cwd=self._data, user=user)
        command = [find_executable("postgres"), "-D", self._data, "-F", "-k", ""]
        command += ["-h", "127.0.0.1", "-p", self.port]
        super().__init__("postgresql", command, output_directory, cwd=self._data, user=user)

    def ready(self):
        return self.wait_for_output("ready to accept connections")

    def teardown(self):
        if self.status == "running":
            self.kill(signal.SIGQUIT)  # after SIGKILL, its shared memory would stay
            self.popen.wait(30)
        super().teardown()
        shutil.rmtree(self._data, ignore_errors=True)


def make_certificate(output_directory):
    """Create a self-signed certificate for 127.0.0.1. Return its path and its key's path."""
    certificate, key = Path(output_directory) / "tls.crt", Path(output_directory) / "tls.key"
    command = [find_executable("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-days", "2", "-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key
