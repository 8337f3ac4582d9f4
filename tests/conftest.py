import asyncio
import itertools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

import pytest
from celery import Celery, exceptions

from celery_singleton_lock import LockBusy, LockLost, Locks, testing
from harness.nodes import NodeFleet
from harness.process import ROOT
from harness.servers import RabbitMQ

POOLS = ["prefork", "threads", "solo", "gevent"]
every_pool = pytest.mark.parametrize("pool", POOLS)

on_rabbitmq = pytest.mark.xdist_group("rabbitmq")  # so that these tests share one server

STATE = "{celery-singleton-lock}:state"
DAMAGE = {
    "truncated": '{"holders":[{"token":"t","lim',
    "not an object": "7",
    "no holders": '{"holders":"none"}',
    "a holder that lacks its fields": '{"holders":[{"token":"t"}]}',
}


@pytest.fixture
def fleet(tmp_path):
    """Yield a NodeFleet. At teardown, assert no overlapping bodies and rising fencing tokens."""
    with NodeFleet(tmp_path) as fleet:
        yield fleet
        for worker in fleet.setup.worker_cluster:
            print(f"--- {worker.name()}\n{worker.logs()[-2500:]}")
        assert fleet.execution_log.find_overlaps() == []
        assert fleet.execution_log.find_decreasing_tokens() == []


@pytest.fixture
def celery_setup(fleet):
    """Override pytest-celery's fixture, whose nodes are Docker containers."""
    return fleet.setup


@pytest.fixture
def locks(fleet):
    """Return a function that runs `celery locks` on the fleet's app and returns its output."""
    counter = itertools.count()

    def run(*arguments, answer="", status=0):
        command, env = fleet.build_command(f"cli{next(counter)}", "locks", *arguments)
        completed = subprocess.run(
            command, env=os.environ | env, cwd=ROOT, input=answer, capture_output=True, text=True
        )
        assert completed.returncode == status, completed.stdout + completed.stderr
        assert "Traceback" not in completed.stderr
        return completed.stdout + completed.stderr

    return run


@pytest.fixture
def app():
    """Yield an app with no workers and an in-memory lock store."""
    app = Celery("tests", set_as_current=False, broker="memory://", backend="cache+memory://")
    app.conf.lock_url = "memory://"
    yield app
    testing.reset(app)


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory):
    server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    try:
        server.ready()
        yield server
    finally:
        server.teardown()


def get_result(result, timeout=30):
    """Return the value or the exception of `result`, waiting up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    # get() reads the state once, before Redis has confirmed its subscription. So it can miss a
    # result that is stored in that moment, which the next get() finds.
    while (remaining := deadline - time.monotonic()) > 3:
        with suppress(exceptions.TimeoutError):
            return result.get(timeout=min(3, remaining - 2), propagate=False)
    # A timeout of 0 would block indefinitely.
    return result.get(timeout=max(remaining, 0.01), propagate=False)


def list_run_names(fleet):
    return [run.name for run in fleet.execution_log.list_runs()]


def is_granted(app, key, **options):
    """Return True if a new thread with an empty context can acquire `key` now."""

    def try_acquire():
        try:
            with Locks(app).hold(key, **options):
                return True
        except LockBusy:
            return False

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Context().run, try_acquire).result()


def is_lost(lock):
    try:
        lock.check()
    except LockLost:
        return True
    return False


async def wait_until_async(condition, timeout=30, unless=()):
    """Async version of `wait_until`. Re-raise the exception of any task in `unless`."""
    deadline, is_late = time.monotonic() + timeout, False
    while not condition():
        for task in unless:
            if task.done():
                task.result()
        assert not is_late, f"waited {timeout} s"
        is_late = time.monotonic() > deadline
        await asyncio.sleep(0.02)


def list_stale_records(client):
    """Return the names of the records in `client` that should have been deleted.

    Excludes store metadata, workers, routes, history, and the records that are retained for a
    minute in case a message is redelivered.
    """
    prefix = "{celery-singleton-lock}"
    due_soon = client.zrangebyscore(f"{prefix}:due", 0, (client.time()[0] + 61) * 1000)
    names = client.hkeys(f"{prefix}:state") + client.zrange(f"{prefix}:due", 0, -1)
    names += client.zrange(f"{prefix}:index", 0, -1)
    permanent_names = "marker", "open", "used", "counter", "roster", "!"
    ignored = {*permanent_names, *(name for name in due_soon if name[0] in "nv")}
    return [n for n in names if n not in ignored and n[0] not in "pbqsi"]
