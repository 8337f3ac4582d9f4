"""Bounding the memory of waiters. Past a budget, messages move to an unnamed temporary file."""

import copy
import errno
import io
import logging
import marshal
import os
import pickle
import tempfile
import zlib
from collections import defaultdict
from typing import Any

from celery.app.task import Context
from kombu import Message

from ...celery_compat.requests import clear_message, get_request_context, pack, unpack
from ..request import LockedRequest
from .tracked import FileExtent, TrackedMessage

logger = logging.getLogger("celery_singleton_lock")

_BUDGET = 24 << 20  # bytes
_REQUEST_SIZE = 12_000
_COPIES_OF_A_BODY = 4  # as fetched, decoded, and parsed


class _SpillFile:
    """Only write() needs disk space, and a failed write() leaves all other extents intact."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._end = self._extent_count = 0
        self._free_offsets = defaultdict[int, list[int]](list)  # by log2 of the extent's capacity

    def write(self, data: bytes) -> FileExtent:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        size_class = len(data).bit_length()
        free_offsets = self._free_offsets[size_class]
        offset = free_offsets[-1] if free_offsets else self._end
        self._file.seek(offset)
        if self._file.write(data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if free_offsets:
            free_offsets.pop()
        else:
            self._end += 1 << size_class
        self._extent_count += 1
        return FileExtent(offset, len(data))

    def read(self, extent: FileExtent) -> bytes:
        assert self._file
        self._file.seek(extent.offset)
        return self._file.read(extent.length)

    def free(self, extent: FileExtent) -> None:
        self._free_offsets[extent.length.bit_length()].append(extent.offset)
        self._extent_count -= 1
        if self._file and not self._extent_count:
            self._free_offsets.clear()
            self._end = self._file.truncate(0)  # forked processes would keep a closed file's space


class Spill:
    """Message storage for the consumer's loop only. Not durable: the broker has every message."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._bytes_in_memory = 0
        self._file = _SpillFile()
        self._has_warned = False

    def keep(self, tracked: TrackedMessage) -> None:
        if tracked.size:
            return
        if request := tracked.request:
            size = _REQUEST_SIZE + _COPIES_OF_A_BODY * len(tracked.message.body or "")
            if self._bytes_in_memory + size <= _BUDGET or not self._write(tracked, request):
                tracked.size = size
                self._bytes_in_memory += size
                return
        clear_message(tracked.message)

    def _write(self, tracked: TrackedMessage, request: LockedRequest) -> bool:
        """Return False if `request` could not be constructed again, and so must stay in memory."""
        if request.acknowledged or not request.content_type:
            return False
        try:
            data = marshal.dumps(pack(request))
        except Exception:  # a header cannot be pickled
            return False
        try:
            tracked.spilled = self._file.write(data)
        except OSError as error:
            if not self._has_warned:
                log_format = (
                    "Waiting tasks stay in memory, compressed (%s). Free disk space in TMPDIR."
                )
                logger.warning(log_format, error)
            tracked.spilled, self._has_warned = zlib.compress(data, 1), True
        tracked.request = None
        return True

    def _read(self, tracked: TrackedMessage) -> tuple[bytes, bytes]:
        """Return what pack() returned for the request of `tracked`."""
        spilled = tracked.spilled
        assert spilled
        data = zlib.decompress(spilled) if isinstance(spilled, bytes) else self._file.read(spilled)
        packed: tuple[bytes, bytes] = marshal.loads(data)
        return packed

    def _read_request(self, tracked: TrackedMessage, message: Message) -> LockedRequest:
        request: LockedRequest = unpack(
            self._read(tracked), tracked.request_class, message, self._consumer, tracked.task
        )
        request.lock_delivery_id = tracked.delivery_id
        request.lock_reset_dispatch()
        return request

    def read_context(self, tracked: TrackedMessage) -> Context:
        """Return the `task.request` of `tracked`, with arguments only if results include them."""
        if tracked.request:
            return get_request_context(tracked.request)
        if self._consumer.app.conf.result_extended:
            return get_request_context(self._read_request(tracked, copy.copy(tracked.message)))
        return Context(pickle.loads(self._read(tracked)[0]))

    def load_message(self, tracked: TrackedMessage) -> Message:
        """Return the message of `tracked`, which has its contents until the next keep()."""
        message = tracked.message
        if tracked.spilled:
            contents = pickle.loads(self._read(tracked)[1])
            message.body, message.headers, message.properties, message.delivery_info = contents
        return message

    def take(self, tracked: TrackedMessage) -> LockedRequest:
        """Remove and return the request of `tracked`."""
        request = tracked.request = tracked.request or self._read_request(tracked, tracked.message)
        self.discard(tracked)
        return request

    def discard(self, tracked: TrackedMessage) -> None:
        self._bytes_in_memory -= tracked.size
        if isinstance(tracked.spilled, FileExtent):
            self._file.free(tracked.spilled)
        tracked.size, tracked.spilled = 0, None
