"""Ways to start a worker: in a terminal, as another user, with a pool that spawns."""

import os
import subprocess
import sys

import psutil
import pytest

from celery_singleton_lock import Locks
from harness.process import is_alive, wait_until

from ..conftest import get_result

SPAWN = {"worker_pool_start_method": "spawn", "imports": ["tests.deployments.spawned"]}

# Executes its arguments in a new pseudo-terminal that has one line of pending input.
IN_A_TERMINAL = """
import fcntl, os, sys, termios
keyboard, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
os.dup2(terminal, 0)
os.write(keyboard, b"yes\\n")
os.set_inheritable(keyboard, True)
os.execv(sys.argv[1], sys.argv[1:])
"""


def run_shell_command(self, command):
    subprocess.run(command, shell=True)
    return "ended"


@pytest.mark.parametrize("command", ["stty -echo </dev/tty", "read answer </dev/tty"])
def test_a_subprocess_that_uses_the_terminal_hangs_nothing(fleet, command):
    fleet.task("locked", run_shell_command, lock_key="k")
    fleet.task("unlocked", run_shell_command, base=None)
    fleet.start(slots=1, before=[sys.executable, "-c", IN_A_TERMINAL])

    assert get_result(fleet["locked"].delay(command), timeout=10) == "ended"
    assert get_result(fleet["unlocked"].delay("stty echo </dev/tty"), timeout=10) == "ended"
    assert fleet.locks.list() == []


def use_the_private_interpreter(app):
    # Imports modules while this process can still read the standard library.
    Locks(app).status("k")
    sys.executable = f"{app.conf.harness_output_directory}/private/python"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
def test_a_user_who_cannot_run_the_interpreter_gets_an_error(fleet):
    fleet.task("job")
    python = fleet.output_directory / "private/python"
    python.parent.mkdir(mode=0o700)
    python.symlink_to(sys.executable)
    worker = fleet.launch(words=["--uid", "nobody"], prepare=use_the_private_interpreter)
    wait_until(lambda: worker.status == "exited")

    assert worker.popen.returncode != 0
    error_lines = [line for line in worker.logs().splitlines() if "LockConfigError" in line]
    assert any(str(python) in line and "--uid" in line for line in error_lines), worker.logs()


def test_a_spawned_process_that_is_killed_for_a_lost_lock_has_its_task_retried(fleet):
    link = fleet.start_relay(fleet.redis)
    fleet.start(lock_url=link.url, **SPAWN)
    result = fleet.app.send_task("again", ("k", "holder", None, "stubborn"))
    body = psutil.Process(fleet.wait_for_start("holder").pid)
    link.stop_forwarding()
    wait_until(lambda: not is_alive(body))
    link.resume()
    fleet.open_gate("holder")

    assert get_result(result, timeout=60) == "holder"
    assert len(fleet.execution_log.list_runs("holder")) == 2


def test_sigterm_to_every_process_of_a_spawned_pool_lets_the_body_finish(fleet):
    [worker] = fleet.start(**SPAWN)
    result = fleet.app.send_task("job", ("k", "holder", 4))
    fleet.wait_for_start("holder")
    for process in reversed(worker.list_process_tree()):
        process.terminate()

    assert get_result(result) == "holder"
    wait_until(lambda: worker.list_process_tree() == [])
