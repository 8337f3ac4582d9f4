"""A lock that is taken inside a Django transaction lasts until that transaction ends."""

import os
import subprocess
import sys

from harness.process import ROOT
from harness.servers import PostgreSQL


def test_django_project_on_postgresql(fleet):
    """Django's settings are global, so the scenarios run in a process of their own."""
    server = fleet.add_teardown(PostgreSQL(fleet.output_directory))
    server.ready()
    environment = {"REDIS_URL": fleet.redis.url, "POSTGRESQL_PORT": str(server.port)}
    scenarios = "tests/integrations/django_scenarios.py"
    completed = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "--timeout=60", scenarios],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr


def test_django_is_neither_imported_nor_configured_by_a_lock():
    program = """
import sys
from celery import Celery
from celery_singleton_lock import LockedTask, Locks

app = Celery(broker="memory://")
app.conf.lock_url = "memory://"
@app.task(base=LockedTask)
def task(): ...
with Locks(app).hold("k"):
    task()
assert not {"django.db", "django.conf", "asgiref"} & sys.modules.keys()
import django.db.transaction
with Locks(app).hold("k"):
    task()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
