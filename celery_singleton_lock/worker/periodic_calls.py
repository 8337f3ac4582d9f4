"""The dedup key of a periodic call: equal for calls with the same work and destination."""

import re
from collections.abc import Mapping
from typing import Any

from ..task.policy import digest_call

# Headers that differ between periodic calls, and do not affect the work. Any other header
# may select a tenant or a database, so calls that differ in such a header are never coalesced.
_PER_MESSAGE_HEADERS = re.compile(
    r"""
    id | root_id | parent_id | eta | expires | origin | argsrepr | kwargsrepr  # Celery
    | singleton_.* | redelivered | x-(delivery|acquired)-count | x-(\w+-)?death.*  # brokers
    | traceparent | tracestate | baggage | sentry-.* | x-datadog-.* | (x-)?b3(-.*)?  # tracing
    | uber-trace-id | newrelic | elastic-apm-.* | x-amzn-trace-id | (x-)?(correlation|request).?id
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _select_headers(headers: Any) -> Any:
    """Return `headers` without the per-message ones. Tracers copy them into a nested `headers`."""
    if not isinstance(headers, Mapping):
        return headers
    return {
        name: _select_headers(value) if name == "headers" else value
        for name, value in headers.items()
        if not _PER_MESSAGE_HEADERS.fullmatch(str(name))
    }


def digest_periodic_call(message: Any) -> str:
    """Return a digest of the arguments, callbacks, headers and destination of `message`."""
    destination = [message.delivery_info.get(name) for name in ("exchange", "routing_key")]
    return digest_call([message.payload, _select_headers(message.headers), destination])
