"""A worker of an earlier version receives the message that an in-place call was sent as."""

import os
import signal

from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import ROOT, wait_until

from ..conftest import get_result, list_run_names
from . import test_upgrade

old_tree = test_upgrade.old_tree


def add_errback(app):
    test_upgrade.print_package_path(app)

    @app.task(name="errback", base=test_upgrade.Locked, lock_key="k", shared=False)
    def errback(request, exc, traceback):
        bodies.work(errback, "k", f"{request.id} {exc!r}")


def stop_worker(worker):
    worker.kill(signal.SIGTERM)
    wait_until(lambda: worker.status != "running")


def test_an_earlier_worker_leaves_the_messages_for_an_upgraded_one(fleet, old_tree):
    fleet.task("job", base=test_upgrade.Locked, lock_key="{key}")
    [sender] = fleet.start(prepare=add_errback)
    with held_elsewhere(fleet.app, "k"):
        errback = fleet.app.signature("errback")
        fleet["plain"].apply_async(("x", "fails"), {"fail": True}, "t1", link_error=errback)
        mapped = fleet["job"].starmap([("a", "a"), ("k", "b"), ("c", "c")]).delay()
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
        stop_worker(sender)

    python_path = os.pathsep.join([str(old_tree), str(ROOT)])
    [old] = fleet.start(
        before=["env", "-C", old_tree], env={"PYTHONPATH": python_path}, prepare=add_errback
    )
    assert f"the package is in {old_tree}." in old.logs()
    wait_until(lambda: old.logs().count("] received") == 2)
    assert get_result(fleet["echo"].delay(1)) == 1
    assert sorted(list_run_names(fleet)) == ["a", "fails"]
    stop_worker(old)

    fleet.start(prepare=add_errback)
    assert get_result(mapped) == ["a", "b", "c"]
    fleet.wait_for_finish("t1 ValueError('fails')")
    assert len(list_run_names(fleet)) == 5
