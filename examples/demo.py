"""`make demo`: a flash sale, a shared API and a beat job, on a private Redis and two workers."""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress

from celery import group

from celery_singleton_lock import Locks
from harness.flower import COLUMNS
from harness.process import CELERY, Process, find_free_port, wait_until
from harness.servers import Redis

STOCK, BUYERS = 3, 8
LARGE_CALL_COUNT, SMALL_TENANTS = 40, ("small-1", "small-2", "small-3")


class Timeline:
    """Prints the events that Flower would see."""

    def __init__(self, app):
        self.finished = self.skipped = 0
        self._listening = threading.Event()
        self.restart(shows_starts=False)
        threading.Thread(target=self._listen, args=(app,), daemon=True).start()
        self._listening.wait()

    def restart(self, shows_starts):
        self._start, self._shows_starts = None, shows_starts
        self.finished = self.skipped = 0

    def _listen(self, app):
        with suppress(Exception), app.connection() as connection:  # it ends with Redis
            receiver = app.events.Receiver(connection, handlers={"*": self._show})
            receiver.on_consume_ready = lambda *_, **__: self._listening.set()
            receiver.capture(wakeup=False)

    def _show(self, event):
        kind = event["type"]
        if kind == "task-received":
            self._start = self._start or event["timestamp"]
            if self._shows_starts:
                self._print(event, "received")
        elif kind == "task-succeeded":
            self._print(event, event["result"].strip("'"))
            self.finished += 1
        elif kind == "task-skipped":
            holder = event["result"].rpartition("] on ")[2]
            self._print(event, f"SKIPPED: the report has been running on {holder}")
            self.skipped += 1

    def _print(self, event, text):
        if self._start and self._shows_starts is not None:
            seconds = event["timestamp"] - self._start
            print(f"  {seconds:4.1f} s  {event['hostname']:<12}  {text}")

    def stop(self):
        self._shows_starts = None


def run_sale(title, task, database, timeline):
    print(f"\n{title}: {BUYERS} buyers, {STOCK} in stock")
    database.set("stock:sneakers", STOCK)
    database.delete("orders:sneakers")
    timeline.restart(shows_starts=False)
    group(task.s("sneakers", f"buyer {n + 1}") for n in range(BUYERS)).apply_async(
        ignore_result=True
    )
    wait_until(lambda: timeline.finished == BUYERS)
    sold = database.llen("orders:sneakers")
    print(f"  Sold {sold} of {STOCK}" + (": OVERSOLD." if sold > STOCK else ", exactly."))


def share_api(task, rate, database):
    def read_starts(tenant):
        return [float(start) for start in database.lrange(f"api:calls:{tenant}", 0, -1)]

    print(f"\nAn API that allows {rate} calls a second, shared by one large tenant and three small")
    sent_at = {"large": time.time()}
    for _ in range(LARGE_CALL_COUNT):
        task.delay("large")
    wait_until(lambda: len(read_starts("large")) >= 3)
    for tenant in SMALL_TENANTS:
        sent_at[tenant] = time.time()
        task.delay(tenant)
    wait_until(lambda: len(read_starts("large")) == LARGE_CALL_COUNT)
    wait_until(lambda: all(map(read_starts, SMALL_TENANTS)))

    large_starts = read_starts("large")
    seconds = large_starts[-1] - sent_at["large"]
    print(f"  large    sent {LARGE_CALL_COUNT} calls first, which took {seconds:.1f} s")
    for tenant in SMALL_TENANTS:
        [start] = read_starts(tenant)
        overtaken_count = sum(large_start > start for large_start in large_starts)
        seconds = start - sent_at[tenant]
        print(f"  {tenant}  waited {seconds:.1f} s, and started before {overtaken_count} of those")


def main(output_directory, cleanup, keep_running):
    def add_cleanup(process):
        cleanup.callback(process.teardown)
        return process

    def celery(name, *arguments):
        return add_cleanup(
            Process(name, [*CELERY, "-A", "examples.app", *arguments], output_directory)
        )

    print("Starting Redis and two workers...")
    redis = add_cleanup(Redis(output_directory))
    redis.ready()
    os.environ["REDIS_URL"] = redis.url
    from .flash_sale import app, buy, buy_without_lock, database  # which read that variable
    from .shared_api import CALLS_PER_SECOND, call_api

    arguments = "worker", "-c", 2, "-l", "INFO", "--without-mingle"
    workers = [celery(name, *arguments, "-n", f"{name}@demo") for name in ("alpha", "beta")]
    if keep_running:
        port = find_free_port()
        celery("flower", "flower", "--address=127.0.0.1", f"--port={port}", COLUMNS)
    for worker in workers:
        worker.wait_for_output(" ready.")
    wait_until(lambda: not Locks(app).status("any").quiet_for)
    timeline = Timeline(app)

    run_sale("A flash sale WITHOUT the lock", buy_without_lock, database, timeline)
    run_sale("The same sale WITH the lock", buy, database, timeline)
    timeline.stop()
    share_api(call_api, CALLS_PER_SECOND, database)
    wait_until(lambda: timeline.finished == BUYERS + LARGE_CALL_COUNT + len(SMALL_TENANTS))

    print("\nA report of 2.5 s that beat sends every second")
    timeline.restart(shows_starts=True)
    celery("beat", "beat", "-s", f"{output_directory}/schedule")
    wait_until(lambda: timeline.finished >= 2)
    timeline.stop()
    print(f"  {timeline.finished} runs, {timeline.skipped} calls skipped.")

    if keep_running:
        print(f"\nFlower is at http://127.0.0.1:{port}/tasks. Press Ctrl-C to stop.")
        while True:
            time.sleep(60)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", action="store_true", help="keep running, with Flower")
    options = parser.parse_args()
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory() as output_directory, ExitStack() as stack:
        main(output_directory, stack, options.flower)
