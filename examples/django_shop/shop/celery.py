import os

from celery import Celery

from celery_singleton_lock import enable_locks

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
enable_locks(app)  # only for tasks that have a lock_key and no base=DjangoLockedTask
