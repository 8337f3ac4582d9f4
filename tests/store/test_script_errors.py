"""An error in a script names the Lua file and line that raised it."""

import re

import pytest

from celery_singleton_lock import LockUnavailable
from celery_singleton_lock.store import clients, messages, scripts
from celery_singleton_lock.store.store import Store


def list_named_lines(error):
    """Return the source lines that the message of `error` names."""
    assert not re.search(r"user_script:\d", str(error))
    return [
        scripts.read_lua(name).decode().splitlines()[int(line) - 1]
        for name, line in re.findall(r"lua/([\w/]+)\.lua:(\d+)", str(error))
    ]


def check_error_locations(client):
    store = Store(clients.Address("test", "{errors}", lambda: client))
    release = messages.ReleaseRequest("token", ("key",), "finished")

    client.hset("{errors}:state", "marker", '{"format":2}')
    with pytest.raises(LockUnavailable, match="newer format") as raised:
        store.release(release)
    assert "error('the locks are in a newer format" in list_named_lines(raised.value)[0]

    # Two scripts in one round trip, of which only the second fails.
    client.delete("{errors}:state")
    with pytest.raises(LockUnavailable, match="arithmetic") as raised:
        store.check_in(messages.CheckIn("process", 0, True, releases=(release,)))
    assert any("expires = now + lease" in line for line in list_named_lines(raised.value))
    return store


def test_an_error_on_redis_names_its_source_line(fleet):
    client = clients.create_server_client({"host": "127.0.0.1", "port": fleet.redis.port})
    store = check_error_locations(client)

    client.set("{errors}:state", "not a hash")
    with pytest.raises(LockUnavailable, match="WRONGTYPE") as raised:
        store.draw_ticket()
    assert "redis.call('HDEL', STATE, '')" in list_named_lines(raised.value)[0]


def test_an_error_in_memory_names_its_source_line():
    try:
        check_error_locations(clients.get_memory_client())
    finally:
        clients.clear_memory()
