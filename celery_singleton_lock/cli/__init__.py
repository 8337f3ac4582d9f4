"""`celery -A app locks`. Every `celery` command imports this, so it does no work on import."""

from .commands import locks

__all__ = ["locks"]
