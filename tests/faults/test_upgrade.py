"""Workers of an earlier version share a Redis with current ones, and are replaced one by one.

Old workers import this module too, so it uses only what both versions export.
"""

import io
import itertools
import os
import signal
import subprocess
import tarfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import celery_singleton_lock
from celery_singleton_lock import LockedTask
from harness.process import ROOT, wait_until

OLD_COMMIT = "65705e7"
PACKAGE = "celery_singleton_lock"


class Locked(LockedTask):
    """Workers get a task's base by its module's path, and the package's own paths differ."""


def print_package_path(app):
    print(f"harness: the package is in {Path(celery_singleton_lock.__file__).parent.parent}.")


def send_unique(self, key):
    return self.app.tasks["unique"].delay(key, "unique").id


@pytest.fixture
def old_tree(tmp_path):
    git = subprocess.run(["git", "archive", OLD_COMMIT, PACKAGE], cwd=ROOT, capture_output=True)
    if git.returncode:
        pytest.fail(
            f"This test needs commit {OLD_COMMIT}. In a shallow clone, run `git fetch --unshallow`."
            f"\n{git.stderr.decode()}"
        )
    tree = tmp_path.resolve() / "old"
    with tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tree / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tree / member.name).write_bytes(archive.extractfile(member).read())
    return tree


def start_from(tree, fleet, own_queue):
    """`python -m celery` looks in its working directory first, so that must change too."""
    [worker] = fleet.start(
        slots=3,
        queues=f"celery,{own_queue}",
        before=["env", "-C", tree],
        env={"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)])},
        prepare=print_package_path,
    )
    assert f"the package is in {tree}." in worker.logs()
    return worker


@contextmanager
def generate_load(fleet, sent):
    done = threading.Event()
    calls = [("job", "a"), ("job", "b"), ("pair", ["a", "b"]), ("late", "a"), ("limit", "c")]

    def send():
        for task, key in itertools.cycle(calls):
            # Two at once, so that one of them waits.
            sent.extend(fleet[task].delay(key, "load", 0.02).id for _ in range(2))
            if done.wait(0.1):
                return

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()


def test_a_rolling_upgrade_under_load_loses_doubles_and_stops_nothing(fleet, old_tree):
    common = {"base": Locked, "lock_key": "{key}", "lock_ttl": 10, "ignore_result": True}
    fleet.task("job", **common)
    fleet.task("late", **common, acks_late=True)
    fleet.task("limit", **common, lock_limit=2)
    fleet.task("pair", **common | {"lock_key": ["{key[0]}", "{key[1]}"]})
    fleet.task("unique", **common, lock_unique=True)
    fleet.task("send_unique", send_unique, base=None)
    old_workers = [start_from(old_tree, fleet, f"old{n}") for n in range(2)]
    sent = []

    def hold_with_waiters(key, holder_queue, other_queue):
        """Each version has waiters behind the holder, and respects the other's claim."""
        sent.append(fleet["job"].apply_async((key, key, None), queue=holder_queue).id)
        fleet.wait_for_start(key)
        for queue in (holder_queue, other_queue) * 3:
            sent.append(fleet["job"].apply_async((key, "waiter"), queue=queue).id)
        claims = [
            fleet["send_unique"].apply_async((key,), queue=queue).get(timeout=30)
            for queue in (holder_queue, other_queue)
        ]
        assert claims[0] == claims[1]
        sent.append(claims[0])
        wait_until(lambda: fleet.locks.status(key).waiting == 7)
        return claims[0]

    with generate_load(fleet, sent):
        for n, old in enumerate(old_workers):
            new = start_from(ROOT, fleet, f"new{n}")
            claims = {
                f"held by old{n}": hold_with_waiters(f"held by old{n}", f"old{n}", f"new{n}"),
                f"held by new{n}": hold_with_waiters(f"held by new{n}", f"new{n}", f"old{n}"),
            }
            take_over = {"destination": [f"{new.name}@fleet"], "reply": True, "timeout": 30}
            assert fleet.app.control.add_consumer(f"old{n}", **take_over)
            old.kill(signal.SIGTERM)
            old.wait_for_output("Warm shutdown")
            for key, claim in claims.items():
                assert fleet["unique"].delay(key, "unique").id == claim
                fleet.open_gate(key)
                wait_until(lambda: old.status == "exited", timeout=60)  # noqa: B023
            wait_until(
                lambda: not any(fleet.locks.status(key).waiting for key in claims),  # noqa: B023
                timeout=60,
            )

    def count_runs_by_id():
        return Counter(run.notes["id"] for run in fleet.execution_log.list_finished_runs())

    wait_until(lambda: count_runs_by_id().keys() >= set(sent), 60, "every task to run")
    wait_until(
        lambda: not fleet.redis.client.exists("celery", "unacked") and not fleet.locks.list()
    )
    assert count_runs_by_id() == Counter(sent)
    assert fleet.execution_log.list_runs() == fleet.execution_log.list_finished_runs()
    assert len({run.notes["worker"] for run in fleet.execution_log.list_runs("load")}) == 4
