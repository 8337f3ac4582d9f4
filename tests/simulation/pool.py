"""A model of the prefork pool. Its slots follow `task/invocation.py` and `lease/lease.py`."""

from collections import deque
from functools import partial

from celery_singleton_lock.errors import LockBusy, LockLost, LockUnavailable
from celery_singleton_lock.store.messages import Denied, Reason, ReleaseRequest
from celery_singleton_lock.store.records import replace
from celery_singleton_lock.task.decision import Action, decide_action
from celery_singleton_lock.task.dispatch import PROPERTY, Deferred
from celery_singleton_lock.task.events import build_denial_error
from celery_singleton_lock.watchdog import protocol

from .kernel import Event, Queue
from .workload import TTL


class Pool:
    """Replaces `worker.pool.Pool`, and Celery's pool behind it."""

    is_solo, uses_semaphore = False, True

    def __init__(self, worker, slot_count):
        self.on_oversubscribed = None
        self.reserved = set()
        self.queue = deque()  # of requests that have no slot yet
        self.slots = [Slot(worker, self) for _ in range(slot_count)]
        self._worker = worker
        self._last_waiter = None

    @property
    def idle_slot_count(self):
        return len(self.slots) - len(self.reserved)

    @property
    def is_waiter_queued(self):
        return self._last_waiter in self.reserved and not self._last_waiter.time_start

    def submit(self, request, index=None):
        self.reserved.add(request)
        if (notify := self.on_oversubscribed) and self.idle_slot_count < 0:
            self.on_oversubscribed = None
            notify()
        self.queue.insert(len(self.queue) if index is None else index, request)
        self._assign_slots()

    def resubmit(self, request, demand):
        self._last_waiter = request
        self.submit(request, self._worker.kernel.random.randint(0, min(len(self.queue), 1)))

    def recall(self, requests):
        recalled = [request for request in self.queue if request in requests]
        self.queue = deque(request for request in self.queue if request not in recalled)
        return recalled

    def drop_queue(self):
        """Discard queued requests, as Celery does on a connection loss or a shutdown."""
        self.reserved.difference_update(self.queue)
        self.queue.clear()

    def on_result(self, slot, error):
        request, slot.request = slot.request, None
        if not slot.alive:
            self.slots[self.slots.index(slot)] = Slot(self._worker, self)
            if not isinstance(error, Deferred):
                self._worker.store_state(request.call, "FAILURE", "LockLost")
        request.on_result(error)
        self._assign_slots()

    def _assign_slots(self):
        for slot in self.slots:
            while self.queue and not slot.request:
                request = self.queue.popleft()
                if request.revoke_if_expired():
                    self.reserved.discard(request)
                else:
                    slot.request, request.lock_is_written = request, True
                    slot.jobs.put(request.request_dict["properties"][PROPERTY])


