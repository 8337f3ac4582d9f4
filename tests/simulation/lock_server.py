"""The locks' Redis: a real server, whose scripts get their clock and identity from the simulation.

This is the only module that depends on the text of the scripts. It rewrites each one as `Store`
runs it, so it does not depend on their files.
"""

import hashlib
import re
from contextlib import contextmanager
from functools import cache
from itertools import batched
from queue import Empty

import redis

from celery_singleton_lock.store.clients import ATTEMPT_TIMEOUT, Address
from celery_singleton_lock.store.store import Store
from harness.servers import Redis

from .kernel import UNIX_OFFSET, Event, Queue

PREFIX = "{simulation}"
_KEYS = [f"{PREFIX}:{name}" for name in ("state", "index", "due")]

# The time and the run id follow the script's own keys. The reply is followed by its side effects.
_WRAPPER = b"""local effects = {}
local function record_effect(...) effects[#effects + 1] = {...} return 1 end
local reply = (function() %s
end)()
return {reply, effects}"""
_REPLACEMENTS = {
    rb"redis\.p?call\(.TIME.\)": b"{KEYS[4], KEYS[5]}",
    rb"redis\.p?call\(.INFO., .server.\)": b"('run_id:' .. KEYS[6])",
    rb"redis\.p?call\(.INFO., .memory.\)": b"''",
    rb"redis\.p?call\((?=.(PUBLISH|PEXPIRE).,)": b"record_effect(",
}
_UNREPLACED_COMMAND = re.compile(rb"call\(\s*.(TIME|INFO|S?PUBLISH|P?EXPIRE(AT)?)\b")


@cache
def rewrite_script(source):
    """Return the new source and its SHA-1."""
    for pattern, replacement in _REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    match = _UNREPLACED_COMMAND.search(source)
    assert not match, f"_REPLACEMENTS does not match the script's {match[1]!r} command."
    source = _WRAPPER % source
    return source, hashlib.sha1(source).hexdigest()


@contextmanager
def open_redis(directory):
    """Start a server on loopback with its files in `directory`, and yield a connection to it."""
    server = Redis(directory)
    connection = redis.Connection("127.0.0.1", server.port, protocol=2, socket_timeout=60)
    try:
        server.ready()
        yield connection
    finally:
        connection.disconnect()
        server.teardown()


class LockServer:
    def __init__(self, kernel, connection):
        self.kernel = kernel
        self.run_id = 0
        self.subscriptions = []
        self._connection = connection
        self._expiry_times = {}  # by key
        self._pushed = {}  # an event for each key that a client is blocked on
        self.flush()

    def _execute(self, *command):
        self._connection.send_command(*command, check_health=False)
        return self._connection.read_response()

    def run_script(self, script, arguments, is_new_connection):
        source, sha = rewrite_script(script.source)
        time = divmod(int((self.kernel.now + UNIX_OFFSET) * 1e6), 10**6)
        age = "new" if is_new_connection else "old"
        arguments = 6, *_KEYS, *time, f"{self.run_id:040}", age, *arguments
        try:
            reply, effects = self._execute("EVALSHA", sha, *arguments)
        except redis.exceptions.NoScriptError:
            reply, effects = self._execute("EVAL", source, *arguments)
        for command, name, value in effects:
            if command == b"PUBLISH":
                for subscription in self.subscriptions:
                    subscription.deliver(name.decode(), value)
            else:
                self._expiry_times[name.decode()] = self.kernel.now + int(value) / 1000
                self._pushed.pop(name.decode(), Event(self.kernel)).set()
        return reply

    def pop_or_block(self, key, timeout):
        """BZPOPMIN."""
        is_live = self._expiry_times.get(key, 0) > self.kernel.now
        if not (self._execute("ZPOPMIN", key) and is_live):
            self._pushed.setdefault(key, Event(self.kernel)).wait(timeout)
            self._execute("ZPOPMIN", key)

    def read_records(self):
        """Return the store's records, as text, by field."""
        reply = self._execute("HGETALL", _KEYS[0])
        return dict(batched(map(bytes.decode, reply), 2, strict=True))

    def flush(self):
        self._execute("FLUSHDB")

    def take_snapshot(self):
        return {key: self._execute("DUMP", key) for key in self._execute("KEYS", "*")}

    def restart(self, snapshot):
        self.flush()
        for key, value in snapshot.items():
            self._execute("RESTORE", key, 0, value)
        self.run_id += 1
        for subscription in self.subscriptions:
            subscription.fails_at = self.kernel.now


class Link:
    """One host's network path to `server`. It loses each packet with probability `loss_rate`."""

    def __init__(self, server):
        self.server = server
        self.kernel = server.kernel
        self.loss_rate = self.last_loss_at = 0

    def is_packet_lost(self):
        if is_lost := self.loss_rate and self.kernel.random.random() < self.loss_rate:
            self.last_loss_at = self.kernel.now
        return is_lost

    def create_store(self):
        store = Store(Address("simulation", PREFIX, connect=None))
        store._opened = _Client(self)
        return store


class _Client:
    """Implements `store.server.Server`. Like the real one, it repeats a call that times out."""

    def __init__(self, link):
        self._link = link
        self._run_id = None  # of the server that its connection leads to

    def run(self, calls, wait, on_request_sent):
        link, server, kernel = self._link, self._link.server, self._link.kernel
        for _ in range(2):
            kernel.sleep(kernel.draw_latency())
            if not link.is_packet_lost():
                if wait:
                    server.pop_or_block(*wait)
                is_new, self._run_id = self._run_id != server.run_id, server.run_id
                try:
                    replies = [server.run_script(*call, is_new) for call in calls]
                except Exception as error:
                    kernel.fail(error)
                    raise
                if not link.is_packet_lost():
                    kernel.sleep(kernel.draw_latency())
                    return replies
            self._run_id = None
            kernel.sleep(ATTEMPT_TIMEOUT)
        raise redis.TimeoutError("packet loss")

    def get_lease_start(self, ttl):
        return self._link.kernel.now

    def pubsub(self):
        return _Subscription(self._link)

    def drop_idle_connections(self):
        self._run_id = None


class _Subscription:
    """Replaces redis-py's PubSub. After a lost packet it is silent until its PING times out."""

    def __init__(self, link):
        self.fails_at = None
        self._link = link
        self._channels = ()
        self._messages = Queue(link.kernel)

    def __enter__(self):
        self._link.server.subscriptions.append(self)
        return self

    def __exit__(self, *_):
        self._link.server.subscriptions.remove(self)

    def subscribe(self, *channels):
        self._link.kernel.sleep(self._link.kernel.draw_latency())
        self._channels = channels
        self.deliver(channels[0], 1, "subscribe")

    def deliver(self, channel, data, message_type="message"):
        kernel = self._link.kernel
        if channel in self._channels and not self.fails_at:
            if self._link.is_packet_lost():
                self.fails_at = kernel.now + kernel.random.uniform(2, 5)
            else:
                self._messages.put({"type": message_type, "channel": channel, "data": data})

    def get_message(self, timeout):
        kernel = self._link.kernel
        if self.fails_at and kernel.now >= self.fails_at:
            raise redis.ConnectionError("connection closed")
        try:
            message = self._messages.get(timeout)
        except Empty:
            return None
        kernel.sleep(kernel.draw_latency())
        return message
