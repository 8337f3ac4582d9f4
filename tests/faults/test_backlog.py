"""A delayed message is not missing: only a purge or a loss releases its reservations."""

import uuid

import pytest

from celery_singleton_lock import LockLost
from harness import bodies
from harness.execution_log import now
from harness.process import wait_until

from ..conftest import STATE, get_result, is_granted, list_run_names, on_rabbitmq

MISSING_AFTER = 1
INDEX = STATE.replace(":state", ":index")


def send_members(self, queue, *names):
    plain = self.app.tasks["plain"]
    return [plain.apply_async((name, name), queue=queue).id for name in names]


@pytest.fixture(autouse=True)
def _define_tasks(fleet):
    fleet.settings["lock_missing_after"] = MISSING_AFTER
    fleet.task("ordered", lock_ordered=True)
    fleet.task("unique", lock_unique=True)
    fleet.task("root", send_members, lock_key="import", lock_scope="workflow")


def start_workflow(fleet, queue, *names):
    ids = get_result(fleet["root"].delay(queue, *names))
    wait_until(lambda: fleet.locks.status("import").member_count == len(ids))
    return list(map(fleet.app.AsyncResult, ids))


def outlast_missing_after():
    deadline = now() + 5 * MISSING_AFTER
    wait_until(lambda: now() > deadline)


@pytest.mark.parametrize(
    "broker", ["redis with a key prefix", pytest.param("rabbitmq", marks=on_rabbitmq)]
)
def test_calls_and_members_outlast_a_backlog_and_a_purge_frees_their_keys(
    fleet, locks, request, broker
):
    if broker == "rabbitmq":
        fleet.settings["broker_url"] = request.getfixturevalue("rabbitmq").url
        fleet.settings["broker_transport_options"] = {"confirm_publish": True}
    else:
        fleet.settings["broker_transport_options"] = {"global_keyprefix": "app:"}
    main, backlog, purged = (uuid.uuid4().hex for _ in range(3))
    fleet.settings["task_default_queue"] = main
    fleet.start(queues=main)
    ordered = [fleet["ordered"].apply_async(("k", str(n)), queue=backlog) for n in range(5)]
    ordered.append(fleet["ordered"].delay("k", "5"))
    unique = fleet["unique"].apply_async(("u", "unique"), queue=backlog)
    [member] = start_workflow(fleet, backlog, "member")
    fleet["ordered"].apply_async(("other", "purged"), queue=purged)
    with fleet.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge(purged) == 1
    assert get_result(fleet["ordered"].delay("other", "behind")) == "behind"

    outlast_missing_after()
    assert "Keeping 7 whose queues still have messages." in locks("clear", "--yes")
    assert fleet["unique"].delay("u", "unique").id == unique.id
    assert unique.state == "PENDING"
    assert not is_granted(fleet.app, "import")

    fleet.start(queues=backlog)
    assert list(map(get_result, [*ordered, unique, member])) == [*"012345", "unique", "member"]
    assert [name for name in list_run_names(fleet) if name.isdigit()] == [*"012345"]
    assert list_run_names(fleet).count("unique") == 1
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_calls_outlast_a_stop_of_all_workers(fleet):
    wait_until(fleet.is_granting)
    results = [fleet["ordered"].delay("k", str(n)) for n in range(5)]
    outlast_missing_after()
    fleet.start()
    assert list(map(get_result, results)) == list_run_names(fleet) == [*"01234"]


@on_rabbitmq
def test_a_call_in_the_socket_of_a_blocked_solo_worker_is_not_missing(fleet, rabbitmq):
    fleet.settings["broker_url"] = rabbitmq.url
    busy, idle = uuid.uuid4().hex, uuid.uuid4().hex
    fleet.launch("solo", queues=busy)
    fleet.start(queues=idle)
    fleet["plain"].apply_async(("other", "long", None), queue=busy)
    fleet.wait_for_start("long")
    first = fleet["ordered"].apply_async(("k", "first"), queue=busy)
    second = fleet["ordered"].apply_async(("k", "second"), queue=idle)
    outlast_missing_after()
    fleet.open_gate("long")
    assert (
        [get_result(first), get_result(second)] == list_run_names(fleet)[1:] == ["first", "second"]
    )


def keep_queue_filled(self):
    self.apply_async()
    bodies.work(self, "filler", "filler", 0.05)


def test_a_purge_frees_a_claim_also_in_a_queue_that_is_never_empty(fleet):
    fleet.settings["worker_prefetch_multiplier"] = 1
    fleet.task("filler", keep_queue_filled, base=None)
    wait_until(fleet.is_granting)
    purged = fleet["unique"].delay("k", "purged")
    fleet.purge("celery")
    for _ in range(10):
        fleet["filler"].delay()
    assert fleet["unique"].delay("k", "merged").id == purged.id
    fleet.start(slots=1)
    assert isinstance(get_result(purged), LockLost)
    assert get_result(fleet["unique"].delay("k", "again")) == "again"


def send_to_another_service(self):
    self.app.send_task("task of another service", queue="other service")


def test_a_member_that_another_service_consumes_does_not_hold_the_key_for_ever(fleet):
    fleet.task("root", send_to_another_service, lock_key="import", lock_scope="workflow")
    fleet.start()
    get_result(fleet["root"].delay())
    fleet.purge("other service")
    wait_until(lambda: is_granted(fleet.app, "import"))


def test_missing_calls_that_arrive_late_run_unless_a_later_one_has_started(fleet):
    fleet.start("solo")
    calls = {
        name: fleet["ordered"].apply_async(("k", name), queue=name)
        for name in ("first", "second", "third")
    }
    deliver = {name: fleet.purge(name) for name in calls}
    wait_until(lambda: not fleet.locks.status("k").waiting)
    for name in ("second", "first", "third"):
        deliver[name]()
        get_result(calls[name])
    assert isinstance(calls["first"].result, LockLost)
    assert list_run_names(fleet) == ["second", "third"]


@pytest.mark.parametrize("has_contender", [False, True])
@pytest.mark.parametrize("restart", ["empty", "from a snapshot"])
def test_a_workflow_continues_after_a_restart_unless_a_contender_took_its_key(
    fleet, restart, has_contender
):
    server = fleet.start_lock_redis()
    [worker] = fleet.start()
    members = start_workflow(fleet, "secondary", "first", "second")
    worker.kill("SIGTERM")
    wait_until(lambda: worker.status == "exited")
    if restart != "empty":
        server.client.save()
    server.restart()
    wait_until(fleet.is_granting)
    if has_contender:
        wait_until(lambda: is_granted(fleet.app, "import"))

    fleet.start("solo", queues="secondary")
    if has_contender:
        assert [type(get_result(member)) for member in members] == [LockLost] * 2
        assert list_run_names(fleet) == []
    else:
        assert list(map(get_result, members)) == ["first", "second"]
        wait_until(lambda: is_granted(fleet.app, "import"))


def test_a_workflow_keeps_its_key_if_only_the_index_is_evicted(fleet):
    fleet.settings["lock_missing_after"] = 600
    fleet.start()
    first, second = start_workflow(fleet, "secondary", "first", "second")
    fleet.redis.client.delete(INDEX)
    fleet.redis.client.rpoplpush("secondary", "celery")
    assert get_result(first) == "first"
    assert get_result(fleet["ordered"].delay()) == "job"  # by now the worker has reported its end
    assert not is_granted(fleet.app, "import")
    fleet.redis.client.rename("secondary", "celery")
    assert get_result(second) == "second"
