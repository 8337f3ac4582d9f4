"""A real Django project, and Flask's documented set-up, each on a real worker."""

import json
import os
import subprocess
import sys

from harness.process import CELERY, ROOT, Process

SHOP = ROOT / "examples/django_shop"

TOP_UPS = """
import json, time
from django.db import transaction
from celery_singleton_lock import Locks
from shop import celery_app, tasks, views

try:
    with transaction.atomic():
        views.top_up(1, 1000)
        raise ValueError("rolled back, so nothing is sent")
except ValueError:
    pass
for _ in range(30):
    views.top_up(1, 5)
views.withdraw(1, 2)
while (statement := tasks.statement.delay(1).get(timeout=60))["balance"] < 148:
    pass
with Locks(celery_app).hold("any", wait=5):
    [holder] = Locks(celery_app).status("any").holders
print(json.dumps([statement, holder.lease_left, holder.age]))
"""

FLASK_APP = """
from celery import Celery, Task, shared_task
from flask import Flask, current_app
from celery_singleton_lock import current_lock, enable_locks

def celery_init_app(app):
    class FlaskTask(Task):
        def __call__(self, *args, **kwargs):
            with app.app_context():
                return self.run(*args, **kwargs)

    celery_app = Celery(app.name, task_cls=FlaskTask)
    celery_app.config_from_object(app.config["CELERY"])
    celery_app.set_default()
    enable_locks(celery_app)
    return celery_app

flask_app = Flask("store")
flask_app.config["CELERY"] = {"broker_url": URL, "result_backend": URL, "lock_namespace": "store"}
celery_app = celery_init_app(flask_app)

@shared_task(lock_key="cart:{cart}", lock_on_busy="drop")
def check_out(cart):
    return current_app.name, current_lock().keys
"""

CHECK_OUTS = """
from celery_singleton_lock import Locks
from store import celery_app, check_out

print(check_out.delay(1).get(timeout=60))
with Locks(celery_app).hold("cart:1"):
    print(type(check_out.delay(1).get(timeout=60, propagate=False)).__name__)
"""


def run_python(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=120, **options)


def test_the_django_example(fleet):
    env = {
        "REDIS_URL": fleet.redis.url,
        "DATABASE": str(fleet.output_directory / "db"),
        "LOCK_TTL": "17",
    }
    options = {"cwd": SHOP, "env": os.environ | env}
    run_python("manage.py", "migrate", "--run-syncdb", **options)
    command = [*CELERY, "-A", "shop", "worker", "-c", "4"]
    fleet.add_teardown(Process("worker", command, fleet.output_directory, env, SHOP))

    output = run_python("manage.py", "shell", "-c", TOP_UPS, **options).splitlines()[-1]
    statement, lease_left, age = json.loads(output)
    assert statement == {"balance": 148, "keys": ["wallet:1"]}
    assert 16.99 - age < lease_left <= 17
    assert fleet.redis.client.exists("{shop}:state")


def test_flask(fleet):
    (fleet.output_directory / "store.py").write_text(f"URL = {fleet.redis.url!r}\n{FLASK_APP}")
    command = [*CELERY, "-A", "store.celery_app", "worker", "-c", "1"]
    fleet.add_teardown(
        Process("worker", command, fleet.output_directory, cwd=fleet.output_directory)
    )

    assert (
        run_python("-c", CHECK_OUTS, cwd=fleet.output_directory)
        == "['store', ['cart:1']]\nLockSkipped\n"
    )
