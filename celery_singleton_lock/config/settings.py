"""Finding the Redis for an app's locks in its settings."""

from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis
from celery import Celery

from ..celery_compat.settings import get_backend_params, get_broker_params, hide_setting
from ..errors import LockConfigError
from ..store import clients
from ..store.clients import Address
from .options import is_blank
from .setting_names import ADDRESS_SETTINGS, reject_unread_settings

_NAMESPACE = "celery-singleton-lock"

hide_setting(r"lock\w*_(url|uri|dsn|redis)")  # lock_url, or a misspelling, may hold a password


def find_address(app: Celery) -> Address:
    conf = app.conf
    reject_unread_settings(conf)
    values = map(conf.get, ADDRESS_SETTINGS)
    url, factory, namespace = (None if is_blank(value) else value for value in values)
    namespace = str(namespace or _NAMESPACE).strip()
    if "{" in namespace or "}" in namespace:
        raise LockConfigError("lock_namespace is used as a hash tag. Remove its braces.")
    transport_options = conf.broker_transport_options or {}
    prefix = f"{transport_options.get('global_keyprefix') or ''}{{{namespace}}}"

    if factory and url:
        raise LockConfigError("lock_url and lock_client_factory are both set. Keep one.")
    if factory:
        factory = factory.strip() if isinstance(factory, str) else factory
        return Address(
            "from lock_client_factory", prefix, partial(clients.create_factory_client, factory)
        )
    url = url and str(url).strip()
    if url and url.lower().startswith("memory:"):
        return Address("in memory", prefix, clients.get_memory_client, in_memory=True)
    # A lock_url that repeats the broker's or the backend's comes with their other settings.
    if url in (None, conf.broker_url) and (broker := _read_broker_address(app, prefix)):
        return broker
    if url in (None, conf.result_backend) and (backend := _read_backend_address(app, prefix)):
        return backend
    if url:
        return _read_url_address(url, prefix, transport_options)
    raise LockConfigError(
        "Locks need Redis, and neither the broker nor the result backend is Redis. "
        'Set lock_url to "redis://host:6379/0", or to "memory://" in tests.'
    )


def _read_url_address(url: str, prefix: str, transport_options: dict[str, Any]) -> Address:
    scheme, params, hosts = clients.parse_lock_url(url)
    if scheme.endswith("+cluster"):
        return Address(
            _format_hosts(hosts), prefix, partial(clients.create_cluster_client, params, hosts)
        )
    if scheme == "sentinel":
        options = dict(transport_options)
        if "master_name" in params:
            options["master_name"] = params.pop("master_name")
        return _build_sentinel_address(params, hosts, options, prefix)
    return _build_single_address(params, prefix)


def _read_broker_address(app: Celery, prefix: str) -> Address | None:
    try:
        broker = app.connection_for_write()
        if broker.transport.driver_type != "redis":
            return None
        params = get_broker_params(broker)
    except ValueError:
        raise LockConfigError(
            "broker_url cannot be read. Percent-encode special characters in its password."
        ) from None
    if provider := broker.credential_provider:
        params["credential_provider"] = provider  # as given: an import path can be passed on
    if broker.transport_cls != "sentinel":
        # Of a failover list, always the first: following the broker would split the locks.
        return _build_single_address(params, prefix)
    urls = [urlsplit(url) for url in broker.alt]
    hosts = [(url.hostname, url.port or 26379) for url in urls if url.scheme == "sentinel"]
    hosts = hosts or [(params["host"], params["port"])]
    return _build_sentinel_address(params, hosts, broker.transport_options, prefix)


def _read_backend_address(app: Celery, prefix: str) -> Address | None:
    params = get_backend_params(app.backend)
    if params is None:
        return None
    options = app.conf.result_backend_transport_options or {}
    if prefix.startswith("{"):
        prefix = (options.get("global_keyprefix") or "") + prefix
    if provider := app.conf.get("redis_backend_credential_provider"):
        params["credential_provider"] = provider
    if sentinels := params.pop("hosts", None):
        hosts = [(sentinel["host"], sentinel["port"]) for sentinel in sentinels]
        return _build_sentinel_address(params, hosts, options, prefix)
    return _build_single_address(params, prefix)


def _build_single_address(params: dict[str, Any], prefix: str) -> Address:
    location = params.get("path") or _format_hosts(
        [(params.get("host", ""), params.get("port", 6379))]
    )
    return Address(
        f"{location}/{params.get('db', 0)}", prefix, partial(clients.create_server_client, params)
    )


def _build_sentinel_address(
    params: dict[str, Any], hosts: list[tuple[str, int]], options: dict[str, Any], prefix: str
) -> Address:
    if not options.get("master_name"):
        raise LockConfigError(
            "Sentinel needs the primary's name. Set master_name in the transport options, or end "
            "lock_url with ?master_name=mymaster."
        )
    tls = issubclass(params.pop("connection_class", object), redis.SSLConnection)
    sentinel_options = {name: options.get(name) for name in ("master_name", "sentinel_kwargs")}
    connect = partial(
        clients.create_sentinel_client, {**params, "ssl": tls}, hosts, sentinel_options
    )
    return Address(f"{options['master_name']} through {_format_hosts(hosts)}", prefix, connect)


def _format_hosts(hosts: list[tuple[str, int]]) -> str:
    return ", ".join(f"{host}:{port}" for host, port in hosts)
