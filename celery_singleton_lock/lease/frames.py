"""The frame that owns a `with` block. Code is in the block while that frame is on its stack."""

import asyncio
import contextlib
import dis
import gc
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTER_METHODS = ("__enter__", "__aenter__")
_EXIT_STACK_METHODS = ("enter_context", "enter_async_context")
# The instructions that await what `async with` has called.
_AWAIT_OPNAMES = ("GET_AWAITABLE", "SEND", "YIELD_VALUE", "RESUME")
_OPERAND_OPNAMES = ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "PUSH_NULL", "EXTENDED_ARG")


def iter_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def get_current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no loop runs, or another library's
        return None


def get_frame_task(frame: FrameType | None) -> asyncio.Task[Any] | None:
    """Return the current asyncio task if the running `frame` can be suspended, or else None."""
    return get_current_task() if frame and frame.f_code.co_flags & _ASYNC_FLAGS else None


def iter_awaited_frames(coroutine: Any) -> Iterator[FrameType]:
    """Yield the frames of the suspended `coroutine`, outermost first."""
    while coroutine is not None:
        if type(coroutine).__name__ in ("async_generator_asend", "async_generator_athrow"):
            coroutine = next(filter(inspect.isasyncgen, gc.get_referents(coroutine)), None)
        kind = next((k for k in ("cr", "ag", "gi") if hasattr(coroutine, f"{k}_frame")), None)
        if kind is None:
            return
        yield getattr(coroutine, f"{kind}_frame")
        coroutine = getattr(coroutine, "gi_yieldfrom" if kind == "gi" else f"{kind}_await")


def iter_awaited_futures(task: asyncio.Task[Any]) -> Iterator[asyncio.Future[Any]]:
    """Yield the futures that `task` awaits, recursively through gather, wait_for and TaskGroup."""
    found = [getattr(task, "_fut_waiter", None)]
    for frame in iter_awaited_frames(task.get_coro()):
        if frame and frame.f_globals.get("__name__") in ("asyncio.tasks", "asyncio.taskgroups"):
            names = frame.f_locals
            found += names.get("fut"), *getattr(names.get("self"), "_tasks", ())
    for future in found:  # the list grows during iteration
        found += getattr(future, "_children", ())
    futures = dict.fromkeys(filter(asyncio.isfuture, found))
    yield from futures
    for future in futures:
        if isinstance(future, asyncio.Task):
            yield from iter_awaited_futures(future)


def is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals is vars(contextlib)


def find_owner_frame(caller: FrameType) -> FrameType | None:
    """Return the frame of the `with` statement for which `caller` calls `__enter__`.

    Wrapping context managers are skipped. Return None if there is no such statement, as when a web
    framework enters a dependency on a pool thread.
    """
    for frame in iter_stack(caller):
        name, parent = frame.f_code.co_name, frame.f_back
        if name in _EXIT_STACK_METHODS and is_contextlib(frame):
            # The block lasts as long as the ExitStack, which may have been passed down.
            exit_stack = frame.f_locals["self"]
            referrers = [
                f for f in iter_stack(parent) if any(v is exit_stack for v in f.f_locals.values())
            ]
            owner = referrers[-1] if referrers else parent
            return find_owner_frame(owner) if owner and _is_wrapper(owner) else owner
        if not _is_wrapper(frame):
            return frame if _is_with_entry(frame.f_code, frame.f_lasti) else None
    return None


def _is_wrapper(frame: FrameType) -> bool:
    """Return True if `frame` runs an `__enter__`, or the generator of a `@contextmanager`."""
    parent = frame.f_back
    is_generator = (
        parent is not None and parent.f_code.co_name in _ENTER_METHODS and is_contextlib(parent)
    )
    return is_generator or frame.f_code.co_name in _ENTER_METHODS


@lru_cache(maxsize=1024)
def _is_with_entry(code: CodeType, offset: int) -> bool:
    """Return True if `code` has a `with` statement's call of `__enter__` at `offset`."""
    names = [
        instruction.opname
        for instruction in dis.get_instructions(code)
        if instruction.offset <= offset
    ]
    while names and names[-1] in _AWAIT_OPNAMES + _OPERAND_OPNAMES:
        names.pop()
    return names[-2:] == ["LOAD_SPECIAL", "CALL"]
