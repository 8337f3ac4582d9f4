"""What a worker checks and sets up as it starts."""

import textwrap

import pytest

from harness.process import CELERY, Process, find_free_port, wait_until


@pytest.mark.parametrize(
    ("source", "message"),
    [
        # This app does not import celery_singleton_lock.
        ("@app.task(lock_key='k')", "Task shop.charge: lock_key has no effect"),
        ("@app.task(base=LockedTask, lock_ttl=0)", "Task shop.charge: lock_ttl is 0"),
        ("@app.task(base=LockedTask)\ndef rows(): yield\n", "generator"),
        ("app.conf.broker_url = 'memory://'\n@app.task(base=LockedTask)", "Set lock_url"),
        ("app.conf.lock_url = 'memory://'\n@app.task(base=LockedTask)", "is for tests"),
        (
            "app.conf.lock_client_factory = lambda: __import__('redis').Redis(port=PORT)\n"
            "@app.task(base=LockedTask)",
            "import path of a function",
        ),
    ],
)
def test_a_fault_stops_the_worker_at_start(fleet, source, message):
    (fleet.output_directory / "shop.py").write_text(
        textwrap.dedent(f"""
            from celery import Celery
            {"from celery_singleton_lock import LockedTask" if "LockedTask" in source else ""}
            PORT = {find_free_port()}
            app = Celery(broker="redis://:hunter%d@127.0.0.1:%d" % (2, PORT))
        """)
        + f"{source}\ndef charge(): pass\n"
    )
    command = [*CELERY, "-A", "shop", "worker", "-c", "1"]
    worker = fleet.add_teardown(
        Process("worker", command, fleet.output_directory, cwd=fleet.output_directory)
    )
    wait_until(lambda: worker.status == "exited")

    assert worker.popen.returncode != 0
    assert message in worker.logs()
    assert "hunter2" not in worker.logs()


@pytest.mark.parametrize("options", ["lock_ttl=5", "lock_wait=5, lock_limit=2, lock_tll=1"])
def test_an_app_that_never_imports_the_package_may_use_the_same_names(fleet, options):
    (fleet.output_directory / "shop.py").write_text(
        f"from celery import Celery\napp = Celery(broker={fleet.redis.url!r})\n"
        f"@app.task({options})\ndef charge(): pass\n"
    )
    command = [*CELERY, "-A", "shop", "worker", "-P", "solo", "-l", "INFO", "--without-mingle"]
    worker = fleet.add_teardown(
        Process("worker", command, fleet.output_directory, cwd=fleet.output_directory)
    )
    worker.wait_for_output("ready.")
    fleet.app.send_task("shop.charge")
    worker.wait_for_output("succeeded")
