"""One call of a locked task: acquire, run, release."""

import asyncio
import copy
import inspect
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from celery import Task

from ..celery_compat.tasks import apply_autoretry
from ..config.options import UNSET
from ..errors import LockBusy, LockConfigError, LockLost, LockSkipped, LockUnavailable
from ..lease.acquiring import WaitPolicy
from ..lease.block import Block
from ..lease.interrupts import Interrupted
from ..lease.ownership import is_inside_stopped_block
from ..store.messages import AcquireRequest, Denied, Reason
from ..store.records import replace
from ..watchdog.protocol import INVOLUNTARY_CAUSES
from .decision import Action, decide_action
from .dispatch import Deferred, DispatchContext
from .events import LockEvents, build_denial_error, describe_denial, format_waiter_count
from .policy import Policy, build_lazy_result_error
from .reporting import has_state, record_ending, report_start, store_started
from .runtime import get_runtime
from .shutdown import sigterm_shield
from .workflow import build_root_request, join_as_root

_LAZY_TYPES = (
    *(types.GeneratorType, types.AsyncGeneratorType, types.CoroutineType, asyncio.Future),
    *(map, filter, zip, enumerate),
)
_SPAN_OUTCOMES = {
    Action.WAIT: "waiting",
    Action.DROP: "skipped",
    Action.FAIL: "refused",
    Action.DISCARD: "duplicate",
}


class _NotGranted(Exception):
    def __init__(self, denial: Denied) -> None:
        self.denial = denial


class _TaskEvents(LockEvents):
    def on_denied(self, denial: Denied) -> BaseException:
        return _NotGranted(denial)


