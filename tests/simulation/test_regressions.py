"""Faults that the simulation has found, as events. A seed's schedule changes with the code."""

from random import Random

from celery_singleton_lock.store.messages import AcquireRequest, Denied, LockSpec, Reason
from celery_singleton_lock.task.decision import Action
from celery_singleton_lock.worker.scheduler import commands, events
from celery_singleton_lock.worker.scheduler.core import Scheduler

SPEC = LockSpec(ttl=60, limit=1, worker="worker", task="task")
REQUEST = AcquireRequest(SPEC, ("key",), id="id", message_id="id/0/0", delivery_id="delivery")


def create_scheduler():
    scheduler = Scheduler(Random(0), tags_survive_reconnect=True)
    scheduler.handle_event(events.ConnectionOpened(), 0)
    return scheduler


def test_an_expired_call_that_the_store_has_forgotten_is_dropped():
    scheduler = create_scheduler()
    scheduler.handle_event(events.MessageArrived(REQUEST, events.WaitOptions(), expires_at=1), 2)

    emitted = scheduler.handle_event(events.StoreReplied("delivery", Denied(Reason.MISSED)), 2)

    assert commands.DropTask("delivery", None) in emitted
    assert commands.Dispatch not in map(type, emitted)


def test_a_run_whose_acknowledgement_is_lost_is_recorded_again_after_a_loss_of_data():
    scheduler = create_scheduler()
    scheduler.handle_event(events.MessageArrived(REQUEST, events.WaitOptions()), 0)
    scheduler.handle_event(events.TaskFinished("delivery", "success", True, False, False, 1), 1)
    [record] = scheduler.handle_event(events.ConnectionLost(), 2)

    assert record.withdrawal.has_run
    assert scheduler.handle_event(events.EpochChanged(), 3) == [record]


def test_a_waiter_whose_republish_has_no_reply_may_have_a_duplicate():
    scheduler = create_scheduler()
    scheduler.handle_event(events.MessageArrived(REQUEST, events.WaitOptions(), "queue"), 0)
    scheduler.handle_event(events.DispatchRecalled("delivery"), 1)

    emitted = scheduler.handle_event(events.ReturnCompleted("delivery", False, True), 2)

    [enqueue] = [command for command in emitted if isinstance(command, commands.Enqueue)]
    assert enqueue.request.has_duplicate


def test_a_waiter_that_is_denied_by_its_own_lost_grant_polls_without_using_retries():
    scheduler = create_scheduler()
    scheduler.handle_event(events.MessageArrived(REQUEST, events.WaitOptions(max_retries=1)), 0)
    denial = Denied(Reason.HELD_BY_PARENT, "key")  # with no ticket, so no notification follows
    deferral = events.PoolDeferred("delivery", None, denial, Action.WAIT, False, 1)
    scheduler.handle_event(deferral, 0)
    scheduler.handle_event(events.TimerTicked(1), 0.8)  # its RETRY is stored

    emitted = scheduler.handle_event(events.TimerTicked(1), 1)

    [enqueue] = [command for command in emitted if isinstance(command, commands.Enqueue)]
    assert enqueue.request.denial_count == 0
