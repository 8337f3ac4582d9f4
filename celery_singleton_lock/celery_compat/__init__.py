"""Every use or patch of a private part of Celery or kombu. Tests pin each one."""
