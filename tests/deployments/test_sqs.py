"""SQS as the broker. SQS redelivers a message after the queue's visibility timeout."""

import json
import signal
import time
import uuid

import pytest
from botocore.client import BaseClient

from celery_singleton_lock.celery_compat.sqs import get_queue, hide_messages
from celery_singleton_lock.testing import held_elsewhere
from celery_singleton_lock.worker.brokers import sqs as sqs_broker
from harness import bodies
from harness.process import wait_until
from harness.sqs import ENVIRONMENT, REGION, SQS

from ..conftest import get_result, list_run_names

pytestmark = pytest.mark.xdist_group("sqs")

VISIBILITY_TIMEOUT = 3


@pytest.fixture(scope="module")
def sqs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        server = SQS(tmp_path_factory.mktemp("sqs"))
        try:
            server.ready()
            yield server
        finally:
            server.teardown()


def start_on_new_queue(
    fleet, sqs, suffix="", timeout=VISIBILITY_TIMEOUT, pool="prefork", **options
):
    queue = uuid.uuid4().hex + suffix
    sqs.create_queue(queue, timeout)
    fleet.settings.update(sqs.settings, task_default_queue=queue)
    fleet.start(pool, queues=queue, **options)
    return queue


def wait_until_drained(fleet, sqs, queue):
    """Wait until `queue` is empty and the key has no holder or waiter, so no duplicate can run."""

    def is_drained():
        status = fleet.locks.status("k")
        return not (sqs.count_messages(queue) or status.waiting or status.locked)

    wait_until(is_drained, timeout=60)


def name_group(self, key):
    bodies.work(self, key)
    return self.request.properties.get("MessageGroupId")


@pytest.mark.parametrize(("pool", "acks_late"), [("prefork", False), ("gevent", True)])
def test_waiting_through_many_visibility_timeouts_runs_each_task_once(fleet, sqs, pool, acks_late):
    fleet.task("job", acks_late=acks_late)
    queue = start_on_new_queue(fleet, sqs, pool=pool)
    names = [f"job{n}" for n in range(3)]
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay("k", name) for name in names]
        wait_until(lambda: fleet.locks.status("k").waiting >= len(names))
        time.sleep(4 * VISIBILITY_TIMEOUT)
        assert get_result(fleet["echo"].delay(1)) == 1

    assert [get_result(result, timeout=60) for result in results] == names
    wait_until_drained(fleet, sqs, queue)
    assert sorted(run.name for run in fleet.execution_log.list_runs()) == names


def test_a_fifo_waiter_keeps_its_group_and_runs_once(fleet, sqs):
    fleet.task("job", name_group, lock_key="{key}")
    queue = start_on_new_queue(fleet, sqs, ".fifo")
    with held_elsewhere(fleet.app, "k"):
        # SQS would silently discard a second message with this deduplication id.
        properties = {"MessageGroupId": "account", "MessageDeduplicationId": "first"}
        result = fleet["job"].apply_async(("k",), **properties)
        wait_until(lambda: fleet.locks.status("k").waiting)
        time.sleep(3 * VISIBILITY_TIMEOUT)

    assert get_result(result, timeout=60) == "account"
    wait_until_drained(fleet, sqs, queue)
    assert len(fleet.execution_log.list_runs()) == 1


def test_a_fifo_waiter_blocks_no_other_group(fleet, sqs):
    fleet.task("job", lock_retry_delay=500)
    start_on_new_queue(fleet, sqs, ".fifo", timeout=300)
    with held_elsewhere(fleet.app, "k"):
        waiter = fleet["job"].apply_async(MessageGroupId="account")
        wait_until(lambda: waiter.state == "RETRY")
        # The countdown outlasts the current long poll, in which moto overlooks a blocked group.
        other = fleet["echo"].apply_async((1,), MessageGroupId="other", countdown=2)
        assert get_result(other, timeout=15) == 1
        assert get_result(fleet["echo"].delay("no group"), timeout=15) == "no group"

    assert get_result(waiter) == "job"


def send_member_later(self, key):
    bodies.work(self, key, "root", None)
    return self.app.tasks["plain"].delay("other", "member").id


