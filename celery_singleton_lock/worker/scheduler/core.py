"""The state machine. A denied task waits here without a slot, its message unacknowledged."""

import enum
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Any

from ...store.history import Outcome
from ...store.messages import Denied, Reason
from ...store.records import replace
from ...task.decision import Action, decide_action
from . import commands, events
from .backoff import compute_retry_delay, uses_retry
from .contention import ContendedKeys
from .execution_log import ExecutionLog, may_be_restored
from .forwarding import Forwarder
from .history import PendingStats, count_queue_loads
from .task import Attempt, State, Task

# Seconds.
_REDELIVERY_DELAY = 0.3  # for a worker that has lost its connection to record what it had run
_MAX_HOLD_BACK = 0.25  # once the first attempt is with a pool process, where it may block
_RETRY_STATE_DELAY = 0.7  # a task that starts sooner is never shown as RETRY
_MIN_STATE_WRITE_TIME = 0.05  # between a report and the next attempt, which would cancel it
_MAX_STATE_WRITE_DELAY = 2.0  # after a longer stall, another worker may have run the task
_RECHECK_DELAY = 1.0  # after anything that the store sends no notification for

_MAX_TIMERS_PER_TICK = 500
# Later waiters keep their stored tickets. After a heartbeat with `is_draining`, their next delivery
# is not flagged as a duplicate.
_MAX_SHUTDOWN_WITHDRAWALS = 2000
_MAX_STANDBYS = 16  # each has a connection to Redis


class _Connection(enum.Enum):
    CLOSED = enum.auto()
    OPEN = enum.auto()
    DRAINING = enum.auto()  # the worker is shutting down


