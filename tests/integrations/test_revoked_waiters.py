"""A waiter that expires or is revoked ends as a task does in plain Celery."""

import json
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

from celery import signals

from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import get_result


def record_revoked_signals(app):
    def record_signal(sender, request, signal, **fields):
        fields |= {"request": type(request).__name__, "args": request.args}
        fields |= {"is_own_sender": sender.name == request.task}
        fields |= {"state": app.AsyncResult(request.id).state}
        with Path(app.conf.harness_output_directory, f"{request.id}.revoked").open("a") as log:
            log.write(json.dumps(fields) + "\n")

    signals.task_revoked.connect(record_signal, weak=False)


def read_signals(fleet, result):
    path = fleet.output_directory / f"{result.id}.revoked"
    lines = wait_until(lambda: path.exists() and path.read_text().splitlines())
    return list(map(json.loads, lines))


def test_an_expired_waiter_sends_task_revoked(fleet):
    fleet.task("job", lock_retry_delay=500)
    [first_worker] = fleet.start(prepare=record_revoked_signals)
    expected = read_signals(fleet, fleet["plain"].apply_async(("k",), countdown=0.5, expires=0.1))
    assert expected[0]["expired"] is True
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].apply_async(("k",), expires=1)
        assert read_signals(fleet, waiter) == expected

        expires = datetime.now(UTC) + timedelta(seconds=4)
        republished = fleet["job"].apply_async(("k",), expires=expires)
        redelivered = fleet["job"].apply_async(("k",), expires=expires, queue="unconsumed")
        wait_until(lambda: fleet.locks.status("k").waiting)
        first_worker.kill(signal.SIGTERM)
        wait_until(lambda: first_worker.status != "running")
        with fleet.app.connection() as connection:
            connection.default_channel.basic_get("unconsumed").requeue()
        wait_until(lambda: datetime.now(UTC) > expires)
        fleet.start(queues="celery,unconsumed", prepare=record_revoked_signals)
        assert read_signals(fleet, republished) == read_signals(fleet, redelivered) == expected


def test_a_waiter_is_revoked_by_its_second_stamp(fleet):
    fleet.task("job", lock_retry_delay=500)
    fleet.start()

    def send_stamped(order):
        stamps = {"tenant": "a", "order": order}
        return fleet["job"].apply_async(stamped_headers=list(stamps), **stamps)

    with held_elsewhere(fleet.app, "k"):
        revoked, other = send_stamped("1"), send_stamped("2")
        wait_until(lambda: fleet.locks.status("k").waiting == 2)
        for stamps in ({"tenant": "b"}, {"order": "1"}):
            assert fleet.app.control.revoke_by_stamped_headers(
                stamps, reply=True, limit=1, timeout=30
            )
        wait_until(lambda: revoked.state == "REVOKED")
    assert get_result(other) == "job"
    assert len(fleet.execution_log.list_runs()) == 1