class Invocation:
    """One call. If `dispatch` is None it is a direct call, which has no message to wait with.

    With `is_in_place`, a workflow that the call starts does not include the message's chain.
    """

    def __init__(
        self,
        task: Task,
        policy: Policy,
        dispatch: DispatchContext | None,
        args: Any,
        kwargs: Any,
        *,
        is_in_place: bool = False,
    ) -> None:
        self._sending: ExitStack | None = None
        self._task = task
        self._policy = policy
        self._dispatch = dispatch
        self._runtime = get_runtime(task.app)
        self._denial_context = dispatch.denial_context if dispatch else policy.direct_call
        try:
            self._resolved_keys = resolved_keys = policy.resolve_keys(args, kwargs)
        except LockConfigError:
            raise
        except Exception as error:
            apply_autoretry(task, error)
            raise
        if dispatch:
            request = resolved_keys.apply_to(dispatch.request)
        else:
            task_id = str(task.request.id) if task.request.is_eager else None
            request = resolved_keys.apply_to(AcquireRequest(policy.spec, (), id=task_id))
        if policy.starts_workflows:
            root = build_root_request(
                replace(request, delivery_id=None) if is_in_place else request
            )
            request = replace(root, delivery_id=request.delivery_id)
        self._request = request
        self._events = _TaskEvents(self._request, task, dispatch.waited if dispatch else 0)

    def run(self, body: Callable[[], Any]) -> Any:
        if self._dispatch and self._dispatch.skips:
            return self._return_skip_result()
        block = self._create_block(sys._getframe())
        try:
            with sigterm_shield, block, self:  # `self` reports the start and the ending
                result = body()
                if not (isinstance(result, _LAZY_TYPES) and self._is_own_coroutine(result)):
                    return result
        except (_NotGranted, LockLost, Interrupted) as error:
            return self._end_without_result(error)
        return self.run_async(lambda: result)

    async def run_async(self, body: Callable[[], Any]) -> Any:
        if self._dispatch and self._dispatch.skips:
            return self._return_skip_result()
        try:
            async with self._create_block(sys._getframe()):
                with self:
                    return self._reject_lazy_result(await body())
        except (_NotGranted, LockLost, Interrupted) as error:
            return self._end_without_result(error)

    def _return_skip_result(self) -> Any:
        self._events.annotate("skipped")
        return copy.deepcopy(self._policy.options.skip_result)

    def _create_block(self, frame: types.FrameType) -> Block:
        dispatch = self._dispatch
        wait_policy = WaitPolicy(
            wait=self._policy.options.wait,
            waits_through_quiet=not self._denial_context.can_wait,
            standby_timeout=dispatch.standby_timeout if dispatch else 0,
        )
        self._lock = Block(self._runtime.manager, self._request, wait_policy, self._events, frame)
        return self._lock

    def _is_own_coroutine(self, result: object) -> bool:
        """Return True if `result` is an `async def` body's coroutine. Reject other lazy results.

        A base class or a decorator may run such a body, or return its coroutine to be awaited.
        """
        if type(result) is types.CoroutineType and inspect.iscoroutinefunction(
            inspect.unwrap(self._task.run)
        ):
            if self._lock.lease:
                self._lock.lease.ending = "unstarted"
            return True
        self._reject_lazy_result(result)
        return False

    def _reject_lazy_result(self, result: Any) -> Any:
        if isinstance(result, _LAZY_TYPES):
            for stop in ("close", "cancel"):
                getattr(result, stop, lambda: None)()
            raise build_lazy_result_error(self._task, type(result).__name__)
        return result

    def __enter__(self) -> None:
        """Report that the lock is held, and that the body is about to start."""
        if self._request.workflow:
            self._sending = join_as_root(self._task.app, self._request)
        if not (dispatch := self._dispatch):
            return
        self._events.annotate("acquired")
        report_start(self._runtime, self._request)
        if self._task._lock_tracks_started and dispatch.stores_result:
            store_started(self._task, self._request.spec.worker, self._request.id)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._sending:
            self._sending.close()
        record_ending(self._lock.lease, error, self._dispatch)

    def _end_without_result(self, error: BaseException) -> Any:
        if isinstance(error, _NotGranted):
            return self._handle_denial(error.denial)
        lease = self._lock.lease
        if not (lease and lease.target.cause):
            raise error  # it belongs to another lock
        if isinstance(error, Interrupted):
            if lease.manager.is_inherited or is_inside_stopped_block():
                raise error
            self._lock.abandon()  # the interrupt arrived as the body ended, and skipped __exit__
            error = lease.build_loss_error()
        if lease.target.cause == "preempted":
            return self._handle_denial(Denied(Reason.SUPERSEDED, other=self._find_newer_call()))
        if self._dispatch:
            self._events.annotate("lost")
        reruns = (
            self._policy.options.on_lost == "retry" and lease.target.cause in INVOLUNTARY_CAUSES
        )
        if reruns and self._dispatch:
            raise Deferred(self._resolved_keys) from None
        raise error

    def _find_newer_call(self) -> str | None:
        try:
            return self._runtime.manager.store.find_newer_call(
                self._request.dedup_key, self._request.message_id
            )
        except LockUnavailable:
            return None

    def _handle_denial(self, denial: Denied) -> Any:
        dispatch, options, denial_context = (
            self._dispatch,
            self._policy.options,
            self._denial_context,
        )
        action, reason = decide_action(denial.reason, denial_context), describe_denial(denial)
        if dispatch and denial.reason is Reason.MISSED and has_state(self._task, self._request.id):
            action = Action.DISCARD  # another delivery has ended it, and its result is kept
        if dispatch:
            self._events.annotate(_SPAN_OUTCOMES[action])
        if action is Action.FAIL and denial.reason in (Reason.DIED, Reason.MISSED):
            raise LockLost(reason) from None
        if action is Action.FAIL:
            self._events.busy(denial)
            if denial_context.out_of_retries and not denial.is_outage:
                reason += format_waiter_count(denial)
                reason = f"{reason}, and lock_max_retries ({options.max_retries}) is used up"
                raise LockBusy(reason) from None
            raise build_denial_error(denial) from None
        if action is Action.DROP and not dispatch:
            self._events.skipped(reason, denial.holder)
            if options.skip_result is UNSET:
                raise LockSkipped(reason) from None
            return copy.deepcopy(options.skip_result)
        raise Deferred(self._resolved_keys, denial, action) from None
