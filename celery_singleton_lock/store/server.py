"""Running scripts on one Redis server, on a Sentinel group's primary, or on a Cluster."""

import queue
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, cast

import redis
from redis.client import PubSub
from redis.exceptions import NoScriptError, ResponseError

from ..errors import LockConfigError
from . import clock
from .clients import ATTEMPT_TIMEOUT, TIMEOUT, Client, build_timeout_params
from .scripts import Script

_MAX_CONNECTIONS = 32  # for one process, however many greenlets it runs
# Seconds for which the primary's address is cached. It is far below the minimum quiet period, so a
# lease that an old primary grants in this time is still reclaimed on the new primary.
_MAX_PRIMARY_AGE = 0.5
_PING_INTERVAL = 3.0  # seconds of silence on a Pub/Sub connection

Call = tuple[Script, Sequence[bytes]]  # with its arguments
# A callback to run while the reply is pending. It may be called any number of times, or never.
OnRequestSent = Callable[[], None] | None


class Wait(NamedTuple):
    """A blocking pop. Redis runs the next pipelined command as soon as the pop returns."""

    key: str
    seconds: float

    @property
    def command(self) -> tuple[str, str, str]:
        return "BZPOPMIN", self.key, f"{self.seconds:.3f}"


class Server(Protocol):
    def run(
        self, calls: Sequence[Call], wait: Wait | None, on_request_sent: OnRequestSent
    ) -> list[bytes]:
        """Run `calls` in order after `wait`, or immediately if Redis rejects `wait`."""

    def get_lease_start(self, ttl: float) -> float:
        """Return the start time of a lease of `ttl` that the next call grants or renews."""

    def pubsub(self) -> PubSub: ...

    def drop_idle_connections(self) -> None: ...


def open_server(client: Client, keys: list[bytes]) -> Server:
    if isinstance(client, redis.RedisCluster):
        return _Cluster(client, keys)
    pool = client.connection_pool
    if isinstance(pool, redis.SentinelConnectionPool):
        return _SentinelGroup(pool, keys)
    return _SingleServer(_create_pool(pool.connection_class, pool.connection_kwargs), keys)


def _create_pool(
    connection_class: Any, params: dict[str, Any], timeout: float = TIMEOUT
) -> redis.ConnectionPool:
    params = {**params, **build_timeout_params(timeout)}
    try:
        connection_class(**params)  # which does not connect
    except (TypeError, redis.RedisError) as error:
        raise LockConfigError(f"redis-py rejects the lock's settings: {error}") from None
    return redis.ConnectionPool(connection_class, **params)


class _MonitoredPubSub(PubSub):
    """Raises TimeoutError if a PING gets no reply. redis-py's health check does not await one."""

    _received_at = 0.0
    _pinged_at: float | None = None

    def get_message(
        self, ignore_subscribe_messages: bool = False, timeout: float = 0.0
    ) -> dict[str, Any] | None:
        try:
            message = super().get_message(ignore_subscribe_messages, timeout)
        except ResponseError:
            if self._pinged_at is None:
                raise
            message = {"type": "pong"}  # an ACL denies PING, which is a reply too
        now = clock.now()
        if message:
            self._received_at, self._pinged_at = now, None
        elif self._pinged_at is not None:
            if now > self._pinged_at + TIMEOUT:
                raise redis.TimeoutError(f"no reply to PING within {TIMEOUT} s")
        elif self._received_at and now > self._received_at + _PING_INTERVAL:
            self.ping()
            self._pinged_at = now
        return cast("dict[str, Any] | None", message)


