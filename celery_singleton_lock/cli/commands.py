"""The `locks` command group, and its inspection and repair commands."""

import io
import shlex
import sys
import time
from functools import partial

import click
from celery import Celery
from kombu import Connection
from kombu.exceptions import OperationalError

from ..config.keys import clean_keys
from ..locks import Locks
from ..store.calls import explain_key, explain_task_id
from ..store.history import TaskHistory
from ..store.messages import Missing
from ..store.status import printable
from ..task.routes import are_queues_empty
from ..task.runtime import get_runtime
from . import flow_control, output, reasons
from .checks import run_checks
from .context import list_constant_keys, list_queue_names, list_task_names, read_status, use_app

_FETCH_TIMEOUT = 1.0  # seconds in which a worker would fetch a message that has just been sent


@click.group()
def locks() -> None:
    """Inspect and control task locks."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a key may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")


locks.add_command(flow_control.pause_key)
locks.add_command(flow_control.resume_key)
locks.add_command(flow_control.set_limit)
locks.add_command(flow_control.cancel_waiters)


@locks.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_keys(as_json: bool) -> None:
    """List the keys that are held, waited for, claimed or under flow control."""
    with use_app() as app:
        statuses = Locks(app).list()
    if as_json:
        shown = "key", "holders", "waiting", "claims"
        flow_control_fields = "is_paused", "paused_for", "limit_override", "rates"
        names = *shown, *flow_control_fields
        keys = [{name: getattr(status, name) for name in names} for status in statuses]
        output.print_json(keys)
    elif statuses:
        output.print_keys(statuses)
    else:
        click.echo("No key is held.")


@locks.command()
@click.argument("key", required=False)
@click.option("--task", metavar="NAME", help="Show a task's history instead of a key.")
@click.option("--id", "task_id", metavar="TASK_ID", help="Show why that call is not running.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show(key: str | None, task: str | None, task_id: str | None, as_json: bool) -> None:
    """Show the holders and waiters of KEY, and why each waiter is blocked."""
    if [key, task, task_id].count(None) != 2:
        raise click.UsageError("Give one of KEY, --task NAME and --id TASK_ID.")
    with use_app() as app:
        if key is not None:
            _show_key(app, key, as_json)
        elif task is not None:
            _show_task(app, task, as_json)
        elif task_id is not None:
            _show_task_id(app, task_id, as_json)


def _show_key(app: Celery, key: str, as_json: bool) -> None:
    status, store = read_status(app, key), get_runtime(app).manager.store
    calls = explain_key(store, status.key)
    if as_json:
        output.print_json({**output.get_fields(status), "calls": calls})
        return
    output.print_lines(output.describe_key(status, map(reasons.describe_call, calls)))
    if status.holders or status.waiting or status.claims or output.list_flow_controls(status):
        return
    if reasons.is_uuid(key) or explain_task_id(store, key):
        output.print_lines([f"That looks like a task id. Try: locks show --id {shlex.quote(key)}"])
    else:
        output.suggest_names(key, "keys in use", [other.key for other in Locks(app).list()])


def _show_task_id(app: Celery, task_id: str, as_json: bool) -> None:
    calls = explain_task_id(get_runtime(app).manager.store, task_id)
    if as_json:
        output.print_json(calls)
    else:
        output.print_lines(reasons.describe_task_id(task_id, calls))


def _show_task(app: Celery, task: str, as_json: bool) -> None:
    store = get_runtime(app).manager.store
    known = {history.task: history for history in store.read_fleet_history().tasks}
    history, statuses = known.get(task) or TaskHistory(task), store.list_keys_in_use(task)
    if as_json:
        output.print_json({**output.build_task_report(history), "keys": statuses})
        return
    output.print_lines(output.describe_task(history))
    if statuses:
        click.echo("Keys that it holds, waits for or has claimed:")
        output.print_keys(statuses)
    if task not in known and task not in (names := list_task_names(app)):
        click.echo("This app has no locked task of that name.")
        output.suggest_names(task, "tasks", sorted({*known, *names}))


@locks.command()
@click.argument("key")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def revoke(key: str, yes: bool) -> None:
    """Stop the holders of KEY. Clear its cooldown, claims and missing calls' queue positions."""
    with use_app() as app:
        status = read_status(app, key)
        calls = explain_key(get_runtime(app).manager.store, status.key)
        output.print_lines(output.describe_key(status, map(reasons.describe_call, calls)))
        expected = status.waiters and status.waiters[0].expected_within is not None
        if not (status.holders or status.claims or expected):
            raise click.ClickException("There is nothing to revoke.")
        if not yes:
            click.confirm("Revoke it? A running holder is interrupted", abort=True)
        Locks(app).revoke(status.key)
    if status.holders:
        click.echo("Revoked. The key is free once its holders have stopped.")
    else:
        click.echo(
            "Revoked. Its claims, and the queue positions of its missing calls, are cleared."
        )


