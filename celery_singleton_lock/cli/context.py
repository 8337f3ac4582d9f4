"""The app, keys and tasks that the commands read from the command line's context."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from celery import Celery

from ..errors import LockConfigError, LockError
from ..locks import Locks
from ..store.status import KeyStatus, printable
from ..task.base import list_locked_tasks


@contextmanager
def use_app() -> Iterator[Celery]:
    """Yield the app of `-A`, and print a LockError without a traceback."""
    app: Celery = click.get_current_context().obj.app
    try:
        yield app
    except LockError as error:
        raise click.ClickException(str(error)) from None


def read_status(app: Celery, key: str) -> KeyStatus:
    """Return the status of `key`, whose control characters may be escaped as `list` prints them."""
    in_use = [status.key for status in Locks(app).list()] if "\\" in key else []
    if key not in in_use:
        key = next((other for other in in_use if printable(other) == key), key)
    return Locks(app).status(key)


def list_task_names(app: Celery) -> list[str]:
    app.loader.import_default_modules()
    return [task.name for task in list_locked_tasks(app)]


def list_queue_names(app: Celery) -> list[str]:
    """Return the queues that `app` declares, and those to which it routes its locked tasks."""
    names = set(app.amqp.queues)
    for task in list_locked_tasks(app):
        options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
        with suppress(Exception):  # a router function may need the call's arguments
            names.add(app.amqp.router.route(options, task.name, (), {}, task)["queue"].name)
    return sorted(names)


def list_constant_keys(app: Celery) -> list[str]:
    """Return the keys of the locked tasks of `app` that do not depend on a call's arguments."""
    keys: list[str] = []
    for task in list_locked_tasks(app):
        with suppress(LockConfigError):  # which `locks check` reports
            templates = task._lock_policy.options.key.constant_keys
            keys += (template.format() for template in templates)
            keys += [task.name] if task.lock_key is None else []
    return keys
