"""The worker's consumer, its strategies and its pool."""

import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from kombu.utils import functional


def intercept_requests(consumer: Any, receive: Callable[[Any], None]) -> Callable[[Any], None]:
    """Pass each due request to `receive`. Return the function that submits one to the pool."""
    submit_to_pool: Callable[[Any], None] = consumer.on_task_request
    consumer.on_task_request = receive
    return submit_to_pool


def call_before_strategies(consumer: Any, callback: Callable[[], None]) -> None:
    """Call `callback` before `consumer` reads the app's tasks: at start, and after a reload."""
    _prepend_callback(consumer, "update_strategies", callback)


def extend_strategies(consumer: Any, extend: Callable[[Any, Any], Any]) -> None:
    """Replace each task's handler of messages with `extend(task, handler)`, also after a reload."""
    update = consumer.update_strategies

    def update_and_extend() -> None:
        update()
        for name, task in consumer.app.tasks.items():
            consumer.strategies[name] = extend(task, consumer.strategies[name])

    consumer.update_strategies = update_and_extend


def create_strategy(consumer: Any, task: Any, request_class: type) -> Any:
    """Return a second message handler for `task`, which creates `request_class` requests."""
    original_class, task.Request = task.Request, request_class
    try:
        return task.start_strategy(consumer.app, consumer)
    finally:
        task.Request = original_class


def call_before_reconnecting(consumer: Any, callback: Callable[[], None]) -> None:
    """Call `callback` when the broker connection is lost, before Celery closes it."""
    _prepend_callback(consumer, "on_connection_error_after_connected", callback)


def yield_while_reconnecting(consumer: Any) -> None:
    """On a green pool, make kombu's delay between connection attempts yield to other greenlets.

    gevent's monkey patch imports kombu before it patches `time.sleep`. The unpatched function
    would block every greenlet during a broker outage, so that no body could be interrupted.
    """
    if consumer.pool.is_green:
        functional.sleep = time.sleep


def _prepend_callback(owner: object, name: str, callback: Callable[[], None]) -> None:
    method = getattr(owner, name)

    def call_both(*args: Any) -> Any:
        callback()
        return method(*args)

    setattr(owner, name, call_both)


def keep_written_jobs(pool: Any, should_keep: Callable[[Any, bool], bool]) -> None:
    """Keep the jobs for which `should_keep(request, is_written)` is true when `pool` is flushed.

    As the consumer stops, a prefork pool discards jobs that its processes will still run, so their
    outcomes would never arrive. `is_written` is True if a live process has the job. Call this once
    `pool` has started.
    """
    if not (pool.uses_semaphore and pool.flush):
        return
    flush, processes = pool.flush, pool._pool  # a cold shutdown clears the latter

    def flush_and_keep() -> None:
        # A requeued job refers to its dead process's replacement, which does not have the job.
        unwritten = set(processes.outbound_buffer)
        jobs = [(job, job not in unwritten and job._write_to) for job in processes._cache.values()]
        flush()
        for job, process in jobs:
            request = getattr(job._accept_callback, "__self__", None)
            if should_keep(request, bool(process and process._is_alive())) and not job.ready():
                processes._cache[job._job] = job

    pool.flush = flush_and_keep


def wake_hub(hub: Any) -> None:
    """Wake `hub`, or a callback added by another would wait for the next event or timer."""
    if waker := hub._waker:
        waker.wake()


def count_slots(pool: Any) -> int:
    try:
        return int(pool.num_processes or 1)
    except AttributeError:  # a cold shutdown has discarded the prefork pool
        return 0


def is_rate_limited(consumer: Any, task: Any) -> bool:
    return not consumer.disable_rate_limits and consumer.task_buckets[task.name] is not None


def pass_rate_limit(consumer: Any, request: Any) -> None:
    """Queue `request` for a rate limit token. It then returns through intercept_requests()."""
    consumer._limit_task(request, consumer.task_buckets[request.task.name], 1)


def refund_rate_limit(consumer: Any, task: Any) -> None:
    """Refund the token of a request of `task` that did not run. Its next attempt needs another."""
    if is_rate_limited(consumer, task):
        bucket = consumer.task_buckets[task.name]
        bucket._tokens = min(bucket._tokens + 1, bucket.capacity)


def reposition_request(
    consumer: Any, request: object, choose_index: Callable[[list[Any]], int]
) -> None:
    """Move `request`, if it was last to queue for a prefork process, within that queue.

    `choose_index` is given the other queued requests, and returns the new index.
    """
    semaphore = consumer.controller.semaphore
    waiting = semaphore._waiting if semaphore else None
    if waiting and waiting[-1][1][0] is request:
        last = waiting.pop()
        waiting.insert(choose_index([arguments[0] for _, arguments, _ in waiting]), last)


def remove_from_queue(consumer: Any, requests: Collection[object]) -> list[Any]:
    """Remove and return those of `requests` that are queued for a prefork process."""
    semaphore = consumer.controller.semaphore
    entries = list(semaphore._waiting) if semaphore else []
    removed = [arguments[0] for _, arguments, _ in entries if arguments[0] in requests]
    if removed:
        semaphore._waiting.clear()
        semaphore._waiting.extend(entry for entry in entries if entry[1][0] not in requests)
    return removed


def announce_reservation(consumer: Any, request: object) -> None:
    """Run Celery's callbacks for a message that needs a slot. One of them is `--autoscale`."""
    for callback in list(consumer.on_task_message):
        callback(request)


def extend_scheduled(panel: Any, get_rows: Callable[[Any], Iterable[dict[str, Any]]]) -> None:
    """Add the rows from `get_rows(consumer)` to `inspect scheduled`."""
    scheduled = panel.data["scheduled"]

    def list_scheduled(state: Any, **options: Any) -> list[dict[str, Any]]:
        return [*scheduled(state, **options), *get_rows(state.consumer)]

    panel.data["scheduled"] = panel.data["dump_schedule"] = list_scheduled
