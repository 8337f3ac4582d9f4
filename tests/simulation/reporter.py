"""A model of `worker.results.Reporter`, on a result backend that is sometimes slow."""

from contextlib import nullcontext
from functools import partial

from celery_singleton_lock.worker.background import JobThread
from celery_singleton_lock.worker.scheduler import events

from .invariants import Violation


class Reporter:
    def __init__(self, worker, keeper, loop, post, gate):
        self.thread = JobThread("lock-reports", nullcontext())
        self._max_delay = worker.kernel.random.choice([0, 0, 0.15])
        self._worker, self._keeper, self._loop, self._post = worker, keeper, loop, post

    def ignore_command(self, command):
        pass

    announce_busy = announce_skip = ignore_command

    def revoke_task(self, command):
        raise AssertionError(f"{command} was emitted, but the workload revokes nothing.")

    def report_lost_call(self, call):
        self._worker.store_state(self._worker.ledger.calls[call.task_id], "FAILURE", "LockLost")

    def discard_duplicate(self, command):
        self._keeper.take_and_forget(command.delivery_id, lambda request: request.acknowledge())

    def drop_task(self, command):
        def store_drop(request):
            self._write(request, "REVOKED", reason)
            request.acknowledge()

        reason = command.denial.reason.value if command.denial else "expired"
        self._keeper.take_and_forget(
            command.delivery_id, lambda request: self.thread.submit(partial(store_drop, request))
        )

    def store_remaining_failures(self):
        """The backend has no outages, so none remain."""

    def store_retry(self, command):
        def write_retry(request):
            if request:
                self._write(request, "RETRY")
            self._post(events.RetryStored(is_stored=True))

        def read_context():
            self.thread.submit(partial(write_retry, self._keeper.get_request(command.delivery_id)))

        self._loop.call(read_context)

    def _write(self, request, state, reason=None):
        kernel = self._worker.kernel
        kernel.sleep(kernel.draw_latency() + kernel.random.uniform(0, self._max_delay))
        if state == "RETRY" and request.finished_at <= kernel.now:
            message = f"RETRY is stored over the result of {request.call}"
            kernel.fail(Violation("result", message, request.call))
        if state != "RETRY" or request.call.state not in ("SUCCESS", "FAILURE", "REVOKED"):
            self._worker.store_state(request.call, state, reason)
        kernel.sleep(kernel.draw_latency())
