"""All the waiters and registered calls of one key, a page at a time. See lua/key_waiters.lua."""

from collections.abc import Iterator

from ..errors import LockConfigError
from .status import Waiter, read_waiter
from .store import Store


def iter_waiters(store: Store, key: str) -> Iterator[Waiter]:
    """Yield each waiter of `key` once: its wait queue in order, and then those outside it."""
    seen_message_ids = set[str]()
    for page in store.scan_script("key_waiters", {"key": key}):
        for stored in page["waiters"]:
            if stored["id"] not in seen_message_ids:
                seen_message_ids.add(stored["id"])
                yield read_waiter(stored, page["now"])


def cancel_waiters(store: Store, key: str, task_name: object = None) -> int:
    """Cancel the current waiters of `key`, only of `task_name` if given. Return their count."""
    if task_name is not None and not (task_name and isinstance(task_name, str)):
        raise LockConfigError(f"task must be a task, a task's name or None, not {task_name!r}.")
    request = {"key": key, "task": task_name or False, "cancel_before": store.draw_ticket()}
    return sum(page["cancelled_count"] for page in store.scan_script("key_waiters", request))
