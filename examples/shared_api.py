"""Tenants share an API with a rate limit. A large tenant's backlog does not delay the others."""

import time

from celery_singleton_lock import Limit, LockedTask

from .app import app, database

CALLS_PER_SECOND = 10


# The API allows 4 calls at once, and one at a time for each tenant. "10/s" would let ten start in a
# burst; this rate spaces them evenly.
# The tenants are served round-robin, because their key has the strictest limit.
@app.task(
    base=LockedTask,
    lock_key={"api": Limit(4, rate=(1, 1 / CALLS_PER_SECOND)), "api:{tenant}": 1},
    ignore_result=True,
)
def call_api(tenant):
    database.rpush(f"api:calls:{tenant}", time.time())
    time.sleep(0.02)  # the request