class Slot:
    """One pool process. To the watchdog it is a `HolderProcess`."""

    runs_one_task = True

    def __init__(self, worker, pool):
        self.request = None
        self.run = None  # while a body runs
        self.jobs = Queue(worker.kernel)
        self._worker, self._pool, self._kernel = worker, pool, worker.kernel
        self._process = worker.create_process("pool")
        self._store = worker.link.create_store()
        self._outbox = []  # to the watchdog
        self._token = self._cause = self._interrupted = self._requested_at = None
        worker.watchdog.holders.append(self)
        self._kernel.start_thread(self._run_jobs, self._process)

    def _run_jobs(self):
        kernel, worker = self._kernel, self._worker
        for context in iter(self.jobs.get, None):
            call, error = self.request.call, None
            kernel.sleep(kernel.draw_latency())
            worker.hub.call_soon(self.request.on_accepted)
            try:
                if not context.skips:
                    self._invoke(call, context)
            except Deferred as deferred:
                error = deferred
            except (LockBusy, LockLost, LockUnavailable) as failure:
                error = failure
            kernel.sleep(kernel.draw_latency())
            if not error:
                worker.store_state(call, "SKIPPED" if context.skips else "SUCCESS")
            elif not isinstance(error, Deferred):
                worker.store_state(call, "FAILURE", type(error).__name__)
            worker.hub.call_soon(self._pool.on_result, self, error)

    def _invoke(self, call, context):
        keys = call.task._lock_policy.resolve_keys((), call.kwargs)
        self._token, self._cause = f"{self._kernel.random.getrandbits(48):x}", None
        request = keys.apply_to(context.request)
        request = replace(request, token=self._token, process=self._worker.watchdog.name)
        call.granted_workers.append(self._worker)
        reply, expected_record = self._acquire(request, context.standby_timeout)
        if isinstance(reply, Denied) and not reply.is_outage:
            call.granted_workers.remove(self._worker)
        if not isinstance(reply, Denied):
            self._run_body(call, request, reply, expected_record)
            if not self._cause:
                return
            if self._cause != "preempted":
                raise Deferred(keys) if call.options.on_lost == "retry" else LockLost(self._cause)
            reply = Denied(Reason.SUPERSEDED)
        action = decide_action(reply.reason, context.denial_context)
        if reply.reason is Reason.MISSED and call.state in ("SUCCESS", "FAILURE", "REVOKED"):
            action = Action.DISCARD
        if action is not Action.FAIL:
            raise Deferred(keys, reply, action)
        if reply.reason in (Reason.DIED, Reason.MISSED):
            raise LockLost(reply.reason.value)
        raise build_denial_error(reply)

    def _acquire(self, request, standby_timeout):
        self._requested_at = self._kernel.now
        self._outbox.append(protocol.Acquiring(request, self._requested_at))
        try:
            reply, expected_record = self._store.acquire(request, standby_timeout)
            if isinstance(reply, Denied):
                self._outbox.append(protocol.Ended(request.token))
            elif self._kernel.now > self._requested_at + protocol.START_BY * TTL:
                raise LockUnavailable("The grant arrived after START_BY.")
        except LockUnavailable:
            release = ReleaseRequest(request.token, request.keys, "unstarted")
            self._outbox.append(protocol.Release(release))
            return Denied(Reason.UNAVAILABLE), b""
        return reply, expected_record

    def _run_body(self, call, request, grant, expected_record):
        worker, self._interrupted = self._worker, Event(self._kernel)
        self._outbox.append(protocol.Holding(request.token, self._kernel.now, grant, 0))
        self.run = worker.ledger.start_run(call, self.request, has_waited=bool(request.ticket))
        self._check_kill_timer(self.run)
        self._interrupted.wait(call.duration)
        self._end_run(self._cause or "returned")
        ending = "unfinished" if self._cause else "finished"
        release = ReleaseRequest(request.token, request.keys, ending)
        if self._cause != "expired":
            self._outbox.append(protocol.Ended(request.token))
            try:
                return self._store.release(release, expected_record)
            except LockUnavailable:
                pass
        return self._outbox.append(protocol.Release(release))

    def _end_run(self, ending):
        if run := self.run:
            self.run = None
            self._worker.ledger.end_run(run, ending)

    def _check_kill_timer(self, run):
        """The kernel kills a holder whose lease is about to end, also in a frozen worker."""
        if self.run is run:
            lease = self._worker.watchdog.leases.get(self._token)
            renewed_at = lease.renewed if lease else self._requested_at
            remaining = renewed_at + protocol.KERNEL_KILLS_AT * TTL - self._kernel.now
            if remaining > 1e-6:
                self._kernel.call_later(remaining, partial(self._check_kill_timer, run))
            else:
                self.kill(0)

    # The methods of `HolderProcess`.

    @property
    def alive(self):
        return self._process.is_alive

    def receive(self):
        messages, self._outbox = self._outbox, []
        for message in messages:
            if isinstance(message, protocol.Holding) and self.run and message.token == self._token:
                self._worker.report_body_start(self.request.lock_delivery_id)
        return messages

    def interrupt(self, causes):
        if self.run and self._token in causes:
            self._cause = causes[self._token]
            self._interrupted.set()

    def announce_kill(self, description, cause):
        self._cause = cause

    def kill(self, mark):
        if self.alive:
            self._process.is_alive = False
            self._end_run("killed")
            if self.request:
                reruns = self._cause and self.request.call.options.on_lost == "retry"
                error = Deferred() if reruns else LockLost("killed")
                self._worker.hub.call_soon(self._pool.on_result, self, error)
        return False

    def close(self):
        pass
