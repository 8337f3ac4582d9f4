"""The processes, threads and greenlets that a stopped body was waiting for.

They must end before the body's keys are released. In a process that other work shares, only the
body's local variables identify them.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

import psutil

from ..watchdog.subprocesses import Origin

# By name, because gevent replaces some, and others may not be installed.
_PROCESS_CLASSES = (
    *("subprocess.Popen", "asyncio.subprocess.Process", "psutil.Popen"),
    *("multiprocessing.process.BaseProcess", "billiard.process.BaseProcess"),
)
_WAITABLE_CLASSES = "threading.Thread", "concurrent.futures.Future"
_POOL_CLASS = "multiprocessing.pool.Pool"
_POOL_RESULT_CLASSES = "multiprocessing.pool.ApplyResult", "multiprocessing.pool.IMapIterator"
_GREENLET_CLASS, _GROUP_CLASS = "gevent.greenlet.Greenlet", "gevent.pool.Group"
_WAITING_MODULES = "threading", "concurrent.futures._base", "concurrent.futures.thread"
_WAIT_FUNCTIONS = (
    "join",
    "result",
    "exception",
    "wait",
    "as_completed",
    "result_iterator",
    "shutdown",
)
_SAMPLE_SIZE = 100  # items checked per collection, so that a large one cannot delay the interrupt


class SpawnedWork:
    def __init__(self, origin: Origin, greenlet: object) -> None:
        self._origin = origin
        self._greenlet = greenlet
        self._groups: list[Iterable[Any]] = []
        self._processes: set[psutil.Process] = set()
        self._greenlets: set[Any] = set()
        self._threads: set[threading.Thread | Future[Any]] = set()
        self._pools: set[Any] = set()
        self._pool_results: list[Any] = []

    def collect_work(
        self, frames: Iterable[FrameType], futures: Iterable[asyncio.Future[Any]]
    ) -> None:
        """Collect the work that the locals of `frames`, and the awaited `futures`, refer to.

        Call it before the interrupt, at which `subprocess.run` kills a shell and orphans its
        children.
        """
        groups: dict[int, list[Any]] = {}
        processes, waitables = (
            _resolve_classes(*_PROCESS_CLASSES),
            _resolve_classes(*_WAITABLE_CLASSES),
        )
        greenlets, gevent_group = _resolve_classes(_GREENLET_CLASS), _resolve_classes(_GROUP_CLASS)
        pools = _resolve_classes(_POOL_CLASS, *_POOL_RESULT_CLASSES)
        classes = processes + waitables + greenlets + pools
        awaited, has_executor = set(_iter_executor_jobs(futures)), False
        for frame in frames:
            module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), ThreadPoolExecutor):
                    has_executor = True
                    value = value._threads if function == "shutdown" else None
                if id(value) not in groups:
                    groups[id(value)] = _list_contents(value, classes, gevent_group)
                    self._groups += _filter_instances([value], gevent_group)
                if module in _WAITING_MODULES and function in _WAIT_FUNCTIONS:
                    awaited.update(_filter_instances(groups[id(value)], waitables))
        self._threads |= awaited
        jobs: list[Future[Any]] = []
        for group in filter(None, groups.values()):
            threads = _filter_instances(group, waitables)
            if len(threads) > 1 and not awaited.isdisjoint(threads):
                self._threads.update(threads)  # a loop waits for them one at a time
                jobs += _filter_instances(threads, (Future,))
            self._add_greenlets(_filter_instances(group, greenlets))
            for handle in _filter_instances(group, processes):
                self._add_process(handle)
            for handle in _filter_instances(group, pools):
                self._add_pool(handle)
        # Cancel now, or the executor's exit would run its whole queue. Other futures may be shared.
        for job in jobs if has_executor else ():
            job.cancel()

    def discard_threads(self) -> None:
        self._threads.clear()
        self._pool_results.clear()

    def _add_pool(self, handle: Any) -> None:
        """Add a `multiprocessing` pool, or a pending result of one.

        A pool that is newer than the lease is terminated, or it would replace its killed workers
        and run its queue. An older one is shared with other work, so the result is waited for.
        """
        is_result = issubclass(type(handle), _resolve_classes(*_POOL_RESULT_CLASSES))
        pool = handle._pool if is_result else handle
        with suppress(psutil.Error, AttributeError):  # the result is ready, or workers are threads
            if any(self._origin.precedes(psutil.Process(worker.pid)) for worker in pool._pool):
                self._pools.add(pool)
                return
        if is_result:
            self._pool_results.append(handle)

    def _add_process(self, handle: Any) -> None:
        """Add the process of `handle` and its descendants, unless it predates the lease.

        An older process is shared with other work.
        """
        with suppress(psutil.Error, AttributeError, ValueError):  # it has exited, or not started
            if handle.pid not in (None, os.getpid(), os.getppid()):
                process = psutil.Process(handle.pid)
                if self._origin.precedes(process):
                    self._processes.update([process, *process.children(recursive=True)])

    def _add_greenlets(self, greenlets: Iterable[Any]) -> None:
        """Add those of `greenlets` that descend from the body, and their intermediate spawners.

        The feeder of an `imap` is such a spawner.
        """
        for greenlet in greenlets:
            ancestry = []
            while greenlet is not None and greenlet is not self._greenlet:
                ancestry.append(greenlet)
                spawner = getattr(greenlet, "spawning_greenlet", None)
                greenlet = spawner and spawner()
            if greenlet is not None:
                self._greenlets.update(ancestry)

    def kill_processes(self) -> set[psutil.Process]:
        """Kill the collected processes and their descendants. Return those that were running."""
        pending, killed = list(self._processes), set()
        for process in pending:  # the list grows during iteration
            with suppress(psutil.Error):  # it has ended, or is another user's
                if process.status() != psutil.STATUS_ZOMBIE and process not in killed:
                    process.suspend()  # or it could start a child that the kill would orphan
                    pending += process.children()
                    process.kill()
                    killed.add(process)
        self._processes = killed
        return killed

    def stop(self) -> bool:
        """Stop the collected work. Return True if any is still running: then call it again.

        A thread cannot be stopped, only waited for.
        """
        for group in self._groups:  # it may have grown while the body unwound
            self._add_greenlets(group)
        greenlets, self._greenlets = [each for each in self._greenlets if not each.dead], set()
        if greenlets:
            sys.modules["gevent"].killall(greenlets)
        while self._pools:
            self._pools.pop().terminate()
        self._pool_results = list(filter(_is_pending, self._pool_results))
        other_threads = (
            set(threading.enumerate()) - {threading.current_thread()} if self._threads else ()
        )
        self._threads = {
            each
            for each in self._threads
            if (not each.done() if isinstance(each, Future) else each in other_threads)
        }
        return bool(self.kill_processes() or self._threads or self._pool_results or greenlets)


def _is_pending(result: Any) -> bool:
    """Return True until the job of `result` has finished, or its pool has been terminated."""
    pool = result._pool
    return pool is not None and pool._result_handler.is_alive()


def _resolve_classes(*class_names: str) -> tuple[Any, ...]:
    names = (name.rpartition(".") for name in class_names)
    return tuple(getattr(sys.modules.get(module), name, ()) for module, _, name in names)


def _filter_instances(items: Iterable[Any], classes: tuple[Any, ...]) -> list[Any]:
    # Not isinstance(): a lazy proxy would run its code for that.
    return [item for item in items if issubclass(type(item), classes)]


def _list_contents(
    value: Any, classes: tuple[Any, ...], gevent_group: tuple[Any, ...]
) -> list[Any]:
    parts: list[Iterable[Any]]
    if type(value) is dict:
        parts = [value.keys(), value.values()]
    elif type(value) in (list, tuple, set) or issubclass(type(value), gevent_group):
        parts = [value]
    else:
        return [value] if issubclass(type(value), classes) else []
    return [
        item
        for part in parts
        if _filter_instances([*islice(part, _SAMPLE_SIZE)], classes)
        for item in [*part]
    ]


def _iter_executor_jobs(futures: Iterable[asyncio.Future[Any]]) -> Iterator[Any]:
    """Yield the executor jobs that `futures` wrap, as with `asyncio.to_thread`.

    Only the closure of a future's callback refers to its job.
    """
    for future in futures:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            for cell in getattr(callback, "__closure__", None) or ():
                with suppress(ValueError):  # the cell is empty
                    yield from _filter_instances(
                        [cell.cell_contents], _resolve_classes(*_WAITABLE_CLASSES)
                    )
