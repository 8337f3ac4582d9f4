"""The same views in FastAPI and in Django, for uvicorn."""

import asyncio
import os
from typing import Annotated

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.signals import request_started
from django.db import close_old_connections, reset_queries
from django.http import HttpResponse
from django.urls import path
from fastapi import Depends, FastAPI, Response

from celery_singleton_lock import HeldLock, LockBusy, LockLost, Locks
from harness.app import app
from harness.execution_log import ExecutionLog
from harness.process import wait_until

locks, execution_log = Locks(app), ExecutionLog(app.conf.harness_output_directory)
fastapi = FastAPI()
fastapi.add_exception_handler(LockBusy, lambda *_: Response(status_code=423))
fastapi.add_exception_handler(LockLost, lambda *_: Response(status_code=409))


@fastapi.get("/turn")
async def hold_briefly():
    async with locks.hold("k", wait=200) as lock:
        with execution_log.record_run("view", ["k"], lock.fencing_token, exclusive=True):
            await asyncio.sleep(0)


@fastapi.get("/ping")
async def ping():
    pass


def locked():
    with locks.hold("k", ttl=3) as lock:
        yield lock


def is_gate_open():
    return os.path.exists(f"{app.conf.harness_output_directory}/views.gate")


# With the default scope, FastAPI sends the response before it exits the dependency.
@fastapi.get("/holder")
async def holder(lock: Annotated[HeldLock, Depends(locked, scope="function")]):
    with execution_log.record_run("holder", ["k"]):
        while not is_gate_open():
            await asyncio.sleep(0.02)


@fastapi.get("/contender")
def contender():
    with execution_log.record_run("contender", []):
        wait_until(is_gate_open)


def as_django_view(function):
    async def view(request):
        await function()
        return HttpResponse()

    return view


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
urlpatterns = [path("turn", as_django_view(hold_briefly)), path("ping", as_django_view(ping))]
django = get_asgi_application()
# Django would start a thread for each request to call these, and the test counts threads.
request_started.disconnect(reset_queries)
request_started.disconnect(close_old_connections)
