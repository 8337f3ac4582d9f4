"""Inspection of a task's Celery options."""

import sys
from collections.abc import Callable
from typing import Any
lazy from unittest.mock import MagicMock

from celery import Task

_DEFAULT_STRATEGY = "celery.worker.strategy"


def validates_models(run: Callable[..., Any]) -> bool:
    """True if `run` is the body of a task with `pydantic=True`."""
    return hasattr(run, "dump_arguments")


def uses_default_strategy(task: Task) -> bool:
    """True if `task` builds its message handler with Celery's strategy, and not on the pool.

    A custom strategy is built once, on a copy of `task` and with a mock as the consumer.
    """
    if task.Strategy == Task.Strategy and type(task).start_strategy is Task.start_strategy:
        return True
    accesses = set()

    def record_access(name: str) -> property:
        def get_attribute(_: object) -> Any:
            accesses.add((name, sys._getframe(1).f_globals.get("__name__") == _DEFAULT_STRATEGY))
            return MagicMock()

        return property(get_attribute)

    consumer = MagicMock(app=task.app, hostname="validation")
    for name in ("on_task_request", "pool"):
        setattr(type(consumer), name, record_access(name))  # each mock has a class of its own
    copy = object.__new__(type(task))  # copy.copy returns the registered task itself
    vars(copy).update(vars(task))
    copy.start_strategy(task.app, consumer)
    return ("on_task_request", True) in accesses and ("pool", False) not in accesses
