"""A spawned pool process has only the tasks that are registered on import."""

from celery import shared_task

from celery_singleton_lock import LockedTask
from harness import bodies

shared_task(name="job", bind=True, base=LockedTask, lock_ttl=3)(bodies.work)
shared_task(name="again", bind=True, base=LockedTask, lock_ttl=3, lock_on_lost="retry")(bodies.work)
