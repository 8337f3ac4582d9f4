"""A log of the runs of bodies, independent of the lock under test.

Bodies append timestamps to one file. They also hold a kernel file lock for each key, which lasts
exactly as long as the body or its process does: a body that is killed, or sits in C, writes no end.
"""

import fcntl
import hashlib
import json
import os
import re
import select
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path


def now():
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@dataclass
class Run:
    name: str
    keys: list
    start: float
    pid: int
    fence: int | None
    overlapped: bool
    end: float | None = None
    ending: str | None = None  # "finished", or the exception that its `finally` saw
    notes: dict = field(default_factory=dict)


class ExecutionLog:
    def __init__(self, output_directory):
        self._output_directory = Path(output_directory)
        self._file = self._output_directory / "executions.jsonl"
        self._file.touch()
        self._runs, self._read_offset = {}, 0

    def _write(self, run, **fields):
        with self._file.open("ab", buffering=0) as file:
            file.write(json.dumps([run, fields], default=str).encode() + b"\n")

    def _acquire_permit(self, key, limit, stack):
        stem = hashlib.md5(key.encode()).hexdigest()
        with (self._output_directory / f"{stem}.mutex").open("ab") as mutex_file:
            fcntl.flock(mutex_file, fcntl.LOCK_EX)  # serializes the search for a free permit
            busy_descriptors = []
            for number in range(limit):
                descriptor = os.open(
                    self._output_directory / f"{stem}.{number}", os.O_RDWR | os.O_CREAT, 0o666
                )
                stack.callback(os.close, descriptor)
                if _try_lock_file(descriptor):
                    return descriptor
                busy_descriptors.append(descriptor)
            for descriptor in busy_descriptors:
                pid = int(os.pread(descriptor, 10, 0) or os.getpid())
                if _wait_for_killed_process(pid) and _try_lock_file(descriptor):
                    return descriptor
        return None

    @contextmanager
    def record_run(self, name, keys, fence=None, limit=1, **notes):
        """Record a run. Yield the descriptors that a subprocess inherits to count as part of it."""
        run = os.urandom(8).hex()
        with ExitStack() as stack:
            descriptors = [self._acquire_permit(key, limit, stack) for key in dict.fromkeys(keys)]
            fields = {
                "name": name,
                "keys": keys,
                "pid": os.getpid(),
                "fence": fence,
                "notes": notes,
            }
            self._write(run, start=now(), overlapped=None in descriptors, **fields)
            ending = "finished"
            try:
                yield [descriptor for descriptor in descriptors if descriptor]
            except BaseException as error:
                ending = type(error).__name__
                raise
            finally:
                self._write(run, end=now(), ending=ending)

    def list_runs(self, name=None):
        """Return the runs called `name`, or all runs, ordered by start time."""
        with self._file.open("rb") as file:
            file.seek(self._read_offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        self._read_offset += len(complete_lines + newline)
        for run, fields in map(json.loads, complete_lines.splitlines()):
            if "start" in fields:
                self._runs[run] = Run(**fields)
            else:
                vars(self._runs[run]).update(fields)
        runs = [run for run in self._runs.values() if name in (None, run.name)]
        return sorted(runs, key=lambda run: run.start)

    def list_finished_runs(self, name=None):
        return [run for run in self.list_runs(name) if run.ending == "finished"]

    def find_overlaps(self):
        return [run for run in self.list_runs() if run.overlapped]

    def find_decreasing_tokens(self):
        last_tokens, out_of_order_runs = {}, []
        for run in self.list_runs():
            for key in run.keys if run.fence and run.notes.get("exclusive") else ():
                if run.fence <= last_tokens.get(key, 0):
                    out_of_order_runs.append(run)
                last_tokens[key] = run.fence
        return out_of_order_runs


def _try_lock_file(descriptor):
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    os.pwrite(descriptor, b"%10d" % os.getpid(), 0)
    return True


def _wait_for_killed_process(pid):
    """Wait for `pid` to exit if SIGKILL is pending. Return False at once if it will live.

    A killed process runs no more of its body, but holds its file lock until it exits.
    """
    if not Path("/proc/self").exists():
        return False
    proc_directory, deadline = Path(f"/proc/{pid}"), now() + 10
    with suppress(FileNotFoundError, ProcessLookupError):
        while now() < deadline:
            status = (proc_directory / "status").read_text()
            if "(zombie)" in status and "Threads:\t1\n" in status:
                break
            pending = int(re.search(r"ShdPnd:\s*(\w+)", status)[1], 16)
            if not pending & (1 << (signal.SIGKILL - 1)):
                return False
            select.select([], [], [], 0.005)  # time.sleep fails under libfaketime
    return True


def count_max_concurrent(runs):
    steps = sorted([(run.start, 1) for run in runs] + [(run.end, -1) for run in runs])
    running = maximum = 0
    for _, step in steps:
        running += step
        maximum = max(maximum, running)
    return maximum
