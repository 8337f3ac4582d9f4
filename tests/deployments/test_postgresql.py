"""A stopped Django task leaves no statement running on a real PostgreSQL."""

import time
from functools import cache
from importlib import import_module

import psycopg
import pytest
from django.db import connection

from celery_singleton_lock import LockedTask, LockLost
from celery_singleton_lock.django import DjangoLockedTask
from harness.process import ROOT, wait_until
from harness.servers import PostgreSQL

from ..conftest import POOLS, get_result

SLOW = "UPDATE wallet SET balance = 100 WHERE pg_sleep(6) IS NOT NULL"
RUNNING = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'UPDATE%'"


def execute(self, statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchone()[0]


@pytest.mark.parametrize(
    ("pool", "base", "stop"),
    [
        ("prefork", DjangoLockedTask, "lock_max_hold"),
        ("prefork", LockedTask, "revoke"),
        ("solo", DjangoLockedTask, "lock_max_hold"),
        ("threads", DjangoLockedTask, "revoke"),
    ],
)
def test_a_slow_statement_is_cancelled_before_the_key_is_free(fleet, pool, base, stop):
    server = fleet.add_teardown(PostgreSQL(fleet.output_directory))
    server.ready()
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
    database |= {"HOST": "127.0.0.1", "PORT": server.port}
    settings = f"SECRET_KEY = 'test'\nDATABASES = dict(default={database!r})"
    (fleet.output_directory / "shop_settings.py").write_text(settings)
    limit = {"lock_max_hold": 1} if stop == "lock_max_hold" else {}
    fleet.task("slow", execute, base, lock_key="k", lock_ttl=3, **limit)
    fleet.task("next", execute, base, lock_key="k")
    env = {"DJANGO_SETTINGS_MODULE": "shop_settings", "PYTHONPATH": str(fleet.output_directory)}
    fleet.start(pool, env=env)

    with psycopg.connect(server.url, autocommit=True) as observer:
        observer.execute("CREATE TABLE wallet AS SELECT 0 AS balance")
        slow = fleet["slow"].delay(SLOW)
        # Under lock_max_hold the statement runs for only 1 s, so polling may miss it.
        wait_until(lambda: observer.execute(RUNNING).fetchone()[0] or SLOW in server.logs())
        concurrent_statements = fleet["next"].delay(RUNNING)
        if stop == "revoke":
            fleet.locks.revoke("k")

        assert get_result(concurrent_statements) == 0
        assert isinstance(get_result(slow), LockLost)
    assert get_result(fleet["next"].delay("SELECT balance FROM wallet")) == 0


def execute_with_psycopg2(self, url, statement):
    import psycopg2

    database = psycopg2.connect(url)
    database.autocommit = True
    with database.cursor() as cursor:
        cursor.execute(statement)
        return cursor.description and cursor.fetchone()[0]


def make_psycopg2_yield(app):
    import select

    from psycopg2 import extensions

    def wait_for_connection(connection):
        while connection.poll() != extensions.POLL_OK:
            select.select([connection], [], [], 0.02)

    extensions.set_wait_callback(wait_for_connection)


@pytest.mark.parametrize(
    ("pool", "prepare"),
    [*((pool, None) for pool in [*POOLS, "eventlet"]), ("gevent", make_psycopg2_yield)],
)
def test_a_psycopg2_statement_that_no_signal_interrupts_is_cancelled(fleet, pool, prepare):
    server = fleet.add_teardown(PostgreSQL(fleet.output_directory))
    server.ready()
    fleet.task("sql", execute_with_psycopg2, lock_key="k", lock_ttl=3)
    fleet.start(pool, slots=1, prepare=prepare)

    with psycopg.connect(server.url, autocommit=True) as observer:
        observer.execute("CREATE TABLE wallet AS SELECT 0 AS balance")
        slow = fleet["sql"].delay(server.url, SLOW)  # the first body to import it
        wait_until(lambda: observer.execute(RUNNING).fetchone()[0])
    fleet.locks.revoke("k")

    assert get_result(fleet["sql"].delay(server.url, RUNNING)) == 0
    assert isinstance(get_result(slow), LockLost)
    assert get_result(fleet["sql"].delay(server.url, "SELECT balance FROM wallet")) == 0


@cache
def shared_connection(driver, url):
    database = import_module(driver).connect(url)
    database.autocommit = True
    return database


def query_then_sleep(self, driver, url, statement, seconds):
    cursor = shared_connection(driver, url).cursor()  # as a connection pool of size 1 would
    cursor.execute(statement)
    time.sleep(seconds)


@pytest.mark.parametrize(
    ("pool", "driver"), [("gevent", "psycopg"), ("threads", "psycopg"), ("threads", "psycopg2")]
)
def test_another_tasks_statement_on_a_connection_that_the_body_has_used_is_spared(
    fleet, pool, driver
):
    server = fleet.add_teardown(PostgreSQL(fleet.output_directory))
    server.ready()
    fleet.task("locked", query_then_sleep, lock_key="k")
    fleet.task("bystander", query_then_sleep, base=None)
    fleet.start(pool)

    with psycopg.connect(server.url, autocommit=True) as observer:
        fleet["locked"].delay(driver, server.url, "CREATE TABLE wallet AS SELECT 0 AS balance", 20)
        wait_until(lambda: observer.execute("SELECT to_regclass('wallet')").fetchone()[0])
        bystander = fleet["bystander"].delay(driver, server.url, SLOW, 0)
        wait_until(lambda: observer.execute(RUNNING).fetchone()[0])
    fleet.locks.revoke("k")
    assert get_result(bystander) is None


def test_psycopg2_being_installed_does_not_keep_an_interrupt_from_gevents_main_greenlet(fleet):
    patch = "import sys\nif 'worker' in sys.orig_argv: import gevent.monkey as m; m.patch_all()"
    (fleet.output_directory / "sitecustomize.py").write_text(patch)
    fleet.task("job", lock_max_hold=0.5)
    fleet.start("solo", env={"PYTHONPATH": f"{fleet.output_directory}:{ROOT}"})
    assert isinstance(get_result(fleet["job"].delay("k", "job", 600, "nap")), LockLost)
