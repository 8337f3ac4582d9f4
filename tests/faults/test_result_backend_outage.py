"""The result backend is unavailable when a task is dropped, stopped or killed with its worker."""

import signal
import time
from pathlib import Path

import psycopg
import pytest
from celery import chain, chord, signals
from celery.backends.redis import RedisBackend
from celery.exceptions import ChordError

from celery_singleton_lock import LockLost, LockSkipped
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until
from harness.servers import PostgreSQL

from ..conftest import get_result
from .conftest import LEASE

TERMINATE_CONNECTIONS = """
    SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


def count_unacknowledged(fleet):
    return fleet.redis.client.hlen("unacked")


def migrate_database(self):
    from django.core.management import call_command

    call_command("migrate")


def send_chord(self):
    tasks = self.app.tasks
    return chord([tasks["job"].si(), tasks["echo"].si(1)], tasks["echo"].s()).delay().id


@pytest.mark.parametrize("backend", ["django", "sqlalchemy"])
def test_drops_are_stored_after_postgresql_closes_its_connections(fleet, backend):
    server = fleet.add_teardown(PostgreSQL(fleet.output_directory))
    server.ready()
    fleet.task("job", lock_on_busy="drop")
    fleet.task("migrate", migrate_database, base=None)
    fleet.task("send_chord", send_chord, base=None)
    if backend == "django":
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
        database |= {"USER": "postgres", "HOST": "127.0.0.1", "PORT": server.port}
        (fleet.output_directory / "shop_settings.py").write_text(
            f"INSTALLED_APPS = ['django_celery_results']\nDATABASES = dict(default={database!r})"
        )
        env = {"DJANGO_SETTINGS_MODULE": "shop_settings", "PYTHONPATH": str(fleet.output_directory)}
        fleet.start(env=env, result_backend="django-db")
        table, first_task = "django_celery_results_taskresult", "migrate"
    else:
        url = server.url.replace("postgresql:", "db+postgresql+psycopg:")
        fleet.start(result_backend=url, result_backend_always_retry=False)
        table, first_task = "celery_taskmeta", "echo"

    with psycopg.connect(server.url, autocommit=True) as observer:

        def count_tasks(state):
            if observer.execute("SELECT to_regclass(%s)", [table]).fetchone()[0]:
                query = f"SELECT count(*) FROM {table} WHERE status = %s"
                return observer.execute(query, [state]).fetchone()[0]
            return 0

        fleet[first_task].delay()
        wait_until(lambda: count_tasks("SUCCESS"))
        with held_elsewhere(fleet.app, "k"):
            fleet["job"].delay()
            wait_until(lambda: count_tasks("REVOKED") == 1)
            observer.execute(TERMINATE_CONNECTIONS)
            for _ in range(3):
                fleet["job"].delay()
            wait_until(lambda: count_tasks("REVOKED") == 4)
            fleet["send_chord"].delay()
            wait_until(lambda: count_tasks("FAILURE") == 1)  # the chord's body


def test_states_are_stored_once_a_redis_backend_is_back(fleet):
    backend = fleet.start_redis()
    relay = fleet.start_relay(backend)
    fleet.settings.update(result_backend=backend.url, lock_url=fleet.redis.url)
    fleet.task("job", lock_on_busy="drop")
    fleet.task("waiter", lock_retry_delay=500)
    [worker] = fleet.start(result_backend=relay.url)
    with held_elsewhere(fleet.app, "k"):
        relay.refuse_connections()
        waiter = fleet["waiter"].delay("k", "waiter")
        worker.wait_for_output(
            f"Could not store state RETRY for waiter[{waiter.id}]: ConnectionError"
        )
        last_step = chain(fleet["job"].si(), fleet["echo"].s()).delay()
        finished_elsewhere = chain(fleet["job"].si(), fleet["echo"].s()).delay()
        wait_until(lambda: worker.logs().count("is skipped") == 2)
        worker.wait_for_output(f"Could not store state REVOKED for job[{last_step.parent.id}]")
        assert count_unacknowledged(fleet) == 3
        fleet.app.backend.mark_as_failure(finished_elsewhere.parent.id, ValueError("later"))

        relay.resume()
        assert isinstance(get_result(last_step), LockSkipped)
        wait_until(lambda: waiter.state == "RETRY" and count_unacknowledged(fleet) == 1)
        assert isinstance(get_result(finished_elsewhere.parent), ValueError)
        assert finished_elsewhere.state == "PENDING"

        relay.refuse_connections()
        unstored = fleet["job"].delay()
        worker.wait_for_output(f"Could not store state REVOKED for job[{unstored.id}]")
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status != "running", timeout=10)
    assert fleet.redis.client.llen("celery") == 2  # the waiter, and the unstored drop


class FaultyBackend(RedisBackend):
    """Rejects the state of the task "rejected", and loses the reply to each chord part."""

    def store_result(self, task_id, *args, **kwargs):
        if task_id == "rejected":
            raise ValueError("redis://user:secret@host/0 password=secret\nparameters: secret")
        return super().store_result(task_id, *args, **kwargs)

    def on_chord_part_return(self, request, *args, **kwargs):
        self.client.incr("chord-part-count")
        raise ConnectionError("reply lost")


def shorten_rejection_timeout(app):
    from celery_singleton_lock.worker import state_writer

    state_writer._REJECTION_TIMEOUT = 3


def test_a_rejected_write_delays_no_other_and_no_chord_part_is_counted_twice(fleet):
    fleet.settings["lock_url"] = fleet.redis.url
    fleet.task("job", lock_on_busy="drop")
    backend_url = f"{__name__}:FaultyBackend+{fleet.redis.url}"
    [worker] = fleet.start(result_backend=backend_url, prepare=shorten_rejection_timeout)
    with held_elsewhere(fleet.app, "k"):
        fleet["job"].apply_async(task_id="rejected")
        worker.wait_for_output(
            "Could not store state REVOKED for job[rejected]: ValueError: redis://"
        )
        header = [fleet["job"].si(), fleet["echo"].si(1).set(queue="unconsumed")]
        assert isinstance(get_result(chord(header, fleet["echo"].s()).delay()), ChordError)
        worker.wait_for_output("Giving up")
    wait_until(lambda: count_unacknowledged(fleet) == 0)
    assert fleet.redis.client.get("chord-part-count") == "1"
    assert "secret" not in worker.logs()


def start_persistent_redis(fleet):
    """Use one Redis, which keeps its data across a restart, as broker, backend and lock store."""
    server = fleet.start_redis("--appendonly", "yes", "--appendfsync", "always")
    fleet.settings.update(broker_url=server.url, result_backend=server.url)
    return server


def record_failure_signals(app):
    def record_failure(task_id, exception, **_):
        Path(app.conf.harness_output_directory, f"{task_id}.{type(exception).__name__}").touch()

    signals.task_failure.connect(record_failure, weak=False)


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_stopped_task_fails_with_lock_lost_once_redis_is_back(fleet, pool):
    server = start_persistent_redis(fleet)
    fleet.task("job", lock_ttl=LEASE)
    [worker] = fleet.start(pool, prepare=record_failure_signals)
    last_steps = []
    for how in ["sleep", "stubborn"] if pool == "prefork" else ["sleep"]:
        first_step = (
            fleet["job"].si(how, how, None, how).on_error(fleet["plain"].si("e", "errback"))
        )
        last_steps.append(chain(first_step, fleet["echo"].s()).delay())
        fleet.wait_for_start(how)
    wait_until(lambda: not server.client.exists("unacked"))
    server.teardown()
    worker.wait_for_output(
        "and did not stop" if pool == "prefork" else "Could not store state FAILURE"
    )
    server.restart()

    for last_step in last_steps:
        assert isinstance(get_result(last_step), LockLost)
        assert isinstance(get_result(last_step.parent), LockLost)
        wait_until((fleet.output_directory / f"{last_step.parent.id}.LockLost").exists)
    fleet.wait_for_finish("errback", len(last_steps))
    [active] = wait_until(fleet.app.control.inspect(limit=1).active).values()
    assert [task for task in active if task["name"] == "job"] == []


def sleep_through_interrupts(self):
    Path(self.app.conf.harness_output_directory, "stubborn.started").touch()
    while True:
        try:
            time.sleep(600)
        except BaseException:
            continue


def add_unpicklable_setting(app):
    app.conf.task_routes = [lambda *args, **kwargs: None]


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_tasks_that_die_with_their_worker_fail_once_redis_is_back(fleet, pool):
    server = start_persistent_redis(fleet)
    fleet.task("stubborn", sleep_through_interrupts, lock_key="s", lock_ttl=2 * LEASE)
    fleet.task("job", lock_ttl=LEASE)
    [worker] = fleet.start(pool, slots=4, prepare=add_unpicklable_setting)
    unlocked = chain(fleet["plain"].si("a", "unlocked", None), fleet["echo"].s()).delay()
    finished_elsewhere = fleet["plain"].delay("b", "unlocked", None)
    stopped, stubborn = fleet["job"].delay("k", "job", None), fleet["stubborn"].delay()
    fleet.wait_for_start("unlocked", 2)
    fleet.wait_for_start("job")
    wait_until((fleet.output_directory / "stubborn.started").exists)
    wait_until(lambda: not server.client.exists("unacked"))
    fleet.app.backend.mark_as_failure(finished_elsewhere.id, ValueError("later"))
    server.teardown()
    wait_until(lambda: worker.status != "running")
    wait_until(lambda: "LockPostmortem] Could not store state FAILURE" in worker.logs())
    server.restart()

    for result in (unlocked, unlocked.parent, stubborn):
        assert "It died with its worker" in str(get_result(result))
    assert isinstance(get_result(stopped), LockLost)
    wait_until(lambda: worker.list_process_tree() == [])
    assert isinstance(get_result(finished_elsewhere), ValueError)