class _SingleServer:
    """One server, with its own connection pool. docs/performance.md has the time saved."""

    def __init__(self, pool: redis.ConnectionPool, keys: list[bytes]) -> None:
        self._pool = pool
        self._keys = b"%d" % len(keys), *keys
        self._idle: list[redis.Connection] = []
        self._slots: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, in C
        for _ in range(_MAX_CONNECTIONS):
            self._slots.put(None)

    def run(
        self, calls: Sequence[Call], wait: Wait | None, on_request_sent: OnRequestSent
    ) -> list[bytes]:
        if not wait:  # a blocking call takes no slot, so that it cannot starve a release
            try:
                self._slots.get(True, TIMEOUT)
            except queue.Empty:
                raise redis.TimeoutError(
                    f"all {_MAX_CONNECTIONS} connections are waiting for a reply"
                ) from None
        try:
            try:
                connection = self._idle.pop()
                return self._send_and_receive(
                    connection, b"old", ATTEMPT_TIMEOUT, calls, wait, on_request_sent
                )
            except IndexError, redis.ConnectionError:  # none was idle, or Redis had closed it
                timeout = TIMEOUT
            except redis.TimeoutError:  # the other idle connections may have been dropped too
                self.drop_idle_connections()
                timeout = ATTEMPT_TIMEOUT
            # Each script's header documents the effect of a repeated call.
            params = self._pool.connection_kwargs | build_timeout_params(timeout)
            connection = self._pool.connection_class(**params)
            return self._send_and_receive(connection, b"new", timeout, calls, wait, on_request_sent)
        finally:
            if not wait:
                self._slots.put(None)

    def _send_and_receive(
        self,
        connection: redis.Connection,
        age: bytes,
        timeout: float,
        calls: Sequence[Call],
        wait: Wait | None,
        on_request_sent: OnRequestSent,
    ) -> list[bytes]:
        packed = list(connection.pack_command(*wait.command)) if wait else []
        for script, arguments in calls:
            packed += connection.pack_command(b"EVALSHA", script.sha, *self._keys, age, *arguments)
        replies: list[bytes] = []
        try:
            connection.send_packed_command([b"".join(packed)], False)
            if on_request_sent:
                on_request_sent()
            if wait:
                with suppress(ResponseError):
                    connection.read_response(timeout=timeout)
            try:
                for _ in calls:
                    replies.append(connection.read_response(timeout=timeout))
            except NoScriptError:  # the later scripts are repeated too, to keep the order
                for _ in calls[len(replies) + 1 :]:
                    with suppress(NoScriptError):
                        connection.read_response()
                for script, arguments in calls[len(replies) :]:
                    connection.send_command(b"EVAL", script.source, *self._keys, age, *arguments)
                    replies.append(connection.read_response())
        except BaseException:
            connection.disconnect()  # or the next call could read this call's reply
            raise
        self._idle.append(connection)
        return replies

    def get_lease_start(self, ttl: float) -> float:
        return clock.now()

    def pubsub(self) -> PubSub:
        pool = _create_pool(self._pool.connection_class, self._pool.connection_kwargs)
        return _MonitoredPubSub(pool)

    def drop_idle_connections(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()


class _SentinelGroup:
    """Uses the primary that a majority of Sentinels reports: a demoted one still grants locks."""

    def __init__(self, pool: redis.SentinelConnectionPool, keys: list[bytes]) -> None:
        self._name = pool.service_name
        self._keys = keys
        tls = issubclass(pool.connection_class, redis.SSLConnection)
        self._class = redis.SSLConnection if tls else redis.Connection
        self._params = {k: v for k, v in pool.connection_kwargs.items() if k != "connection_pool"}
        self._sentinels = []
        for sentinel in pool.sentinel_manager.sentinels:
            given_pool = sentinel.connection_pool
            own_pool = _create_pool(
                given_pool.connection_class, given_pool.connection_kwargs, ATTEMPT_TIMEOUT
            )
            self._sentinels.append(redis.Redis(connection_pool=own_pool))
        self._primary: tuple[tuple[bytes, int], _SingleServer] | None = None
        self._resolved_at = float("-inf")

    def get_lease_start(self, ttl: float) -> float:
        queried_at = clock.now()
        if queried_at - self._resolved_at > min(_MAX_PRIMARY_AGE, ttl / 10):
            host, port = address = self._query_sentinels()
            if self._primary is None or self._primary[0] != address:
                params = {**self._params, "host": host.decode(), "port": port}
                self._primary = (
                    address,
                    _SingleServer(_create_pool(self._class, params), self._keys),
                )
            self._resolved_at = queried_at
        return self._resolved_at

    def _query_sentinels(self) -> tuple[bytes, int]:
        votes: Counter[tuple[bytes, int]] = Counter()
        cause = "they disagree, or do not know that name"
        pending = list(self._sentinels)
        for sentinel in pending:  # which can grow by one
            try:
                reply = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
            except redis.RedisError as error:
                cause = str(error)
                if isinstance(error, redis.TimeoutError) and len(pending) == len(self._sentinels):
                    for other in pending:  # their idle connections may have been dropped silently
                        other.connection_pool.disconnect(inuse_connections=False)
                    pending.append(sentinel)
                # Query this Sentinel last next time.
                self._sentinels = sorted(self._sentinels, key=lambda other: other is sentinel)
                continue
            if reply:
                address = reply[0], int(reply[1])
                votes[address] += 1
                if votes[address] > len(self._sentinels) / 2:
                    return address
        raise redis.ConnectionError(f"no majority of Sentinels names {self._name!r}: {cause}")

    def _resolve_primary(self) -> _SingleServer:
        self.get_lease_start(float("inf"))
        assert self._primary
        return self._primary[1]

    def run(
        self, calls: Sequence[Call], wait: Wait | None, on_request_sent: OnRequestSent
    ) -> list[bytes]:
        return self._resolve_primary().run(calls, wait, on_request_sent)

    def pubsub(self) -> PubSub:
        return self._resolve_primary().pubsub()

    def drop_idle_connections(self) -> None:
        if self._primary:
            self._primary[1].drop_idle_connections()


class _Cluster:
    def __init__(self, client: redis.RedisCluster, keys: list[bytes]) -> None:
        self._client = client
        self._keys = keys

    def run(
        self, calls: Sequence[Call], wait: Wait | None, on_request_sent: OnRequestSent
    ) -> list[bytes]:
        try:
            return self._run_on(self._client, calls, wait)
        except redis.TimeoutError:  # idle connections may have been dropped silently
            self.drop_idle_connections()
            # Not through the Cluster client, which would first wait for every node's topology.
            return self._run_on(self._get_node_client(), calls, None)
        except redis.ConnectionError:  # the nodes may have been replaced
            endpoints = [(node.host, node.port) for node in self._client.startup_nodes]
            self._client.nodes_manager.initialize(additional_startup_nodes_info=endpoints)
            return self._run_on(self._client, calls, None)

    def _get_node_client(self) -> redis.Redis:
        """Return a client of the primary that has the locks' slot."""
        node = self._client.get_node_from_key(self._keys[0])
        return self._client.get_redis_connection(node)

    def _run_on(self, client: Any, calls: Sequence[Call], wait: Wait | None) -> list[bytes]:
        if wait:
            with suppress(ResponseError):
                client.execute_command(*wait.command)
        return [self._run_script(client, call) for call in calls]

    def _run_script(self, client: Any, call: Call) -> bytes:
        script, arguments = call[0], (len(self._keys), *self._keys, "new", *call[1])
        try:
            reply = client.execute_command("EVALSHA", script.sha, *arguments)
        except NoScriptError:
            reply = client.execute_command("EVAL", script.source, *arguments)
        return reply.encode() if isinstance(reply, str) else cast(bytes, reply)

    def get_lease_start(self, ttl: float) -> float:
        return clock.now()

    def pubsub(self) -> PubSub:
        return _MonitoredPubSub(self._get_node_client().connection_pool)

    def drop_idle_connections(self) -> None:
        for node in self._client.get_nodes():
            if node.redis_connection:
                node.redis_connection.connection_pool.disconnect(inuse_connections=False)
