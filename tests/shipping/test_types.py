"""With celery-types, mypy and pyright check the calls of a locked task as they do any other's."""

import json
import re
import subprocess
import sys

import pytest

from harness.process import ROOT, find_executable

# A type checker must report errors on exactly the lines that are marked as wrong.
PROGRAM = """
from datetime import timedelta
from typing import Any

from celery import Celery, shared_task

from celery_singleton_lock import LockedTask, Locks, by_arguments, current_lock, locked_task
from celery_singleton_lock.django import DjangoLockedTask

app = Celery()


@locked_task(app, lock_key="account:{account_id}", acks_late=True)
def sync(account_id: int) -> str:
    return str(current_lock().fencing_token + account_id)


@locked_task(bind=True, base=LockedTask)
def bound(self: Any, account_id: int, *, full: bool = False) -> float:
    return 0.5


@locked_task(base=DjangoLockedTask)
def in_django(account_id: int) -> None: ...


class AuditedTask(LockedTask):
    audit_level = 0

    def get_audit_level(self) -> int:
        return self.audit_level


class AuditedDjangoTask(AuditedTask, DjangoLockedTask): ...


@locked_task(app, base=AuditedTask, audit_level=2, lock_on_busy="drop", acks_late=True)
def audited(account_id: int) -> str:
    return ""


@locked_task(base=AuditedDjangoTask, bind=True)
def audited_in_django(self: AuditedDjangoTask, account_id: int) -> None: ...


@locked_task(
    lock_key=[by_arguments, "a:{account_id}", lambda account_id: [], {"api": 3, "b": "shared"}],
    lock_ttl=timedelta(seconds=30),
    lock_wait="5",
    lock_unique="queued",
    autoretry_for=(OSError,),
    retry_backoff=True,
    pydantic=True,
    queue="sync",
)
def with_many_options(account_id: int) -> None: ...


LIMITS = {"api": 3, "api:{account_id}": 1}
locked_task(lock_key=LIMITS)(print)
locked_task(app, lock_on_busy="dorp")(print)  # wrong
locked_task(app, lock_limt=3)(print)  # wrong
locked_task(app, bind=True, acks_lat=True)(print)  # wrong
locked_task(base=LockedTask, lock_limt=3)(print)  # wrong
locked_task(base=DjangoLockedTask, lock_on_busy="dorp")(print)  # wrong
locked_task(base=DjangoLockedTask, lock_limt=3)(print)  # wrong
locked_task(base=AuditedTask, lock_on_busy="dorp")(print)  # wrong
locked_task(base=int)(print)  # wrong
level: int = audited.get_audit_level() + audited_in_django.get_audit_level()
audited.delay(1)
audited.delay("wrong")  # wrong
audited_in_django.delay_on_commit(1)
audited_in_django.delay_on_commit("wrong")  # wrong
in_django.get_audit_level()  # wrong


def narrow_to_base_class() -> None:
    assert isinstance(audited, AuditedTask)
    audited.get_audit_level("wrong")  # wrong


@shared_task()
def plain(account_id: int) -> str:
    return ""


text: str = sync(1) + sync.delay(account_id=1).get()
locked: bool = sync.lock_status(1).locked
bound.delay(1, full=True)
in_django.delay_on_commit(1)
in_django.delay_on_commit("wrong")  # wrong
bound.delay_on_commit(1)  # wrong
plain.delay("wrong")  # wrong
sync("wrong")  # wrong
sync.delay("wrong")  # wrong
sync.si("wrong")  # wrong
sync.lock_status("wrong")  # wrong
bound.delay("wrong")  # wrong
bound.delay(1, full="wrong")  # wrong
number: int = sync.delay(1).get()  # wrong
sync.get_lock_keys("wrong")  # wrong
key: str = sync.get_lock_keys(1)  # wrong
with Locks(app).hold(sync.get_lock_keys(1)) as lock:
    token: str = lock.fencing_token  # wrong
"""


def run(output_directory, *command):
    return subprocess.run(command, cwd=output_directory, capture_output=True, text=True).stdout


def mypy(output_directory):
    (output_directory / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent"
    )
    output = run(output_directory, sys.executable, "-m", "mypy", "--strict", "tasks.py")
    return {int(n) for n in re.findall(r"^tasks.py:(\d+): error", output, re.M)}, output


def pyright(output_directory):
    (output_directory / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    output = run(
        output_directory, find_executable("pyright"), "--pythonpath", sys.executable, "tasks.py"
    )
    return {int(n) for n in re.findall(r"tasks.py:(\d+):\d+ - error", output)}, output


@pytest.mark.parametrize("check", [mypy, pyright])
def test_wrong_calls_are_caught_and_right_ones_pass(tmp_path, check):
    (tmp_path / "tasks.py").write_text(PROGRAM)
    reported_lines, output = check(tmp_path)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert reported_lines == {number for number, line in lines if line.endswith("# wrong")}, output


def test_mypy_accepts_the_options_of_a_custom_base_class_without_celery_types(tmp_path):
    (tmp_path / "tasks.py").write_text(
        "from celery_singleton_lock import LockedTask, locked_task\n"
        "class AuditedTask(LockedTask): ...\n"
        "locked_task(base=AuditedTask, audit_level=2)(print).get_audit_level()\n"
        "locked_task(lock_limt=3)\n"
    )
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        "[mypy-celery.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True"
    )
    output = run(tmp_path, sys.executable, "-m", "mypy", "tasks.py")
    assert re.findall(r"^tasks.py:(\d+): error", output, re.M) == ["4"], output
