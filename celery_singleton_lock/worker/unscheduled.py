"""Registered calls that a worker has fetched, and that an eta or a rate limit still delays."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from ..celery_compat.requests import get_request_fields
from ..lease.subscriber import NotificationSubscriber
from ..store.messages import CallArrival, Withdrawal
from ..store.records import replace
from ..task.header import LockHeader, build_message_id
from .request import LockedRequest
from .revoked import get_stamps, is_revoked


class UnscheduledCalls:
    """Calls that Celery holds outside the scheduler. The store must still record their worker."""

    def __init__(self, subscriber: NotificationSubscriber) -> None:
        self._subscriber = subscriber
        self._requests: WeakSet[LockedRequest] = WeakSet()

    def add_call(self, request: LockedRequest, tag: str | None) -> None:
        self._requests.add(request)
        self._subscriber.confirm(CallArrival(request.lock_message_id, self._subscriber.name, tag))

    def remove_call(self, request: LockedRequest) -> None:
        self._requests.discard(request)

    def end_call(self, request: LockedRequest, *, is_requeued: bool = False) -> None:
        self.remove_call(request)
        if request.lock_header.dedup_key:
            withdrawal = build_call_withdrawal(get_request_fields(request), request.lock_header)
            self._subscriber.withdraw(
                replace(withdrawal, ends_call=not is_requeued, is_requeued=is_requeued)
            )

    def end_revoked_calls(self) -> None:
        for request in list(self._requests):
            if is_revoked(request.id, get_stamps(request)):
                self.end_call(request)

    def end_calls_as_requeued(self) -> None:
        for request in list(self._requests):
            self.end_call(request, is_requeued=True)


def build_call_withdrawal(headers: Mapping[str, Any], header: LockHeader) -> Withdrawal:
    """Return the Withdrawal that ends the registered call of a message that will never run."""
    return Withdrawal(
        build_message_id(headers),
        id=str(headers.get("id")),
        dedup_key=header.dedup_key,
        ends_call=True,
        ticket=header.sender_ticket or None,
    )
