"""The keyword arguments of `locked_task`, for type checkers. They are validated in `config/`."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, Literal, TypedDict

from ..config.rates import Limit

type Duration = float | timedelta | str | None
type Permits = int | Literal["shared"]
type Rate = str | Collection[str] | None
type Key = str | Callable[..., object] | Enum  # by_arguments is an Enum member
type LockKey = (
    Key | Mapping[Any, Permits | Limit] | Collection[Key | Mapping[Any, Permits | Limit]] | None
)
type OnBusy = Literal["retry", "drop", "supersede", "preempt"]
type OnLost = Literal["fail", "retry", "continue"]
type OnDuplicate = Literal["share", "raise"]
type Unique = bool | Literal["queued"]
type Scope = Literal["task", "workflow"]


class LockOptions(TypedDict, total=False):
    """One item for each field of `config.options.Options`. `locked_task` repeats them."""

    lock_key: LockKey
    lock_on_busy: OnBusy
    lock_on_lost: OnLost
    lock_ttl: Duration
    lock_wait: Duration
    lock_retry_delay: Duration
    lock_retry_delay_max: Duration
    lock_max_retries: int | None
    lock_limit: Permits
    lock_rate: Rate
    lock_fair_by: str | Callable[..., object] | None
    lock_max_debounce: Duration
    lock_max_waiting: int | None
    lock_min_hold: Duration
    lock_max_hold: Duration
    lock_unique: Unique
    lock_on_duplicate: OnDuplicate
    lock_ordered: bool
    lock_scope: Scope
    lock_missing_after: Duration
    lock_skip_result: object


class CeleryOptions(TypedDict, total=False):
    """The options of `app.task`, except `base` and `bind`."""

    # Registration
    name: str | None
    shared: bool
    lazy: bool
    filter: Callable[[Any], Any] | None
    abstract: bool
    autoregister: bool
    typing: bool | None
    pydantic: bool
    pydantic_strict: bool
    pydantic_context: dict[str, Any] | None
    pydantic_dump_kwargs: dict[str, Any] | None
    # Sending
    queue: Any
    exchange: Any
    routing_key: str | None
    priority: int | None
    expires: float | datetime | timedelta | None
    serializer: str | None
    compression: str | None
    delivery_mode: int | str | None
    immediate: bool
    mandatory: bool
    # Execution
    rate_limit: float | str | None
    time_limit: float | None
    soft_time_limit: float | None
    acks_late: bool | None
    acks_on_failure: bool | None
    acks_on_timeout: bool | None
    acks_on_failure_or_timeout: bool | None
    reject_on_worker_lost: bool | None
    throws: Collection[type[BaseException]]
    Request: type | str
    Strategy: Callable[..., Any] | str
    request_stack: Any
    # Retries
    max_retries: float | None
    default_retry_delay: float
    autoretry_for: Collection[type[BaseException]]
    dont_autoretry_for: Collection[type[BaseException]]
    retry_kwargs: Mapping[str, Any]
    retry_backoff: float
    retry_backoff_max: float
    retry_jitter: bool
    retry_on_worker_lost: bool | None
    # Results and events
    backend: Any
    ignore_result: bool | None
    store_eager_result: bool | None
    store_errors_even_if_ignored: bool | None
    track_started: bool | None
    trail: bool
    send_events: bool
    resultrepr_maxsize: int
    # Hooks
    before_start: Callable[..., Any]
    on_bound: Any
    on_success: Callable[..., Any]
    on_retry: Callable[..., Any]
    on_failure: Callable[..., Any]
    on_replace: Callable[..., Any]
    after_return: Callable[..., Any]
    shadow_name: Callable[..., Any]


class TaskOptions(LockOptions, CeleryOptions, total=False):
    """Every option of a task whose base class adds none."""
