"""Storing the failures of the tasks that die with a killed worker.

The worker has milliseconds left, and its result backend may be down. So it first starts a process
that outlives it, and that stores whatever the worker did not.
"""

import logging
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import IO, Any

from celery import Celery
from celery.app.defaults import DEFAULTS

from .background import JobThread
from .failures import Failure
from .state_writer import StateWrite, StateWriter

logger = logging.getLogger("celery_singleton_lock")

_TIMEOUT = 3600  # seconds after which the process ends, whatever it is doing
_MARK_LIMITS = 10, resource.RLIMIT_RSS  # 10 is RLIMIT_LOCKS; Linux enforces neither
_PROGRAM = (
    f"import signal, sys; signal.alarm({_TIMEOUT}); sys.path[:] = sys.argv[2:]; "
    f"from {__name__} import main; main(int(sys.argv[1]))"
)


def store_before_death(app: Any, failures: Sequence[Failure], retried: Sequence[Failure]) -> None:
    """Store `failures` now, or after this process has died. Store `retried` only after that."""
    journal = process = None
    try:
        journal = _write_journal(app, [*failures, *retried])
        process = _start_process(journal)
    except Exception:
        logger.exception("Could not start the process that stores this worker's task failures.")
    stored_count = 0
    for index, failure in enumerate(failures):
        with suppress(Exception):
            failure.store(_get_backend(app, failure))
            stored_count += 1
            if journal:
                journal.write(pickle.dumps(index))
    if process and stored_count == len(failures) and not retried:
        process.kill()


def _write_journal(app: Any, failures: Iterable[Failure]) -> IO[bytes]:
    """Write `failures` to an anonymous file. Append the index of each one that is then stored."""
    settings = _pickle_each((name, app.conf.get(name)) for name in DEFAULTS)
    # In memory where possible: the settings have passwords, and the disk may be read-only.
    directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    journal = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
    arguments = _pickle_each([("main", app.main), ("backend", app.backend_cls)])
    pickle.dump((arguments, settings, _pickle_each(enumerate(failures))), journal)
    return journal


def _pickle_each(items: Iterable[object]) -> list[bytes]:
    """Skip those of `items` that cannot be pickled, such as a lambda in `task_routes`."""
    pickles = []
    for item in items:
        with suppress(Exception):
            pickles.append(pickle.dumps(item))
    return pickles


def _unpickle_each(pickles: Iterable[bytes]) -> Iterator[Any]:
    for data in pickles:
        with suppress(Exception):
            yield pickle.loads(data)


def _start_process(journal: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _PROGRAM, str(os.getpid()), *map(str, sys.path)]
    process = subprocess.Popen(command, stdin=journal, stdout=subprocess.DEVNULL)
    if sys.platform == "linux":  # clear the lease's mark, or the watchdog kills the process
        for limit in _MARK_LIMITS:
            with suppress(OSError, ValueError):
                hard_limit = resource.getrlimit(limit)[1]
                resource.prlimit(process.pid, limit, (hard_limit, hard_limit))
    return process


def _get_backend(app: Any, failure: Failure) -> Any:
    return app.tasks.get(failure.task_name, app).backend


def main(worker_pid: int) -> None:
    """Store the failures in the journal on standard input, once `worker_pid` has died."""
    while os.getppid() == worker_pid:
        time.sleep(0.05)
    logging.basicConfig(format="[%(asctime)s: %(levelname)s/LockPostmortem] %(message)s")
    journal = sys.stdin.buffer
    journal.seek(0)
    arguments, settings, pickled_failures = pickle.load(journal)
    app = Celery(**dict(_unpickle_each(arguments)))
    app.conf.update(dict(_unpickle_each(settings)))
    try:  # for Django's models, custom serializers and error callbacks
        app.loader.import_default_modules()
    except Exception as error:
        logger.warning("Could not import the worker's task modules: %s.", type(error).__name__)
    failures = dict(_unpickle_each(pickled_failures))
    with suppress(EOFError):
        while True:
            failures.pop(pickle.load(journal), None)
    writer, ended = StateWriter(JobThread("lock-reports", nullcontext())), threading.Semaphore(0)
    for failure in failures.values():
        subject = failure.state, failure.task_name, failure.context.id
        get_backend = partial(_get_backend, app, failure)
        writer.submit(StateWrite(*subject, get_backend, failure.store, ended.release))
    for _ in failures:
        ended.acquire()
    os._exit(0)  # a task module may have started threads
