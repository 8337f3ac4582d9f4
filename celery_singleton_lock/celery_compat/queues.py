"""Reading the length of a queue."""

from amqp.exceptions import NotFound
from kombu import Connection
from kombu.transport import virtual


def count_ready_messages(connection: Connection, queue: str) -> int:
    """Return how many messages of `queue` have not been delivered to a consumer."""
    with connection.channel() as channel:  # RabbitMQ closes it after an error
        if isinstance(channel, virtual.Channel):
            # A passive declare ignores the global_keyprefix of a Redis broker.
            return int(channel._size(queue))
        try:
            return int(channel.queue_declare(queue, passive=True).message_count)
        except NotFound:
            return 0
