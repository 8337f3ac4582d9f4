"""Reporting to Sentry and OpenTelemetry. Each is used only if the application has imported it."""

import sys
from collections.abc import Mapping
from typing import Any


def has_spans() -> bool:
    return "opentelemetry.instrumentation.celery" in sys.modules


def annotate_span(keys: tuple[str, ...], waited: float, outcome: str) -> None:
    attributes = {"keys": keys, "waited": waited, "outcome": outcome}
    named = {f"celery.lock.{name}": value for name, value in attributes.items()}
    sys.modules["opentelemetry.trace"].get_current_span().set_attributes(named)


def close_check_in(headers: Mapping[str, Any]) -> None:
    """Close the Sentry check-in in `headers`.

    Beat opens a check-in for each periodic call, and Sentry closes it only if the call runs.
    """
    slug, crons = headers.get("sentry-monitor-slug"), sys.modules.get("sentry_sdk.crons")
    if slug and crons:
        crons.capture_checkin(
            monitor_slug=slug,
            check_in_id=headers.get("sentry-monitor-check-in-id"),
            monitor_config=headers.get("sentry-monitor-config"),
            status="ok",
        )
