"""The store's current state for a metrics scrape, at a cost independent of other keys."""

from collections.abc import Sequence
from typing import NamedTuple

from .status import KeyStatus, read_statuses
from .store import Store


class StoreGauges(NamedTuple):
    is_full: bool  # Redis has no memory for another waiter
    statuses: list[KeyStatus]


def read_gauges(store: Store, keys: Sequence[str]) -> StoreGauges:
    """Return the status of `keys`, and of every key that is paused or has a limit override."""
    pages = list(store.scan_script("inspect", {"action": "gauges", "keys": keys}))
    statuses = {status.key: status for page in pages for status in read_statuses(page)}
    return StoreGauges(pages[-1]["is_full"], [statuses[key] for key in sorted(statuses)])
