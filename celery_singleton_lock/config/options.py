"""Parsing and validation of a task's lock options."""

import inspect
import math
from dataclasses import dataclass, fields
from typing import Any, Final, Literal

from celery import Task

from ..errors import LockConfigError
from .keys import KeyRule
from .rates import Limit, Rates, read_rates
from .readers import (
    Reader,
    build_choice_reader,
    build_count_reader,
    build_duration_reader,
    read_limit,
)

UNSET: Final = object()
_YEAR = 365 * 24 * 3600

_BOOLEANS = {"1": True, "0": False, "yes": True, "no": False}
READERS: dict[str, Reader] = {
    "on_busy": build_choice_reader("retry", "drop", "supersede", "preempt"),
    "on_lost": build_choice_reader("fail", "retry", "continue"),
    "ttl": build_duration_reader(1, 300),
    "wait": build_duration_reader(0, _YEAR),
    "retry_delay": build_duration_reader(0.001, _YEAR),
    "retry_delay_max": build_duration_reader(0.001, _YEAR),
    "max_retries": build_count_reader(0, 10**9),
    "limit": read_limit,
    "rate": read_rates,
    "max_debounce": build_duration_reader(0.001, _YEAR),
    "max_waiting": build_count_reader(1, 10**9),
    "min_hold": build_duration_reader(0, _YEAR),
    "max_hold": build_duration_reader(0.001, _YEAR),
    "unique": build_choice_reader(True, False, "queued", **_BOOLEANS),
    "on_duplicate": build_choice_reader("share", "raise"),
    "scope": build_choice_reader("task", "workflow"),
    "ordered": build_choice_reader(True, False, **_BOOLEANS),
    "missing_after": build_duration_reader(1, _YEAR),
}
APP_DEFAULTS = ("ttl", "retry_delay", "retry_delay_max", "missing_after")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the option `lock_<field>`. Durations are seconds."""

    key: KeyRule
    on_busy: Literal["retry", "drop", "supersede", "preempt"] = "retry"
    on_lost: Literal["fail", "retry", "continue"] = "fail"
    ttl: float = 60
    wait: float = 0
    retry_delay: float | None = None
    retry_delay_max: float | None = None
    max_retries: int | None = None
    limit: int = 1
    rate: Rates = ()
    fair_by: KeyRule | None = None
    max_debounce: float | None = None
    max_waiting: int | None = None
    min_hold: float = 0
    max_hold: float | None = None
    unique: bool | Literal["queued"] = False
    on_duplicate: Literal["share", "raise"] = "share"
    ordered: bool = False
    scope: Literal["task", "workflow"] = "task"
    missing_after: float = 600
    skip_result: object = UNSET

    @property
    def supersedes(self) -> bool:
        return self.on_busy in ("supersede", "preempt")

    @property
    def runs_user_code(self) -> bool:
        """Whether only the pool may resolve a call's keys and group."""
        return self.key.runs_user_code or bool(self.fair_by and self.fair_by.runs_user_code)

    @property
    def is_registered(self) -> bool:
        """True if the sender registers each call in the store."""
        return bool(self.unique or self.ordered or self.supersedes)


NAMES = tuple(f"lock_{option.name}" for option in fields(Options))


def is_blank(value: object) -> bool:
    """Return True if `value` is None or whitespace, as from an empty environment variable."""
    return value is None or (isinstance(value, str) and not value.strip())


def read_app_defaults(conf: Any) -> dict[str, Any]:
    given = {name: conf.get(f"lock_{name}") for name in APP_DEFAULTS}
    return {
        name: READERS[name](f"The setting lock_{name}", value)
        for name, value in given.items()
        if not is_blank(value)
    }


def _get_raw_option(task: Task, name: str, default: object = None) -> Any:
    """Return the attribute `name` of `task`, without binding a plain function to the task."""
    value = inspect.getattr_static(task, name, default)
    return (
        getattr(task, name) if isinstance(value, staticmethod | classmethod | property) else value
    )


