"""`.map`, `.starmap` and `.chunks` of a locked task."""

from celery import chord

from celery_singleton_lock import LockedTask
from celery_singleton_lock.testing import held_elsewhere
from harness import bodies
from harness.process import wait_until

from ..conftest import get_result, list_run_names
from .test_error_callbacks import list_waiting_headers


def work_on_key(self, key, fail=False):
    return bodies.work(self, key, key, fail=fail)


def wait_for_waiters(fleet, *keys):
    wait_until(lambda: all(fleet.locks.status(key).waiting for key in keys))


def test_a_busy_item_waits_without_a_slot_and_its_canvas_continues(fleet):
    fleet.settings["task_routes"] = {"echo": {"queue": "work"}}
    fleet.task("job", work_on_key, lock_key="{key}", autoretry_for=(ValueError,))
    fleet.start(slots=1, queues="work")
    job, echo = fleet["job"], fleet["echo"]
    options = {"queue": "work", "time_limit": 30}
    errback = echo.si("errback")
    errback_result = errback.freeze()
    with held_elsewhere(fleet.app, "d"):
        with held_elsewhere(fleet.app, ["b", "f", "i", "k"]):
            chained = (job.map("abcd").set(**options) | echo.s("next")).delay()
            chunks = job.chunks([("e",), ("f",), ("g",)], 2).apply_async(**options)
            chorded = chord([job.map("hi").set(**options), echo.s(1)], echo.s()).delay()
            failing = job.starmap([("j",), ("k", True), ("never",)]).apply_async(
                link_error=errback, **options
            )
            wait_for_waiters(fleet, "b", "f", "i", "k")
            assert get_result(echo.delay("the slot is free")) == "the slot is free"
        wait_for_waiters(fleet, "d")

    assert get_result(chained) == [list("abcd"), "next"]
    assert get_result(chunks) == [["e", "f"], ["g"]]
    assert get_result(chorded) == [["h", "i"], 1]
    assert repr(get_result(failing)) == "ValueError('k')"  # as in plain Celery, with no retry
    assert get_result(errback_result) == "errback"
    assert sorted(list_run_names(fleet)) == list("abcdefghijk")
    assert [name for name in list_run_names(fleet) if name in "abcd"] == list("abcd")


def test_a_dropped_item_has_an_entry_and_the_rest_runs(fleet):
    options = {"lock_key": "{key}", "lock_on_busy": "drop"}
    fleet.task("drop", work_on_key, **options)
    fleet.task("default", work_on_key, lock_skip_result="skipped", **options)
    fleet.task("lock wait", work_on_key, lock_wait=0.2, **options)
    fleet.task("newest", work_on_key, lock_key="{key}", lock_on_busy="supersede")
    fleet.start()
    with held_elsewhere(fleet.app, "b"):
        assert get_result(fleet["drop"].map("abcd").delay()) == ["a", None, "c", "d"]
        assert get_result(fleet["default"].starmap(["b", "e"]).delay()) == ["skipped", "e"]
        assert get_result(fleet["lock wait"].map("fbg").delay()) == ["f", None, "g"]
        superseded = fleet["newest"].map("hbi").delay()
        wait_for_waiters(fleet, "b")
        newer = fleet["newest"].delay("b")
    assert (get_result(superseded), get_result(newer)) == (["h", None, "i"], "b")
    assert sorted(list_run_names(fleet)) == list("abcdefghi")


def test_a_map_waits_without_a_result_backend(fleet):
    fleet.settings["result_backend"] = None
    fleet.task("job", work_on_key, lock_key="{key}", lock_ordered=True)
    fleet.start("threads")
    with held_elsewhere(fleet.app, "b"):
        fleet["job"].map("abc").delay()
        wait_for_waiters(fleet, "b")
    fleet.wait_for_finish("c")
    assert list_run_names(fleet) == list("abc")


def describe_call(self, key, secret):
    return [key, self.app.current_worker_task.request.headers["tenant"]]


def test_a_waiting_item_keeps_the_headers_and_the_redaction_of_its_map(fleet):
    fleet.task("job", describe_call, lock_key="{key}")
    fleet.start("solo")
    items = fleet["job"].starmap([(key, "hunter2") for key in "abc"])
    with held_elsewhere(fleet.app, "b"):
        result = items.apply_async(kwargsrepr="redacted", headers={"tenant": "acme"})
        wait_for_waiters(fleet, "b")
        assert "hunter2" not in str(list_waiting_headers(fleet))
    assert get_result(result) == [[key, "acme"] for key in "abc"]


def start_member(self, key, name):
    bodies.work(self, key, f"root {name}")
    self.app.tasks["plain"].delay("member", f"member {name}", 0.3)
    return name


def test_each_item_of_a_workflow_task_is_a_workflow_of_its_own(fleet):
    fleet.task("root", start_member, lock_key="{key}", lock_scope="workflow")
    fleet.start(slots=3)
    assert get_result(fleet["root"].starmap([("k", n) for n in range(3)]).delay()) == [0, 1, 2]
    fleet.wait_for_finish("member 2")
    assert list_run_names(fleet) == [f"{role} {n}" for n in range(3) for role in ("root", "member")]


def test_an_eager_map_continues_after_a_drop(app):
    app.conf.task_always_eager = True

    @app.task(base=LockedTask, lock_key="{key}", lock_on_busy="drop", shared=False)
    def upper(key):
        return key.upper()

    with held_elsewhere(app, "b"):
        assert upper.map("abc").delay().get() == ["A", None, "C"]
