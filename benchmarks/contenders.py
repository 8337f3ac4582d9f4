"""The same body under each lock. The peers are used as their own docs suggest."""

import os
import random
import time
from functools import cache, partial

import celery_singleton.backends
import redis
import redis_lock
from celery import Task, chord
from celery_singleton import Singleton

from celery_singleton_lock import Limit, LockedTask, Locks

LEASE = 60


@cache
def _create_client(url, pid):
    return redis.from_url(url)


def get_client(app):
    return _create_client(app.conf.get("lock_url") or app.conf.broker_url, os.getpid())


@cache
def _open_journal(output_directory, pid):
    return os.open(f"{output_directory}/journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def write_record(app, *fields):
    line = " ".join(map(str, fields)) + "\n"
    os.write(_open_journal(app.conf.harness_output_directory, os.getpid()), line.encode())


def body(self, key, seconds=0, payload=None, sent=0, tenant=None):
    start = time.monotonic()
    if seconds:
        time.sleep(seconds)
    write_record(self.app, "ran", self.name, key, sent, start, time.monotonic(), self.request.id)


def hold_until_released(self, key):
    write_record(self.app, "holds", self.name)
    while not os.path.exists(f"{self.app.conf.harness_output_directory}/release"):
        time.sleep(1)


def send_chord(self, key, members, member="no_lock"):
    step = self.app.tasks[member]
    chord([step.si(key) for _ in range(members)], step.si(key)).delay()


def key_function(key):
    return f"account:{key}"


class Retrying(Task):
    """redis-py's Lock, which does not renew, and Celery's retry."""

    max_retries = None
    max_retry_delay = 5

    def __call__(self, key, *args, **kwargs):
        lock = get_client(self.app).lock(f"lock:{key}", timeout=LEASE)
        if not lock.acquire(blocking=False):
            delay = min(0.1 * 2 ** min(self.request.retries, 20), self.max_retry_delay)
            raise self.retry(countdown=delay * random.uniform(0.5, 1))
        try:
            return self.run(key, *args, **kwargs)
        finally:
            lock.release()


class Blocking(Task):
    """python-redis-lock, which renews from a thread."""

    def __call__(self, key, *args, **kwargs):
        with redis_lock.Lock(get_client(self.app), key, expire=LEASE, auto_renewal=True):
            return self.run(key, *args, **kwargs)


FORMER_MEMBER = "no lock, once a member"
OURS = {"base": LockedTask, "lock_key": "{key}"}
TASKS = {
    "no lock": {"base": None},
    FORMER_MEMBER: {"base": None},
    "ours": OURS,
    "ours, key function": {**OURS, "lock_key": key_function},
    "ours, drop": {**OURS, "lock_on_busy": "drop"},
    "ours, lock_wait": {**OURS, "lock_wait": 600},
    "ours, lock_limit=4": {**OURS, "lock_limit": 4},
    "ours, 2 keys": {**OURS, "lock_key": ["{key}", "{key}:b"]},
    "ours, 100 keys": {**OURS, "lock_key": [f"{{key}}:{n}" for n in range(100)]},
    "ours, lock_max_waiting": {**OURS, "lock_max_waiting": 10**6},
    "ours, lock_min_hold": {**OURS, "lock_min_hold": 0.02},
    "ours, lock_max_hold": {**OURS, "lock_max_hold": 600},
    "ours, lock_skip_result": {**OURS, "lock_on_busy": "drop", "lock_skip_result": None},
    "ours, lock_unique": {**OURS, "lock_unique": True},
    "ours, lock_ordered": {**OURS, "lock_ordered": True},
    "ours, supersede": {**OURS, "lock_on_busy": "supersede"},
    "ours, preempt": {**OURS, "lock_on_busy": "preempt"},
    "ours, workflow": {**OURS, "lock_scope": "workflow"},
    "ours, shared": {**OURS, "lock_limit": "shared"},
    "ours, lock_fair_by": {**OURS, "lock_fair_by": "{tenant}"},
    "ours, lock_rate": {**OURS, "lock_rate": "60000/m"},
    "ours, Limit": {**OURS, "lock_key": {"{key}": Limit(1, rate=["60000/m", "1000000/d"])}},
    "redis-py Lock": {"base": Retrying},
    "redis-py Lock, fast retry": {"base": Retrying, "max_retry_delay": 0.1},
    "python-redis-lock": {"base": Blocking},
    "celery-singleton": {"base": Singleton, "unique_on": ["key"], "lock_expiry": LEASE},
}


def get_task_name(contender):
    return contender.replace(" ", "_")


def register_tasks(fleet):
    celery_singleton.backends._backend = None  # it keeps one connection for all apps
    for contender, options in TASKS.items():
        fleet.task(get_task_name(contender), body, **options)
    fleet.task(get_task_name("chord, ours"), send_chord, **TASKS["ours, workflow"])
    fleet.task(get_task_name("chord, no lock"), send_chord, base=None)
    fleet.task("holder", hold_until_released, **OURS)
    fleet.task("sharer", hold_until_released, **OURS, lock_limit=1000)


def get_context_managers(app):
    """Return, for each lock, a function from a key to a context manager."""
    return {
        "ours, Locks.hold": Locks(app).hold,
        "redis-py Lock, with": partial(get_client(app).lock, timeout=LEASE),
        "python-redis-lock, with": partial(
            redis_lock.Lock, get_client(app), expire=LEASE, auto_renewal=True
        ),
    }
