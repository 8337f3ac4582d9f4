"""Calls that invoke the store's scripts directly, so that a test controls every step."""

import itertools

from celery_singleton_lock.store import messages
from celery_singleton_lock.store.records import replace


class Calls:
    """Named calls. A denied call becomes a waiter, without a worker process."""

    def __init__(self, store):
        self.store = store
        self.waiting, self.running = {}, {}
        self._tokens = map(str, itertools.count())

    def build_request(self, name, limits, task="task", spec=None, **fields):
        """`limits` has each key's limit."""
        spec = messages.LockSpec(ttl=300, limit=1, worker="worker", task=task, **spec or {})
        identity = {"id": name, "message_id": name, "delivery_id": name, "process": "process"}
        keys, limits = tuple(limits), tuple(limits.values())
        return messages.AcquireRequest(spec, keys, limits, waits=True, **identity, **fields)

    def submit(self, name, limits, **fields):
        return self.acquire(self.build_request(name, limits, **fields))

    def acquire(self, request):
        request = replace(request, token=next(self._tokens))
        reply, _ = self.store.acquire(request)
        if isinstance(reply, messages.Granted):
            self.waiting.pop(request.id, None)
            self.running[request.id] = request
        else:
            self.waiting[request.id] = request = replace(request, ticket=reply.ticket)
            self.subscribe(request)
        return reply

    def subscribe(self, *requests):
        batch = messages.Batch("subscriber", subscribed=True, registers=True, requests=requests)
        return self.store.enqueue(batch).denials

    def release(self, name, ending="finished"):
        request = self.running.pop(name)
        self.store.release(messages.ReleaseRequest(request.token, request.keys, ending))

    def start_admitted(self):
        """Start the admissible waiters, attempting the newest first, and return their names."""
        requests = list(self.waiting.values())[::-1]
        replies = zip(requests, self.subscribe(*requests), strict=True)
        free = [request for request, reply in replies if reply.reason is messages.Reason.FREE]
        return [each.id for each in free[::-1] if isinstance(self.acquire(each), messages.Granted)]

    def drain(self):
        """End the running calls one at a time, and return the names of those that then start."""
        names = self.start_admitted()
        while self.running:
            self.release(next(iter(self.running)))
            names += self.start_admitted()
        return names
