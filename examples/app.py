"""The Celery app of the examples: celery -A examples.app worker"""

import os

import redis
from celery import Celery

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Celery(
    "examples",
    broker=REDIS_URL,
    backend=REDIS_URL,
    include=[
        "examples.account_sync",
        "examples.beat_report",
        "examples.flash_sale",
        "examples.nightly_import",
        "examples.shared_api",
    ],
)
app.conf.worker_send_task_events = True  # for Flower
app.conf.beat_schedule = {"report": {"task": "examples.beat_report.report", "schedule": 1.0}}

database = redis.from_url(REDIS_URL, decode_responses=True)  # stands for your own
