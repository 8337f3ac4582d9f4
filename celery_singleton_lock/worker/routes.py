"""Queue observations, by which the store distinguishes a late message from a missing message."""

import logging
from collections import deque
from contextlib import AbstractContextManager
from functools import partial

from celery import Celery
from kombu import Connection, Queue

from ..store.messages import Heartbeat, HeartbeatReply, Probe, ProbeResult, Route
from ..store.records import dumps, replace
from ..task.header import HEADER, NO_HEADER
from ..task.routes import are_queues_empty
from .background import JobThread
from .pool import Pool

logger = logging.getLogger("celery_singleton_lock")

MARKER_TASK = "celery.accumulate"  # every worker has it, and it only returns its arguments
_MIN_BLOCKED_DURATION = 0.5  # seconds; a shorter block is not reported


class RouteObserver:
    """Collects observations. A lost observation only delays the detection of a missing message."""

    def __init__(self, app: Celery, pool: Pool, gate: AbstractContextManager[None]) -> None:
        self._app = app
        self._pool = pool
        self._thread = JobThread("lock-probes", gate)
        self._fetched: dict[str, int] = {}
        self._results: deque[ProbeResult] = deque()
        self._is_probing = False

    def record_fetch(self, route_id: str, sent_at: int) -> None:
        self._fetched[route_id] = max(sent_at, self._fetched.get(route_id, 0))

    def add_observations(self, heartbeat: Heartbeat) -> Heartbeat:
        """Return `heartbeat` with all that has been observed since the last call."""
        fetched, self._fetched = self._fetched, {}
        results = tuple(self._results.popleft() for _ in range(len(self._results)))
        heartbeat = replace(heartbeat, fetched=dict(fetched) or None, probe_results=results)
        if (blocked_for := self._pool.blocked_for) < _MIN_BLOCKED_DURATION:
            return heartbeat
        queues = tuple(self._app.amqp.queues.consume_from)
        return replace(heartbeat, blocked_queues=queues, blocked_for=blocked_for)

    def start_probes(self, reply: HeartbeatReply) -> None:
        """Run the probes of `reply` on a thread, because the broker may not reply."""
        probes = [probe for probe in reply.probes if self._is_own_route(probe.route)]
        if probes and not self._is_probing:
            self._is_probing = True
            self._thread.submit(partial(self._run_probes, probes, reply.now))

    def close(self) -> None:
        self._thread.close()

    def _is_own_route(self, route: Route) -> bool:
        return route.app == (self._app.main or "") or route.task in self._app.tasks

    def _run_probes(self, probes: list[Probe], started_at: int) -> None:
        try:
            with self._app.connection_for_write(transport_options={"max_retries": 0}) as connection:
                self._results += [self._run_probe(connection, each, started_at) for each in probes]
        finally:
            self._is_probing = False

    def _run_probe(self, connection: Connection, probe: Probe, started_at: int) -> ProbeResult:
        route = probe.route
        try:
            if are_queues_empty(connection, route.queues):
                return ProbeResult(route.id, empty_at=started_at)
            if probe.needs_marker:
                self._send_marker(connection, route, started_at)
                return ProbeResult(route.id, is_marked=True)
        except Exception as error:  # the consumer reports outages of the broker
            logger.debug("Could not probe the queues %r: %s", route.queues, type(error).__name__)
        return ProbeResult(route.id)

    def _send_marker(self, connection: Connection, route: Route, sent_at: int) -> None:
        """Send a task that does nothing. Its arrival shows how far a long queue has moved."""
        header = replace(NO_HEADER, route_id=route.id, sent_at=sent_at)
        self._app.send_task(
            MARKER_TASK,
            shadow="celery_singleton_lock.queue_marker",
            headers={HEADER: dumps(header).decode()},
            queue=Queue(route.routing_key),  # Celery uses only its name, if there is no exchange
            exchange=route.exchange,
            routing_key=route.routing_key,
            priority=route.priority,
            ignore_result=True,
            declare=[],
            connection=connection,
        )
