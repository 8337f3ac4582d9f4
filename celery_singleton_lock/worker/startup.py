"""Hooks into a worker's start. Senders import this too, so it loads none of Celery's worker."""

from typing import Any

from billiard import current_process
from celery import bootsteps, signals

from ..lease import interrupts
from ..task import shutdown
from ..task.base import validate
from ..task.runtime import host
from ..watchdog import process_group
from .brokers.support import validate_broker


class LockStep(bootsteps.Step):
    """Validates the app. An error here, unlike one in a signal receiver, stops the worker."""

    def __init__(self, worker: Any, **_: object) -> None:
        validate(worker.app)
        validate_broker(worker.app)
        # A test embeds a bare WorkController, or runs its worker on another thread.
        if hasattr(worker, "install_platform_tweaks") and interrupts.install_signal_handler():
            host.become_worker(worker.hostname)
        worker.app.steps["consumer"].add(f"{__package__}.step:WaitingStep")


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _add_step(sender: Any, **_: object) -> None:
    sender.app.steps["worker"].add(LockStep)


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _on_process_init(sender: str | None, **_: object) -> None:
    if current_process().name != "MainProcess":  # the solo pool sends this signal too
        host.become_pool_process(sender)
        signals.task_prerun.connect(_on_task_start)


def _on_task_start(task: Any, **_: object) -> None:
    if not task.request.is_eager:  # an eager task starts inside one whose time limit is running
        process_group.rejoin_worker_group()


@signals.worker_shutting_down.connect  # type: ignore[untyped-decorator]
def _on_shutdown(how: str, **_: object) -> None:
    shutdown.set_draining(how == "Warm")
