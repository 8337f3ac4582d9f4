"""A model of Celery's consumer, around the real `LockService`, heartbeat thread and watchdog."""

import math
from functools import partial
from types import SimpleNamespace

from celery_singleton_lock.watchdog.watchdog import Watchdog
from celery_singleton_lock.worker.heartbeat import HeartbeatThread
from celery_singleton_lock.worker.scheduler.commands import ResumeFetching, SuspendFetching
from celery_singleton_lock.worker.service import LockService

from .broker import VISIBILITY_TIMEOUT, BrokerConnection
from .kernel import Process, Queue
from .lock_server import Link
from .pool import Pool
from .request import Request
from .workload import TTL, app


class Hub:
    """Celery's event loop. It runs callbacks in order, and one that blocks delays the others."""

    _waker = None  # a new callback wakes it

    def __init__(self, kernel, process):
        self.callbacks = Queue(kernel)
        self._kernel, self._process = kernel, process
        self._timer = None
        kernel.start_thread(self._run_callbacks, process)

    def call_soon(self, callback, *args):
        self.callbacks.put(partial(callback, *args))

    def call_repeatedly(self, interval, callback, *args):
        def fire():
            if self._timer is fire:
                self.call_soon(callback, *args)
                self._kernel.call_later(interval, fire, self._process)

        self._timer = fire
        self._kernel.call_later(interval, fire, self._process)
        return SimpleNamespace(cancel=self.cancel_timer)

    def cancel_timer(self):
        self._timer = None

    def _run_callbacks(self):
        for callback in iter(self.callbacks.get, None):
            if self._kernel.random.random() < 0.1:  # other threads run first
                self._kernel.sleep(self._kernel.draw_latency())
            callback()


class Worker:
    # What the product reads from Celery's consumer.
    app, event_dispatcher = app, None
    disable_rate_limits = _maximum_prefetch_restored = True
    connection_errors, channel_errors = (ConnectionError,), ()

    def __init__(self, name, kernel, lock_server, broker_server, ledger):
        random, is_redis = kernel.random, broker_server.is_redis
        self.name, self.kernel, self.ledger = name, kernel, ledger
        self.processes = []
        self.main_process = self.create_process("main")
        self.link = Link(lock_server)
        self.hub = Hub(kernel, self.main_process)
        self.call_soon = self.hub.call_soon
        self.watchdog = Watchdog(self.link.create_store(), [TTL], in_worker=True)
        slot_count = random.choice([1, 2, 3, 4])
        self.pool = Pool(self, slot_count)
        republish_after = math.inf if is_redis else random.choice([1.5, 540, 540])
        prefetch_count = slot_count * random.choice([1, 4])
        self.broker = BrokerConnection(self, broker_server, prefetch_count, republish_after)
        self.task_consumer = self.broker
        self.add_task_queue = self.cancel_task_queue = None
        self.conninfo = SimpleNamespace(
            transport=SimpleNamespace(driver_type="redis" if is_redis else "amqp"),
            transport_options={},
            as_uri=lambda: "broker",
        )
        self.connection = self.service = self._heartbeat = None
        self.loss_detected_at = 0  # of its last broker connection
        self.is_stopping = self.was_killed = False
        kernel.start_thread(self._run_watchdog, self.create_process("watchdog"))
        self.hub.call_soon(self._start)

    @property
    def is_alive(self):
        return self.main_process.is_alive

    def create_process(self, role):
        self.processes.append(Process(f"{self.name}.{role}"))
        return self.processes[-1]

    def _run_watchdog(self):
        while True:
            self.watchdog.step()

    def _start(self):
        self.service = LockService(self, self.link.create_store(), self.pool)
        self.service.queues.list_shared_names = lambda: ("celery",)
        for command_type, is_fetching in ((SuspendFetching, False), (ResumeFetching, True)):
            self.service.inbox.route(command_type, partial(self._set_fetching, is_fetching))
        self._trace_scheduler(self.service.inbox._scheduler)
        self._heartbeat = HeartbeatThread(self, self.service, self.link.create_store(), TTL)
        self._connect()

    def _set_fetching(self, is_fetching, _command):
        if self.broker.is_connected and not self.is_stopping:
            self.broker.is_consuming = is_fetching
            self.kernel.call_later(0, self.broker.server.deliver_messages)

    def _trace_scheduler(self, scheduler):
        def handle_and_log(event, now):
            commands = handle_event(event, now)
            if commands or type(event).__name__ != "TimerTicked":
                self.kernel.log(self.name, (event, *commands))
            return commands

        self.scheduler, handle_event = scheduler, scheduler.handle_event
        scheduler.handle_event = handle_and_log

    def _connect(self):
        self.connection = True
        self.broker.connect()
        self.service.open_connection()

    def receive_message(self, message):
        if message.channel_number != self.broker.channel_number or self.is_stopping:
            return  # the closing channel restores it
        request = Request(self, message)
        if not request.revoke_if_expired():
            self.pool.reserved.add(request)
            self.service.receive(request)

    def report_body_start(self, delivery_id):
        report = partial(self.service.on_pool_body_start, delivery_id)
        self.kernel.call_later(self.kernel.draw_latency(), report, self.main_process)

    def store_state(self, call, state, reason=None):
        self.kernel.log(self.name, f"stores {state} for {call.id} {reason or ''}")
        self.ledger.store_state(call, state, reason)

    # Faults

    def stall(self, duration, *, is_whole_worker):
        for process in self.processes if is_whole_worker else [self.main_process]:
            process.stalled_until = max(process.stalled_until, self.kernel.now + duration)
        self.kernel.call_later(duration, self.broker.server.deliver_messages)

    def kill(self):
        self.was_killed = True
        self._exit()

    def _exit(self):
        for slot in self.pool.slots:
            slot.kill(0)
        for process in self.processes:
            process.is_alive = False
        self.broker.cut()
        restore = partial(self.broker.server.restore_messages_of, self.broker)
        self.kernel.call_later(VISIBILITY_TIMEOUT, restore)

    def cut_connection(self, duration):
        if self.broker.is_connected and not self.is_stopping:
            self.broker.cut()
            self.loss_detected_at = math.inf
            detect_loss = partial(self.hub.call_soon, self._reconnect, duration)
            self.kernel.call_later(self.kernel.random.choice([0.001, 0.05, 0.2]), detect_loss)

    def _reconnect(self, duration):
        if self.is_stopping:
            return
        self.loss_detected_at = self.kernel.now
        self.service.lose_connection()
        self.connection = None
        self.broker.close_channel()
        self.hub.cancel_timer()
        self.pool.drop_queue()
        self.kernel.sleep(duration)
        self._connect()

    def shut_down(self):
        """A warm shutdown."""
        self.hub.call_soon(self._stop_consumer)

    def _stop_consumer(self):
        if not self.is_stopping:
            self.is_stopping = True
            self.pool.drop_queue()
            self.service.stop()
            self.broker.stop_fetching()
            self._wait_for_pool()

    def _wait_for_pool(self):
        if any(slot.request for slot in self.pool.slots):
            return self.kernel.call_later(0.05, partial(self.hub.call_soon, self._wait_for_pool))
        self.service.close()
        self._heartbeat.close()
        if self.broker.is_connected:
            self.broker.close_channel()
        self.kernel.sleep(0.1)  # for the watchdog's last releases
        self.kernel.log(self.name, "exits")
        return self._exit()
