"""`locked_task` makes the same task as `base=LockedTask`."""

import inspect
from annotationlib import Format, get_annotations
from typing import Literal, get_args, get_origin, get_overloads

import pytest
from celery import Celery, Task
from celery.app.task import extract_exec_options

from celery_singleton_lock import LockBusy, LockConfigError, locked_task, testing
from celery_singleton_lock.config.options import NAMES, Options
from celery_singleton_lock.task.typed_options import CeleryOptions, LockOptions


def test_it_locks_a_task_of_the_app(app):
    @locked_task(app, bind=True, lock_key="account:{account_id}", name="sync", shared=False)
    def sync(self, account_id):
        return self.name

    with testing.held_elsewhere(app, "account:1"):
        assert sync(2) == "sync"
        with pytest.raises(LockBusy):
            sync(1)


def test_a_task_that_would_not_be_locked_is_rejected(app):
    with pytest.raises(LockConfigError, match="inherit from LockedTask"):
        locked_task(app, base=Task)
    with pytest.raises(LockConfigError, match=r"Write @locked_task\(app\)"):
        locked_task(lambda: None)


def find_literals(annotation):
    """Return the values of each Literal in `annotation`, through aliases and unions."""
    annotation = getattr(annotation, "__value__", annotation)
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for argument in get_args(annotation) for value in find_literals(argument)}


def test_the_typed_lock_options_equal_the_options_that_are_read():
    typed_options = get_annotations(LockOptions)
    assert set(typed_options) == set(NAMES)
    for name, annotation in get_annotations(Options).items():
        if expected := find_literals(annotation):
            assert find_literals(typed_options[f"lock_{name}"]) == expected, name


def test_the_overload_for_custom_base_classes_repeats_the_typed_lock_options():
    annotations = get_annotations(get_overloads(locked_task)[-1], format=Format.FORWARDREF)
    repeated = {name: value for name, value in annotations.items() if name.startswith("lock_")}
    assert repeated == get_annotations(LockOptions)


def test_the_typed_celery_options_include_each_option_that_celery_declares():
    attributes = {
        name
        for name, value in vars(Task).items()
        if not (name.startswith("_") or callable(value) or hasattr(value, "__get__"))
    }
    parameters = inspect.signature(Celery._task_from_fun).parameters
    expected = {*attributes, *parameters, *extract_exec_options(Task)}
    expected -= {"self", "fun", "options", "base", "bind", "from_config"}
    assert expected - set(get_annotations(CeleryOptions)) == set()
