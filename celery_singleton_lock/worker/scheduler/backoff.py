"""How long a waiter waits before its next acquire request, if it is not notified."""

from ...store.messages import Denied, Reason
from .events import WaitOptions

_INITIAL_DELAY, _DEFAULT_MAX_DELAY = 5.0, 60.0
_POLL_INTERVAL = 1.0  # for the denials after which the store sends no notification
_MIN_GRANT_INTERVAL = 0.01  # seconds, until one has been measured
_MAX_ATTEMPT_RATE = (
    200  # per second, by all of a worker's waiters, so that they cannot starve a key
)
_MAX_DELAY = 540.0


def is_own_grant(denial: Denied) -> bool:
    """Return True if the holder is the waiter's own grant, whose reply was lost.

    The store gives that waiter no queue position, so the watchdog's release does not notify it.
    """
    return denial.reason is Reason.HELD_BY_PARENT and denial.ticket is None


def uses_retry(denial: Denied) -> bool:
    """Return True if `denial` counts toward lock_max_retries, and is announced as `lock_busy`."""
    return not (denial.is_outage or is_own_grant(denial) or denial.reason is Reason.PAUSED)


def compute_retry_delay(
    denial: Denied, denial_count: int, options: WaitOptions, waiter_count: int
) -> float:
    """Return seconds, before jitter, after `denial_count` earlier denials of this kind."""
    first = options.retry_delay or _INITIAL_DELAY
    last = options.retry_delay_max or max(first, _DEFAULT_MAX_DELAY)
    if denial.is_outage:
        first = min(first, _POLL_INTERVAL)
    delay: float = min(first * 2 ** min(denial_count, 40), last)
    if denial.reason in (Reason.QUIET, Reason.DUPLICATE) or is_own_grant(denial):
        delay = min(delay, denial.quiet_for + _POLL_INTERVAL)
    if not (options.retry_delay or options.retry_delay_max):
        expected_wait = denial.ahead * max(denial.mean_grant_interval, _MIN_GRANT_INTERVAL)
        if denial.ticket and denial.reason is Reason.PAUSED:  # which does not raise `denial_count`
            delay = last
        if denial.ticket and denial.rate:
            expected_wait = max(expected_wait, denial.ahead * denial.rate[1] / denial.rate[0])
        delay = max(delay, 4 * expected_wait)  # so that, after jitter, the notification comes first
    return min(max(delay, waiter_count / _MAX_ATTEMPT_RATE), _MAX_DELAY)