def read_options(task: Task) -> Options:
    defaults = read_app_defaults(task.app.conf)
    try:
        if isinstance(_get_raw_option(task, "lock_limit"), Limit):
            raise LockConfigError(
                "lock_limit is a Limit, which is for a lock_key dict. Give lock_limit the number, "
                "and lock_rate the rate."
            )
        own = {
            name: read(f"lock_{name}", value)
            for name, read in READERS.items()
            if not is_blank(value := _get_raw_option(task, f"lock_{name}"))
        }
        options = Options(
            key=KeyRule(
                _get_raw_option(task, "lock_key"), task.name, task.run, own.get("limit", 1)
            ),
            fair_by=_read_fair_by(task),
            skip_result=_get_raw_option(task, "lock_skip_result", UNSET),
            **{**defaults, **own},
        )
        _reject_conflicting_options(options, own, task)
    except LockConfigError as error:
        raise LockConfigError(f"Task {task.name}: {error}") from None
    return options


def _read_fair_by(task: Task) -> KeyRule | None:
    spec = _get_raw_option(task, "lock_fair_by")
    if is_blank(spec):
        return None
    if not (isinstance(spec, str) or callable(spec)):
        raise LockConfigError(
            f'lock_fair_by is {spec!r}. Give a template such as "{{tenant}}", or a function.'
        )
    try:
        rule = KeyRule(spec, task.name, task.run, option="lock_fair_by")
    except LockConfigError as error:
        raise LockConfigError(str(error).replace("lock_key", "lock_fair_by")) from None
    if rule.constant_keys:
        raise LockConfigError(
            f"lock_fair_by {spec!r} would be one group for every call. Name an argument in braces."
        )
    return rule


def _reject_conflicting_options(options: Options, own: dict[str, Any], task: Task) -> None:
    drops = options.on_busy == "drop"
    time_limit = min(task.soft_time_limit or math.inf, task.time_limit or math.inf)
    parameter = next(iter(options.key.parameters), None)
    conflicts = {
        'lock_max_retries has no effect with lock_on_busy="drop". Remove one of them.': (
            drops and options.max_retries is not None
        ),
        'Nothing waits with lock_on_busy="drop". Remove it, or remove lock_max_waiting.': (
            drops and options.max_waiting and not options.wait
        ),
        'lock_on_busy="drop" would lose the run that lock_unique="queued" keeps. Remove it.': (
            drops and options.unique == "queued"
        ),
        "lock_ordered runs every call in turn. Remove lock_on_busy and lock_max_waiting.": (
            options.ordered and (options.on_busy != "retry" or options.max_waiting)
        ),
        "lock_ordered runs calls in the order sent, so groups cannot take turns. Remove "
        "lock_fair_by.": (options.ordered and options.fair_by),
        'Nothing waits with lock_on_busy="drop". Remove it, or remove lock_fair_by.': (
            drops and options.fair_by and not options.wait
        ),
        'lock_max_debounce needs calls that replace each other. Add lock_on_busy="supersede".': (
            options.max_debounce and not options.supersedes
        ),
        "lock_ordered runs one call at a time. Remove lock_limit.": (
            options.ordered and options.limit != 1
        ),
        f'lock_on_busy="{options.on_busy}" keeps the newest call, and lock_unique and '
        "lock_max_waiting keep the oldest. Remove one of them.": (
            options.supersedes and (options.unique or options.max_waiting)
        ),
        f'lock_on_busy="{options.on_busy}" runs one call at a time. Remove lock_limit.': (
            options.supersedes and options.limit != 1
        ),
        'Members of a workflow must stop with its lock. Remove lock_on_lost="continue".': (
            options.scope == "workflow" and options.on_lost == "continue"
        ),
        "lock_on_duplicate has no effect without lock_unique. Add that, or remove it.": (
            "on_duplicate" in own and not options.unique
        ),
        "lock_unique shares a result between senders, which rpc:// cannot. Use another result "
        "backend, or set ignore_result=True.": (
            options.unique
            and options.on_duplicate == "share"
            and str(task.app.conf.result_backend).startswith("rpc")
            and not task.ignore_result
        ),
        "lock_retry_delay is above lock_retry_delay_max. Raise the latter.": (
            own.get("retry_delay", 0) > own.get("retry_delay_max", math.inf)
        ),
        "lock_wait counts toward the task's time limit, and would use it up. Shorten it.": (
            options.wait >= time_limit
        ),
        f'lock_on_busy="{options.on_busy}" needs a lock_key that says which calls replace each '
        f'other. Write lock_key=by_arguments or a template such as "{{task_name}}:{{{parameter}}}" '
        'for calls with the same arguments, or lock_key="{task_name}" for all calls.': (
            options.supersedes and parameter and _get_raw_option(task, "lock_key") is None
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise LockConfigError(message)
