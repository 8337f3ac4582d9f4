"""kombu's Redis transport still behaves as the package assumes."""

import pytest
from kombu import Connection

from celery_singleton_lock.celery_compat.channels import (
    adopt,
    disown,
    finish_fetch,
    get_or_set_shared_value,
    record_unacked,
    touch_unacked,
)
from celery_singleton_lock.celery_compat.settings import get_backend_params, get_broker_params
from celery_singleton_lock.celery_compat.unacked import restore_unacked


def test_broker_params_are_what_a_real_channel_uses(fleet):
    with Connection(fleet.redis.url, transport_options={"socket_timeout": 7}) as broker:
        used = broker.default_channel.pool.connection_kwargs
        params = get_broker_params(broker)
    assert [params[name] for name in ("host", "port", "db", "socket_timeout")] == [
        used[name] for name in ("host", "port", "db", "socket_timeout")
    ]


def test_finish_fetch_leaves_no_pop_to_swallow_a_message(fleet):
    with Connection(fleet.redis.url) as broker, broker.SimpleQueue("q") as queue:
        with pytest.raises(queue.Empty):
            queue.get(timeout=0.05)
        queue.consumer.cancel()
        finish_fetch(queue.channel)
        queue.put("message")
        assert fleet.redis.client.llen("q") == 1


def test_a_disowned_message_is_not_restored(fleet):
    with Connection(fleet.redis.url) as broker, broker.SimpleQueue("q") as queue:
        queue.put("kept"), queue.put("disowned")
        queue.get_nowait()
        disown(queue.get_nowait())
    assert (fleet.redis.client.llen("q"), fleet.redis.client.hlen("unacked")) == (1, 1)


def test_an_unacknowledged_message_is_recorded_touched_and_restored(fleet):
    redis = fleet.redis.client
    with Connection(fleet.redis.url) as broker, broker.SimpleQueue("q") as queue:
        queue.put("message")
        message = queue.get_nowait()
        redis.delete("unacked", "unacked_index")
        record_unacked(message)
        touch_unacked(queue.channel, [message.delivery_tag, "gone"], 5e9)
        assert redis.zrange("unacked_index", 0, -1, withscores=True) == [
            (message.delivery_tag, 5e9)
        ]
        restore_unacked(queue.channel, [message.delivery_tag], at_front=True)
        assert queue.get_nowait().payload == "message"


def test_an_adopted_message_is_restored(fleet):
    with Connection(fleet.redis.url) as broker, broker.SimpleQueue("q") as queue:
        queue.put("message")
        message = queue.get_nowait()
        disown(message)
        adopt(message, queue.channel)
    assert fleet.redis.client.llen("q") == 1


def test_backend_params_are_what_a_real_backend_uses(fleet, app):
    used = fleet.app.backend.client.connection_pool.connection_kwargs
    params = get_backend_params(fleet.app.backend)
    assert all(params[name] == used[name] for name in ("host", "port", "db"))
    assert get_backend_params(app.backend) is None


def test_a_shared_value_is_the_first_one_given_under_the_brokers_prefix(fleet):
    def value(prefix, default):
        with Connection(fleet.redis.url, transport_options={"global_keyprefix": prefix}) as broker:
            return get_or_set_shared_value(broker.default_channel, "name", default)

    assert [value("a", "1"), value("a", "2"), value("b", "3")] == ["1", "1", "3"]
