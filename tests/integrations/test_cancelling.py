"""`locks cancel` on real workers."""

import signal

from celery import chain, chord
from celery.exceptions import ChordError

from celery_singleton_lock import LockSkipped
from harness.process import wait_until

from ..conftest import get_result, list_run_names


def get_key(key, *_):
    return key


def count_waiters(fleet):
    return len(list(fleet.locks.iter_waiters("k")))


def test_waiters_end_as_drops_with_their_canvas(fleet, locks):
    fleet.task("job", lock_retry_delay=500)
    fleet.task("function", lock_key=get_key, lock_retry_delay=500)
    fleet.task("skipping", lock_skip_result="skipped", lock_retry_delay=500)
    fleet.task("spared")
    fleet.start(slots=2)
    holder = fleet["job"].delay("k", "holder", None)
    fleet.wait_for_start("holder")
    job, after = fleet["job"].si("k", "cancelled"), fleet["plain"].si("other", "after")
    dropped = [job.delay(), fleet["function"].delay("k", "cancelled")]
    dropped.append(chain(job.clone(), after.clone()).delay())
    callback = chord([job.clone(), job.clone()], after.clone()).delay()
    skipping, spared = fleet["skipping"].delay(), fleet["spared"].delay("k", "spared")
    wait_until(lambda: count_waiters(fleet) == 7)

    assert "Cancel 4? " in locks("cancel", "k", "--task", "job", answer="n\n", status=1)
    assert "Cancelled 4." in locks("cancel", "k", "--task", "job", answer="y\n")
    assert [fleet.locks.cancel_waiters("k", name) for name in ("function", "skipping")] == [1, 1]
    later = fleet["job"].delay("k", "later")

    for result in dropped:
        error = get_result(result)
        assert isinstance(error, LockSkipped) and "were cancelled" in str(error)
    assert isinstance(get_result(callback), ChordError)
    assert get_result(skipping) == "skipped"
    assert locks("show", "--id", dropped[0].id).startswith(f"Cancelled: job[{dropped[0].id}]")
    fleet.open_gate("holder")
    assert [get_result(holder), get_result(spared), get_result(later)] == [
        "holder",
        "spared",
        "later",
    ]
    assert sorted(list_run_names(fleet)) == ["holder", "later", "spared"]


def test_calls_whose_messages_are_in_the_broker_are_cancelled(fleet):
    fleet.task("job")
    fleet.task("ordered", lock_ordered=True)
    fleet.task("unique", lock_unique=True)
    fleet.task("newest", lock_on_busy="supersede")
    [worker] = fleet.start()
    with fleet.locks.hold("k"):
        results = [fleet["job"].delay("k", "requeued")]
        wait_until(lambda: results[0].state == "RETRY")
        worker.kill(signal.SIGTERM)
        wait_until(lambda: worker.status == "exited")
    results += [fleet[name].delay("k", "unfetched") for name in ("ordered", "unique", "newest")]

    assert fleet.locks.cancel_waiters("k") == 4
    later = [fleet[name].delay("k", "later") for name in ("ordered", "unique", "newest")]
    fleet.start()
    assert all(isinstance(get_result(result), LockSkipped) for result in results)
    assert [get_result(result) for result in later] == ["later"] * 3
    assert list_run_names(fleet) == ["later"] * 3
