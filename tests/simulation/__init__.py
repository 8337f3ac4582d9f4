"""Several workers in one process, on a virtual clock, with a seed that decides everything.

The product's code runs unchanged from `LockService` down to the Lua scripts, which a real Redis
executes. So do the heartbeat thread and the watchdog. Celery, the brokers, the pool's processes,
the result backend and the senders are models.
"""
