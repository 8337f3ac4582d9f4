"""The commands that change what may start on a key."""

import re
from collections import Counter
from contextlib import suppress

import click
from celery import Celery

from ..config.rates import read_rates
from ..config.readers import read_limit
from ..errors import LockConfigError
from ..locks import Locks
from . import output
from .context import read_status, use_app

_DURATION_PART = r"\d+(?:\.\d+)? *(?:[a-z]+ *|$)"


def parse_duration(text: str) -> float:
    """Return the seconds of `text`: a number of seconds, or parts with the units of a rate."""
    parts = re.findall(_DURATION_PART, normalized := text.strip().lower())
    with suppress(LockConfigError):
        if parts and "".join(parts) == normalized:
            periods = [f"{normalized}s"] if re.fullmatch(r"[\d.]+", normalized) else parts
            return sum(read_rates("--for", f"1/{period}")[0][1] for period in periods) / 1000
    raise ValueError(f"{text!r}. Give a duration above 0, such as 30s, 5m, 1h30m or 2d.")


def _print_flow_control(app: Celery, key: str) -> None:
    status = Locks(app).status(key)
    controls = ", ".join(output.list_flow_controls(status)) or "no pause or limit override"
    output.print_lines(
        [f"Key {key!r}: {controls}. {len(status.holders)} holding, {status.waiting} waiting."]
    )


@click.command("pause")
@click.argument("key")
@click.option("--for", "duration", type=parse_duration, metavar="DURATION", help="Such as 5m.")
def pause_key(key: str, duration: float | None) -> None:
    """Start nothing on KEY until `resume`. Running bodies finish, and waiters keep their order."""
    with use_app() as app:
        key = read_status(app, key).key
        Locks(app).pause_key(key, duration)
        _print_flow_control(app, key)


@click.command("resume")
@click.argument("key")
def resume_key(key: str) -> None:
    """End the pause of KEY."""
    with use_app() as app:
        status = read_status(app, key)
        Locks(app).resume_key(status.key)  # also a pause that Redis has lost, and is restoring
        if status.is_paused:
            _print_flow_control(app, status.key)
        else:
            output.print_lines([f"Key {status.key!r} was not paused."])
            output.suggest_names(
                key, "paused keys", [s.key for s in Locks(app).list() if s.is_paused]
            )


@click.command("limit")
@click.argument("key")
@click.argument("limit_text", metavar="[N]", required=False)
@click.option("--reset", is_flag=True, help="Go back to the limits that the tasks set.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def set_limit(key: str, limit_text: str | None, reset: bool, yes: bool) -> None:
    """Let N bodies hold KEY at once, whatever limit their tasks set."""
    if (limit_text is not None) == reset:
        raise click.UsageError("Give either N or --reset.")
    with use_app() as app:
        key = read_status(app, key).key
        if limit_text is None:
            limit, question = None, f"Reset the limit of key {key!r} to that of its tasks?"
        else:
            limit = read_limit("N", int(limit_text) if limit_text.isdecimal() else limit_text)
            question = f"Let up to {limit} bodies hold key {key!r} at once?"
        if not yes:
            _print_flow_control(app, key)
            click.confirm(question, abort=True)
        if limit is None:
            Locks(app).reset_limit(key)
        else:
            Locks(app).set_limit(key, limit)
        _print_flow_control(app, key)


@click.command("cancel")
@click.argument("key")
@click.option("--task", metavar="NAME", help="Cancel only the calls of this task.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def cancel_waiters(key: str, task: str | None, yes: bool) -> None:
    """End the calls that wait for KEY as drops. Running bodies are not affected."""
    with use_app() as app:
        key = read_status(app, key).key
        is_confirmed = yes or _confirm_cancel(app, key, task)
        cancelled_count = Locks(app).cancel_waiters(key, task) if is_confirmed else 0
    click.echo(f"Cancelled {cancelled_count}.")


def _confirm_cancel(app: Celery, key: str, task: str | None) -> bool:
    """List the waiters of `key` by task, and ask. Return False if `task` selects none."""
    counts = Counter(waiter.task_name or "Locks.hold" for waiter in Locks(app).iter_waiters(key))
    heading = f"Key {key!r} has {counts.total()} waiting" + (":" if counts else ".")
    output.print_lines([heading, *(f"  {name}: {count}" for name, count in counts.most_common())])
    selected_count = counts.total() if task is None else counts[task]
    question = f"Cancel {selected_count}? They will never run"
    return selected_count > 0 and click.confirm(question, abort=True)
