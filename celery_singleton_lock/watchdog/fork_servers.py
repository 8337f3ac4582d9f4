"""The fork servers that this process has started. No public interface gives their pids."""

import os
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psutil


def list_fork_server_pids() -> list[int]:
    """Return the pids of the fork servers of `multiprocessing` and billiard, if they exist."""
    pids = []
    if server := _get_fork_server("multiprocessing"):
        pids.append(server._forkserver_pid)
    if (server := _get_fork_server("billiard")) and server._forkserver_address:
        pids.append(_find_billiard_pid(server._forkserver_address))
    return [pid for pid in pids if pid and _is_child(pid)]


def _get_fork_server(package: str) -> Any:
    return getattr(sys.modules.get(f"{package}.forkserver"), "_forkserver", None)


@lru_cache(maxsize=1)
def _find_billiard_pid(address: str) -> int | None:
    """Search the child processes once for each `address`. billiard does not keep the pid."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):  # it has exited
            if any(word.startswith("from billiard.forkserver ") for word in child.cmdline()):
                return int(child.pid)
    return None


def _is_child(pid: int) -> bool:
    """Return False for a `pid` that a fork has inherited from its parent."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
