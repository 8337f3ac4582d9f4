"""Records of the messages that a worker has fetched, with their broker-specific state."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from celery import Task
from kombu import Message

from ..request import LockedRequest
from ..revoked import Stamps


class Source(NamedTuple):
    """Where a message came from. With the exchange "", the routing key is a queue's name."""

    exchange: str
    routing_key: str
    priority: int | None = None
    address: str = ""  # the tag of its AMQP consumer, or the URL of its SQS queue
    may_requeue: bool = False  # its broker's requeue is preferred to a republish
    blocks_queue: bool = False  # its queue delivers nothing else until it is acknowledged


class FileExtent(NamedTuple):
    offset: int
    length: int


@dataclass(slots=True, eq=False)
class TrackedMessage:
    """A fetched message. Times are on the lease clock. Kept small: a worker may have 100,000."""

    delivery_id: str
    message: Message
    task: Task
    task_id: str
    request_class: type[LockedRequest]
    request: LockedRequest | None  # None while it is spilled
    stamps: Stamps
    source: Source
    fetched_at: float
    has_expiry: bool
    initial_denial_count: int  # in its header
    is_waiting: bool = False
    retry_at: float = math.inf
    renew_at: float = math.inf
    is_excluded: bool = False  # from the prefetch count
    outlived_connection: bool = False
    size: int = 0  # counted toward the memory budget
    spilled: FileExtent | bytes | None = None  # compressed bytes, if the file could not be written

    @property
    def is_acknowledged(self) -> bool:
        return bool(self.request and self.request.acknowledged)


class OutgoingMessage(NamedTuple):
    """A message that is being returned to its queue."""

    tag: str
    source: Source
    header: str  # the new value of the lock's header
    message: Message | None  # None if its broker moves it by its tag
    is_acknowledged: bool
    delay: int  # seconds


class SendResult(enum.Enum):
    MOVED = enum.auto()
    COPIED = enum.auto()  # the original is still to be acknowledged
    MISSING = enum.auto()  # the broker has no message with its tag
    FAILED = enum.auto()
    UNKNOWN = enum.auto()  # there was no reply

    @property
    def is_failure(self) -> bool:
        return self in (SendResult.FAILED, SendResult.UNKNOWN)
