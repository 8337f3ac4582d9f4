"""Instrumentation for workers. A benchmark passes one of these functions as `prepare`."""

import time

from celery import signals

from celery_singleton_lock.lease.lease import Lease

from .contenders import write_record


def time_tasks(app):
    """Time each task until `task_postrun`: from `task_prerun`, or an earlier acquire."""
    started, acquire = {}, Lease.acquire

    def record_start(task_id, **_):
        started.setdefault(task_id, time.perf_counter())

    def record_and_acquire(lease, *args):
        record_start(lease.request.id)
        acquire(lease, *args)

    def record_duration(task_id, task, **_):
        write_record(app, "duration", task.name, time.perf_counter() - started.pop(task_id))

    Lease.acquire = record_and_acquire
    signals.task_prerun.connect(record_start, weak=False)
    signals.task_postrun.connect(record_duration, weak=False)


def count_messages(app):
    def record_receipt(request, **_):
        write_record(app, "received", request.name, request.id, request.hostname)

    signals.task_received.connect(record_receipt, weak=False)
