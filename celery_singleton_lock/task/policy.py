"""The policy of a task: values that are computed once from its options."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Task

from ..config.keys import KeyRule, by_arguments, digest
from ..config.options import Options, read_app_defaults, read_options
from ..config.validation import reject_unknown_options
from ..config.values import as_json, encode_canonical
from ..errors import LockConfigError
from ..store.messages import KeyRate, LockSpec, ResolvedKeys
from ..store.records import replace
from .decision import DenialContext
from .runtime import host
from .workflow import scope_keys_to_workflows

_DAY = 24 * 3600


class Policy:
    def __init__(self, task: Task, options: Options, *, is_async: bool = False) -> None:
        self.options = options
        self.is_async = is_async
        self.starts_workflows = options.scope == "workflow"
        self.direct_call = DenialContext(drops=options.on_busy == "drop")
        self._spec = LockSpec(
            task=task.name,
            worker="",
            ttl=options.ttl,
            limit=options.limit,
            min_hold=options.min_hold,
            max_hold=options.max_hold,
            max_waiting=options.max_waiting,
            serial=options.ordered or options.supersedes,
            missing_after=options.missing_after if self.starts_workflows else 0,
            workflow_max_hold=options.max_hold or 0 if self.starts_workflows else 0,
            continue_on_lost=options.on_lost == "continue",
        )
        # `before_start` may change the arguments. A wait for the wrong keys is only a delay.
        is_denial_final = self.direct_call.drops or options.max_waiting or options.is_registered
        may_change_keys = type(task).before_start is not Task.before_start and is_denial_final
        self.needs_pool = bool(options.runs_user_code or options.wait or may_change_keys)
        self.acquires_before_hooks = not (self.needs_pool or is_async or self.direct_call.drops)
        self._acks_late = bool(task.acks_late)
        has_no_key = getattr(task, "lock_key", None) is None and options.key.parameters
        # With no lock_key all calls share one key, so lock_unique compares their arguments.
        self._argument_rule = (
            KeyRule(by_arguments, task.name, task.run) if options.unique and has_no_key else None
        )
        self._needs_dedup_key = options.is_registered or bool(options.max_waiting)
        self._message_specs: dict[tuple[str, bool], LockSpec] = {}

    @property
    def spec(self) -> LockSpec:
        """The LockSpec of a call that has no message."""
        if self._spec.worker is not host.name:
            self._spec = replace(self._spec, worker=host.name, outside_worker=not host.is_worker)
        return self._spec

    def get_message_spec(self, *, is_periodic: bool = False) -> LockSpec:
        options, spec = self.options, self.spec
        if (spec.worker, is_periodic) not in self._message_specs:
            # A superseding call blocks no other, so an earlier expiry would gain nothing.
            missing_after = max(options.missing_after, _DAY if options.supersedes else 0)
            self._message_specs[spec.worker, is_periodic] = replace(
                spec,
                max_waiting=1 if is_periodic else options.max_waiting,
                has_max_retries=options.max_retries is not None,
                max_debounce=options.max_debounce or 0,
                acks_late=self._acks_late,
                at_most_once=not self._acks_late and options.on_lost != "retry",
                missing_after=missing_after
                if options.is_registered or is_periodic
                else spec.missing_after,
                drops=is_periodic and self.direct_call.drops,
                is_registered=options.is_registered,
                unique=bool(options.unique),
                ordered=options.ordered,
                supersedes=options.supersedes,
                preempts=options.on_busy == "preempt",
                fails_if_missed=(options.ordered or options.supersedes)
                and options.on_lost == "fail",
            )
        return self._message_specs[spec.worker, is_periodic]

    @property
    def coalesces_periodic_calls(self) -> bool:
        """True if only one periodic call may wait, because no option sets how many calls do."""
        options = self.options
        return not (options.max_waiting or options.ordered or options.supersedes)

    def resolve_keys(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        nest: Callable[[tuple[str, ...]], tuple[str, ...]] = scope_keys_to_workflows,
    ) -> ResolvedKeys:
        """Return the keys, limits and rates of a call with `args` and `kwargs`.

        `nest` scopes the keys that an enclosing workflow holds to that workflow.
        """
        options = self.options
        limits, key_rates = options.key.resolve_keys(args, kwargs)
        keys = nest(tuple(limits))
        has_own_limits = bool(limits) and {*limits.values()} != {options.limit}
        if has_own_limits and (options.ordered or options.supersedes) and min(limits.values()) > 1:
            raise LockConfigError(
                f"Task {self._spec.task}: it runs one call at a time, so give one key the limit 1."
            )
        dedup_key = self._digest_dedup_key(keys, args, kwargs) if self._needs_dedup_key else None
        rates: tuple[KeyRate, ...] = ()
        if key_rates or options.rate:
            rates = tuple(
                (nested_key, *rate)
                for key, nested_key in zip(limits, keys, strict=True)
                for rate in key_rates.get(key, options.rate)
            )
        has_group = keys and (has_own_limits or options.fair_by) and not options.ordered
        group = self._digest_group(limits, args, kwargs) if has_group else None
        return ResolvedKeys(
            keys, tuple(limits.values()) if has_own_limits else (), dedup_key, rates, group
        )

    def _digest_group(
        self, limits: dict[str, int], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str | None:
        """Return the call's group among the waiters of the keys with its highest limit."""
        lowest, highest, fair_by = min(limits.values()), max(limits.values()), self.options.fair_by
        if fair_by:
            names = list(fair_by(args, kwargs))
        elif lowest < highest:
            names = [key for key, limit in limits.items() if limit == lowest]
        else:
            return None
        shared_keys = [key for key, limit in limits.items() if limit == highest]
        constant_keys = [key for key in shared_keys if key in self.options.key.constant_keys]
        return digest(ascii([constant_keys or shared_keys, names]).encode())[:20]

    def _digest_dedup_key(
        self, keys: tuple[str, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str:
        try:
            keys += tuple(self._argument_rule(args, kwargs)) if self._argument_rule else ()
        except LockConfigError:  # arguments with no stable encoding match no others
            return os.urandom(16).hex()
        return digest(as_json([self._spec.task, keys]).encode(errors="replace"))


def digest_call(parts: object) -> str:
    """Return a digest of `parts`. If they have no stable encoding, it matches no other."""
    try:
        return digest(encode_canonical(parts))
    except LockConfigError:
        return os.urandom(16).hex()


def read_policy(task: Task, outermost_call: Any) -> Policy:
    """Validate the options of `task`, and return its policy.

    `outermost_call` is a base class's own `__call__` if there is one, or else `run`.
    """
    reject_unknown_options(task)
    if inspect.isgeneratorfunction(outermost_call) or inspect.isasyncgenfunction(outermost_call):
        raise build_lazy_result_error(task, "generator")
    return Policy(task, read_options(task), is_async=inspect.iscoroutinefunction(outermost_call))


def build_member_policy(task: Task) -> Policy:
    """Return the policy of `task`, a member that is not locked: no keys, and default waiting."""
    no_keys = KeyRule(list, task.name, lambda: None)
    return Policy(task, Options(key=no_keys, **read_app_defaults(task.app.conf)))


def build_lazy_result_error(task: Task, kind: str) -> LockConfigError:
    return LockConfigError(
        f"Task {task.name}: it returns a {kind}, whose work would run after the lock is released. "
        "Do the work in the body: return a list, or make the task itself an `async def`."
    )
