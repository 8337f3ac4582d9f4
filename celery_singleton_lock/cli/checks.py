"""The checks of `celery locks check`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, cast

import redis
from celery import Celery

from ..errors import LockConfigError, LockError, LockUnavailable
from ..locks import Locks
from ..task.base import list_locked_tasks, validate
from ..task.runtime import get_runtime
from ..worker.brokers.support import list_fifo_queues, validate_broker

_PROBE = "celery-singleton-lock:check"
_NO_RUN_ID = {
    "heap": "Scripts get no run id from INFO, so a failover is noticed by where the server's "
    "interpreter lies in memory. Add +info to the ACL, if the service allows it.",
    "none": "Scripts get no run id from INFO, and this server has no other sign of a failover. One "
    "that loses a write can let tasks overlap. Add +info to the ACL, or use fencing tokens.",
}
_FIFO_LIMITS = (
    "a waiter that was sent with a MessageGroupId blocks that group, and each shutdown of its "
    "worker counts toward maxReceiveCount. Send a workflow's members in another group than the "
    "calls that wait for it. A queue with 120,000 waiters delivers nothing: set lock_max_waiting."
)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    text: str


def run_checks(app: Celery) -> Iterator[Finding]:
    app.loader.import_default_modules()
    faults = []
    try:
        validate(app)
        validate_broker(app)
    except LockConfigError as error:
        faults = str(error).splitlines()
        yield from (Finding("fault", line) for line in faults)
    else:
        yield Finding(
            "ok", f"Locked tasks: {len(list_locked_tasks(app))}. Their options are valid."
        )
    if fifo_queues := list_fifo_queues(app):
        yield Finding("warning", f"SQS FIFO ({', '.join(fifo_queues)}): {_FIFO_LIMITS}")
    try:
        yield from _check_redis(app)
    except LockConfigError as error:
        if str(error) not in faults:
            yield Finding("fault", str(error))
    except LockError as error:
        fix = "Check lock_url, and that its user may run scripts on the keys of lock_namespace."
        yield Finding("fault", f"{str(error).rstrip('.')}. {fix}")


def _check_redis(app: Celery) -> Iterator[Finding]:
    runtime = get_runtime(app)
    address = runtime.address
    if address.in_memory:
        yield Finding("fault", 'A worker rejects lock_url="memory://". Give it a Redis URL.')
        return
    Locks(app).status(_PROBE)  # before hold() starts a watchdog, which would log an outage too
    with Locks(app).hold(_PROBE, ttl=5, limit=1000):
        pass
    yield Finding("ok", f"Redis ({address.label}) granted and released a lock.")
    try:
        next(runtime.manager.store.iter_notifications("check"))
    except LockUnavailable:
        yield Finding(
            "warning",
            f"Waiters get no notifications. Allow the channels {address.prefix}:* in the ACL.",
        )
    if (method := runtime.manager.store.read_identity_method()) != "run_id":
        yield Finding("warning", _NO_RUN_ID[method])
    client = address.connect()
    if isinstance(client, redis.Redis):
        yield from _check_server(client)


def _check_server(client: redis.Redis) -> Iterator[Finding]:
    with suppress(redis.RedisError):
        info = cast(dict[str, object], client.info("memory"))
        if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
            yield Finding(
                "warning",
                f"maxmemory-policy {info['maxmemory_policy']} can evict the locks, which pauses "
                "every locked task for seconds. Use noeviction or a volatile-* policy.",
            )
