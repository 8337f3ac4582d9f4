"""Propagating a context variable to threads, greenlets, and executors' jobs and callbacks.

Python starts those in an empty context, and only gevent has a hook for that. So three methods are
wrapped, as tracers wrap them.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial, wraps
from types import MethodType
from typing import Any


def propagate_to_threads(variable: ContextVar[Any]) -> None:
    """Make new threads inherit `variable` while it is not None. Call this only once."""
    start: Callable[..., None] = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit
    add_done_callback: Callable[..., None] = Future.add_done_callback

    def call_with(value: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with variable.set(value):
            return function(*args, **kwargs)

    def bind(function: Callable[..., Any]) -> Callable[..., Any]:
        value = variable.get()
        return partial(call_with, value, function) if value else function

    @wraps(start)
    def start_with_value(thread: threading.Thread) -> None:
        if value := variable.get():
            run = thread.run  # must stay a method: Sentry's wrapper reads its `__func__`
            thread.run = MethodType(lambda _: call_with(value, run), thread)  # type: ignore[method-assign]
        start(thread)

    @wraps(submit)
    def submit_with_value(
        executor: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # A thread that this starts will run other code's jobs too.
        return call_with(None, submit, executor, bind(job), *args, **kwargs)

    @wraps(add_done_callback)
    def add_callback_with_value(future: Future[Any], fn: Callable[..., Any]) -> None:
        add_done_callback(future, bind(fn))

    def set_in_greenlet(greenlet: Any) -> None:
        if (value := variable.get()) and greenlet.gr_context is None:
            greenlet.gr_context = Context()
            greenlet.gr_context.run(variable.set, value)

    if gevent := sys.modules.get("gevent"):
        gevent.Greenlet.add_spawn_callback(set_in_greenlet)
    threading.Thread.start = start_with_value  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_with_value  # type: ignore[method-assign,assignment]
    Future.add_done_callback = add_callback_with_value  # type: ignore[method-assign,assignment]
