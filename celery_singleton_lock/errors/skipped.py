"""LockSkipped, the only exception that inherits from one of Celery's."""

from celery.exceptions import TaskRevokedError

from . import LockError


class LockSkipped(LockError, TaskRevokedError):
    """The task was dropped, and its body did not run."""

    __module__ = LockError.__module__  # result backends store this name
