"""A soft time limit keeps its outcome, although the body leaves a thread that may be working."""

import threading
import time

from celery.exceptions import SoftTimeLimitExceeded

from celery_singleton_lock import Locks
from harness import bodies

from ..conftest import get_result
from .test_spawned_work import get_pid


def keep_alive():
    while True:
        time.sleep(0.05)


def exceed_soft_limit(self, thread_kind):
    if self.request.retries:
        return bodies.work(self, "k", "retry")
    if thread_kind == "keep-alive":
        threading.Thread(target=keep_alive, daemon=True).start()
    else:
        threading.Thread(target=bodies.work, args=[self, "k", "holder", None], daemon=True).start()
    return time.sleep(600)


def test_the_outcome_is_that_of_plain_celery_and_the_thread_ends_before_the_key_is_free(fleet):
    options = {"lock_key": "k", "soft_time_limit": 1, "acks_late": True}
    retry_options = {"autoretry_for": (SoftTimeLimitExceeded,), "default_retry_delay": 0}
    fleet.task("slow", exceed_soft_limit, **options)
    fleet.task("retried", exceed_soft_limit, **options, **retry_options)
    fleet.task("pid", get_pid, base=None)
    fleet.task("job")
    fleet.start(slots=1)
    failed = fleet["slow"].delay("keep-alive")
    prefetched = fleet["pid"].delay()
    assert repr(get_result(failed)) == repr(SoftTimeLimitExceeded())
    assert isinstance(get_result(prefetched), int)

    fleet.start(slots=1)  # so that a slot is idle while the thread works
    assert (
        get_result(fleet["retried"].delay("working")) == "retry"
    )  # the fleet checks for an overlap
    assert get_result(fleet["job"].delay("k", "next")) == "next"
    assert len(fleet.execution_log.list_runs("retry")) == 1
    assert failed.backend.get_task_meta(failed.id, cache=False)["status"] == "FAILURE"


def hang_after_soft_limit(self):
    try:
        self.app.tasks["slow"]("working")
    except SoftTimeLimitExceeded:
        with Locks(self.app).hold("k", wait=600):
            pass


def test_a_process_that_does_not_finish_its_task_is_killed(fleet):
    fleet.task("slow", exceed_soft_limit, lock_key="k")
    fleet.task("outer", hang_after_soft_limit, lock_key="outer", soft_time_limit=1)
    fleet.task("job")
    fleet.start(slots=1)
    assert isinstance(get_result(fleet["outer"].delay()), SoftTimeLimitExceeded)
    assert get_result(fleet["job"].delay("k", "next")) == "next"
