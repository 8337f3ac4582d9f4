"""Task bodies that record their runs in the execution log."""

import ctypes
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from celery_singleton_lock import LockError, current_lock

from .execution_log import ExecutionLog, now

_execution_logs = {}


def work(self, key="k", name="job", seconds=0, how="sleep", fail=False, payload=None):
    """Run on `key` for `seconds`, or if that is None, until the gate `name` is opened."""
    output_directory = Path(self.app.conf.harness_output_directory)
    execution_log = _execution_logs.get(output_directory) or _execution_logs.setdefault(
        output_directory, ExecutionLog(output_directory)
    )
    fence = None
    with suppress(LockError):
        fence = current_lock().fencing_token
    keys = key if isinstance(key, list) else [key]
    limit = getattr(self, "expected_limit", None) or getattr(self, "lock_limit", 1)
    notes = {"exclusive": limit == 1, "worker": self.request.hostname, "id": self.request.id}
    with execution_log.record_run(name, keys, fence, limit, **notes) as permit_descriptors:
        end, gate = None if seconds is None else now() + seconds, output_directory / f"{name}.gate"
        try:
            if how == "gil":  # one C call that keeps the GIL, and that no signal ends
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
                ctypes.PyDLL(None).usleep(int(seconds * 1e6))
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
            elif how == "subprocess":
                subprocess.Popen(["sleep", "600"], pass_fds=permit_descriptors)
            elif how == "nap":
                time.sleep(seconds)
            _wait_for_end(end, gate, spin=how == "spin")
        except BaseException:
            if how != "stubborn":
                raise
            _wait_for_end(end, gate)
    if fail:
        raise ValueError(name)
    return name


def _wait_for_end(end, gate, spin=False):
    while not (gate.exists() if end is None else now() > end):
        if not spin:
            interval = 0.02 if end is None else min(0.02, max(end - now(), 0))
            select.select([], [], [], interval)  # time.sleep fails under libfaketime


def echo(self, *args):
    return args[0] if len(args) == 1 else list(args)
