"""The header that this package adds to a message that it registers or republishes."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec
from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware

from ..store.messages import AcquireRequest
from ..store.records import WIRE_NAMES, Record

HEADER = "singleton_lock"
# Distinguishes calls for which a caller chose the same id. Celery copies it to their retries.
NONCE_HEADER = "singleton_lock_nonce"
IN_PLACE_HEADER = "singleton_lock_in_place"  # see in_place.py
BEAT_HEADER = "celery_beat_task"
FORMAT = 1

_STORED_NAMES = WIRE_NAMES | {
    "never_drop": "kept",
    "has_duplicate": "copy",
    "sender_ticket": "call",
}
_Text = Annotated[str, msgspec.Meta(max_length=1000)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
Timestamp = Annotated[int, msgspec.Meta(ge=0, lt=10**14)]  # milliseconds on Redis's clock
_Ticket = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{16}\Z")]


class LockHeader(Record, frozen=True, kw_only=True, rename=_STORED_NAMES):
    """Stored as JSON. A later format may add fields, and must keep these."""

    format: int
    dedup_key: _Text = ""  # of a registered call
    since: _Seconds = 0  # the first denial, in Unix time
    denial_count: Annotated[int, msgspec.Meta(ge=0, lt=10**12)] = 0  # toward lock_max_retries
    ticket: _Ticket = ""  # its queue position
    never_drop: bool = False
    has_duplicate: bool = False  # another delivery exists, whose result must not be overwritten
    sender_ticket: _Ticket = ""  # issued when its sender registered the call
    returned_by: _Text = ""  # the delivery id that republished the message
    route_id: _Text = ""  # on which its sender registered the call
    sent_at: Timestamp = 0
    periodic_ticket: _Ticket = ""  # issued when beat sent the call
    coalesced_into: _Text = ""  # from version 0.2: an earlier periodic call that had not started
    delay: _Seconds = 0  # from version 0.1: the offset of the eta that made the message wait


NO_HEADER = LockHeader(format=FORMAT)


def build_header(request: AcquireRequest, since: float) -> LockHeader:
    """Return the header with which the waiter `request` keeps its position if republished."""
    return LockHeader(
        format=FORMAT,
        dedup_key=request.dedup_key or "",
        since=since,
        denial_count=request.denial_count,
        ticket=request.ticket or "",
        returned_by=request.delivery_id or "",
        never_drop=request.never_drop,
        has_duplicate=request.has_duplicate,
        sender_ticket=request.sender_ticket or "",
        periodic_ticket=request.periodic_ticket or "",
    )


def build_message_id(headers: Mapping[str, Any], *, is_registered: bool = True) -> str:
    """Return an id that all deliveries of a message share, and a retry or replacement does not.

    The id includes the nonce in `headers` only if `is_registered`. Otherwise the checksum does.
    """
    retries, nesting = headers.get("retries") or 0, headers.get("replaced_task_nesting") or 0
    message_id, nonce = f"{headers.get('id')}/{retries}/{nesting}", headers.get(NONCE_HEADER)
    return f"{message_id}/{nonce!s:.32}" if nonce and is_registered else message_id


def get_seconds_until(when: Any, app: Celery) -> float:
    """Return the seconds until `when`, a message's `countdown`, `eta` or `expires`."""
    if isinstance(when, str | datetime):
        moment = maybe_make_aware(maybe_iso8601(when), app.timezone)
        when = (moment - app.now()).total_seconds()
    return max(float(when), 0)


def decode_header[Header](value: Any, kind: type[Header]) -> Header | None:
    """Decode `value` as `kind`. Return None if it is invalid, so that the task still runs."""
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError, TypeError, UnicodeError, RecursionError:
        return None


def read_header(headers: Mapping[str, Any] | None) -> LockHeader:
    value = headers and headers.get(HEADER)
    return (value and decode_header(value, LockHeader)) or NO_HEADER
