"""Celery's pool and the queue for its slots, which locked tasks share with all others."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from celery.concurrency import solo
from celery.worker import state as worker_state
from celery.worker.request import Request

from ..celery_compat.consumers import (
    announce_reservation,
    count_slots,
    is_rate_limited,
    pass_rate_limit,
    remove_from_queue,
    reposition_request,
)
from ..celery_compat.requests import get_request_fields
from ..store import clock
from ..task.dispatch import PROPERTY, solo_dispatch
from .request import LockedRequest

_MAX_OVERTAKES = 3  # of one waiter by others. Any other task is overtaken once at most.


class Pool:
    def __init__(self, consumer: Any, submit_to_pool: Callable[[Request], None]) -> None:
        self.is_solo = isinstance(consumer.pool, solo.TaskPool)
        self.on_oversubscribed: Callable[[], None] | None = None  # is called once
        self._consumer = consumer
        self._submit_to_pool = submit_to_pool
        self._submitted_at: float | None = None
        self._last_waiter: Request | None = None
        self._demands: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._overtake_counts: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    @property
    def idle_slot_count(self) -> int:
        return count_slots(self._consumer.pool) - len(worker_state.reserved_requests)

    @property
    def blocked_for(self) -> float:
        """Seconds for which a solo pool, or a full green one, has blocked the consumer."""
        submitted_at = self._submitted_at
        return 0 if submitted_at is None else clock.now() - submitted_at

    @property
    def is_waiter_queued(self) -> bool:
        """True while the last waiter that was resubmitted has no slot."""
        last = self._last_waiter
        return last is not None and not last.time_start and last in worker_state.reserved_requests

    def submit(self, request: Request) -> None:
        """Submit `request` to the pool, whether its task is locked or not."""
        if (notify := self.on_oversubscribed) and self.idle_slot_count < 0:
            self.on_oversubscribed = None
            notify()
        dispatch = self.is_solo and get_request_fields(request)["properties"].get(PROPERTY)
        self._submitted_at = clock.now()
        try:
            with solo_dispatch.set([dispatch] if dispatch else None):
                self._submit_to_pool(request)
        finally:
            self._submitted_at = None

    def resubmit(self, request: Request, demand: int) -> None:
        """Submit the waiter `request` ahead of prefetched tasks. `demand` tasks need its key."""
        self._last_waiter = request
        request.eventer = self._consumer.event_dispatcher  # a new connection has a new one
        if is_rate_limited(self._consumer, request.task):
            pass_rate_limit(self._consumer, request)
        else:
            worker_state.task_reserved(request)
            announce_reservation(self._consumer, request)
            self.submit(request)
            self._demands[request] = demand
            reposition_request(self._consumer, request, partial(self._choose_index, demand))

    def recall(self, requests: list[LockedRequest]) -> list[LockedRequest]:
        """Remove from the pool's queue those of `requests` that have no slot, and return them."""
        recalled = [each for each in requests if each.lock_job and each.lock_job.recall()]
        return recalled or remove_from_queue(self._consumer, set(requests))

    def _choose_index(self, demand: int, queued: list[Request]) -> int:
        """Return a waiter's index in `queued`: highest `demand` first, without starvation."""
        index = 0
        for position, request in enumerate(queued, 1):
            maximum = _MAX_OVERTAKES if request in self._demands else 1
            is_overtaken_enough = self._overtake_counts.get(request, 0) >= maximum
            if is_overtaken_enough or self._demands.get(request, 0) >= demand:
                index = position
        for request in queued[index : index + 1]:
            self._overtake_counts[request] = self._overtake_counts.get(request, 0) + 1
        return index
