"""The public status types of a key, and their decoding from script replies."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any


@dataclass(frozen=True, slots=True)
class Holder:
    """A body that holds a key, or has ended and left a cooldown. Durations are seconds."""

    task_name: str | None  # None for Locks.hold()
    task_id: str | None
    worker: str
    since: datetime
    age: float
    lease_left: float  # 0 once the body has ended
    cooldown_left: float
    fencing_token: int
    revoked: bool
    silent_for: float = 0  # since its watchdog's last check-in, which is due once a second

    def __str__(self) -> str:
        label = f"{self.task_name or 'Locks.hold'}" + (f"[{self.task_id}]" if self.task_id else "")
        label = printable(f"{label} on {self.worker}")
        if self.lease_left:
            return f"held by {label} for {self.age:.1f} s"
        return f"cooling down for another {self.cooldown_left:.1f} s after {label}"


@dataclass(frozen=True, slots=True)
class Waiter:
    task_name: str | None
    task_id: str | None
    since: datetime
    # Seconds for which an ordered call keeps its position, if no worker has its message yet.
    expected_within: float | None = None
    due_in: float = 0  # seconds that remain of the countdown of a registered call


@dataclass(frozen=True, slots=True)
class UniqueClaim:
    """A message of a lock_unique task that was sent and has not started."""

    task_name: str
    task_id: str
    seconds_left: float


@dataclass(frozen=True, slots=True)
class RateUsage:
    """`used` of the `count` starts that a key allows in any `period` seconds."""

    count: int
    period: float
    used: int
    blocked_for: float = 0  # seconds until it allows another start


@dataclass(frozen=True, slots=True)
class KeyStatus:
    key: str
    holders: tuple[Holder, ...]
    waiting: int
    waiters: tuple[Waiter, ...]  # the first 20; Locks.list() has only the first, of a free key
    claims: tuple[UniqueClaim, ...]
    quiet_for: float  # seconds, at most, for which Redis grants no key at all
    members: tuple[str, ...] = ()  # the first 20 that a workflow is waiting for, each as task[id]
    member_count: int = 0
    # Seconds for which that workflow keeps the key, if no member runs and no worker has one.
    members_expected_within: float | None = None
    is_paused: bool = False
    paused_for: float | None = None  # seconds that remain, if the pause has a duration
    limit_override: int | None = None  # from Locks.set_limit
    rates: tuple[RateUsage, ...] = ()  # those with a start in their current window

    @property
    def locked(self) -> bool:
        return bool(self.holders)


@dataclass(frozen=True, slots=True)
class LockStatus:
    """All the keys of one call of a task."""

    by_key: tuple[KeyStatus, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(status.key for status in self.by_key)

    @property
    def holders(self) -> tuple[Holder, ...]:
        return tuple({h.fencing_token: h for key in self.by_key for h in key.holders}.values())

    @property
    def waiters(self) -> tuple[Waiter, ...]:
        return tuple(dict.fromkeys(waiter for key in self.by_key for waiter in key.waiters))

    @property
    def claims(self) -> tuple[UniqueClaim, ...]:
        """The queued calls into which lock_unique would merge a new call."""
        return tuple({c.task_id: c for key in self.by_key for c in key.claims}.values())

    @property
    def waiting(self) -> int:
        """The length of the longest wait queue."""
        return max((status.waiting for status in self.by_key), default=0)

    @property
    def locked(self) -> bool:
        return any(status.locked for status in self.by_key)


def printable(text: str) -> str:
    """Escape the characters of `text` that a terminal or a log would interpret."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _convert_timestamp(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def read_holder(
    stored: dict[str, Any], now: int, check_in_times: dict[str, int] | None = None
) -> Holder:
    return Holder(
        task_name=stored.get("task"),
        task_id=stored.get("id"),
        worker=stored["worker"],
        since=_convert_timestamp(stored["since"]),
        age=(now - stored["since"]) / 1000,
        lease_left=max(stored["expires"] - now, 0) / 1000,
        cooldown_left=max(stored.get("cools_until", 0) - now, 0) / 1000,
        fencing_token=int(stored["fence"]),
        revoked=stored.get("revoked", False),
        silent_for=max(now - (check_in_times or {}).get(stored.get("process", ""), now), 0) / 1000,
    )


def read_waiter(stored: dict[str, Any], now: int) -> Waiter:
    call = stored.get("call", {})
    is_expected = call.get("ordered") and "worker" not in call
    return Waiter(
        stored.get("task"),
        stored.get("task_id"),
        _convert_timestamp(int(stored["ticket"]) / 1000),  # a ticket is a time in microseconds
        (stored["expires"] - now) / 1000 if is_expected else None,
        max(call.get("due", now) - now, 0) / 1000,
    )


def _read_flow_control(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a KeyStatus that describe flow control."""
    rates = (
        RateUsage(
            rate["count"], rate["period"] / 1000, rate["used"], rate.get("blocked_for", 0) / 1000
        )
        for rate in stored.get("rates", ())
    )
    return {
        "is_paused": "is_paused" in stored,
        "paused_for": stored["paused_for"] / 1000 if "paused_for" in stored else None,
        "limit_override": stored.get("limit_override"),
        "rates": tuple(sorted(set(rates), key=lambda rate: (rate.period, rate.count))),
    }


def read_statuses(report: dict[str, Any]) -> list[KeyStatus]:
    now = report["now"]
    return [
        KeyStatus(
            key=status["key"],
            holders=tuple(
                read_holder(holder, now, status["heard"]) for holder in status["holders"]
            ),
            waiting=status["waiting"],
            waiters=tuple(read_waiter(waiter, now) for waiter in status["waiters"]),
            claims=tuple(
                UniqueClaim(claim["task"], claim["id"], (claim["expires"] - now) / 1000)
                for claim in status["claims"]
            ),
            members=tuple(status["members"]),
            member_count=status["member_count"],
            members_expected_within=(by := status.get("members_expected_by")) and (by - now) / 1000,
            quiet_for=report["quiet_for"] / 1000,
            **_read_flow_control(status["flow"] or {}),
        )
        for status in report["statuses"]
    ]
