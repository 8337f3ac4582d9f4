"""A model of `LockedRequest`, and of the parts of Celery's `Request` that it extends."""

import math
from datetime import UTC, datetime

from celery_singleton_lock.errors import LockBusy, LockUnavailable
from celery_singleton_lock.task.dispatch import Deferred
from celery_singleton_lock.task.header import BEAT_HEADER, build_message_id, read_header

from .kernel import UNIX_OFFSET


class Request:
    finished_at = math.inf  # when the main process got its result
    args = time_limits = ()
    eta = parent_id = group = stamps = stamped_headers = time_start = None
    content_type, lock_delivery_id = "application/json", ""
    acknowledged = ignore_result = is_plain_member = False
    lock_acquire_request = None
    lock_is_applied = property(lambda self: self.lock_is_written)
    lock_is_in_pool = lock_is_written = lock_will_be_redelivered = False

    def __init__(self, worker, message):
        self.worker = worker
        self.message = message
        self.call = call = message.envelope.call
        call.delivery_count += 1
        self.id, self.task, self.kwargs = call.id, call.task, call.kwargs
        self.app, self.type, self.task_policy = (
            self.task.app,
            self.task.name,
            self.task._lock_policy,
        )
        # The broker has already requeued the message, as when a worker stalls before reading it.
        self.arrived_stale = worker.broker.server.unacked.get(message.delivery_tag) is not message
        priority = 2 - call.rank if worker.broker.server.is_redis else call.rank
        is_default = not any(each.rank for each in worker.ledger.calls.values())
        self.delivery_info = message.delivery_info | {"priority": None if is_default else priority}
        self.request_dict = {"properties": {}}
        self.lock_header = header = read_header(message.headers)
        self.lock_fetched_at = worker.kernel.now
        self.lock_message_id = build_message_id(message.headers)
        self.lock_is_periodic = BEAT_HEADER in message.headers
        self.lock_expires = None
        if call.expires_in < math.inf:
            expires_at = call.sent_at + call.expires_in + UNIX_OFFSET
            self.lock_expires = datetime.fromtimestamp(expires_at, UTC)
        has_waited = header.since or message.envelope.is_redelivered
        self.expires = None if has_waited else self.lock_expires
        if header.sender_ticket:
            worker.service.on_call_fetched(self)

    def acknowledge(self):
        if not self.acknowledged:
            self.acknowledged = True
            self.worker.service.settle_message(self.message, self.message.ack)

    def revoke_if_expired(self):
        if not (self.expires and self.expires.timestamp() < self.worker.kernel.now + UNIX_OFFSET):
            return False
        self.worker.store_state(self.call, "REVOKED", "expired")
        self.acknowledge()
        self.worker.service.on_finished(self, "revoked", withdraws=True, has_run=False)
        return True

    def lock_report_start(self):
        if not self.task.acks_late:
            self.acknowledge()

    def lock_reset_dispatch(self):
        self.time_start = self.expires = None
        self.lock_is_written = self.lock_is_in_pool = False
        self.worker.pool.reserved.discard(self)

    def on_accepted(self):
        self.worker.service.on_accepted(self)
        self.time_start = self.worker.kernel.now

    def on_result(self, error):
        """Handle the pool's result. `error` is the exception of the pool process, or None."""
        service = self.worker.service
        if isinstance(error, Deferred):
            return service.on_deferred(self, error)
        self.finished_at = self.worker.kernel.now
        self.acknowledge()
        self.worker.pool.reserved.discard(self)
        has_run = not isinstance(error, LockBusy | LockUnavailable)
        outcome = "failure" if error else "success"
        return service.on_finished(self, outcome, withdraws=bool(error), has_run=has_run)
