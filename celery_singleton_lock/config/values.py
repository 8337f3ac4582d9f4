"""A canonical encoding of an argument, which is the same before and after serialization."""

import datetime
import decimal
import enum
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from ..errors import LockConfigError
from .models import get_fields, has_fields, is_secret

_ADDRESS = re.compile(r"<[^<>]* at 0x[0-9a-fA-F]+")
_LOSSLESS_STR_PACKAGES = (
    "datetime",
    "fractions",
    "ipaddress",
    "pathlib",
    "pydantic",
    "pydantic_core",
    "uuid",
)
_JSON = json.JSONEncoder(separators=(",", ":"), sort_keys=True, ensure_ascii=False)
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def as_text(value: object) -> str:
    if type(value) in (str, int):
        return str(value)
    value = _normalize_value(value)
    return as_json(value) if isinstance(value, list | dict) else str(value)


def as_json(value: object) -> str:
    return _JSON.encode(value)


def encode_canonical(value: object) -> bytes:
    """Encode `value` so that different values differ. The result includes secrets: digest it."""
    return as_json(_normalize_value(value, _format_for_digest)).encode(errors="surrogatepass")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def contains_secret(value: object) -> bool:
    leaves: list[object] = []
    _normalize_value(value, leaves.append)
    return any(map(is_secret, leaves))


def _format_for_key(value: object) -> str:
    """Format `value` for a visible key. A secret becomes a digest."""
    if is_secret(value):
        return digest(encode_canonical(value))
    if _ADDRESS.search(text := str(value)):
        raise _build_type_error(value, "prints as a memory address, which differs in every process")
    return text


def _format_for_digest(value: Any) -> object:
    """Format `value` for the input of a digest. A secret becomes its value."""
    if is_secret(value):
        return _normalize_value(value.get_secret_value(), _format_for_digest)
    text = _format_for_key(value)
    package = type(value).__module__.partition(".")[0]
    if package not in _LOSSLESS_STR_PACKAGES or isinstance(value, Iterator):
        raise _build_type_error(value, "may print the same for different values")
    return text


def _build_type_error(value: object, cause: str) -> LockConfigError:
    fix = "Use one of its fields instead, as in {order.id}."
    return LockConfigError(f"a {type(value).__name__} {cause}. {fix}")


def _normalize_value(value: Any, fallback: Callable[[object], object] = _format_for_key) -> object:
    if type(value) in (str, int, bool, type(None)):
        return value
    match value:
        case enum.Enum():
            return _normalize_value(value.value, fallback)
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return int(value) if value.is_integer() else float(value)
        case bytes() | bytearray():
            return value.decode(errors="surrogateescape")
        case decimal.Decimal():
            value = value.normalize(_EXACT)
            return format(value, "f") if abs(value.adjusted()) < 100 else str(value)
        case datetime.datetime() if value.utcoffset() is not None:
            return value.astimezone(datetime.UTC).isoformat()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case list() | tuple():
            return [_normalize_value(item, fallback) for item in value]
        case Mapping():
            return {
                _normalize_name(name, fallback): _normalize_value(item, fallback)
                for name, item in value.items()
            }
        case Set():
            return sorted((_normalize_value(item, fallback) for item in value), key=as_json)
    if is_secret(value):
        return fallback(value)
    if has_fields(value):
        return _normalize_value(get_fields(value), fallback)
    if hasattr(value, "__json__"):  # kombu's hook
        return _normalize_value(value.__json__(), fallback)
    return fallback(value)


def _normalize_name(name: object, fallback: Callable[[object], object]) -> str:
    """Convert `name`, a dict's key, to text as JSON does."""
    plain = _normalize_value(name, fallback)
    return plain if isinstance(plain, str) else as_json(plain)
