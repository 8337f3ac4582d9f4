"""Renews leases, and stops each holder before its lease can expire. Independent of Celery tasks."""
