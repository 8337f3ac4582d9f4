"""A Django project and its tests. test_django_transactions.py starts the servers and runs it."""

import asyncio
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import django
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery
from django import test
from django.conf import settings
from django.db import DatabaseError, connection, connections, transaction
from django.http import HttpResponse
from django.urls import path

from celery_singleton_lock import LockBusy, LockedTask, LockLost, Locks, current_lock, signals
from celery_singleton_lock.django import DjangoLockedTask
from harness.process import CELERY, Process, wait_until

from ..conftest import is_granted, is_lost

POSTGRESQL = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": "postgres",
    "USER": "postgres",
    "HOST": "127.0.0.1",
    "PORT": os.environ["POSTGRESQL_PORT"],
    "ATOMIC_REQUESTS": True,
}
SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(
    DATABASES={"default": POSTGRESQL, "other": SQLITE}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"]
)
django.setup()

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
locks = Locks(app)


def execute(statement, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchone()[0]


def get_balance(alias="default"):
    return execute("SELECT balance FROM wallet", alias)


def add(amount, alias="default"):
    execute(f"UPDATE wallet SET balance = {get_balance(alias) + amount}", alias)


def add_under_hold(amount, alias="default", **options):
    with locks.hold("wallet", **options) as lock:
        add(amount, alias)
    return lock


@async_to_sync
async def add_under_async_hold(amount):
    async with locks.hold("wallet"):
        await sync_to_async(add)(amount)


@app.task(base=LockedTask, lock_key="wallet")
def credit(amount):
    add(amount)


@app.task(base=DjangoLockedTask, lock_key="wallet", lock_on_busy="drop")
def credit_or_drop(amount):
    add(amount)


@app.task(base=LockedTask, lock_key="wallet")
def credit_in_transaction(amount):
    with transaction.atomic():
        add_under_hold(amount)
        with locks.hold("inner"):
            pass
        states = [locks.status("inner").locked]
    return [*states, locks.status("inner").locked, locks.status("wallet").locked]


ADDERS = {"hold": add_under_hold, "call": credit, "async": add_under_async_hold}
competing_results = []


def top_up(request, adder):
    ADDERS[adder](10)
    competing_results.append(credit.delay(5))
    blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    wait_until(lambda: locks.status("wallet").waiting or execute(blocked))
    return HttpResponse()


urlpatterns = [path("<adder>", top_up)]


@pytest.fixture(scope="module", autouse=True)
def worker(tmp_path_factory):
    for alias in connections:
        execute("CREATE TABLE wallet AS SELECT 0 AS balance", alias)
    command = [*CELERY, "-A", __name__, "worker", "-c", "1", "-l", "INFO", "--without-mingle"]
    process = Process("worker", command, tmp_path_factory.mktemp("worker"))
    try:
        process.wait_for_output("ready.")
        credit.delay(0).get(timeout=30)
        yield
    finally:
        process.teardown()


@pytest.fixture(autouse=True)
def empty_wallet():
    for alias in connections:
        execute("UPDATE wallet SET balance = 0", alias)
    yield
    wait_until(lambda: locks.list() == [], timeout=5)


def is_held():
    return locks.status("wallet").locked


@pytest.mark.parametrize("adder", ADDERS)
def test_a_view_and_a_task_lose_no_update(adder):
    assert test.Client().get(f"/{adder}").status_code == 200
    competing_results.pop().get(timeout=30)
    assert get_balance() == 15


@pytest.mark.parametrize("alias", ["default", "other"])
@pytest.mark.parametrize("ending", ["commit", "exception", "set_rollback"])
def test_the_lock_is_released_when_the_transaction_ends(alias, ending):
    with suppress(KeyError), transaction.atomic(alias):
        add_under_hold(1, alias)
        assert is_held()
        transaction.set_rollback(ending == "set_rollback", alias)
        if ending == "exception":
            raise KeyError
    assert not is_held()
    assert get_balance(alias) == (ending == "commit")


def test_the_lock_outlasts_savepoints_and_the_transactions_of_all_aliases():
    with transaction.atomic("other"):
        with transaction.atomic():
            with suppress(KeyError), transaction.atomic():
                add_under_hold(1)
                raise KeyError
            with transaction.atomic():
                add_under_hold(2)
            assert is_held()
        assert is_held()
    assert not is_held()
    assert get_balance() == 2


def test_with_autocommit_off_the_lock_lasts_until_the_manual_commit():
    transaction.set_autocommit(False)
    with transaction.atomic():
        add_under_hold(1)
    assert is_held()
    transaction.commit()
    assert not is_held()
    transaction.set_autocommit(True)


def test_the_same_transaction_reenters_and_another_thread_does_not():
    with transaction.atomic():
        add_under_hold(1, limit="shared")
        add_under_hold(1)
        credit(1)
        credit.apply([1]).get()
        credit_or_drop(1)
        add_under_async_hold(1)
        with locks.hold(["wallet", "second"]):
            add_under_hold(1)
        assert not is_granted(app, "wallet", limit="shared")
        assert not is_granted(app, "second")
    assert get_balance() == 7


def test_coroutines_of_one_transaction_are_serialized():
    async def add_in_two_steps():
        async with locks.hold("wallet", wait=30):
            balance = await sync_to_async(get_balance)()
            await asyncio.sleep(0.05)
            await sync_to_async(execute)(f"UPDATE wallet SET balance = {balance + 1}")

    async def add_concurrently():
        await asyncio.gather(*(add_in_two_steps() for _ in range(3)))

    started = time.monotonic()
    with transaction.atomic():
        async_to_sync(add_concurrently)()
    assert get_balance() == 3
    assert time.monotonic() - started < 4.5  # a waiter that is not notified retries after 5 s


def test_a_transaction_inside_an_async_hold_does_not_extend_it():
    async def add_in_transaction():
        async with locks.hold("wallet"):
            await sync_to_async(transaction.atomic(add))(1)
        return is_held()

    assert not async_to_sync(add_in_transaction)()
    assert get_balance() == 1


def test_a_cooldown_applies_within_a_transaction():
    @app.task(base=LockedTask, lock_key="sms", lock_limit=2, lock_min_hold=1, lazy=False)
    def send_sms():
        return time.monotonic()

    @app.task(base=LockedTask, lock_key="mail", lock_min_hold=0.3, lock_wait=4, lazy=False)
    def send_mail():
        return time.monotonic()

    with transaction.atomic():
        send_sms(), send_sms()
        with pytest.raises(LockBusy):
            send_sms()
        first, second, third = send_mail(), send_mail(), send_mail()
    assert 0.2 < second - first < 3 and 0.2 < third - second < 3


def test_a_workflow_lock_is_retained_but_not_reentered_beside_its_members():
    @app.task(base=LockedTask, lock_key="wallet", lock_scope="workflow", lazy=False)
    def start_workflow(): ...

    with transaction.atomic():
        start_workflow()
        with pytest.raises(LockBusy):
            add_under_hold(1)
    assert not is_held()


def test_closing_the_connection_releases_the_lock():
    with transaction.atomic():
        add_under_hold(1)
        connection.close()
        assert not is_held()
    with transaction.atomic(), locks.hold("wallet"):
        connection.close()
    assert not is_held()
    assert get_balance() == 0


def test_a_failed_commit_releases_the_lock():
    def terminate_backend(pid):
        execute(f"SELECT pg_terminate_backend({pid}, 5000)")
        connection.close()

    with pytest.raises(DatabaseError), transaction.atomic(), ThreadPoolExecutor(1) as pool:
        add_under_hold(1)
        pool.submit(terminate_backend, execute("SELECT pg_backend_pid()")).result()
    assert not is_held()
    assert get_balance() == 0


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_thread_that_exits_inside_its_transaction_does_not_keep_the_lock():
    def leak_transaction():
        transaction.atomic().__enter__()
        add_under_hold(1)
        return is_held()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(leak_transaction).result()
    del pool
    wait_until(lambda: gc.collect() is not None and not is_held(), timeout=10)


def test_on_commit_callbacks_find_the_key_free():
    states = []
    with transaction.atomic():
        transaction.on_commit(lambda: states.append(is_held()))
        credit_or_drop.delay_on_commit(5)
        transaction.on_commit(lambda: wait_until(lambda: get_balance() == 15))
        add_under_hold(10)
    assert states == [False]


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_a_lock_released_receiver_may_use_the_database(is_rolled_back):
    def on_released(**_):
        add(100)

    with ExitStack() as stack:
        signals.lock_released.connect(on_released)
        stack.callback(signals.lock_released.disconnect, on_released)
        with transaction.atomic():
            add_under_hold(1)
            transaction.set_rollback(is_rolled_back)
    assert get_balance() == 100 + (not is_rolled_back)


def test_a_hold_in_a_task_ends_with_the_transaction_and_leaves_the_task_its_key():
    assert credit_in_transaction.delay(1).get(timeout=30) == [True, False, True]
    assert credit_in_transaction(1) == [True, False, True]
    assert get_balance() == 2


@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_lock_that_is_lost_after_its_block_prevents_the_commit(alias):
    callbacks = []
    with pytest.raises(LockLost, match=r"'wallet'.*rolled back"), transaction.atomic(alias):
        transaction.on_commit(lambda: callbacks.append("called"), alias)
        lock = add_under_hold(1, alias, ttl=3)
        locks.revoke("wallet")
        wait_until(lambda: is_lost(lock))
        with pytest.raises(LockLost):
            add_under_hold(1, alias)
    assert not is_held()
    with transaction.atomic(alias):
        assert get_balance(alias) == 0
    assert callbacks == []


def test_the_writes_of_an_interrupted_block_are_not_committed():
    with pytest.raises(LockLost, match="rolled back"), transaction.atomic():
        with pytest.raises(LockLost), locks.hold("wallet", ttl=3):
            add(1)
            locks.revoke("wallet")
            wait_until(current_lock().check)
        assert not is_held()
    assert get_balance() == 0


class RolledBackTests(test.TestCase):
    """pytest-django's `db` fixture uses this class too."""

    databases = frozenset({"default", "other"})

    def test_the_lock_is_released_at_the_end_of_its_block(self):
        add_under_hold(1)
        assert not is_held()
        with transaction.atomic():
            credit(1)
        assert not is_held()
