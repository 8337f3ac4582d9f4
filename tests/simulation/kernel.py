"""A virtual clock, and deterministic threads that run on it. Each thread is a greenlet."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass
from queue import Empty

from greenlet import getcurrent, greenlet

START_TIME = 1000.0
UNIX_OFFSET = 1_800_000_000 - START_TIME


@dataclass(eq=False)
class Process:
    name: str
    is_alive: bool = True
    stalled_until: float = 0


class Kernel:
    def __init__(self, random):
        self.random = random
        self.now = START_TIME
        self.trace = []  # of (time, source, record)
        self.error = None  # ends the run. It is set, not raised, where the product would catch it.
        self._timers = []
        self._numbers = itertools.count()
        self._threads = []
        self._root = getcurrent()

    def log(self, source, record):
        self.trace.append((self.now - START_TIME, source, record))

    def fail(self, error):
        self.error = self.error or error

    def draw_latency(self):
        """Return the seconds for one hop. The long tail reorders concurrent requests."""
        sample = self.random.random()
        return 0.0001 + sample / 1000 if sample < 0.95 else (sample - 0.95) * 0.8

    def call_later(self, delay, callback, process=None):
        """Schedule `callback`, which must not block. A stall of `process` delays the callback."""
        heapq.heappush(self._timers, (self.now + delay, next(self._numbers), callback, process))

    def run_for(self, duration):
        end, timers = self.now + duration, self._timers
        while timers and timers[0][0] <= end and not self.error:
            self.now, _, callback, process = heapq.heappop(timers)
            if process is None or (process.is_alive and process.stalled_until <= self.now):
                callback()
            elif process.is_alive:
                delay = process.stalled_until - self.now + self.draw_latency()
                self.call_later(delay, callback, process)
        if self.error:
            raise self.error
        self.now = end

    def start_thread(self, target, process=None):
        """Start `target` in `process`, or in that of the calling thread."""
        thread = greenlet(lambda: target(), self._root)
        thread.process = process or getcurrent().process
        self._threads.append(thread)
        self.call_later(0, thread.switch, thread.process)

    def sleep(self, duration):
        thread = getcurrent()
        self.call_later(duration, thread.switch, thread.process)
        self.suspend_thread()

    def suspend_thread(self):
        self._root.switch()

    def close(self):
        for thread in self._threads:
            while thread:  # a `finally` clause may block again
                thread.throw()


class Event:
    """Replaces `threading.Event`."""

    def __init__(self, kernel):
        self._kernel = kernel
        self._is_set = False
        self._waiters = {}  # the thread of each resume callback

    def is_set(self):
        return self._is_set

    def set(self):
        if not self._is_set:
            self._is_set = True
            for resume, thread in self._waiters.items():
                self._kernel.call_later(self._kernel.random.random() / 5000, resume, thread.process)

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        def resume():
            if self._waiters.pop(resume, None) is not None:
                thread.switch()

        if not self._is_set:
            thread = self._waiters[resume] = getcurrent()
            if timeout is not None:
                self._kernel.call_later(timeout, resume, thread.process)
            self._kernel.suspend_thread()
        return self._is_set


class Queue:
    """Replaces `queue.SimpleQueue`."""

    def __init__(self, kernel):
        self.items = deque()
        self._has_items = Event(kernel)

    def put(self, item):
        self.items.append(item)
        self._has_items.set()

    def get(self, timeout=None):
        while not self.items:
            self._has_items.clear()
            self._has_items.wait(timeout)
            if timeout is not None and not self.items:
                raise Empty
        return self.items.popleft()


class Thread:
    """Replaces `threading.Thread`."""

    def __init__(self, kernel, target, name, daemon):
        self._kernel = kernel
        self._target = target
        self._has_ended = Event(kernel)

    def start(self):
        self._kernel.start_thread(self._run)

    def join(self, timeout=None):
        self._has_ended.wait(timeout)

    def _run(self):
        self._target()
        self._has_ended.set()
