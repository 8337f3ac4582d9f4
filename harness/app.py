"""Build the same Celery app in a test and in its workers, from one specification."""

import os
import pickle
import sys
from pathlib import Path

from celery import Celery
from celery.signals import worker_ready


def build_app(settings, tasks):
    app = Celery("fleet", set_as_current=False)
    app.conf.update(settings)
    for name, (body, options) in tasks.items():
        app.task(name=name, bind=True, shared=False, lazy=False, **options)(body)
    return app


def _print_ready(**_):
    print("harness: worker is ready", file=sys.__stdout__)  # at any log level


def __getattr__(name):
    """Build `app` for `celery -A harness.app:app` from the pickle file at HARNESS_APP_SPEC."""
    if name != "app":
        raise AttributeError(name)
    settings, tasks, prepare = pickle.loads(Path(os.environ["HARNESS_APP_SPEC"]).read_bytes())
    # On RabbitMQ, Celery's worker exits if it reconnects before its exclusive queue is deleted.
    # Not for the test's own app, which would stop declaring its reply queue, and lose replies.
    control_settings = {"control_queue_exclusive": False, "control_queue_durable": True}
    app = globals()["app"] = build_app(control_settings | settings, tasks)
    app.set_default()
    worker_ready.connect(_print_ready)
    if prepare:
        prepare(app)
    return app
