"""The worker's heartbeat, and recovery of the messages and results of dead workers.

A Redis broker alone would keep a dead worker's messages until its visibility timeout, an hour by
default. A caller that waits for the result of a task that died with its worker would block forever.
"""

import logging
import math
import threading
from contextlib import nullcontext, suppress
from typing import Any

from ..celery_compat.channels import get_or_set_shared_value
from ..celery_compat.unacked import has_tag_at_front, restore_unacked
from ..config.keys import digest
from ..errors import LockUnavailable
from ..store import clock
from ..store.clients import TIMEOUT
from ..store.messages import Heartbeat, LostCall
from ..store.records import replace
from ..store.scripts import MAX_HEARTBEAT_TIMEOUT
from ..store.store import Store
from .background import JobThread
from .brokers.connection import BrokerLink
from .scheduler.events import EpochChanged, IdlePeersReported
from .service import LockService

logger = logging.getLogger("celery_singleton_lock")

_BROKER_NAME_INTERVAL = 15.0  # seconds; the broker may have lost its data
# Seconds. Longer than kombu's BRPOP, with which a frozen worker would fetch its restored messages.
_MIN_HEARTBEAT_TIMEOUT = 2.0
_FETCH_POLL_INTERVAL = 0.03  # seconds. After each page, other tasks are fetched for this long.
_FETCH_TIMEOUT = 3.0  # seconds for a page of restored messages


class HeartbeatThread:
    def __init__(self, consumer: Any, service: LockService, store: Store, ttl: float) -> None:
        broker, options = None, consumer.conninfo.transport_options
        if service.broker.is_restorable:
            names = options.get("global_keyprefix"), options.get("unacked_key")
            broker = digest(repr((consumer.conninfo.as_uri(), names)).encode())[:12]
        expires_in = min(max(ttl / 3, _MIN_HEARTBEAT_TIMEOUT), MAX_HEARTBEAT_TIMEOUT)
        self.heartbeat = Heartbeat(service.subscriber.name, expires_in, broker)
        self._consumer = consumer
        self._service = service
        self._store = store
        self._is_restoring = False
        self._restore_count = 0
        self._tags: list[str] = []  # still to be restored
        self._restores_at_front = True
        self._link = BrokerLink(service.broker.create_connection)
        self._restore_thread = JobThread("lock-restores", nullcontext())
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lock-heartbeat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._restore_thread.close()
        self._thread.join(TIMEOUT)  # for its final heartbeat

    def _run(self) -> None:
        with self._service.fork_gate, suppress(Exception):  # the first call imports modules
            self._store.heartbeat(self.heartbeat)
        delay, epoch, named_at = 0.0, None, -math.inf
        routes, reported_calls = self._service.routes, tuple[LostCall, ...]()
        while not self._closed.wait(delay):
            delay = self.heartbeat.expires_in / 4
            if (
                self.heartbeat.broker
                and self._service.is_open
                and clock.now() > named_at + _BROKER_NAME_INTERVAL
            ):
                named_at = clock.now()
                self._service.loop.call(self._share_broker_name)
            try:
                heartbeat = replace(
                    self.heartbeat, restore_count=self._restore_count, reported_calls=reported_calls
                )
                heartbeat = routes.add_observations(self._service.add_status(heartbeat))
                reply = self._store.heartbeat(heartbeat)
                self._service.inbox.post(IdlePeersReported(reply.idle_peer_queues))
                routes.start_probes(reply)
                if epoch not in (None, reply.epoch):
                    self._service.inbox.post(EpochChanged())
                epoch = reply.epoch
                reported_calls = tuple(reply.lost_calls)
                for call in reported_calls:
                    self._service.reporter.report_lost_call(call)
                    delay = 0  # confirm it before other workers report it too
                if reply.overdue or self._tags:
                    delay = 0.1
                    if not self._is_restoring:
                        self._is_restoring = True
                        self._restore_thread.submit(self._restore)
                self._service.store_client.send_history(self._store)
            except LockUnavailable:
                pass  # the watchdog reports outages
            except Exception:
                logger.exception("The heartbeat failed. Retrying.")
        with suppress(LockUnavailable):
            self._service.store_client.send_history(self._store, is_last=True)
            heartbeat = replace(self._service.add_status(self.heartbeat), tasks=())
            has_drained = heartbeat.is_draining and not self._service.keeper.list_messages()
            self._store.heartbeat(replace(heartbeat, has_drained=has_drained))

    def _share_broker_name(self) -> None:
        """Use the broker name that the first worker stored, since URLs of one broker can differ."""
        with suppress(*self._consumer.connection_errors, *self._consumer.channel_errors):
            if self._service.is_open and (own := self.heartbeat.broker):
                channel = self._service.broker.channel
                name = get_or_set_shared_value(channel, channel.unacked_key, own)
                self.heartbeat = replace(self.heartbeat, broker=name)

    def _restore(self) -> None:
        """Restore dead workers' messages in order, a page at a time, on the restore thread."""
        is_first_page = True
        try:
            while self._service.is_open and not self._closed.is_set() and self._take_page():
                if is_first_page:
                    logger.warning("Restoring the locked tasks of a dead worker.")
                is_first_page = False
                self._restore_page()
        except LockUnavailable:
            pass
        except Exception as error:  # the consumer reports outages of the broker
            logger.debug("Could not restore locked tasks: %s", type(error).__name__)
            self._closed.wait(self.heartbeat.expires_in / 4)
        finally:
            self._link.close()
            self._is_restoring = False

    def _take_page(self) -> bool:
        """Confirm the last page, and return True if there are more messages to restore."""
        if not self._tags:
            self._tags = self._store.heartbeat(
                replace(self.heartbeat, takes=True, tasks=(), restore_count=self._restore_count)
            ).tags
            self._restores_at_front = self._restores_at_front or not self._tags
        return bool(self._tags)

    def _restore_page(self) -> None:
        """Put a page at the front of its queues, and wait until it has been fetched.

        Otherwise the next page would overtake it, and other tasks would wait for all pages. If it
        is not fetched within _FETCH_TIMEOUT, the remaining pages go to the back without waiting.
        """
        tags, at_front = self._tags, self._restores_at_front
        with self._service.fork_gate, self._link.use_channel() as channel:
            queue_keys = restore_unacked(channel, tags, at_front=at_front)
        self._tags, self._restore_count = [], self._restore_count + 1
        deadline = clock.now() + _FETCH_TIMEOUT
        is_queued = at_front
        while is_queued and self._restores_at_front:
            with self._service.fork_gate, self._link.use_channel() as channel:
                is_queued = has_tag_at_front(channel, queue_keys, tags)
            self._restores_at_front = not is_queued or clock.now() < deadline
            if self._closed.wait(_FETCH_POLL_INTERVAL):
                return
