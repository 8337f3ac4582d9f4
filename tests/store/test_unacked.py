"""Messages that a script moves inside a Redis broker are what kombu expects to fetch."""

from types import SimpleNamespace

import pytest
from kombu import Connection, Exchange, Queue

from celery_singleton_lock.celery_compat.unacked import (
    has_tag_at_front,
    move_unacked,
    restore_unacked,
)
from celery_singleton_lock.worker.brokers.redis import Redis
from celery_singleton_lock.worker.brokers.tracked import OutgoingMessage, SendResult

ROUTING_KEY = 'key"}'
QUEUE, OTHER_QUEUE = (Queue(name, Exchange("topic", "topic"), "#") for name in ("own", "other"))
HEADER = '{"text":"\\"}\\\\"}'


@pytest.fixture
def channel(fleet):
    with Connection(fleet.redis.url, transport_options={"global_keyprefix": "app:"}) as connection:
        QUEUE(connection).declare()
        yield connection.default_channel


def publish_and_fetch(channel, body, **options):
    channel.Producer().publish(body, ROUTING_KEY, exchange="topic", **options)
    return channel.basic_get("own")


def test_a_move_changes_only_the_header_and_the_redelivered_flag(channel):
    all_headers = [{}, {"empty": [], "large": 2**62 + 1}, {"lock": HEADER, "last": "\u00e9"}]
    tags = [publish_and_fetch(channel, [], headers=each).delivery_tag for each in all_headers]
    restore_unacked(channel, tags, at_front=True)
    assert all(channel.basic_get("own").delivery_info["redelivered"] for _ in tags)
    OTHER_QUEUE(channel).declare()

    moves = [(tag, "own", 0, HEADER + tag) for tag in [*tags, "unknown"]]
    assert move_unacked(channel, moves, "lock") == {"unknown"}

    for tag, headers in zip(tags, all_headers, strict=True):
        message = channel.basic_get("own")
        assert (message.payload, message.headers) == ([], {**headers, "lock": HEADER + tag})
        assert (message.delivery_tag, message.delivery_info["redelivered"]) == (tag, False)
    assert channel.basic_get("other") is None


@pytest.mark.parametrize("allows_scripts", [True, False])
def test_a_restore_keeps_order_and_priority(fleet, channel, allows_scripts):
    tags = [publish_and_fetch(channel, index, priority=6).delivery_tag for index in range(4)]
    channel.Producer().publish("queued", "own", priority=6)
    if not allows_scripts:
        fleet.redis.client.execute_command("ACL SETUSER default -@scripting")
        assert move_unacked(channel, [(tags[0], "own", 6, "")], "lock") == {tags[0]}

    queue_keys = restore_unacked(channel, tags[:2], at_front=True)
    restore_unacked(channel, tags[2:], at_front=False)

    assert has_tag_at_front(channel, queue_keys, tags[:2]) == allows_scripts
    assert not has_tag_at_front(channel, queue_keys, tags[2:])
    assert not fleet.redis.client.exists("app:unacked", "app:unacked_index")
    assert [channel.basic_get("own").payload for _ in range(5)] == [0, 1, "queued", 2, 3]


@pytest.mark.parametrize(
    ("exchange_type", "expected_result", "expected_lists"),
    [("topic", SendResult.MOVED, ["app:own"]), ("fanout", SendResult.FAILED, [])],
)
def test_a_returned_message_reaches_no_other_queue(
    fleet, channel, exchange_type, expected_result, expected_lists
):
    message = publish_and_fetch(channel, "body")
    OTHER_QUEUE(channel).declare()
    fleet.settings["task_queues"] = [Queue("own", Exchange("topic", exchange_type), "#")]
    broker = Redis(SimpleNamespace(app=fleet.app))
    source = broker.get_source(message)
    outgoing = OutgoingMessage(message.delivery_tag, source, HEADER, None, False, 0)

    assert list(broker.send_messages(channel, [outgoing])) == [expected_result]
    if expected_result is SendResult.FAILED:  # what a shutdown then does
        broker.requeue(SimpleNamespace(message=message, source=source, is_excluded=False))
    assert list(fleet.redis.client.scan_iter(_type="list")) == expected_lists
    assert not fleet.redis.client.exists("app:unacked")
