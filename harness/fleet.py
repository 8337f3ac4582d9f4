"""A Redis, an app, and as many workers as a scenario needs."""

import itertools
import pickle
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from celery_singleton_lock import LockedTask, Locks, LockUnavailable, testing

from . import app, bodies
from .execution_log import ExecutionLog
from .process import Process, wait_until
from .relay import Relay
from .servers import Redis


class Worker(Process):
    def worker_name(self):
        return self.name

    def worker_queue(self):
        return self.command[self.command.index("-Q") + 1].split(",")[0]

    def ready(self):
        return self.wait_for_output("harness: worker is ready")

    def get_watchdog(self):
        """Wait for this worker's watchdog process, and return it."""
        return wait_until(lambda: list(filter(_is_watchdog, self.list_process_tree())))[0]


def _is_watchdog(process):
    return "celery_singleton_lock.watchdog" in _get_command_line(process)


def _get_command_line(process):
    try:
        return " ".join(process.cmdline())
    except Exception:
        return ""


class Fleet:
    def __init__(self, output_directory):
        self.output_directory = Path(output_directory)
        self.execution_log = ExecutionLog(output_directory)
        self.workers = []
        self.tasks = {}
        self._numbers = itertools.count(1)
        self._cleanup = ExitStack()
        self._app = None
        self.redis = self.start_redis()
        self.settings = {
            "broker_url": self.redis.url,
            "result_backend": self.redis.url,
            "broker_connection_retry_on_startup": True,
            "worker_cancel_long_running_tasks_on_connection_loss": False,
            "harness_output_directory": str(output_directory),
        }
        self.task("plain", base=None)
        self.task("echo", bodies.echo, base=None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_teardown(self, resource):
        self._cleanup.callback(resource.teardown)
        return resource

    def start_redis(self, *options, **extra_options):
        server = self.add_teardown(Redis(self.output_directory, *options, **extra_options))
        server.ready()
        return server

    def start_relay(self, server):
        return self.add_teardown(Relay(server.port))

    def start_lock_redis(self, *options):
        """Start a second Redis as `lock_url`, so that its faults do not affect the broker."""
        server = self.start_redis(*options)
        self.settings["lock_url"] = server.url
        return server

    def task(self, name, body=bodies.work, base=LockedTask, **options):
        if base is LockedTask and body is bodies.work:
            options.setdefault("lock_key", "{key}")
        self.tasks[name] = body, {"base": base, **options}
        self._app = None

    @property
    def app(self):
        if self._app is None:
            self._app = app.build_app(self.settings, self.tasks)
            self._cleanup.callback(_close_app, self._app)
        return self._app

    @cached_property
    def foreign_app(self):
        """An app with none of the tasks registered, as in another service."""
        foreign_app = app.build_app(self.settings, {})
        self._cleanup.callback(_close_app, foreign_app)
        return foreign_app

    def __getitem__(self, name):
        return self.app.tasks[name]

    @property
    def locks(self):
        return Locks(self.app)

    def build_command(self, name, *arguments, prepare=None, **settings):
        """Return the `celery` command line and environment for the app with `settings` applied."""
        app_spec = self.output_directory / f"{name}.pickle"
        app_spec.write_bytes(pickle.dumps(({**self.settings, **settings}, self.tasks, prepare)))
        command = [sys.executable, "-m", "harness.celery_command", "-A", "harness.app:app"]
        return [*command, *arguments], {"HARNESS_APP_SPEC": str(app_spec)}

    def start_celery(self, name, *arguments, kind=Process, env=None, before=(), **extra_options):
        command, app_spec = self.build_command(name, *arguments, **extra_options)
        return self.add_teardown(
            kind(name, [*before, *command], self.output_directory, app_spec | (env or {}))
        )

    def launch(
        self, pool="prefork", slots=2, queues="celery", words=(), level="INFO", **extra_options
    ):
        """Start a worker without waiting until it is ready."""
        name = f"worker{next(self._numbers)}"
        arguments = ["worker", "-P", pool, "-c", slots, "-Q", queues, "-n", f"{name}@fleet", *words]
        arguments += ["-l", level, "--without-mingle", "--without-gossip", "--without-heartbeat"]
        self.workers.append(self.start_celery(name, *arguments, kind=Worker, **extra_options))
        return self.workers[-1]

    def ready(self):
        """Wait for the workers, and for the quiet period of a new Redis."""
        self._wait_for_workers()
        wait_until(self.is_granting)

    def _wait_for_workers(self):
        for worker in self.workers:
            if worker.status == "running":
                worker.ready()

    def is_granting(self):
        try:
            return not self.locks.status("any").quiet_for
        except LockUnavailable:
            return False

    def start(self, *pools, **options):
        workers = [self.launch(pool, **options) for pool in pools or ["prefork"]]
        self.ready()
        return workers

    def wait_for_start(self, name, count=1, timeout=30):
        """Wait until the body `name` has started `count` times, and return that run."""
        runs = self.execution_log.list_runs
        return wait_until(lambda: runs(name)[count - 1 :], timeout, f"{name} to start")[0]

    def wait_for_finish(self, name, count=1, timeout=30):
        """Wait until the body `name` has finished `count` times, and return that run.

        Its keys may still be held, and its result may not be stored yet.
        """
        runs = self.execution_log.list_finished_runs
        return wait_until(lambda: runs(name)[count - 1 :], timeout, f"{name} to finish")[0]

    def redeliver(self, *tags):
        """Restore the unacknowledged messages `tags` now, as the visibility timeout would."""
        with self.app.connection_for_write() as broker:
            for tag in tags:
                broker.default_channel.qos.restore_by_tag(tag)

    def purge(self, queue):
        """Remove the messages of `queue`. Return a function that moves them to "celery"."""
        self.redis.client.rename(queue, f"purged from {queue}")
        return lambda: self.redis.client.rename(f"purged from {queue}", "celery")

    def open_gate(self, name):
        (self.output_directory / f"{name}.gate").touch()


def _close_app(app):
    testing.reset(app)
    # A result's destructor would otherwise spend 20 s reconnecting to a server that is gone.
    if consumer := getattr(app.backend, "result_consumer", None):
        consumer.cancel_for = lambda task_id: None
    app.close()
