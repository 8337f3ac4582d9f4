"""Choosing the class for a worker's broker."""

from typing import Any

from .base import Broker
from .rabbitmq import RabbitMQ
from .redis import Redis
from .sqs import SQS

__all__ = ["Broker", "create_broker"]


def create_broker(consumer: Any) -> Broker:
    driver = consumer.conninfo.transport.driver_type
    if driver == "amqp":
        return RabbitMQ(consumer)
    if driver == "redis" and consumer.conninfo.transport_options.get("ack_emulation", True):
        return Redis(consumer)
    return SQS(consumer) if driver == "sqs" else Broker(consumer)
