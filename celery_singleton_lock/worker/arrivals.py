"""Conversion of a request that is due to run into a MessageArrived event."""

import itertools
import math
import secrets
import time
import zlib
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from kombu import Message

from ..celery_compat.channels import get_message_queue
from ..celery_compat.consumers import is_rate_limited
from ..celery_compat.requests import get_request_fields
from ..config.options import UNSET
from ..store import clock
from ..store.messages import AcquireRequest, FetchPosition, ResolvedKeys
from ..store.records import replace
from ..task import workflow
from ..task.header import NONCE_HEADER
from ..task.policy import Policy
from ..task.routes import build_route
from .brokers.transports import Broker
from .periodic_calls import digest_periodic_call
from .priority import read_priority
from .request import LockedRequest
from .scheduler.events import MessageArrived, WaitOptions

_MIN_STANDBY_TIME_LIMIT = 30  # seconds; standing by counts toward a task's time limit


class ArrivalReader:
    def __init__(self, consumer: Any, broker: Broker, subscriber_id: str, is_solo: bool) -> None:
        self._consumer = consumer
        self._broker = broker
        self._subscriber_id = subscriber_id
        self._is_solo = is_solo
        self._sequence_numbers = itertools.count()

    def create_delivery_id(self) -> str:
        return f"{self._subscriber_id}{next(self._sequence_numbers):x}"

    def read_arrival(self, request: LockedRequest) -> MessageArrived:
        header, policy = request.lock_header, request.task_policy
        is_periodic = request.lock_is_periodic and policy.coalesces_periodic_calls
        redelivered = bool(request.delivery_info["redelivered"])
        spec, is_broadcast = (
            policy.get_message_spec(is_periodic=is_periodic),
            self._is_broadcast(request),
        )
        is_coalescible = is_periodic and not (is_broadcast or spec.is_registered or request.eta)
        periodic_dedup_key = (
            digest_periodic_call(request.message)
            if is_periodic and not spec.is_registered
            else None
        )
        # Each worker runs a broadcast. Under "drop" they are duplicates, so only one worker does.
        is_per_worker = is_broadcast and not policy.direct_call.drops
        resolved = ResolvedKeys() if is_broadcast and not is_per_worker else _resolve_keys(request)
        acquire = AcquireRequest(
            spec,
            (),
            dedup_key=header.dedup_key or periodic_dedup_key,
            id=str(request.id),
            parent=str(request.parent_id) if request.parent_id else None,
            message_id=request.lock_message_id
            + (f"/{self._subscriber_id}" if is_per_worker else ""),
            delivery_id=self.create_delivery_id(),
            subscriber=self._subscriber_id,
            tag=self.get_restorable_tag(request),
            redelivered=redelivered,
            has_duplicate=header.has_duplicate,
            returned_by=header.returned_by or None,
            never_drop=header.never_drop or redelivered,
            may_stand_by=self._may_stand_by(request),
            priority=read_priority(request, self._consumer),
            ticket=header.ticket or None,
            denial_count=header.denial_count,
            sender_ticket=None if is_per_worker else header.sender_ticket or None,
            coalesced_into=header.coalesced_into or None,
            periodic_ticket=(header.periodic_ticket or None) if is_coalescible else None,
            publish_id=None if is_broadcast else self._get_publish_id(request),
            checksum=_compute_checksum(request.message),
        )
        acquire = resolved.apply_to(acquire)
        return MessageArrived(
            self._add_route(request, acquire) if spec.is_registered else acquire,
            _read_wait_options(policy),
            None if is_broadcast else self._find_queue(request),
            max(time.time() - header.since, 0) if header.since else 0,
            _get_expiry_time(request),
            is_broadcast,
        )

    def get_restorable_tag(self, request: LockedRequest) -> str | None:
        """Return the tag by which another worker can restore `request` to its queue."""
        is_restorable = self._broker.is_restorable and not self._is_broadcast(request)
        return str(request.message.delivery_tag) if is_restorable else None

    def _is_broadcast(self, request: LockedRequest) -> bool:
        """Return True if `request` came from a fanout queue that is deleted with this worker."""
        consumer, exchange = self._consumer, request.delivery_info["exchange"]
        if not exchange:
            return False
        source = get_message_queue(consumer, request.message)
        is_pubsub = consumer.conninfo.transport.driver_type == "redis"
        return any(
            queue.auto_delete or queue.exclusive or is_pubsub
            for queue in consumer.app.amqp.queues.values()
            if queue.exchange and (queue.exchange.name, queue.exchange.type) == (exchange, "fanout")
            if source in (None, queue.name)
        )

    def _find_queue(self, request: LockedRequest) -> str | None:
        """Return the consumed queue that `request` came from. Only RabbitMQ names it."""
        info, consumer = request.delivery_info, self._consumer
        if not info["exchange"]:
            return str(info["routing_key"])
        route = build_route(request.app, request.type, info["exchange"], info["routing_key"], 0, 0)
        candidates = filter(consumer.task_consumer.consuming_from, route.queues)
        return get_message_queue(consumer, request.message) or next(candidates, None)

    def _may_stand_by(self, request: LockedRequest) -> bool:
        task = request.task
        limits = filter(None, (*request.time_limits, task.time_limit, task.soft_time_limit))
        return not (
            self._is_solo
            or request.task_policy.options.wait
            or any(limit < _MIN_STANDBY_TIME_LIMIT for limit in limits)
            or is_rate_limited(self._consumer, task)
        )

    def _add_route(self, request: LockedRequest, acquire: AcquireRequest) -> AcquireRequest:
        """Return `acquire` with the route of `request`, and its fetch position on that route."""
        info, spec = request.delivery_info, acquire.spec
        destination = info["exchange"], info["routing_key"], info["priority"]
        route = build_route(request.app, request.type, *destination, spec.missing_after)
        is_out_of_order = request.eta or acquire.redelivered or request.lock_header.since
        if is_out_of_order or get_request_fields(request).get("retries") or not spec.supersedes:
            return replace(acquire, route=route)
        fetch = FetchPosition(self._subscriber_id + route.id, next(self._sequence_numbers))
        return replace(acquire, route=route, fetch=fetch)

    def _get_publish_id(self, request: LockedRequest) -> int | None:
        """Return an id that distinguishes `request` from an equal message published separately.

        Return None if the broker cannot distinguish them, or if an equal message is to count as a
        duplicate: a step resent by a redelivered parent, a message that its sender identified, or
        any message under "drop".
        """
        if request.parent_id or request.group or request.lock_header.since:
            return None
        has_identity = request.lock_header.sender_ticket or NONCE_HEADER in request.message.headers
        if has_identity or request.task_policy.direct_call.drops:
            return None
        if tag := self.get_restorable_tag(request):  # which a Redis broker keeps in a redelivery
            return zlib.crc32(tag.encode())
        is_amqp = self._consumer.conninfo.transport.driver_type == "amqp"
        is_first_delivery = is_amqp and not request.delivery_info["redelivered"]
        return secrets.randbits(32) if is_first_delivery else None


