"""The watchdog process runs beside every worker, so it loads only what it needs."""

import json
import os
import pickle
import signal

from celery_singleton_lock import LockSkipped, errors
from harness.process import ROOT, wait_until

from ..conftest import get_result

DUMP_MODULES = """
import atexit, json, pathlib, sys

def dump_modules():
    path = pathlib.Path(__file__).with_name("modules.tmp")
    path.write_text(json.dumps(list(sys.modules)))
    path.rename(path.with_suffix(".json"))

if "celery_singleton_lock.watchdog" in " ".join(sys.orig_argv):
    atexit.register(dump_modules)
"""


def test_the_watchdog_does_not_import_celery(fleet):
    (fleet.output_directory / "sitecustomize.py").write_text(DUMP_MODULES)
    fleet.task("job")
    [worker] = fleet.start(
        env={"PYTHONPATH": os.pathsep.join([str(fleet.output_directory), str(ROOT)])}
    )
    assert get_result(fleet["job"].delay("k", "renewed", 1.2)) == "renewed"
    worker.kill(signal.SIGTERM)

    path = fleet.output_directory / "modules.json"
    wait_until(path.exists)
    packages = {name.partition(".")[0] for name in json.loads(path.read_text())}
    assert "redis" in packages
    assert not packages & {"celery", "kombu", "billiard", "asyncio"}


def test_lock_skipped_keeps_the_name_that_result_backends_store(app):
    error = LockSkipped("dropped")
    stored = app.backend.prepare_exception(error, "json")
    assert stored["exc_module"] == errors.__name__
    assert type(app.backend.exception_to_python(stored)) is LockSkipped
    assert type(pickle.loads(pickle.dumps(error))) is LockSkipped
