"""One sync at a time for each account. Edits made during a sync lead to one more, not to many."""

import time

from celery_singleton_lock import LockedTask

from .app import app, database


@app.task(base=LockedTask, lock_key="account:{account_id}", lock_unique="queued")
def sync_account(account_id):
    name = database.get(f"account:{account_id}:name")
    time.sleep(0.5)  # the other system is slow
    database.set(f"crm:{account_id}:name", name)


def rename(account_id, name):
    database.set(f"account:{account_id}:name", name)
    return sync_account.delay(account_id)
