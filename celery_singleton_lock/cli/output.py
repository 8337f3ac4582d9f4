"""The output of the commands. Text from Redis is escaped by `printable`."""

import dataclasses
import difflib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from ..store.history import TaskHistory
from ..store.messages import Missing
from ..store.status import Holder, KeyStatus, RateUsage, printable

_COUNTS = "runs", "waits", "skipped", "lost"
_RATE_UNITS: dict[float, str] = {1: "s", 60: "m", 3600: "h", 86400: "d"}
_KIND_LABELS = {"place": "position"}  # by the name in lua/missing.lua
_SILENT_AFTER = 3.0  # seconds; three missed renewals
WHILE_QUEUED = ", or longer while its queue has a backlog."
DATE_FORMAT = "%Y-%m-%d %H:%M:%S %Z"


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=_encode_object))


def _encode_object(value: Any) -> object:
    return value.isoformat() if isinstance(value, datetime) else get_fields(value)


def get_fields(value: Any) -> dict[str, object]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def print_lines(texts: Iterable[str]) -> None:
    click.echo("\n".join(map(printable, texts)))


def _print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [heading, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{seconds:.1f}s"


def is_silent(holder: Holder) -> bool:
    return bool(holder.lease_left) and holder.silent_for > _SILENT_AFTER


def _format_lease(holder: Holder) -> str:
    if not holder.lease_left:
        return f"cooldown {format_duration(holder.cooldown_left)}"
    return (
        format_duration(holder.lease_left)
        + " (revoked)" * holder.revoked
        + " (silent)" * is_silent(holder)
    )


def _iter_rows(status: KeyStatus) -> Iterator[tuple[str, ...]]:
    for h in status.holders:
        identity = h.task_name or "-", h.task_id or "-", h.worker
        lease = _format_lease(h) + " (idle)" * (status.members_expected_within is not None)
        yield status.key, *identity, format_duration(h.age), lease, str(status.waiting)
    for c in status.claims:
        claim = f"claim {format_duration(c.seconds_left)}"
        yield status.key, c.task_name or "-", c.task_id, "-", "-", claim, str(status.waiting)
    for w in status.waiters:
        timeout = w.expected_within
        lease = "-" if timeout is None else f"position {format_duration(timeout)}"
        yield status.key, w.task_name or "-", w.task_id or "-", "-", "-", lease, str(status.waiting)
    if not (status.holders or status.claims or status.waiters):
        yield status.key, "-", "-", "-", "-", "-", str(status.waiting)


def format_rate(rate: RateUsage) -> str:
    """Return `rate` as lock_rate accepts it."""
    return f"{rate.count}/{_RATE_UNITS.get(rate.period, f'{rate.period:.10g}s')}"


def list_flow_controls(status: KeyStatus) -> list[str]:
    controls = []
    if status.is_paused:
        duration = status.paused_for
        controls.append(f"paused for {format_duration(duration)}" if duration else "paused")
    if status.limit_override is not None:
        controls.append(f"limit set to {status.limit_override}")
    for rate in status.rates:
        delay = f" (next in {format_duration(rate.blocked_for)})" if rate.blocked_for else ""
        controls.append(f"{rate.used} of {format_rate(rate)}{delay}")
    return controls


def print_keys(statuses: Sequence[KeyStatus]) -> None:
    controls = {status.key: ", ".join(list_flow_controls(status)) for status in statuses}
    heading = "KEY", "TASK", "ID", "WORKER", "AGE", "LEASE", "WAITING"
    _print_table(
        (*heading, "FLOW CONTROL" * any(controls.values())),
        ((*row, controls[status.key]) for status in statuses for row in _iter_rows(status)),
    )


def print_missing(found: Iterable[Missing]) -> None:
    rows = (
        (", ".join(item.keys), item.task, item.task_id, _KIND_LABELS.get(item.kind, item.kind))
        for item in found
    )
    _print_table(("KEY", "TASK", "ID", "KIND"), rows)


def describe_key(status: KeyStatus, waiter_lines: Iterable[str]) -> Iterator[str]:
    yield f"Key {status.key!r}" + (":" if status.holders else " is not held.")
    for holder in status.holders:
        lease = f", lease left {_format_lease(holder)}" if holder.lease_left else ""
        yield f"  {holder} (started {holder.since:{DATE_FORMAT}}{lease})"
        if is_silent(holder):
            yield (
                f"  Its lease has not been renewed for {format_duration(holder.silent_for)}. If "
                f"its process is dead, the key is free in {format_duration(holder.lease_left)}, "
                "with or without a revoke."
            )
    if controls := list_flow_controls(status):
        yield f"Flow control: {', '.join(controls)}."
    if status.member_count:
        yield f"Its workflow has {status.member_count} outstanding:"
        yield from (f"  {member}" for member in status.members)
    if status.members_expected_within is not None:
        yield (
            "No worker has any of its members. It keeps the key for "
            f"{format_duration(status.members_expected_within)}{WHILE_QUEUED}"
        )
    if status.waiting:
        yield f"{status.waiting} waiting:"
    yield from (f"  {line}" for line in waiter_lines)
    for claim in status.claims:
        yield (
            f"Unique claim: {claim.task_name}[{claim.task_id}] is queued, and new calls are merged "
            f"into it. Unless it starts, that lasts "
            f"{format_duration(claim.seconds_left)}{WHILE_QUEUED}"
        )
    if status.quiet_for:
        yield (
            "Quiet period: Redis is new or has lost data, and grants no key for up to "
            f"{format_duration(status.quiet_for)}."
        )


def _convert_timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def build_task_report(history: TaskHistory) -> dict[str, object]:
    last = history.last.items()
    return {
        "task": history.task,
        "last": {
            name: {**moment._asdict(), "at": _convert_timestamp(moment.at)} for name, moment in last
        },
        "counts": {name: history.counts[name] for name in _COUNTS},
        "waiting": history.load.waiters,
    }


def describe_task(history: TaskHistory) -> Iterator[str]:
    yield f"Task {history.task!r}:"
    for name in ("start", "end", "success"):
        description = "none recorded"
        if moment := history.last.get(name):
            ago = format_duration(max(time.time() - moment.at, 0))
            description = (
                f"{_convert_timestamp(moment.at):{DATE_FORMAT}}, {ago} ago, {moment.task_id}"
            )
            description += f", {moment.outcome}" * (name == "end")
        yield f"  Last {name}: {description}"
    yield "  " + ", ".join(f"{name}: {history.counts[name]}" for name in _COUNTS)
    yield f"  Waiting now: {history.load.waiters}"


def suggest_names(name: str, label: str, known: list[str]) -> None:
    similar = [other for other in known if name.casefold() in other.casefold()][:3]
    if similar := similar or difflib.get_close_matches(name, known[:10_000], cutoff=0.8):
        print_lines([f"Similar {label}: {', '.join(map(repr, similar))}."])
