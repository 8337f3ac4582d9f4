"""Named sockets between the processes of one worker. A spawned pool inherits no descriptors."""

import _socket
import os
import socket
import struct
import sys
import tempfile
from contextlib import suppress

_IS_LINUX = sys.platform == "linux"


def _get_address(name: str) -> str:
    # Linux's abstract names need no writable disk, and no cleanup of /tmp can remove them.
    return f"\0celery-lock-{name}" if _IS_LINUX else os.path.join(tempfile.gettempdir(), name)


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    if not _IS_LINUX:
        with suppress(FileNotFoundError):
            os.unlink(_get_address(name))
    listener.bind(_get_address(name))
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(name: str) -> _socket.socket:
    """Connect to `name` with an unpatched socket, so that a send never yields to a greenlet."""
    connection = _socket.socket(socket.AF_UNIX)
    try:
        connection.connect(_get_address(name))
        if not is_same_user(connection):
            raise ConnectionRefusedError("another user is listening")
    except OSError:
        connection.close()
        raise
    return connection


def is_same_user(connection: _socket.socket) -> bool:
    """Return True if the peer of `connection` has this process's effective user id.

    Any local user can use an abstract name. On other systems the file's mode restricts access.
    """
    if sys.platform != "linux":
        return True
    _, peer_uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return bool(peer_uid == os.geteuid())