@lru_cache(maxsize=1024)
def _read_wait_options(policy: Policy) -> WaitOptions:
    options = policy.options
    return WaitOptions(
        drops=policy.direct_call.drops,
        has_skip_result=options.skip_result is not UNSET,
        max_retries=options.max_retries,
        retry_delay=options.retry_delay,
        retry_delay_max=options.retry_delay_max,
    )


def _get_expiry_time(request: LockedRequest) -> float:
    if not request.lock_expires:
        return math.inf
    seconds_left: float = (request.lock_expires - datetime.now(UTC)).total_seconds()
    # Celery revokes an ordinary task that has expired, unless it has waited or is redelivered.
    is_left_to_celery = seconds_left <= 0 and request.is_plain_member and request.expires
    return math.inf if is_left_to_celery else clock.now() + seconds_left


def _compute_checksum(message: Message) -> int:
    checksum = 0
    for part in (message.body or b"", message.headers.get(NONCE_HEADER) or b""):
        data = part if isinstance(part, bytes | memoryview) else str(part).encode(errors="replace")
        checksum = zlib.crc32(data, checksum)
    return checksum


def _resolve_keys(request: LockedRequest) -> ResolvedKeys:
    """Return the keys of `request`, or none if resolving or denying them runs user code."""
    options, header = request.task_policy.options, request.lock_header
    needs_pool = (
        request.task_policy.needs_pool
        or workflow.HEADER in request.message.headers
        or (options.max_retries is not None and header.denial_count >= options.max_retries)
        or request.content_type == "application/x-python-serialize"
    )
    if needs_pool:
        return ResolvedKeys()
    try:
        return request.task_policy.resolve_keys(request.args, request.kwargs, nest=tuple)
    except Exception:  # the pool raises the same error, and fails the task
        return ResolvedKeys()
