"""Django's database connections. Django is used only if the application has imported it."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any


def get_connection_handler() -> Any:
    """Return `django.db.connections`, or None if nothing has read its settings yet."""
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    return handler if handler is not None and "settings" in vars(handler) else None


def run_on_database_thread(function: Callable[[], None]) -> threading.Thread:
    """Run `function` on the thread that runs the caller's queries, and return that thread.

    Below `async_to_sync`, that is the thread that called it. `function` is then only queued, ahead
    of the caller's later `sync_to_async` calls: the thread may be waiting for the caller.
    """
    if asyncio._get_running_loop() and (asgiref := sys.modules.get("asgiref.sync")):
        executor = getattr(asgiref.AsyncToSync.executors, "current", None)
        with suppress(RuntimeError):  # the caller has outlived the async_to_sync call
            if executor:
                executor.submit(function)
                return executor._work_thread  # type: ignore[no-any-return]
    function()
    return threading.current_thread()


def is_in_transaction(connection: Any) -> bool:
    """True inside `atomic()`, except in a `TestCase`, whose transaction spans the whole test."""
    return (
        connection.in_atomic_block
        and not connection.closed_in_transaction
        and not any(block._from_testcase for block in connection.atomic_blocks)
    )


def hook_transaction(
    connection: Any,
    check_commit: Callable[[], None],
    on_end: Callable[[], Callable[[], None]],
) -> None:
    """Hook the transaction that is open on `connection`. Django has a hook only for commits.

    If `check_commit` raises, the transaction is rolled back. `on_end` is called after the commit,
    rollback or close, before any `on_commit` callback. The function that it returns is called
    once the connection can run queries in autocommit mode again.
    """

    def commit(original: Callable[[], None]) -> None:
        try:
            check_commit()
        except Exception:
            try:
                connection.rollback()  # Atomic does so only for a DatabaseError
            except Exception:
                connection.close()
            raise
        end(original)

    def end(original: Callable[[], None], *, restores_autocommit: bool = True) -> None:
        hooks.close()
        try:
            original()
        finally:
            callback = on_end()
            if restores_autocommit and connection.commit_on_exit:
                _call_after(connection, "set_autocommit", callback)
            else:
                callback()

    hooks = ExitStack()
    hooks.enter_context(_wrap_method(connection, "_commit", commit))
    hooks.enter_context(_wrap_method(connection, "_rollback", end))
    hooks.enter_context(_wrap_method(connection, "_close", partial(end, restores_autocommit=False)))


def _call_after(connection: Any, method_name: str, callback: Callable[[], None]) -> None:
    """Call `callback` after the next call of the method `method_name`."""

    def call_once(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        hook.close()
        try:
            original(*args, **kwargs)
        finally:
            callback()

    hook = ExitStack()
    hook.enter_context(_wrap_method(connection, method_name, call_once))


@contextmanager
def _wrap_method(connection: Any, name: str, wrapper: Callable[..., None]) -> Iterator[None]:
    attributes = vars(connection)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = partial(wrapper, getattr(connection, name))
    yield
    del attributes[name]
    attributes.update(previous)
