"""kombu's SQS channel, and the batch calls that it lacks. `queue` is a name in Celery."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from kombu import Message

logger = logging.getLogger("celery_singleton_lock")

type Entry = dict[str, Any]

_MAX_BATCH_ENTRIES = 10
_MAX_BATCH_BYTES = 200_000  # with attributes, under the smallest limit that SQS has had
_ATTEMPT_COUNT = 3


def get_queue(message: Message) -> tuple[str, str]:
    """Return the name and the URL of the queue of `message`."""
    info, channel = message.delivery_info, message.channel
    url = info["sqs_queue"]
    # The routing key is the queue's name, unless the message came through an exchange.
    names = channel._active_queues if info.get("exchange") else ()
    urls = {channel._queue_cache.get(channel.canonical_queue_name(name)): name for name in names}
    return urls.get(url, info["routing_key"]), url


def _get_client(channel: Any, queue: str) -> Any:
    return channel.sqs(queue=channel.canonical_queue_name(queue))


def count_in_flight(channel: Any, queue: str, url: str) -> int:
    name = "ApproximateNumberOfMessagesNotVisible"
    reply = _get_client(channel, queue).get_queue_attributes(QueueUrl=url, AttributeNames=[name])
    return int(reply["Attributes"][name])


def hide_messages(channel: Any, queue: str, url: str, seconds: Mapping[str, int]) -> set[str]:
    """Set the visibility timeouts `seconds`, by delivery tag. Return the tags that failed."""
    entries = {tag: {"ReceiptHandle": tag, "VisibilityTimeout": s} for tag, s in seconds.items()}
    return call_in_batches(channel, queue, url, "change_message_visibility_batch", entries)


def call_in_batches[Key](
    channel: Any, queue: str, url: str, operation: str, entries: Mapping[Key, Entry]
) -> set[Key]:
    """Pass `entries` to the boto3 method `operation`, and again those that it reports as failed.

    Return the keys of those that have not succeeded. An exception ends the calls.
    """
    call, pending = getattr(_get_client(channel, queue), operation), dict(entries)
    for _ in range(_ATTEMPT_COUNT):
        for keys in _split_batches(dict(pending)):
            batch = [{"Id": str(index), **pending[key]} for index, key in enumerate(keys)]
            try:
                reply = call(QueueUrl=url, Entries=batch)
            except Exception as error:  # boto3 has retried it. Earlier batches have succeeded.
                logger.debug("SQS %s failed: %s", operation, type(error).__name__)
                return set(pending)
            for success in reply.get("Successful", ()):
                del pending[keys[int(success["Id"])]]
    return set(pending)


def _split_batches[Key](entries: Mapping[Key, Entry]) -> Iterator[list[Key]]:
    keys: list[Key] = []
    byte_count = 0
    for key, entry in entries.items():
        size = len(entry.get("MessageBody", ""))
        if keys and (len(keys) == _MAX_BATCH_ENTRIES or byte_count + size > _MAX_BATCH_BYTES):
            yield keys
            keys, byte_count = [], 0
        keys.append(key)
        byte_count += size
    if keys:
        yield keys


@contextmanager
def record_sends(channel: Any, queue: str, url: str) -> Iterator[list[Entry]]:
    """Collect what `channel` would send to `queue`, as entries for `send_message_batch`."""
    entries: list[Entry] = []

    def send_message(**entry: Any) -> None:
        del entry["QueueUrl"]
        entries.append(entry)

    channel._queue_cache.setdefault(channel.canonical_queue_name(queue), url)
    channel.sqs = lambda queue=None: SimpleNamespace(send_message=send_message)
    try:
        yield entries
    finally:
        del channel.sqs