class Scheduler:
    """The locked tasks of one worker. Call `handle_event` from one thread at a time."""

    def __init__(self, random: Random, *, tags_survive_reconnect: bool) -> None:
        """With `tags_survive_reconnect`, a lost connection does not make the broker redeliver."""
        self._random = random
        self._broker_keeps_messages = tags_survive_reconnect
        self._connection = _Connection.CLOSED
        self._tasks: dict[str, Task] = {}  # by delivery id
        self._timers: list[tuple[float, int, Task]] = []
        self._timer_numbers = itertools.count()
        self._contended = ContendedKeys()
        self._forwarder = Forwarder()
        self._cancelled_queues: set[str] = set()
        self._drained_count = 0
        self._standby_offers: deque[Task] = deque(maxlen=100)
        self._standbys: dict[Task, None] = {}
        self._due_state_writes: deque[Task] = deque()
        self._storing_retry: Task | None = None  # whose RETRY is being stored
        self._denial_in_flight: Denied | None = None
        self._state_writes_resume_at = 0.0
        self._executions = ExecutionLog()
        self._stats = PendingStats()
        self._now = 0.0
        self._commands: list[commands.Command] = []

    def handle_event(self, event: events.Event, now: float) -> list[commands.Command]:
        """Apply `event`, which is processed at the time `now`, and return the commands to run."""
        self._now, self._commands = now, []
        if handle_task_event := _TASK_HANDLERS.get(type(event)):
            delivery_id: str = event.delivery_id  # type: ignore[union-attr]
            if task := self._tasks.get(delivery_id):  # otherwise it has ended
                handle_task_event(self, task, event)
        else:
            _WORKER_HANDLERS[type(event)](self, event)
        return self._commands

    def _emit(self, command: commands.Command) -> None:
        self._commands.append(command)

    # Arrival

    def _on_arrival(self, event: events.MessageArrived) -> None:
        request, now = event.request, self._now
        received_at = now - event.waited
        task = Task(
            str(request.delivery_id),
            request,
            event.options,
            event.queue,
            received_at,
            event.expires_at,
            event.is_broadcast,
            is_acknowledged=event.is_broadcast,
        )
        task.update_request()
        self._tasks[task.delivery_id] = task
        may_have_run = request.redelivered and request.spec.at_most_once
        if not (
            may_have_run or self._has_expired(task) or self._contended.has_any(request.keys, now)
        ):
            if request.keys and request.spec.limit == 1 and not request.limits:
                self._contended.start_first_attempt(task)
            self._dispatch(task, Attempt.LAST if task.is_out_of_retries else Attempt.COUNTED)
            return
        self._emit(commands.CancelReservation(task.delivery_id))
        self._contended.add_task(task)
        if may_have_run:
            self._wait(task, delay=_REDELIVERY_DELAY)
        elif leader := self._contended.hold_back(task):
            task.transition_to(State.HELD_BACK)
            self._set_timer(leader, now + _MAX_HOLD_BACK)
        else:
            self._wait_and_attempt(task)

    def _release_followers(self, task: Task) -> None:
        for follower in self._contended.end_first_attempt(task):
            if follower.state is State.HELD_BACK:
                self._wait_and_attempt(follower)

    def _has_expired(self, task: Task) -> bool:
        return task.expires_at <= self._now

    # Waiting

    def _wait(self, task: Task, delay: float | None = None, *, forwards: bool = False) -> bool:
        """Keep `task`, for `delay` seconds if given. Return False if it goes to the broker."""
        task.transition_to(State.WAITING)
        task.has_waited = True
        if delay is not None:
            task.retry_at = self._now + delay
        if self._is_redelivered_elsewhere(task):
            self._end_as_requeued(task)
        elif forwards or self._must_return(task):
            self._return_message(task)
        if task.state is State.WAITING:
            self._keep_message(task)
        return task.state is State.WAITING

    def _keep_message(self, task: Task) -> None:
        self._emit(commands.KeepMessage(task.delivery_id, task.retry_at))
        self._set_timer(task)

    def _wait_and_attempt(self, task: Task) -> None:
        if self._wait(task):
            self._attempt(task)

    def _attempt(self, task: Task) -> None:
        """Request the keys of the waiter `task`: from this process, unless only the pool can."""
        has_expired = self._has_expired(task)
        is_last = task.attempt is Attempt.COUNTED and task.is_out_of_retries and not has_expired
        if task.request.keys and not is_last:
            self._emit(commands.Enqueue(task.request))
        elif has_expired and not task.request.has_duplicate:  # which may be running
            self._drop(task, None)
        elif self._connection is _Connection.OPEN:
            self._dispatch(task, Attempt.LAST if is_last else task.attempt)
        else:
            task.retry_at = self._now
            self._set_timer(task)

    def _on_store_reply(self, task: Task, event: events.StoreReplied) -> None:
        if task.state is not State.WAITING:
            return
        denial = event.denial
        is_free = denial.reason is Reason.FREE
        action = Action.WAIT if is_free else decide_action(denial.reason, task.build_context())
        # A drop would overwrite the result of a duplicate, and only a reply shows that none runs.
        may_be_duplicate = denial.reason is Reason.DUPLICATE or (
            task.request.has_duplicate and denial.is_outage
        )
        # The store deletes a registered call that expires between two workers.
        is_droppable = action is Action.WAIT or denial.reason is Reason.MISSED
        if is_droppable and self._has_expired(task) and not may_be_duplicate:
            self._drop(task, None)
        elif is_free:
            task.update_request(ticket=denial.ticket)
            task.attempt, task.retry_at = Attempt.UNCOUNTED, self._now + _RECHECK_DELAY
            self._set_timer(task)
            if self._connection is _Connection.OPEN:
                self._dispatch(task, Attempt.UNCOUNTED)
        elif action is Action.WAIT:
            self._record_denial(task, denial)
            self._emit(commands.UpdateWaiter(task.request, is_waiting=True))
            self._wait(task)
        else:
            self._apply_final_action(task, denial, action)

    def _on_deferral(self, task: Task, event: events.PoolDeferred) -> None:
        if not task.is_in_pool:
            return
        denial = event.denial
        self._forwarder.remove_dispatch(task)
        if denial is None:
            self._record_outcome(task, "lost", has_run=True)
        if task in self._standbys:
            del self._standbys[task]
            task.update_request(may_stand_by=False)
        if event.keys:
            task.request = event.keys.apply_to(task.request)
        task.is_acknowledged, task.accepted_at = event.is_acknowledged, None
        task.transition_to(State.WAITING)
        if denial is None:
            task.update_request(never_drop=True, ticket=None, denial_count=0)
            task.shown_reason, task.attempt = None, Attempt.COUNTED
            self._wait(task, delay=_RECHECK_DELAY)
        elif event.action is Action.WAIT:
            self._record_denial(task, denial)
            if self._wait(task) and (denial.ticket is not None or denial.is_store_full):
                self._attempt(
                    task
                )  # the queue position from the pool's attempt has no subscriber yet
        else:
            self._apply_final_action(task, denial, event.action)
        self._release_followers(task)
        if task.state is State.WAITING:
            self._contended.add_task(task)
        self._dispatch_standbys(event.idle_slot_count)

    def _record_denial(self, task: Task, denial: Denied) -> None:
        """Count `denial`, and plan the next attempt of `task` and the report of its state."""
        request, now = task.request, self._now
        is_duplicate = denial.reason is Reason.DUPLICATE
        is_timed = task.attempt in (Attempt.COUNTED, Attempt.LAST)
        counts = is_timed and uses_retry(denial) and not (is_duplicate and request.has_duplicate)
        if counts:
            self._emit(commands.AnnounceBusy(request, denial, now - task.received_at))
        denial_count = max(request.denial_count, denial.denial_count)
        task.update_request(
            ticket=denial.ticket or request.ticket,
            denial_count=denial_count + counts,
            has_duplicate=request.has_duplicate or is_duplicate,
            never_drop=request.never_drop or is_duplicate or denial.reason is Reason.HELD_BY_PARENT,
        )

        exponent = task.outage_count if denial.is_outage else denial_count
        delay = compute_retry_delay(denial, exponent, task.options, len(self._tasks))
        retry_at = now + delay * self._random.uniform(0.5, 1)
        if is_timed:
            task.retry_at, task.outage_count = retry_at, (task.outage_count + 1) * denial.is_outage
        elif denial.ticket is None or task.retry_at == math.inf:  # nothing will notify it
            task.retry_at = min(task.retry_at, retry_at)
        if self._has_expired(task) and not is_duplicate:
            task.retry_at = min(task.retry_at, now + 0.1)
        task.attempt = Attempt.UNCOUNTED

        # A reason is stored again only if it is of another kind. A duplicate stores none.
        if task.request.has_duplicate:
            task.denial_to_store = None
        elif task.shown_reason is None or (is_timed and task.shown_reason is not denial.reason):
            if task.shown_reason is None:
                self._stats.record_wait(task)
            task.shown_reason, task.denial_to_store = denial.reason, denial
        if task.denial_to_store:  # also if its report came due while the task was in the pool
            task.store_retry_at = min(task.store_retry_at, now + _RETRY_STATE_DELAY)

    # Timers and reports

    def _set_timer(self, task: Task, due_at: float = math.inf) -> None:
        if task.state is State.WAITING:
            expires_at = math.inf if self._has_expired(task) else task.expires_at
            due_at = min(due_at, task.retry_at, task.store_retry_at, expires_at)
        if due_at < task.due_at:
            task.due_at = due_at
            heapq.heappush(self._timers, (due_at, next(self._timer_numbers), task))

    def _on_tick(self, event: events.TimerTicked) -> None:
        for _index in range(_MAX_TIMERS_PER_TICK if self._connection is _Connection.OPEN else 0):
            if not self._timers or self._timers[0][0] > self._now:
                break
            due_at, _number, task = heapq.heappop(self._timers)
            if due_at == task.due_at and task.state is not State.ENDED:
                task.due_at = math.inf
                self._fire_due_timers(task)
                self._set_timer(task)
        if self._connection is _Connection.OPEN:
            self._forward_waiters(event.idle_slot_count)
        self._store_next_retry()

    def _fire_due_timers(self, task: Task) -> None:
        now = self._now
        if self._contended.has_followers(task) and task.accepted_at is None:
            self._set_timer(task, now + _MAX_HOLD_BACK)
        else:
            self._release_followers(task)
        if task.state is not State.WAITING:
            return
        if task.store_retry_at < now - _MAX_STATE_WRITE_DELAY:
            task.store_retry_at, task.shown_reason, task.retry_at = math.inf, None, now
        elif task.store_retry_at <= now:
            task.store_retry_at, task.retry_at = (
                math.inf,
                max(task.retry_at, now + _MIN_STATE_WRITE_TIME),
            )
            self._due_state_writes.append(task)
        if task.retry_at <= now:
            task.retry_at, task.attempt = math.inf, Attempt.COUNTED
            self._attempt(task)
        elif self._has_expired(task):
            self._attempt(task)

    def _store_next_retry(self) -> None:
        """Store one RETRY at a time, so that only one task can be delayed by the result backend."""
        may_store = (
            self._connection is _Connection.OPEN and self._now >= self._state_writes_resume_at
        )
        while may_store and self._due_state_writes and not self._storing_retry:
            task = self._due_state_writes.popleft()
            if task.state is State.WAITING and (denial := task.denial_to_store):
                name, is_first = str(task.request.spec.task), not task.has_sent_retry_event
                self._emit(commands.StoreRetry(task.delivery_id, name, denial, is_first))
                self._storing_retry, task.has_sent_retry_event = task, True
                self._denial_in_flight, task.denial_to_store = denial, None

    def _on_retry_stored(self, event: events.RetryStored) -> None:
        task, self._storing_retry = self._storing_retry, None
        if task and not (event.is_stored or task.request.has_duplicate):
            task.denial_to_store = task.denial_to_store or self._denial_in_flight
            self._due_state_writes.append(task)
            self._state_writes_resume_at = self._now + _RECHECK_DELAY
        if task and task.state is State.READY:
            self._dispatch(task, task.attempt)
        elif task and task.state is State.WAITING and self._must_return(task):
            self._return_message(task)
        self._store_next_retry()

    # Running

    def _on_notification(
        self, task: Task, event: events.WaiterNotified | events.StandbyOffered
    ) -> None:
        if task.state is not State.WAITING or self._connection is not _Connection.OPEN:
            return
        if self._has_expired(task):
            self._emit(commands.Enqueue(task.request))
        elif isinstance(event, events.StandbyOffered):
            self._standby_offers.append(task)
            self._dispatch_standbys(event.idle_slot_count)
        else:
            self._dispatch(task, task.attempt)

    def _dispatch_standbys(self, idle_slot_count: int) -> None:
        """Dispatch standbys to idle slots, and always leave one slot idle for the next arrival."""
        while self._standby_offers and idle_slot_count > 1 and len(self._standbys) < _MAX_STANDBYS:
            task = self._standby_offers.popleft()
            is_eligible = task.state is State.WAITING and task.request.may_stand_by
            if is_eligible and self._connection is _Connection.OPEN:
                self._standbys[task] = None
                self._dispatch(task, task.attempt)
                idle_slot_count -= 1

    def _on_oversubscription(self, _: events.PoolOversubscribed) -> None:
        for task in self._standbys:
            self._emit(commands.RecallStandby(str(task.request.message_id)))

    def _dispatch(self, task: Task, attempt: Attempt) -> None:
        is_arrival, is_last = task.state is State.ARRIVED, attempt is Attempt.LAST
        task.attempt = attempt
        if task.state is State.WAITING:
            self._emit(commands.UpdateWaiter(task.request, is_waiting=False))
        if task is self._storing_retry:
            task.transition_to(State.READY)
            return
        task.transition_to(State.DISPATCHED)
        if attempt is not Attempt.SKIP:
            self._forwarder.add_dispatch(task, self._now)
        self._emit(
            commands.Dispatch(
                replace(task.request, waits=False) if is_last else task.request,
                task.build_context(is_last_attempt=is_last),
                is_arrival,
                self._now - task.received_at if task.has_waited else 0,
                task in self._standbys,
                attempt is Attempt.SKIP,
                1 if is_arrival else self._contended.get_demand(task.request.keys),
            )
        )

    def _on_dispatch_rejected(self, task: Task, _: events.DispatchRejected) -> None:
        self._reset_dispatch(task)
        self._wait(task, delay=_RECHECK_DELAY)
        self._release_followers(task)

    def _on_dispatch_recalled(self, task: Task, _: events.DispatchRecalled) -> None:
        self._reset_dispatch(task)
        self._wait(task, delay=_RECHECK_DELAY, forwards=True)
        self._release_followers(task)

    def _on_dispatch_lost(self, task: Task, event: events.DispatchLost) -> None:
        self._emit(commands.RemoveWaiter(task.delivery_id))
        self._tasks[event.new_delivery_id] = self._tasks.pop(task.delivery_id)
        task.delivery_id = event.new_delivery_id
        task.update_request(delivery_id=task.delivery_id, never_drop=True)
        self._reset_dispatch(task)
        self._wait_and_attempt(task)
        self._release_followers(task)

    def _reset_dispatch(self, task: Task) -> None:
        """Reset `task` after a dispatch that made no attempt."""
        self._forwarder.remove_dispatch(task)
        self._standbys.pop(task, None)
        if task.attempt is Attempt.SKIP:
            task.attempt = Attempt.UNCOUNTED
        elif task.attempt is Attempt.LAST:
            task.attempt = Attempt.COUNTED

    def _on_acceptance(self, task: Task, _: events.PoolAccepted) -> None:
        task.accepted_at = self._now
        self._forwarder.record_acceptance(task)

    def _on_body_start(self, task: Task, _: events.BodyStarted) -> None:
        if task.state is not State.DISPATCHED:
            return
        task.transition_to(State.RUNNING)
        self._standbys.pop(task, None)
        if task.attempt is not Attempt.SKIP:
            task.started_at = self._stats.record_start(task, self._now)
        if task.has_waited:
            self._emit(commands.RemoveWaiter(task.delivery_id))
        self._release_followers(task)

    # Ending

    def _on_finish(self, task: Task, event: events.TaskFinished) -> None:
        self._record_outcome(task, event.outcome, has_run=event.has_run)
        if event.is_requeued:
            self._end_as_requeued(task)
        else:
            self._commands += self._executions.add_task(task)
            self._end(task, withdraws=event.withdraws)
        self._dispatch_standbys(event.idle_slot_count)

    def _on_revocation(self, task: Task, _: events.MessageRevoked) -> None:
        """End the waiter `task` now, or new calls would be dropped or merged in its favour."""
        if task.state is State.WAITING and task is not self._storing_retry:
            self._record_outcome(task, "revoked", has_run=False)
            self._end(task, withdraws=True)
            self._emit(commands.RevokeTask(task.delivery_id))

    def _apply_final_action(self, task: Task, denial: Denied, action: Action) -> None:
        """Apply `action`, which is not Action.WAIT, to the waiter `task`."""
        if action is Action.FAIL:  # in the pool, where the task's own handlers run
            self._dispatch(task, task.attempt)
        elif action is Action.DROP:
            self._drop(task, denial)
        else:
            self._end(task, withdraws=True)
            self._emit(commands.DiscardMessage(task.delivery_id))

    def _drop(self, task: Task, denial: Denied | None) -> None:
        """Skip the waiter `task` because of `denial`, or with None because it has expired."""
        if denial and denial.key:
            self._contended.record_drop(denial.key, self._now)
        self._emit(commands.AnnounceSkip(task.request, denial, self._now - task.received_at))
        self._record_outcome(task, "skipped", has_run=False)
        if task.options.has_skip_result:  # a success, so its canvas continues
            self._emit(commands.Withdraw(task.build_withdrawal()))
            self._dispatch(task, Attempt.SKIP)
        else:
            self._end(task, withdraws=True)
            self._emit(commands.DropTask(task.delivery_id, denial))

    def _record_outcome(self, task: Task, outcome: Outcome, *, has_run: bool) -> None:
        if task.attempt is Attempt.SKIP:  # which is counted already
            return
        if has_run and task.started_at is None:  # the body was too short to be reported
            task.started_at = self._stats.record_start(task, self._now)
        self._stats.record_end(task, outcome, self._now)
        task.started_at = None

    def _end(self, task: Task, *, withdraws: bool) -> None:
        request = task.request
        may_be_in_store = task.state is not State.RUNNING and (request.ticket or request.dedup_key)
        task.transition_to(State.ENDED)
        del self._tasks[task.delivery_id]
        self._forwarder.remove_dispatch(task)
        self._standbys.pop(task, None)
        if task.has_waited:
            self._emit(commands.RemoveWaiter(task.delivery_id))
        if withdraws and (may_be_in_store or request.spec.is_registered):
            self._emit(commands.Withdraw(task.build_withdrawal()))
        self._release_followers(task)
        self._contended.remove_task(task)

    # Returning messages to the broker

    def _forward_waiters(self, idle_slot_count: int) -> None:
        tasks = self._tasks.values()
        planned, waiters = self._forwarder.plan_forwarding(tasks, idle_slot_count, self._now)
        self._commands += planned
        self._return_messages(waiters)

    def _on_idle_peers(self, event: events.IdlePeersReported) -> None:
        self._forwarder.idle_peer_queues = event.queues

    def _on_queue_cancelled(self, event: events.QueueCancelled) -> None:
        self._cancelled_queues.add(event.queue)
        self._emit(commands.RecallDispatches(self._forwarder.list_dispatches(event.queue)))
        waiters = self._list_tasks(State.HELD_BACK, State.WAITING)
        self._return_messages([task for task in waiters if task.queue == event.queue])

    def _on_queue_added(self, event: events.QueueAdded) -> None:
        self._cancelled_queues.discard(event.queue)

    def _must_return(self, task: Task) -> bool:
        """Return True if this worker no longer consumes the queue of `task`."""
        return self._connection is _Connection.DRAINING or task.queue in self._cancelled_queues

    def _on_republish_due(self, task: Task, _: events.RepublishDue) -> None:
        is_open = self._connection is _Connection.OPEN
        if task.state is State.WAITING and is_open and not task.is_broadcast:
            self._return_message(task)

    def _return_messages(self, tasks: list[Task]) -> None:
        for task in sorted(tasks, key=lambda task: task.request.ticket or "~"):
            self._return_message(task)

    def _return_message(self, task: Task) -> None:
        if task is self._storing_retry:  # its RETRY could overwrite the next worker's result
            return
        if task.is_broadcast:  # no other worker can run this worker's delivery
            denial = Denied(Reason.UNAVAILABLE, error="its broadcast queue ends with its worker")
            self._emit(commands.AnnounceSkip(task.request, denial, self._now - task.received_at))
            self._end(task, withdraws=True)
            self._emit(commands.ForgetMessage(task.delivery_id))
            return
        task.transition_to(State.RETURNING)
        self._emit(commands.UpdateWaiter(task.request, is_waiting=False))
        waited = self._now - task.received_at
        must_republish = not self._must_return(task)  # a requeue would count as a redelivery
        self._emit(commands.ReturnMessage(task.request, waited, must_republish))

    def _on_return_completed(self, task: Task, event: events.ReturnCompleted) -> None:
        if event.is_returned or self._is_redelivered_elsewhere(task):
            self._end_as_requeued(task)
        elif self._connection is not _Connection.DRAINING:  # otherwise the closing channel does it
            task.transition_to(State.WAITING)
            task.has_waited = True
            task.update_request(has_duplicate=task.request.has_duplicate or event.may_be_sent)
            if must_return := self._must_return(task):
                task.retry_at = self._now + _RECHECK_DELAY
            self._keep_message(task)
            if not must_return:
                self._attempt(task)

    def _end_as_requeued(self, task: Task) -> None:
        """End `task` here, and keep its queue position for the next delivery of its message."""
        self._end(task, withdraws=False)
        self._drained_count += self._connection is _Connection.DRAINING
        if self._drained_count <= _MAX_SHUTDOWN_WITHDRAWALS or task.outlived_connection:
            self._emit(commands.Withdraw(task.build_withdrawal(is_requeued=True)))
        self._emit(commands.ForgetMessage(task.delivery_id))

    def _is_redelivered_elsewhere(self, task: Task) -> bool:
        is_ours = self._broker_keeps_messages or task.is_acknowledged
        return task.outlived_connection and not is_ours

    def _list_tasks(self, *states: State) -> list[Task]:
        return [task for task in self._tasks.values() if task.state in states]

    # The worker

    def _on_connection_opened(self, _: events.ConnectionOpened) -> None:
        self._connection = _Connection.OPEN
        self._forwarder.reset_fetching()
        for task in self._list_tasks(State.WAITING):  # notifications were ignored until now
            if task.request.keys:
                self._emit(commands.Enqueue(task.request))

    def _on_connection_lost(self, _: events.ConnectionLost) -> None:
        self._connection = _Connection.CLOSED
        self._commands += self._executions.replay_for_broker(self._tasks.values())
        for task in self._tasks.values():
            task.outlived_connection = True
        for task in self._list_tasks(State.HELD_BACK, State.WAITING, State.READY):
            if task.state is not State.ENDED and self._is_redelivered_elsewhere(task):
                self._end_as_requeued(task)

    def _on_shutdown(self, _: events.ShutdownStarted) -> None:
        """Return the waiters now. Celery would keep them until the last body has ended."""
        self._connection = _Connection.DRAINING
        self._return_messages(self._list_tasks(State.HELD_BACK, State.WAITING))

    def _on_pool_stopped(self, _: events.PoolStopped) -> None:
        for task in self._list_tasks(State.DISPATCHED):  # these were still queued for a slot
            if task.is_broadcast:
                self._return_message(task)
            elif not task.is_acknowledged:
                self._end_as_requeued(task)

    def _on_epoch_change(self, _: events.EpochChanged) -> None:
        self._commands += self._executions.replay_for_store()
        for task in self._tasks.values():
            task.outlived_epoch = may_be_restored(task.request)

    def _on_history_request(self, event: events.HistoryRequested) -> None:
        tasks = () if event.is_last else self._tasks.values()
        histories = self._stats.take_histories(tasks, event.wall_clock_offset)
        self._emit(commands.StoreHistory(histories, count_queue_loads(tasks), len(self._tasks)))


