"""A connection to the broker for one thread, separate from the consumer's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kombu import Connection


class BrokerLink:
    """A lazy connection, which is opened on first use and reopened after an error."""

    def __init__(self, create_connection: Callable[[], Connection]) -> None:
        self._create_connection = create_connection
        self._connection: Connection | None = None

    @contextmanager
    def use_channel(self) -> Iterator[Any]:
        connection = self._connection = self._connection or self._create_connection()
        try:
            yield connection.default_channel
        except Exception:
            self._connection = None
            with suppress(Exception):
                connection.collect(socket_timeout=1)  # a blocked broker would not confirm a close
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):
                connection.release()
