"""Which queues a message goes to, and whether they are empty. See store/lua/lib/routes.lua."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from celery import Celery
from kombu import Connection

from ..celery_compat.queues import count_ready_messages
from ..config.keys import digest
from ..store.messages import Route


@lru_cache(maxsize=1024)
def build_route(
    app: Celery, task: str, exchange: Any, routing_key: str, priority: Any, missing_after: float
) -> Route:
    """Return the route of a message of `task`. `exchange` is an Exchange or its name."""
    exchange = getattr(exchange, "name", exchange) or ""
    queues = [routing_key]
    if exchange:
        known = list(app.amqp.queues.values())
        bound = [queue for queue in known if queue.exchange and queue.exchange.name == exchange]
        matching = [queue for queue in bound if queue.routing_key == routing_key]
        queues = [queue.name for queue in matching or bound or known]
    identity = ascii([app.main, exchange, routing_key, int(priority or 0), float(missing_after)])
    destination = exchange, routing_key, None if priority is None else int(priority)
    route_id = digest(identity.encode())[:16]
    return Route(route_id, tuple(queues), missing_after, app.main or "", task, *destination)


def get_destination(options: Mapping[str, Any]) -> tuple[Any, str]:
    """Return the exchange and the routing key that Celery publishes to, for routed `options`."""
    queue, exchange, routing_key = map(options.get, ("queue", "exchange", "routing_key"))
    if queue and not (exchange and routing_key):
        if (options.get("exchange_type") or getattr(queue.exchange, "type", "direct")) == "direct":
            return "", queue.name
        return exchange or queue.exchange, routing_key or queue.routing_key
    return exchange, routing_key or ""


def get_priority(app: Celery, options: Mapping[str, Any]) -> Any:
    """Return the priority that Celery publishes with, for routed `options`."""
    parent = app.conf.task_inherit_parent_priority and app.current_worker_task
    return options.get("priority", parent.request.delivery_info.get("priority") if parent else None)


def are_queues_empty(connection: Connection, names: Iterable[str]) -> bool:
    """Return True if none of the queues `names` has a message that is ready for delivery."""
    return not any(count_ready_messages(connection, name) for name in names)
