"""A model of `task/sending.py`: register each call if its options need that, then publish it."""

import math

from celery_singleton_lock.store.messages import Merged, SendRequest
from celery_singleton_lock.store.records import dumps, replace
from celery_singleton_lock.task.header import BEAT_HEADER, HEADER, NO_HEADER, build_message_id
from celery_singleton_lock.task.routes import build_route


def send_calls(kernel, store, broker, calls):
    """Send `calls` from one thread, so that their order is defined."""
    for call in calls:
        kernel.sleep(call.send_delay)
        headers, header, registration = {"id": call.id}, NO_HEADER, None
        if call.options.is_registered:
            registration = _build_registration(call, build_message_id(headers))
            reply = store.send(registration)
            if isinstance(reply, Merged):
                call.sent_at, call.state, call.merged_into = kernel.now, "MERGED", reply.task_id
                kernel.log("sender", f"merges {call} into {reply.task_id}")
                continue
            header = replace(header, dedup_key=reply.dedup_key, sender_ticket=reply.ticket)
            header = replace(header, route_id=registration.route.id, sent_at=reply.sent_at)
        elif call.is_periodic:
            headers[BEAT_HEADER], header = (
                True,
                replace(header, periodic_ticket=store.draw_ticket()),
            )
        call.sent_at = kernel.now
        kernel.log("sender", f"publishes {call}")
        broker.publish(call, {**headers, HEADER: dumps(header)})
        if registration and reply.must_confirm:
            store.send(replace(registration, published=reply.ticket))


def _build_registration(call, message_id):
    task, unique = call.task, call.options.unique
    spec, resolved = (
        task._lock_policy.get_message_spec(),
        task._lock_policy.resolve_keys((), call.kwargs),
    )
    return SendRequest(
        spec,
        resolved.keys,
        resolved.dedup_key,
        call.id,
        message_id,
        resolved.limits,
        expires_in=call.expires_in if call.expires_in < math.inf else 0,
        claims=bool(unique),
        may_merge=bool(unique),
        while_running=unique is True,
        route=build_route(task.app, task.name, "", "celery", 0, spec.missing_after),
    )
