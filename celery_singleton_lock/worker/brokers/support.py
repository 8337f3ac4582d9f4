"""Checks for broker limitations. This module imports nothing from Celery's worker."""

from celery import Celery

from ...errors import LockConfigError
from ...task.base import list_locked_tasks

_UNSAFE_TRANSPORTS = {
    "kafka": "Kafka, where acknowledging a later task also commits a waiter's offset",
    "gcpubsub": "Google Pub/Sub, where kombu does not confirm that a waiter was republished",
}


def _get_driver_type(app: Celery) -> str:
    return str(getattr(app.connection_for_read().get_transport_cls(), "driver_type", ""))


def validate_broker(app: Celery) -> None:
    """Raise LockConfigError if a task of `app` waits for its lock on a broker that can lose it."""
    names = sorted(
        task.name for task in list_locked_tasks(app) if not task._lock_policy.direct_call.drops
    )
    if names and (transport := _UNSAFE_TRANSPORTS.get(_get_driver_type(app))):
        raise LockConfigError(
            f"{', '.join(names)}: a task that waits for its lock can be lost on {transport}. "
            'Use Redis, RabbitMQ or SQS as the broker, or set lock_on_busy="drop".'
        )


def list_fifo_queues(app: Celery) -> list[str]:
    """Return the SQS FIFO queues that the settings of `app` or its locked tasks name."""
    if _get_driver_type(app) != "sqs":
        return []
    names = {*app.amqp.queues, *app.conf.broker_transport_options.get("predefined_queues", ())}
    for task in list_locked_tasks(app):
        options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
        names.add(app.amqp.router.route(options, task.name)["queue"].name)
    return sorted(name for name in names if name.endswith(".fifo"))
