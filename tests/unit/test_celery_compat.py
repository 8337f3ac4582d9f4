"""The private parts of Celery and kombu that we use still behave as celery_compat assumes."""

import socket
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery.concurrency.base import BasePool
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.control import Panel
from celery.worker.request import Request, create_request_cls
from kombu.asynchronous import Hub
from kombu.asynchronous.semaphore import LaxBoundedSemaphore
from kombu.asynchronous.timer import Timer
from kombu.common import QoS

from celery_singleton_lock.celery_compat.channels import change_prefetch
from celery_singleton_lock.celery_compat.consumers import (
    call_before_reconnecting,
    call_before_strategies,
    create_strategy,
    extend_scheduled,
    extend_strategies,
    intercept_requests,
    is_rate_limited,
    pass_rate_limit,
    refund_rate_limit,
    reposition_request,
)
from celery_singleton_lock.celery_compat.requests import (
    call_before_success,
    clear_eta,
    clear_message,
    get_request_context,
    get_request_fields,
    pack,
    remove_header,
    replace_tracer,
    unpack,
)
from celery_singleton_lock.celery_compat.settings import hide_setting
from celery_singleton_lock.celery_compat.tasks import get_task_body, rebuild_tracer
from celery_singleton_lock.worker.loop import ConsumerLoop


def test_a_request_moves_to_the_front():
    semaphore, order = LaxBoundedSemaphore(0), []
    for request in ("early", "woken"):
        semaphore.acquire(order.append, request)
    consumer = SimpleNamespace(controller=SimpleNamespace(semaphore=semaphore))
    reposition_request(consumer, "not the last", len)
    reposition_request(consumer, request, lambda queued: queued.index("early"))
    semaphore.release()
    assert order == ["woken"]


@pytest.fixture
def consumer(app, double):
    """The consumer of a worker that has not started."""
    pool = BasePool(1, app=app)
    worker = SimpleNamespace(state=state, use_eventloop=False)
    consumer = Consumer(print, app=app, pool=pool, timer=Timer(), hostname="w", controller=worker)
    consumer.event_dispatcher = None
    yield consumer
    state.reset_state()


def deliver(consumer, task, strategy=None):
    message = build_request(task.app, task).message
    (strategy or consumer.strategies[task.name])(message, None, None, None, [])


def test_requests_are_intercepted_also_after_a_rate_limit(consumer, double):
    received, theirs = [], consumer.on_task_request
    assert intercept_requests(consumer, received.append) is theirs
    consumer.update_strategies()
    deliver(consumer, double)
    assert not is_rate_limited(consumer, double)

    double.rate_limit = "100/s"
    consumer.reset_rate_limits()
    assert is_rate_limited(consumer, double)
    pass_rate_limit(consumer, received[0])
    assert [request.task for request in received] == [double, double]


def test_a_refund_lets_one_more_through_a_rate_limit(consumer, double):
    double.rate_limit = "1/h"
    consumer.reset_rate_limits()
    bucket = consumer.task_buckets[double.name]
    assert [bucket.can_consume(), bucket.can_consume()] == [True, False]
    refund_rate_limit(consumer, double)
    refund_rate_limit(consumer, double)
    assert [bucket.can_consume(), bucket.can_consume()] == [True, False]


def test_strategies_are_extended_and_make_our_requests(consumer, double):
    class CustomRequest(Request): ...

    calls = []
    intercept_requests(consumer, calls.append)
    call_before_strategies(consumer, lambda: calls.append(dict(consumer.strategies)))
    extend_strategies(consumer, lambda task, _: create_strategy(consumer, task, CustomRequest))
    consumer.update_strategies()
    deliver(consumer, double)
    assert calls[0] == {} and isinstance(calls[1], CustomRequest)
    assert double.Request is not CustomRequest


def test_before_reconnecting(consumer):
    class HookError(Exception): ...

    call_before_reconnecting(consumer, Mock(side_effect=HookError))
    with pytest.raises(HookError):
        consumer.on_connection_error_after_connected(OSError())