def test_a_waiter_in_the_default_fifo_group_does_not_block_a_workflow(fleet, sqs, locks):
    fleet.task("root", send_member_later, lock_key="{key}", lock_scope="workflow")
    fleet.task("job")
    queue = start_on_new_queue(fleet, sqs, ".fifo", timeout=300)
    fleet["root"].delay("k")
    fleet.wait_for_start("root")
    for index in range(3):
        fleet["job"].delay("k", f"job{index}")
        wait_until(lambda: fleet.locks.status("k").waiting == index + 1)  # noqa: B023
    fleet.open_gate("root")

    fleet.wait_for_finish("job2")
    assert list_run_names(fleet) == ["root", "member", "job0", "job1", "job2"]
    assert f"SQS FIFO ({queue})" in locks("check")


def fail_batch_entries_at_first(app):
    """Report each entry of a batch call as failed on its first attempt."""
    call_api, seen_entries = BaseClient._make_api_call, set()

    def call_or_fail(client, operation, parameters):
        entries = parameters.get("Entries", ())
        keys = {(operation, each.get("ReceiptHandle") or each["MessageBody"]) for each in entries}
        if keys <= seen_entries:
            return call_api(client, operation, parameters)
        seen_entries.update(keys)
        return {"Failed": [{"Id": each["Id"], "SenderFault": False} for each in entries]}

    BaseClient._make_api_call = call_or_fail


def test_failed_batch_entries_are_retried_and_shutdowns_use_no_receive_count(fleet, sqs):
    fleet.task("job")
    queue = start_on_new_queue(fleet, sqs, timeout=10, prepare=fail_batch_entries_at_first)
    [worker], dead_letters = fleet.workers, uuid.uuid4().hex
    sqs.create_queue(dead_letters, 30)
    arn = f"arn:aws:sqs:{REGION}:123456789012:{dead_letters}"
    # A stopping worker's last poll can receive a republished message once.
    policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 2})
    url = sqs.client.get_queue_url(QueueName=queue)["QueueUrl"]
    sqs.client.set_queue_attributes(QueueUrl=url, Attributes={"RedrivePolicy": policy})
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay() for _ in range(12)]
        wait_until(lambda: fleet.locks.status("k").waiting == len(results))
        for _ in range(2):
            wait_until(lambda: worker.logs().count("] received") >= len(results))  # noqa: B023
            worker.kill(signal.SIGTERM)
            wait_until(lambda: worker.status == "exited")  # noqa: B023
            [worker] = fleet.start("threads", queues=queue)

    assert [get_result(result) for result in results] == ["job"] * len(results)


def lower_the_in_flight_limit(app):
    sqs_broker._MAX_IN_FLIGHT, sqs_broker._COUNT_INTERVAL, sqs_broker._OVERFLOW_DELAY = 3, 0, 3


def test_waiters_past_the_in_flight_limit_are_delayed_in_the_queue(fleet, sqs):
    fleet.task("job")
    queue = start_on_new_queue(fleet, sqs, timeout=300, prepare=lower_the_in_flight_limit)
    with held_elsewhere(fleet.app, "k"):
        results = [fleet["job"].delay() for _ in range(3)]
        wait_until(lambda: all(result.state == "RETRY" for result in results))
        results += [fleet["job"].delay() for _ in range(3)]
        wait_until(lambda: sqs.count_messages(queue, kinds=["Delayed"]))

    assert [get_result(result) for result in results] == ["job"] * 6
    wait_until_drained(fleet, sqs, queue)
    assert len(fleet.execution_log.list_runs()) == 6


def test_compat_sets_a_messages_visibility_timeout(fleet, sqs):
    name = uuid.uuid4().hex
    sqs.create_queue(name, 600)
    fleet.settings.update(sqs.settings)
    with fleet.app.connection() as broker, broker.SimpleQueue(name) as queue:
        queue.put("message")
        message = queue.get(timeout=10)
        assert not hide_messages(queue.channel, *get_queue(message), {message.delivery_tag: 0})
        assert queue.get(timeout=10).payload == "message"