def _exclude_queued(broker: Connection, candidates: set[Missing]) -> list[Missing]:
    """Return those of `candidates` whose message cannot still be in a queue of `broker`."""
    try:
        all_queues = {candidate.queues for candidate in candidates}
        is_empty = {queues: are_queues_empty(broker, queues) for queues in all_queues}
    except (OperationalError, *broker.connection_errors, *broker.channel_errors) as error:
        raise click.ClickException(
            f"Nothing was cleared: the queues of {broker.as_uri()} cannot be read "
            f"({type(error).__name__}). Check broker_url."
        ) from None
    return [candidate for candidate in candidates if is_empty[candidate.queues]]


@locks.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def clear(yes: bool) -> None:
    """After `celery purge`: stop waiting for every message that no queue or worker has."""
    with use_app() as app:
        store = get_runtime(app).manager.store
        with app.connection_for_read() as broker:  # which does not connect
            find = partial(store.find_missing, broker_delays=broker.transport.driver_type == "amqp")
            candidates = find()
            found = _exclude_queued(broker, candidates)
        if queued_count := len(candidates) - len(found):
            click.echo(f"Keeping {queued_count} whose queues still have messages.")
        if found:
            time.sleep(_FETCH_TIMEOUT)
            versions = {(item.field, item.version) for item in find()}
            found = [item for item in found if (item.field, item.version) in versions]
        if not found:
            click.echo("Nothing waits for a missing message.")
            return
        missing = sorted(found, key=lambda item: (item.keys, item.version))
        output.print_missing(missing)
        if not yes:
            click.confirm("Clear these?", abort=True)
        cleared = store.clear(missing[::-1])  # in queue order, each would be notified
    arrived = f" {len(missing) - cleared} have arrived since." * (cleared < len(missing))
    click.echo(f"Cleared {cleared}.{arrived}")


@locks.command()
def check() -> None:
    """Check every task's lock options, and the Redis in use."""
    with use_app() as app:
        findings = list(dict.fromkeys(run_checks(app)))
    for finding in findings:
        click.echo(f"{finding.level:<8}{printable(finding.text)}")
    if any(finding.level == "fault" for finding in findings):
        raise click.exceptions.Exit(1)


@locks.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Serve them, and do not print them.")
@click.option("--address", default="127.0.0.1", show_default=True, help="Where to listen.")
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Also export this key's rates.")
def metrics(port: int | None, address: str, keys: tuple[str, ...]) -> None:
    """Print the whole fleet's metrics for Prometheus."""
    try:
        import prometheus_client
    except ImportError:
        raise click.ClickException("Install celery-singleton-lock[metrics] for this.") from None
    from .metrics import LockCollector

    registry = prometheus_client.CollectorRegistry()
    with use_app() as app:
        store = get_runtime(app).manager.store
        store.open()
        task_names = list_task_names(app)
        all_keys = [key for item in (*list_constant_keys(app), *keys) for key in clean_keys(item)]
    registry.register(LockCollector(store, task_names, list_queue_names(app), all_keys))
    if port is None:
        click.echo(prometheus_client.generate_latest(registry), nl=False)
        return
    try:
        _, thread = prometheus_client.start_http_server(port, address, registry)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {address}:{port}: {error}.") from None
    thread.join()
