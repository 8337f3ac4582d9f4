"""Celery's settings, and the connection parameters of its broker and backend."""

import re
from typing import Any

from celery.app import utils
from kombu import Connection


def hide_setting(pattern: str) -> None:
    """Keep the settings that match `pattern` out of `celery report`, `inspect conf` and Flower."""
    hidden = utils.HIDDEN_SETTINGS
    utils.HIDDEN_SETTINGS = re.compile(f"{hidden.pattern}|{pattern}", hidden.flags)


def get_broker_params(broker: Connection) -> dict[str, Any]:
    """Return the parameters that kombu would pass to redis-py for `broker`.

    The channel's constructor is skipped, because it connects.
    """
    channel = object.__new__(broker.transport.Channel)
    channel.connection = broker.transport
    for name in channel.from_transport_options:
        if name in broker.transport_options:
            setattr(channel, name, broker.transport_options[name])
    return dict(channel._connparams())


def get_backend_params(backend: Any) -> dict[str, Any] | None:
    """Return the parameters that a Redis `backend` would pass to redis-py, or else None."""
    params = getattr(backend, "connparams", None)
    return None if params is None else dict(params)
