"""Readers, which parse an option's value or raise LockConfigError."""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ..errors import LockConfigError

SHARED = 1000  # the highest limit: one key's record is read whole by each script

Reader = Callable[[str, Any], Any]


def _parse_number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        return math.nan


def build_duration_reader(minimum: float, maximum: float) -> Reader:
    def read(name: str, value: Any) -> float:
        number = value.total_seconds() if isinstance(value, timedelta) else _parse_number(value)
        if not minimum <= number <= maximum:
            raise LockConfigError(
                f"{name} is {value!r}. Give seconds, or a timedelta, from {minimum} to {maximum}."
            )
        return number

    return read


def build_count_reader(minimum: int, maximum: int) -> Reader:
    def read(name: str, value: Any) -> int:
        number = _parse_number(value)
        if not (minimum <= number <= maximum and number.is_integer()):
            raise LockConfigError(
                f"{name} is {value!r}. Give a whole number, {minimum} to {maximum}."
            )
        return int(number)

    return read


def build_choice_reader(*choices: object, **aliases: object) -> Reader:
    aliases.update({str(option).lower(): option for option in choices})

    def read(name: str, value: Any) -> object:
        text = str(getattr(value, "value", value)).strip().lower()
        if text not in aliases:
            raise LockConfigError(f"{name} is {value!r}. Use {' or '.join(map(repr, choices))}.")
        return aliases[text]

    return read


def read_limit(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().lower() == "shared":
        return SHARED
    try:
        return int(build_count_reader(1, SHARED)(name, value))
    except LockConfigError as error:
        raise LockConfigError(f'{str(error).removesuffix(".")}, or "shared".') from None