_TASK_HANDLERS: dict[type, Callable[[Scheduler, Task, Any], None]] = {
    events.MessageRevoked: Scheduler._on_revocation,
    events.RepublishDue: Scheduler._on_republish_due,
    events.ReturnCompleted: Scheduler._on_return_completed,
    events.StoreReplied: Scheduler._on_store_reply,
    events.WaiterNotified: Scheduler._on_notification,
    events.StandbyOffered: Scheduler._on_notification,
    events.DispatchRejected: Scheduler._on_dispatch_rejected,
    events.DispatchRecalled: Scheduler._on_dispatch_recalled,
    events.DispatchLost: Scheduler._on_dispatch_lost,
    events.PoolAccepted: Scheduler._on_acceptance,
    events.BodyStarted: Scheduler._on_body_start,
    events.PoolDeferred: Scheduler._on_deferral,
    events.TaskFinished: Scheduler._on_finish,
}
_WORKER_HANDLERS: dict[type, Callable[[Scheduler, Any], None]] = {
    events.MessageArrived: Scheduler._on_arrival,
    events.QueueCancelled: Scheduler._on_queue_cancelled,
    events.QueueAdded: Scheduler._on_queue_added,
    events.IdlePeersReported: Scheduler._on_idle_peers,
    events.ConnectionOpened: Scheduler._on_connection_opened,
    events.ConnectionLost: Scheduler._on_connection_lost,
    events.ShutdownStarted: Scheduler._on_shutdown,
    events.EpochChanged: Scheduler._on_epoch_change,
    events.HistoryRequested: Scheduler._on_history_request,
    events.PoolOversubscribed: Scheduler._on_oversubscription,
    events.PoolStopped: Scheduler._on_pool_stopped,
    events.RetryStored: Scheduler._on_retry_stored,
    events.TimerTicked: Scheduler._on_tick,
}
