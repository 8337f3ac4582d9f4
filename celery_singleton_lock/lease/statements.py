"""Cancelling the PostgreSQL statement that a stopped body is waiting for.

The server would finish and commit it after the key is freed. psycopg 3 cancels it when the
interrupt arrives, but no interrupt reaches psycopg2, or either of them on a pool's thread.
"""

import dis
import itertools
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from types import FrameType
from typing import Any

from .frames import iter_stack

_MAX_FRAME_DEPTH = 3  # psycopg2's cursor or connection is a local in one of the innermost frames
_STATUS_ACTIVE = 1  # libpq's transaction status while a statement runs
_BLOCKING_METHODS = (
    *("execute", "executemany", "callproc", "commit", "copy_expert", "copy_from", "copy_to"),
    *("fetchone", "fetchmany", "fetchall"),
)


def may_block_signals() -> bool:
    """Return True if psycopg2, which blocks signal handlers in a statement, is importable.

    A body may import it later.
    """
    return "psycopg2" in sys.modules or find_spec("psycopg2") is not None


def _is_from_package(package: str, value: object) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)


def _is_in_driver(frame: FrameType) -> bool:
    """Return True if `frame` is in psycopg 3, or in psycopg2's wait callback for greenlets."""
    extensions = sys.modules.get("psycopg2.extensions")
    callback = extensions and extensions.get_wait_callback()
    is_callback = frame.f_code is getattr(getattr(callback, "func", callback), "__code__", None)
    return is_callback or str(frame.f_globals.get("__name__")).startswith("psycopg.")


def _find_busy_connections(frames: Iterable[FrameType], package: str) -> list[Any]:
    busy = []
    for local in (local for frame in frames for local in list(frame.f_locals.values())):
        with suppress(Exception):
            # Django wraps the cursor.
            is_own = _is_from_package(package, local)
            found = local if is_own else object.__getattribute__(local, "cursor")
            connection = (
                getattr(found, "connection", found) if _is_from_package(package, found) else None
            )
            if connection and connection.info.transaction_status == _STATUS_ACTIVE:
                busy.append(connection)
    return busy


def _find_psycopg2_connections(innermost: FrameType) -> list[Any]:
    return _find_busy_connections(
        itertools.islice(iter_stack(innermost), _MAX_FRAME_DEPTH), "psycopg2"
    )


def _cancel_first_connection(connections: list[Any]) -> None:
    with suppress(Exception):
        connections[0].cancel()


def _is_calling_psycopg2(frame: FrameType) -> bool:
    """Return True if the current line of `frame` names one of `_BLOCKING_METHODS`.

    A call into C has no frame of its own.
    """
    return any(
        instruction.line_number == frame.f_lineno and instruction.argval in _BLOCKING_METHODS
        for instruction in dis.get_instructions(frame.f_code)
    )


def cancel_statement(innermost: FrameType | None, *, has_yielded: bool) -> None:
    """Cancel the statement, if any, that the stack ending at `innermost` is waiting for.

    `has_yielded` is True for a suspended greenlet, which cannot be inside a C call. A connection
    that the body has finished with is skipped, because another task may be using it.
    """
    if in_driver := list(filter(_is_in_driver, iter_stack(innermost))):
        _cancel_first_connection(_find_busy_connections(in_driver, "psycopg"))
    elif innermost and not has_yielded:
        connections = _find_psycopg2_connections(innermost)
        if connections and not _is_calling_psycopg2(innermost):
            other_frames = (f for f in sys._current_frames().values() if f is not innermost)
            used_elsewhere = [
                c
                for f in other_frames
                if _is_calling_psycopg2(f)
                for c in _find_psycopg2_connections(f)
            ]
            connections = [each for each in connections if each not in used_elsewhere]
        _cancel_first_connection(connections)
