"""The address of the lock store, from which any process can create a client."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
lazy from kombu.utils.imports import symbol_by_name

from ..errors import LockConfigError

Client = redis.Redis | redis.RedisCluster

TIMEOUT = 2.0
# An idle connection may have been dropped silently. A call on one is repeated on a new connection
# after this many seconds, so that both attempts together stay within TIMEOUT.
ATTEMPT_TIMEOUT = TIMEOUT / 2
_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "sentinel": "redis",
    "redis+cluster": "redis",
    "rediss+cluster": "rediss",
    "redis+socket": "unix",
    "socket": "unix",
    "unix": "unix",
}


@dataclass(frozen=True)
class Address:
    label: str  # safe to print
    prefix: str  # of every Redis key and channel
    connect: Callable[[], Client] = field(repr=False)
    in_memory: bool = False


def build_timeout_params(timeout: float = TIMEOUT) -> dict[str, Any]:
    """Return the parameters that limit each wait to `timeout`, and turn off redis-py's retries."""
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "retry_on_timeout": False,
        "health_check_interval": 0,
        "decode_responses": False,
    }


def _complete_params(params: dict[str, Any]) -> dict[str, Any]:
    params = {"protocol": 2, **params}
    if params.get("socket_keepalive") is None:  # kombu's None overrides redis-py's default of on
        params.pop("socket_keepalive", None)
    if params.get("socket_keepalive_options") is None:
        params.pop("socket_keepalive_options", None)
    if isinstance(provider := params.get("credential_provider"), str):
        params["credential_provider"] = symbol_by_name(provider)()
    return params


def create_server_client(params: dict[str, Any]) -> Client:
    return redis.Redis(connection_pool=redis.ConnectionPool(**_complete_params(params)))


def create_sentinel_client(
    params: dict[str, Any], hosts: Sequence[tuple[str, int]], options: dict[str, Any]
) -> Client:
    sentinels = redis.Sentinel(hosts, sentinel_kwargs=options.get("sentinel_kwargs") or {})
    params = {name: value for name, value in params.items() if name not in ("host", "port")}
    pool = redis.SentinelConnectionPool(
        options["master_name"], sentinels, **_complete_params(params)
    )
    return redis.Redis(connection_pool=pool)


def create_cluster_client(params: dict[str, Any], hosts: Sequence[tuple[str, int]]) -> Client:
    params = {**_complete_params(params), **build_timeout_params(ATTEMPT_TIMEOUT)}
    for name in ("host", "port", "db", "retry_on_timeout"):
        params.pop(name, None)
    nodes = [redis.cluster.ClusterNode(host, port) for host, port in hosts]
    tls = params.pop("connection_class", None) is redis.SSLConnection
    # Without this, the discovered nodes replace `hosts`, which may be all that outlives them.
    params["dynamic_startup_nodes"] = False
    return redis.RedisCluster(startup_nodes=nodes, ssl=tls, require_full_coverage=False, **params)


def create_factory_client(factory: str | Callable[[], object]) -> Client:
    try:
        function = symbol_by_name(factory)
    except (ImportError, AttributeError, ValueError) as error:
        raise LockConfigError(
            f"lock_client_factory cannot be imported ({error}). Write package.module.function."
        ) from None
    client = function()
    if not isinstance(client, Client):
        raise LockConfigError(
            f"lock_client_factory returned a {type(client).__name__}. "
            "Return a redis.Redis or a redis.RedisCluster."
        )
    return client


_memory_clients: dict[str, Client] = {}


def clear_memory() -> None:
    _memory_clients.clear()


def get_memory_client() -> Client:
    try:
        import fakeredis
    except ImportError:
        raise LockConfigError(
            'lock_url="memory://" needs the testing extra: install celery-singleton-lock[testing].'
        ) from None
    client = fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2)
    return _memory_clients.setdefault("client", client)  # concurrent callers share one client


def parse_lock_url(urls: str) -> tuple[str, dict[str, Any], list[tuple[str, int]]]:
    """Return the scheme and connection parameters of the first URL, and the hosts of all."""
    scheme = urls.partition("://")[0].lower()
    try:
        parts = [urlsplit(url) for url in re.split(r"\s*;\s*(?=[\w+]+://)", urls.rstrip("; "))]
        port = 26379 if scheme == "sentinel" else 6379
        hosts = [(part.hostname or "localhost", part.port or port) for part in parts]
        query = {name: value for part in parts for name, value in parse_qsl(part.query)}
        if "virtual_host" in query:
            query["db"] = query.pop("virtual_host")
        if "ssl_cert_reqs" in query:
            query["ssl_cert_reqs"] = query["ssl_cert_reqs"].lower().removeprefix("cert_")
        netloc, path = parts[0].netloc, parts[0].path
        if _SCHEMES[scheme] != "unix":
            int(path.strip("/") or 0)  # redis-py would silently take database 0
        params = parse_url(f"{_SCHEMES[scheme]}://{netloc}{path}?{urlencode(query)}")
    except KeyError, ValueError:
        # Not chained, and not quoted: either could show a password.
        raise LockConfigError(
            "lock_url is not a Redis URL. Write it as redis://:password@host:6379/0, with special "
            "characters in the password percent-encoded. The other schemes are rediss, "
            "redis+socket, sentinel, redis+cluster and memory."
        ) from None
    return scheme, dict(params), hosts
