"""Points the product's modules at the kernel's clock, threads and random numbers, and at models."""

import logging
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime
from functools import partial
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent

from celery_singleton_lock.lease import subscriber
from celery_singleton_lock.store import clock
from celery_singleton_lock.task.runtime import host
from celery_singleton_lock.watchdog import controls, renewer, watchdog
from celery_singleton_lock.worker import (
    arrivals,
    background,
    heartbeat,
    loop,
    service,
    store_client,
)
from celery_singleton_lock.worker.brokers import keeper, returns

from .broker import BrokerConnection, Message
from .kernel import UNIX_OFFSET, Event, Queue, Thread
from .reporter import Reporter

_MODULES = arrivals, background, heartbeat, keeper, loop, renewer, service, store_client
_MODULES += controls, returns, subscriber, watchdog


class _RouteObserver:
    """No message goes missing within `lock_missing_after`, so no route is probed."""

    def __init__(self, *_):
        self.record_fetch = self.start_probes = self.close = lambda *_: None
        self.add_observations = lambda heartbeat: heartbeat


class _LogHandler(logging.Handler):
    """The product logs an unexpected exception and continues. Here that ends the run."""

    def __init__(self, kernel):
        super().__init__(logging.WARNING)
        self._kernel = kernel

    def emit(self, record):
        self._kernel.log("log", record.getMessage())
        if record.exc_info:
            self._kernel.fail(record.exc_info[1])


def _build_replacements(kernel):
    """Return a replacement for each global name, in whichever of `_MODULES` has that name."""
    random = kernel.random
    return {
        "time": SimpleNamespace(
            time=lambda: kernel.now + UNIX_OFFSET, monotonic=lambda: kernel.now, sleep=kernel.sleep
        ),
        "datetime": SimpleNamespace(
            now=lambda zone: datetime.fromtimestamp(kernel.now + UNIX_OFFSET, zone)
        ),
        "threading": SimpleNamespace(
            Thread=partial(Thread, kernel),
            Event=partial(Event, kernel),
            Lock=threading.Lock,  # which the product never blocks on
            get_ident=getcurrent,
        ),
        "queue": SimpleNamespace(SimpleQueue=partial(Queue, kernel), Empty=renewer.queue.Empty),
        "secrets": SimpleNamespace(
            token_hex=lambda size: random.randbytes(size).hex(), randbits=random.getrandbits
        ),
        "Random": lambda: Random(random.random()),
        "create_broker": lambda worker: worker.broker,
        "disown": Message.disown,
        "restore_unacked": BrokerConnection.restore_unacked,
        "has_tag_at_front": BrokerConnection.has_tag_at_front,
        "get_or_set_shared_value": lambda channel, name, default: default,
        "create_fork_gate": lambda pool: nullcontext(),
        "Reporter": Reporter,
        "RouteObserver": _RouteObserver,
    }


@contextmanager
def patch_product(kernel):
    logger = logging.getLogger("celery_singleton_lock")
    with ExitStack() as stack:
        stack.enter_context(patch.object(clock, "now", lambda: kernel.now))
        stack.enter_context(patch.multiple(host, name="simulation", is_worker=True))
        stack.enter_context(patch.multiple(logger, handlers=[_LogHandler(kernel)], propagate=False))
        for name, replacement in _build_replacements(kernel).items():
            for module in _MODULES:
                if name in vars(module):
                    stack.enter_context(patch.object(module, name, replacement))
        yield
