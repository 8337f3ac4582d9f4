"""A periodic task that outlasts its interval. A call that arrives during a run is skipped."""

import time

from celery_singleton_lock import LockedTask

from .app import app


@app.task(base=LockedTask, lock_on_busy="drop")
def report():
    time.sleep(2.5)
    return "report written"
