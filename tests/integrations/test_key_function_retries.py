"""`autoretry_for` covers an error in a `lock_key` function as it covers one in the body."""

import sqlite3

import pytest
from celery import current_task
from celery.exceptions import Retry

from celery_singleton_lock import LockConfigError, LockedTask

from ..conftest import get_result, list_run_names


def do_nothing():
    pass


def query_key(key):
    if current_task and current_task.request.retries < 2:
        raise sqlite3.OperationalError("the connection is closed")
    return key


def test_a_database_error_in_a_key_function_is_retried(fleet):
    options = {"lock_key": query_key, "autoretry_for": (Exception,), "default_retry_delay": 0}
    fleet.task("job", **options)
    fleet.task("limited", max_retries=1, **options)
    fleet.task("ordered", lock_ordered=True, **options)
    fleet.start()
    calls = [fleet["ordered"].delay("line", name) for name in ("first", "second")]
    assert list(map(get_result, calls)) == ["first", "second"]
    assert get_result(fleet["job"].delay()) == "job"
    assert isinstance(get_result(fleet["limited"].delay()), sqlite3.OperationalError)
    assert list_run_names(fleet) == ["first", "second", "job"]


@pytest.mark.parametrize("is_class", [False, True])
@pytest.mark.parametrize(
    ("error", "options", "countdowns"),
    [
        (OSError, {"max_retries": 2, "default_retry_delay": 7}, [7, 7]),
        (OSError, {"retry_kwargs": {"max_retries": 1, "countdown": 5}}, [5]),
        (OSError, {"retry_backoff": 2, "retry_backoff_max": 5, "retry_jitter": False}, [2, 4, 5]),
        (OSError, {"dont_autoretry_for": (OSError,)}, []),
        (OSError, {"autoretry_for": (KeyError,)}, []),
        (OSError, {"autoretry_for": ()}, []),
        (LockConfigError, {}, []),
    ],
)
def test_the_retry_options_apply(app, is_class, error, options, countdowns):
    retries = []

    def raise_error():
        raise error("no key")

    class Base(LockedTask):
        lock_key = raise_error

        def retry(self, **arguments):
            try:
                super().retry(**arguments)
            except Retry as retry:
                retries.append(retry.when)
                raise

    options = {"autoretry_for": (Exception,), **options}
    if is_class:
        attributes = {"name": "job", "run": lambda self: None}
        attributes |= {
            n: options[n] for n in ("max_retries", "default_retry_delay") if n in options
        }
        task = app.register_task(type("Job", (Base,), attributes), **options)
    else:
        task = app.task(name="job", base=Base, shared=False, **options)(do_nothing)

    assert isinstance(task.apply().result, error)
    assert retries == countdowns
    with pytest.raises(error):
        task()
