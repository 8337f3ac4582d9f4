"""The base class and JSON encoding of every record that is sent between processes."""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

__all__ = ["Record", "dumps", "loads", "replace"]


def _convert_to_str(value: Any) -> str:
    """Convert `value`, of a str subclass such as Django's or NumPy's, to a plain str."""
    return str.__str__(value)


_encode = msgspec.json.Encoder(enc_hook=_convert_to_str).encode


# Field names in the scripts and the stored format. lua/lib/schema.lua has the same map.
WIRE_NAMES = {
    "message_id": "attempt",
    "delivery_id": "delivery",
    "dedup_key": "job",
    "denial_count": "refusals",
    "is_registered": "noted",
    "periodic_ticket": "tick",
    "coalesced_into": "covered_by",
    "external_lease_ms": "listed",
    "is_requeued": "handed_back",
    "registry_version": "roster_version",
}


class Record(msgspec.Struct, frozen=True, omit_defaults=True, rename=WIRE_NAMES):
    """A field with its default value is omitted, because Lua treats 0 and null as true."""


def dumps(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # a task id or a host name, unlike a key, may have surrogates
        plain = msgspec.to_builtins(value, enc_hook=_convert_to_str)
        return json.dumps(plain, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def loads(data: bytes) -> Any:
    return json.loads(data.decode(errors="replace"))