def test_scheduled_is_extended(consumer):
    panel = SimpleNamespace(data=dict(Panel.data))
    extend_scheduled(panel, lambda given: [{"ours": given is consumer}])
    assert panel.data["scheduled"](SimpleNamespace(consumer=consumer)) == [{"ours": True}]


def test_a_rebuilt_tracer_calls_the_tasks_own_call(app, double):
    request = build_request(app, double)
    type(double).__call__ = lambda self, n: "ours"
    rebuild_tracer(double)
    assert double.__trace__(request.id, [1], {}, request.request_dict).retval == "ours"


def test_a_hidden_setting_is_not_reported(app):
    app.conf.pinned_by_a_test = "visible"
    assert "visible" in app.bugreport()
    hide_setting("pinned_by_a_test")
    assert "visible" not in app.bugreport()


def build_request(app, task, **options):
    """Build a request as a worker's strategy does, from a message sent through a broker."""
    with app.connection() as broker, broker.SimpleQueue("pins") as queue:
        task.apply_async((1,), producer=queue.producer, queue=queue.queue, **options)
        message = queue.get_nowait()
        message.ack()
    return Request(message, app=app, task=task, headers=dict(message.headers))


@pytest.fixture
def double(app):
    @app.task(name="double", shared=False, lazy=False)
    def double(n):
        return 2 * n

    return double


def test_a_requests_fields_context_and_eta(app, double):
    request = build_request(app, double, countdown=60, headers={"ours": 1, "theirs": 2})
    remove_header(request, "ours")
    get_request_fields(request)["added"] = 3
    context = get_request_context(request)
    assert [context.get(name) for name in ("ours", "theirs", "added")] == [None, 2, 3]
    assert request.eta
    clear_eta(request)
    assert not request.eta


def test_an_emptied_message_is_unpacked_whole(app, double):
    request = build_request(app, double, headers={"theirs": 2})
    packed, message = pack(request), request.message
    clear_message(message)
    assert message.body is None
    consumer = SimpleNamespace(app=app, hostname="w", event_dispatcher=None, connection_errors=())
    again = unpack(packed, Request, message, consumer, double)
    assert (again.id, list(again.args), again.request_dict["theirs"]) == (request.id, [1], 2)


def test_the_derived_request_class_calls_our_tracer_and_our_step(app, double):
    calls = []
    pool = SimpleNamespace(apply_async=lambda function, args, **_: calls.append(function(*args)))
    pool.is_green = False
    derived = create_request_cls(Request, double, pool, "w", None, app=app)
    replace_tracer(derived, lambda request, default: (lambda *args: args[:3], "first"))
    call_before_success(derived, lambda request, outcome: calls.append(outcome))
    request = derived(build_request(app, double).message, app=app, task=double)
    request.execute_using_pool(pool)
    request.on_success((0, "2", 0.1))
    assert calls == [("first", "double", request.id), (0, "2", 0.1)]


def test_body_of_looks_inside_autoretry(app):
    def body(): ...

    task = app.task(autoretry_for=(OSError,), shared=False)(body)
    assert task.run is not body
    assert get_task_body(task) is body


def test_change_prefetch():
    counts = []
    qos = QoS(lambda prefetch_count: counts.append(prefetch_count), 4)
    for by in (3, -2):
        change_prefetch(SimpleNamespace(qos=qos), by)
        qos.update()
    assert counts == [7, 5]


def test_a_job_that_another_job_adds_does_not_wait_for_a_timer():
    hub, ran = Hub(), []
    loop = ConsumerLoop(SimpleNamespace(hub=hub), lambda: None, nullcontext())
    reader, writer = socket.socketpair()
    with reader, writer, closing(hub):
        hub.add_reader(reader, print)  # or the hub would sleep, and not poll
        hub.call_later(30, print)
        loop.call(lambda: loop.call(lambda: (ran.append(True), writer.send(b"."))))
        started = time.monotonic()
        while not ran:
            next(hub.loop)
    assert time.monotonic() - started < 0.9  # the hub polls for a second at most
