"""Keeping a block's leases until the Django transactions around the block have ended.

Otherwise the next holder would read the rows as they were before the block's uncommitted writes.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from ..celery_compat import django_db
from ..errors import LockLost
from ..store import clock
from . import interrupts
from .lease import Lease
from .ownership import Ownership


class _RetainedLease:
    """Owns `lease` after its block has ended, for `transaction_count` open transactions."""

    def __init__(self, lease: Lease, on_released: Callable[[Lease], None]) -> None:
        lease.target.frames.append(None)  # no code is interrupted on behalf of this owner
        self.ownership = Ownership(lease.request.keys, [lease], None)
        self.lease = lease
        self.on_released = on_released
        self.transaction_count = 0
        self.cooldown_end = 0.0

    @property
    def is_reentrant(self) -> bool:
        """False while lock_min_hold, or the members of a workflow, would keep the keys anyway."""
        return not self.lease.request.workflow and clock.now() >= self.cooldown_end

    def __del__(self) -> None:
        """Abandon the lease if its thread has exited inside the transaction."""
        if self.ownership.active and not self.lease.manager.is_inherited:
            for lease in self.ownership.close():
                lease.abandon()


class _Transaction:
    """The leases that the open transaction of `connection` has written under."""

    def __init__(self, connection: Any, registry: dict[Any, _Transaction]) -> None:
        self.leases: set[Lease] = set()  # including those that were lost and released
        self.retained_by_key: dict[str, list[_RetainedLease]] = {}
        self._retained: list[_RetainedLease] = []
        self._connection = connection
        self._registry = registry
        registry[connection] = self
        django_db.hook_transaction(connection, self._check_commit, self._release_leases)

    def retain(self, retained: _RetainedLease) -> None:
        retained.transaction_count += 1
        self._retained.append(retained)
        for key in retained.lease.request.keys:
            self.retained_by_key.setdefault(key, []).append(retained)

    def _check_commit(self) -> None:
        for lease in filter(_is_lost, self.leases):
            alias = self._connection.alias
            raise LockLost(
                f"{lease.build_loss_error()} The transaction on database {alias!r} is rolled back."
            )

    def _release_leases(self) -> Callable[[], None]:
        """Release the retained leases. Return a function that sends their signals.

        That is deferred because receivers may run queries.
        """
        del self._registry[self._connection]
        notifications = ExitStack()
        with ExitStack() as releases:
            for retained in self._retained:
                retained.transaction_count -= 1
                if retained.transaction_count or retained.lease.manager.is_inherited:
                    continue
                for lease in retained.ownership.close():
                    releases.callback(lease.release)
                    notifications.callback(retained.on_released, lease)
        return notifications.close


_transactions: WeakKeyDictionary[threading.Thread, dict[Any, _Transaction]] = WeakKeyDictionary()


class EnclosingTransactions:
    """The transactions that are open, on any of `handler`'s connections, as a block is entered."""

    def __init__(self, handler: Any) -> None:
        self._connections: list[Any] = []

        def find_connections() -> None:
            connections = handler.all(initialized_only=True)
            self._connections += filter(django_db.is_in_transaction, connections)

        thread = django_db.run_on_database_thread(find_connections)
        self._is_on_other_thread = thread is not threading.current_thread()
        self._registry = _transactions.setdefault(thread, {})

    def _find_retained(self, keys: Iterable[str]) -> list[_RetainedLease]:
        return [
            retained
            for transaction in [*self._registry.values()]
            for key in keys
            for retained in transaction.retained_by_key.get(key, ())
            if not retained.lease.manager.is_inherited
        ]

    def get_reentrant_owners(self, keys: Iterable[str]) -> list[Ownership]:
        """Return the owners of retained leases on `keys`. Raise LockLost if one is lost."""
        found = self._find_retained(keys)
        for lease in filter(_is_lost, (retained.lease for retained in found)):
            raise lease.build_loss_error()
        return [retained.ownership for retained in found if retained.is_reentrant]

    def may_become_reentrant(self, keys: Iterable[str]) -> bool:
        """True if a cooldown, or another coroutine's block, may end with no release in Redis."""
        return bool((self._is_on_other_thread and self._connections) or self._find_retained(keys))

    def retain_leases(
        self, ownership: Ownership, cooldown_end: float, on_released: Callable[[Lease], None]
    ) -> None:
        """Take over the leases that no block but `ownership`, which is about to close, holds."""
        connections = [*filter(django_db.is_in_transaction, self._connections)]
        for lease in ownership.leases if connections else ():
            found = self._find_retained(lease.request.keys[:1])
            retained = next((each for each in found if each.lease is lease), None)
            if len(lease.owners) > 1 + bool(retained) or lease.ending == "unstarted":
                continue
            if not (retained or _is_lost(lease)):
                retained = _RetainedLease(lease, on_released)
            if retained:
                retained.cooldown_end = cooldown_end
            for connection in connections:
                registry = self._registry
                transaction = registry.get(connection) or _Transaction(connection, registry)
                if retained and lease not in transaction.leases:
                    transaction.retain(retained)
                transaction.leases.add(lease)


def find_enclosing_transactions() -> EnclosingTransactions | None:
    """Return the open transactions, or None if this process does not use Django's databases."""
    handler = django_db.get_connection_handler()
    return None if handler is None else EnclosingTransactions(handler)


def _is_lost(lease: Lease) -> bool:
    lease.detect_loss()
    return lease.is_lost


interrupts.UNINTERRUPTIBLE.add(_Transaction._release_leases.__code__)
