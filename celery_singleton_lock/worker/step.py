"""The step that adds waiting to a worker's consumer, once the app has a locked task."""

import os
import signal
import sys
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import node_format
from celery.worker import state as worker_state
from celery.worker.control import Panel

from ..celery_compat.consumers import (
    call_before_reconnecting,
    call_before_strategies,
    extend_scheduled,
    extend_strategies,
    intercept_requests,
    keep_written_jobs,
    yield_while_reconnecting,
)
from ..errors import LockConfigError
from ..store.messages import MemberUpdate
from ..store.records import replace
from ..store.store import Store
from ..task.base import LockedTask, list_locked_tasks
from ..task.header import read_header
from ..task.runtime import get_runtime, host
from ..task.workflow import read_member_header
from .heartbeat import HeartbeatThread
from .members import Members
from .pool import Pool
from .request import LockedRequest, build_locked_request_class
from .service import LockService
from .unscheduled import build_call_withdrawal


class WaitingStep(bootsteps.StartStopStep):
    """A consumer step, which stops and starts with the broker connection."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **_: object) -> None:
        self._consumer = consumer
        self._pool = Pool(consumer, intercept_requests(consumer, self._receive))
        host.is_solo = self._pool.is_solo
        self._service: LockService | None = None
        self._heartbeat: HeartbeatThread | None = None
        self._connected = self._has_started = False
        consumer.lock_service = None
        call_before_strategies(consumer, self._prepare_tasks)  # a reload may add tasks
        self._members = Members(consumer, self._get_service)
        extend_strategies(consumer, self._members.extend_strategy)
        call_before_reconnecting(consumer, self._lose_connection)
        for rejection_signal in (signals.task_unknown, signals.task_rejected):
            rejection_signal.connect(self._end_rejected_call, sender=consumer, weak=False)
        self._prepare_tasks()

    def _end_rejected_call(self, message: Any, **_: object) -> None:
        """End the call or member of `message`, which Celery discarded, as for an unknown task."""
        headers = message.headers or {}
        if (header := read_header(headers)).dedup_key:
            self._get_service().subscriber.withdraw(build_call_withdrawal(headers, header))
        if member := read_member_header(headers):
            for workflow in member.workflows:
                update = MemberUpdate(workflow.id, member.member, "discarded")
                self._get_service().subscriber.update(update)

    def _receive(self, request: Any) -> None:
        if self._service and isinstance(request, LockedRequest):
            self._service.receive(request)
        else:
            self._pool.submit(request)

    def _prepare_tasks(self) -> None:
        tasks = list_locked_tasks(self._consumer.app)
        if not tasks:
            return
        service = self._service or self._create_service(tasks)
        for task in tasks:
            base = symbol_by_name(type(task).Request)
            task.Request = build_locked_request_class(base, service, task._lock_policy)
        self._start_heartbeat(service, tasks)

    def _get_service(self) -> LockService:
        """Return the service, started on demand: a worker with no locked task may get members."""
        if not self._heartbeat:
            tasks = list_locked_tasks(self._consumer.app)
            self._start_heartbeat(self._service or self._create_service(tasks), tasks)
        assert self._service
        return self._service

    def _list_ttls(self, tasks: list[LockedTask]) -> list[float]:
        default = get_runtime(self._consumer.app).default_ttl
        return [task._lock_policy.options.ttl for task in tasks] or [default]

    def _start_heartbeat(self, service: LockService, tasks: list[LockedTask]) -> None:
        known = tuple((task.name, task._lock_policy.options.missing_after) for task in tasks)
        if not self._heartbeat:
            store = Store(get_runtime(self._consumer.app).address)  # so tasks do not block on it
            ttl = min(self._list_ttls(tasks))
            self._heartbeat = HeartbeatThread(self._consumer, service, store, ttl)
        self._heartbeat.heartbeat = replace(self._heartbeat.heartbeat, tasks=known)

    def _create_service(self, tasks: list[LockedTask]) -> LockService:
        consumer, runtime = self._consumer, get_runtime(self._consumer.app)
        store = runtime.manager.store
        service = self._service = consumer.lock_service = LockService(consumer, store, self._pool)
        runtime.on_body_start = service.on_local_body_start
        if host.is_worker:
            yield_while_reconnecting(consumer)
            _start_watchdog(consumer, service, self._list_ttls(tasks))
        if self._connected:
            service.open_connection()
        return service

    def start(self, consumer: Any) -> None:
        if not self._has_started:
            keep_written_jobs(consumer.pool, _mark_as_written)
        self._connected = self._has_started = True
        if self._service:
            self._service.open_connection()

    def _lose_connection(self) -> None:
        if self._service:
            self._service.lose_connection()

    def stop(self, consumer: Any) -> None:
        self._connected = False
        self._members.requeue_unstarted()
        if self._service:
            self._service.stop()

    def shutdown(self, consumer: Any) -> None:
        if self._service:
            self._service.close()
        if self._heartbeat:
            self._heartbeat.close()


def _mark_as_written(request: Any, is_written: bool) -> bool:
    """Set `is_written` on a locked `request`. Return True if the pool must keep its job.

    If the pool discarded the job of a locked task that then ran, its message would be redelivered.
    """
    if not isinstance(request, LockedRequest):
        return False
    request.lock_is_written = is_written
    return is_written


def _start_watchdog(consumer: Any, service: LockService, ttls: list[float]) -> None:
    runtime, logfile = get_runtime(consumer.app), consumer.controller.logfile
    if runtime.address.in_memory:
        raise LockConfigError(
            'lock_url="memory://" excludes nothing between processes, and is for tests. '
            "Give this worker a Redis URL."
        )
    if sys.platform == "linux" and os.getpid() == 1 and not consumer.pool.uses_semaphore:
        raise LockConfigError(
            "This worker is process 1 of its container, which nothing inside can kill, so a body "
            "that loses its lock could run on. Start it under an init (docker run --init, or "
            "tini), or use the prefork pool."
        )
    logfile = node_format(logfile, consumer.hostname) if isinstance(logfile, str) else None
    watchdog = runtime.watchdog or runtime.start_watchdog(ttls, logfile)
    watchdog.on_running = service.on_pool_body_start
    watchdog.on_worker_kill = partial(_fail_tasks_and_kill_worker, service)
    signals.worker_shutdown.connect(lambda **_: watchdog.stop(), weak=False)


def _fail_tasks_and_kill_worker(service: LockService, reason: str) -> None:
    """Store the running tasks as failed with `reason`, and kill this process.

    The kill is unconditional: those tasks have been reported dead, even if a body now ends.
    """
    try:
        service.reporter.store_deaths(list(worker_state.active_requests), reason)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _list_scheduled_rows(consumer: Any) -> list[dict[str, Any]]:
    service = getattr(consumer, "lock_service", None)
    return list(service.keeper.iter_scheduled_rows()) if service else []


extend_scheduled(Panel, _list_scheduled_rows)
