"""Process management and loopback port allocation."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
CELERY = [sys.executable, "-m", "celery"]

_reservations = []


def find_free_port():
    """Return a port outside the ephemeral range, so that it is free when a server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)  # reserves it across processes
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            del _reservations[:-200]
            return port


def find_executable(name):
    """Return the path of the executable `name`, preferring the one that scripts/install added."""
    others = *ROOT.glob(".tools/*/bin"), *Path("/usr/lib/postgresql").glob("*/bin")
    path = os.pathsep.join(map(str, [ROOT / ".tools" / name / "bin", os.environ["PATH"], *others]))
    if found := shutil.which(name, path=path):
        return found
    raise RuntimeError(f"{name} is not installed. `make test-all` installs it.")


def wait_until(condition, timeout=30, description=None):
    """Poll `condition` for up to `timeout` seconds, and return its first true value."""
    deadline, is_late = time.monotonic() + timeout, False
    while not (value := condition()):
        if is_late:
            code = getattr(condition, "__code__", None)
            location = code and f"{Path(code.co_filename).name}:{code.co_firstlineno}"
            raise TimeoutError(f"waited {timeout} s for {description or location or condition}")
        is_late = time.monotonic() > deadline  # poll once more: this process may have stalled
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A command and all its descendants. Implements pytest-celery's container interface."""

    def __init__(self, name, command, output_directory, env=None, cwd=ROOT, user=None):
        self.name = self.id = name
        self.command = [str(argument) for argument in command]
        self.log = Path(output_directory) / f"{name}.log"
        self._env = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1", **(env or {})}
        self._cwd, self._user = cwd, user
        self._known_processes = set()
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.popen = psutil.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._cwd,
                user=self._user,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    def logs(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text, timeout=60):
        """Wait for this run of the command to print `text`."""

        def has_printed():
            ended = self.status != "running"
            found = text.encode() in self.log.read_bytes()[self._log_start :]
            if ended and not found:
                raise RuntimeError(f"{self.name} has ended:\n{self.logs()[-4000:]}")
            return found

        return wait_until(has_printed, timeout, f"{self.name} to print {text!r}")

    @property
    def status(self):
        return "running" if self.popen.poll() is None else "exited"

    def list_process_tree(self):
        """Return the process and its live descendants, including orphans."""
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.getsid(process.pid) == self.pid:
                    self._known_processes.add(process)
        with suppress(psutil.NoSuchProcess):
            self._known_processes.update(self.popen.children(recursive=True))
        return sorted(
            filter(is_alive, self._known_processes), key=lambda process: process.pid != self.pid
        )

    def kill(self, signal=signal.SIGKILL):
        self.popen.send_signal(_get_signal_number(signal))

    def signal_all(self, signal):
        for process in self.list_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(_get_signal_number(signal))

    def teardown(self):
        wait_until(lambda: self.signal_all(signal.SIGKILL) or not self.list_process_tree())
        self.popen.wait()

    def restart(self, timeout=None):
        self.teardown()
        self.start()
        self.ready()

    def ready(self):
        return True

    def reload(self):
        self.popen.poll()


def _get_signal_number(name):
    return signal.Signals[name] if isinstance(name, str) else name
