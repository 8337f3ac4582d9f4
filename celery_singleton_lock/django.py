"""The locked task class for Django projects."""

from celery.contrib.django.task import DjangoTask

from .task.base import LockedTask

__all__ = ["DjangoLockedTask"]


class DjangoLockedTask(LockedTask, DjangoTask):
    """A LockedTask that keeps `delay_on_commit` and `apply_async_on_commit`."""
