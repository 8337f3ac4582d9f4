"""Parsing of `lock_rate` and `Limit`."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

from ..errors import LockConfigError
from .readers import read_limit

type RateSpec = str | tuple[int, float | timedelta]
type Rates = tuple[tuple[int, int], ...]  # each a count, and a period in milliseconds

_MAX_COUNT = 10**9
_MAX_RATES = 8  # on one key
_DAY = 86_400_000
_MIN_PERIOD, _MAX_PERIOD = 10, 366 * _DAY
_UNITS = {
    name: milliseconds
    for names, milliseconds in {
        "ms millisecond milliseconds": 1,
        "s sec secs second seconds": 1000,
        "m min mins minute minutes": 60_000,
        "h hr hrs hour hours": 3_600_000,
        "d day days": _DAY,
        "w week weeks": 7 * _DAY,
    }.items()
    for name in names.split()
}
_NUMBER = r"\d{1,12}(?:\.\d{1,9})?"
_RATE = re.compile(rf"({_NUMBER})\s*(?:/|per)\s*({_NUMBER})?\s*([a-z]+)", re.ASCII)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")


@lru_cache(maxsize=256)  # a key function may build a Limit for each call
def _parse_rate(text: str) -> tuple[Fraction, Fraction] | None:
    match = _RATE.fullmatch(_THOUSANDS_SEPARATOR.sub("", text.strip().lower()))
    if not (match and match[3] in _UNITS):
        return None
    return Fraction(match[1]), Fraction(match[2] or 1) * _UNITS[match[3]]


def _read_rate(value: object) -> tuple[int, int] | None:
    """Return the count and the period of `value`, or None if it is not a valid rate."""
    match value:
        case str():
            rate = _parse_rate(value)
        case (int(count), timedelta() as period):
            rate = _parse_rate(f"{count}/{period.total_seconds():f}s")
        case (int(count), int(period) | float(period)):
            rate = _parse_rate(f"{count}/{period}s")
        case _:
            return None
    if not (rate and rate[0]):
        return None
    # The count is an integer, so "0.5/s" is one in 2 s, and "2.5/s" is two in 0.8 s.
    count = max(int(rate[0]), 1)
    milliseconds = -int(-rate[1] * count // rate[0])
    is_valid = count <= _MAX_COUNT and _MIN_PERIOD <= milliseconds <= _MAX_PERIOD
    return (count, milliseconds) if is_valid else None


def read_rates(name: str, value: Any) -> Rates:
    """Return the rates that `value`, of the option or parameter `name`, gives."""
    is_list = isinstance(value, list | tuple | set | frozenset) and not _read_rate(value)
    rates = [_read_rate(each) for each in (value if is_list else [value])]
    if not (0 < len(rates) <= _MAX_RATES and all(rates)):
        raise LockConfigError(
            f'{name} is {value!r}. Give a rate such as "10/s", "600/min", "1000/h", "10000/day", '
            f'"5/10s" or (5, timedelta(seconds=10)), or a list of up to {_MAX_RATES} rates. '
            "The count must be above 0, and the period from 10 ms to a year."
        )
    return tuple(sorted(set(filter(None, rates))))


@dataclass(frozen=True)
class Limit:
    """At most `limit` bodies at once on one key, and at most `rate` starts.

    Use it as a value in a `lock_key` dict, or as the `limit` of `Locks.hold`.
    """

    limit: int | Literal["shared"] = 1
    rate: RateSpec | list[RateSpec] | list[str] | tuple[RateSpec, ...] | None = None
    _parsed: tuple[int, Rates] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        rates = () if self.rate is None else read_rates("Limit's rate", self.rate)
        object.__setattr__(self, "_parsed", (read_limit("Limit's limit", self.limit), rates))


def read_limit_and_rates(name: str, value: object) -> tuple[int, Rates]:
    """Read `value`, which is a Limit or as `lock_limit`."""
    return value._parsed if isinstance(value, Limit) else (read_limit(name, value), ())
