"""Typed methods for the Lua scripts. Each converts a driver error to LockUnavailable."""

import math
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, Literal

import msgspec
from redis.exceptions import RedisClusterException, RedisError

from ..errors import LockUnavailable
from . import messages
from .clients import TIMEOUT, Address
from .clock import milliseconds
from .history import FleetHistory, TaskHistory, read_history
from .messages import Denied, Granted
from .records import dumps, loads, replace
from .scripts import SCRIPT_NAMES, Script, load_script, map_error
from .server import Call, OnRequestSent, Server, Wait, open_server
from .status import KeyStatus, printable, read_statuses
from .timers import KeyTimers

MIN_QUIET_PERIOD = 2.0  # seconds: twice the maximum check-in interval
KEYS_PER_SCRIPT = 100  # so that no script blocks Redis for long

ControlAction = Literal["pause", "resume", "set_limit", "advance_queues", "advance_clock"]

_DRIVER_ERRORS = (RedisError, RedisClusterException, OSError)


class Store:
    """Safe across threads, but not across fork. Connects at the first call."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._state = f"{address.prefix}:state"
        quiet = 0 if address.in_memory else milliseconds(MIN_QUIET_PERIOD)
        self._scripts: dict[str, Script] = {name: load_script(name, quiet) for name in SCRIPT_NAMES}
        self._opened: Server | None = None
        self._open_lock = threading.RLock()

    @property
    def _server(self) -> Server:
        if self._opened is None:
            keys = [f"{self.address.prefix}:{name}".encode() for name in ("state", "index", "due")]
            with self._open_lock:
                self._opened = self._opened or open_server(self.address.connect(), keys)
        return self._opened

    def open(self) -> None:
        """Raise any configuration error now. Ignore an unavailable Redis."""
        with suppress(*_DRIVER_ERRORS):
            _ = self._server

    def _build_unavailable_error(
        self, error: Exception, calls: Sequence[Call] = ()
    ) -> LockUnavailable:
        cause = map_error(str(error), [script for script, _ in calls])
        return LockUnavailable(printable(f"Redis ({self.address.label}) is unavailable: {cause}"))

    def _run(
        self, calls: Sequence[Call], wait: Wait | None = None, on_request_sent: OnRequestSent = None
    ) -> list[bytes]:
        try:
            return (self._opened or self._server).run(calls, wait, on_request_sent)
        except _DRIVER_ERRORS as error:
            raise self._build_unavailable_error(error, calls) from error

    def call_script(self, script: str, request: object) -> Any:
        """Run lua/`script`.lua with `request` as JSON, and return its decoded reply."""
        return loads(self._run([(self._scripts[script], [dumps(request)])])[0])

    def get_lease_start(self, ttl: float) -> float:
        """Return the start time of a lease of `ttl` that the next call grants or renews."""
        try:
            return (self._opened or self._server).get_lease_start(ttl)
        except _DRIVER_ERRORS as error:
            raise self._build_unavailable_error(error) from error

    def drop_idle_connections(self) -> None:
        with suppress(*_DRIVER_ERRORS):
            self._server.drop_idle_connections()

    def acquire(
        self,
        request: messages.AcquireRequest,
        standby_timeout: float = 0,
        on_request_sent: OnRequestSent = None,
    ) -> tuple[Granted | Denied, bytes]:
        """Return the reply to `request`, and any expected record for the fast path of `release`.

        Redis first waits up to `standby_timeout` seconds for the waiter to be notified.
        """
        wait = (
            Wait(f"{self._state}:turn:{request.message_id}", standby_timeout)
            if standby_timeout
            else None
        )
        arguments = [dumps(request), dumps(request.as_holder())]
        if request.is_fast_path_eligible:
            names = request.message_id or "", request.dedup_key or "", *request.keys
            arguments.append(b"%d" % milliseconds(request.spec.ttl))
            for name in names:
                arguments.append(name.encode("utf-8", "replace"))
        [reply] = self._run([(self._scripts["acquire"], arguments)], wait, on_request_sent)
        if reply[:1] == b"{":
            return messages.read_denial(loads(reply)), b""
        fence, since, epoch, expected_record = reply.split(b" ", 3)
        return Granted(fence.decode(), int(since), epoch.decode()), expected_record

    def release(self, request: messages.ReleaseRequest, expected_record: bytes = b"") -> None:
        fast_path_args = (
            (expected_record, *map(str.encode, request.keys)) if expected_record else ()
        )
        self._run([(self._scripts["release"], (dumps(request), *fast_path_args))])

    def enqueue(self, batch: messages.Batch) -> messages.BatchReply:
        reply = self.call_script("enqueue", batch)
        return messages.BatchReply(
            reply["is_registered"], [*map(messages.read_denial, reply["replies"])], reply["now"]
        )

    def heartbeat(self, heartbeat: messages.Heartbeat) -> messages.HeartbeatReply:
        reply = self.call_script("heartbeat", heartbeat)
        lost_calls = [messages.LostCall(*call) for call in reply["lost_calls"]]
        probes = msgspec.convert(list(reply["probes"]), list[messages.Probe])
        return messages.HeartbeatReply(
            reply["overdue"],
            list(reply["tags"]),
            lost_calls,
            probes,
            frozenset(reply["idle_peer_queues"]),
            reply["epoch"],
            reply["now"],
        )

    def draw_ticket(self) -> str:
        """Return a number above all fencing tokens so far, and below all later ones."""
        return self._run([(self._scripts["ticket"], [])])[0].decode()

    def send(self, request: messages.SendRequest) -> messages.SendReply:
        """Register the call in `request`, unless it can be merged into an existing call."""
        reply = self.call_script("send", request)
        if "ticket" in reply:
            return msgspec.convert(reply, messages.Registered)
        if "in_use" in reply:
            return messages.IdInUse()
        return messages.Merged(reply["merged_into"], "is_workflow" in reply) if reply else None

    def check_in(self, check_in: messages.CheckIn) -> messages.CheckInReply:
        """Release, renew and check in, in one round trip."""
        renew, pages = self._scripts["renew"], list(_split_into_pages(check_in.renewals))
        restores = batched(check_in.controls, KEYS_PER_SCRIPT, strict=False)
        own_fields = replace(check_in, renewals=(), releases=(), controls=())
        calls: list[Call] = [
            *(
                (self._scripts["control"], [dumps({"action": "restore", "controls": page})])
                for page in restores
            ),
            *(
                (renew, [dumps({"releases": page})])
                for page in _split_into_pages(check_in.releases)
            ),
            *((renew, [dumps({"renewals": page}), *map(_encode_holder, page)]) for page in pages),
            (self._scripts["check_in"], [dumps(own_fields)]),
        ]
        *replies, reply = map(loads, self._run(calls))
        renewed = {
            token: messages.Renewed(page_reply["epoch"], (page_reply["lost"] or {}).get(token))
            for page, page_reply in zip(pages, replies[len(replies) - len(pages) :], strict=True)
            for token in (renewal.request.token for renewal in page)
        }
        external_leases = (entry.split(":") for entry in reply["listed"])
        return messages.CheckInReply(
            reply["epoch"],
            reply["counter"],
            reply["quiet_for"] / 1000,
            renewed,
            reply["more"],
            reply.get("damaged"),
            reply["roster_version"],
            dict(reply["roster"]) if "roster" in reply else None,
            {token: (process, int(lease)) for _, process, lease, token in external_leases},
            reply["now"],
            msgspec.convert(list(reply.get("controls", ())), list[messages.KeyControl]),
            reply.get("control_sequence"),
        )

    def iter_notifications(self, subscriber: str) -> Generator[messages.Notification | None]:
        """Yield the notifications of `subscriber`, and run its timers.

        Yield None once subscribed, and after each read timeout.
        """
        timers, names = KeyTimers(), (subscriber, f"{subscriber}:standby", f"{subscriber}:timer")
        for received in self._iter_messages(
            *names, f"{subscriber}:cancelled", get_timeout=timers.get_timeout
        ):
            if received and received[0].endswith(":timer"):
                timers.set_timer(received[1])
            elif received and received[0].endswith(":cancelled"):
                yield messages.Notification(received[1], standby=False, is_cancelled=True)
            else:
                yield received and messages.Notification(
                    received[1], received[0].endswith(":standby")
                )
            if keys := timers.pop_due_keys(KEYS_PER_SCRIPT):
                self.run_control("advance_queues", keys=keys)

    def watch_controls(self) -> Generator[messages.KeyControl | None]:
        """Yield each control record as it is changed, and None after a timeout."""
        for received in self._iter_messages("controls"):
            yield received and msgspec.json.decode(received[1], type=messages.KeyControl)

    def run_control(self, action: ControlAction, **fields: object) -> None:
        """Run `action` of lua/control.lua with those of `fields` that are not None."""
        given = {name: value for name, value in fields.items() if value is not None}
        self.call_script("control", {"action": action, **given})

    def iter_releases(self) -> Generator[str | None]:
        """Yield the token of each released external lease, and None after a read timeout."""
        for received in self._iter_messages("released"):
            yield received and received[1]

    def _iter_messages(
        self, *names: str, get_timeout: Callable[[], float] = lambda: math.inf
    ) -> Iterator[tuple[str, str] | None]:
        try:
            with self._server.pubsub() as channel:
                channel.subscribe(*(f"{self._state}:{name}" for name in names))
                if not channel.get_message(timeout=TIMEOUT):
                    raise TimeoutError("no reply to SUBSCRIBE")
                yield None
                while True:
                    message = channel.get_message(timeout=min(get_timeout(), 0.25))
                    if message and message["type"] == "message":
                        yield _decode_text(message["channel"]), _decode_text(message["data"])
                    else:
                        yield None
        except _DRIVER_ERRORS as error:
            raise self._build_unavailable_error(error) from error

    def status(self, keys: Sequence[str]) -> list[KeyStatus]:
        return read_statuses(self.call_script("inspect", {"action": "show", "keys": keys}))

    def scan_script(self, script: str, request: Mapping[str, object]) -> Iterator[Any]:
        """Yield a reply for each page, so that Redis is not blocked. A record may be on several."""
        cursor = "0"
        while True:
            yield (reply := self.call_script(script, {**request, "cursor": cursor}))
            if (cursor := str(reply["cursor"])) == "0":
                return

    def list_keys_in_use(self, task: str | None = None) -> list[KeyStatus]:
        """Return the status of each key in use, sorted by key.

        With `task`, include only keys that the task holds, has claimed, or is near the head of the
        wait queue of.
        """
        pages = self.scan_script("inspect", {"action": "list"} | ({"task": task} if task else {}))
        statuses = {status.key: status for page in pages for status in read_statuses(page)}
        return [statuses[key] for key in sorted(statuses)]

    def find_missing(self, *, broker_delays: bool = False) -> set[messages.Missing]:
        """Return the records that wait for a message that no worker has.

        With `broker_delays`, the broker may withhold a message from workers until it is due.
        """
        return {
            messages.Missing(field, kind, task, task_id, tuple(keys), version, tuple(queues))
            for page in self.scan_script("missing", {"broker_delays": broker_delays})
            for field, found in (page["missing"] or {}).items()
            for kind, task, task_id, keys, version, queues in [found]
        }

    def clear(self, missing: Sequence[messages.Missing]) -> int:
        """Delete those of `missing` whose message is still missing, and return their count."""
        return sum(
            self.call_script("missing", {"clear": page})["cleared"]
            for page in _split_into_pages(missing)
        )

    def revoke(self, key: str) -> KeyStatus:
        return read_statuses(self.call_script("inspect", {"action": "revoke", "keys": [key]}))[0]

    def find_newer_call(self, dedup_key: str | None, message_id: str | None) -> str | None:
        """Return the task id of the call that has superseded `message_id`, or None."""
        request = {"action": "newer", "job": dedup_key or "", "attempt": message_id or False}
        newer: str | None = self.call_script("inspect", request).get("newer") or None
        return newer

    def add_history(
        self, worker: str, number: int, retention: float, pending_stats: list[TaskHistory]
    ) -> None:
        """Add `pending_stats` to the totals. A repeated `number` from `worker` is ignored."""
        report = {"worker": worker, "number": number, "lasts": retention}
        self.call_script("history", {**report, "pending_stats": pending_stats})

    def read_fleet_history(self) -> FleetHistory:
        tasks, after = list[TaskHistory](), ""
        while True:
            reply = self.call_script("history", {"after": after})
            tasks += (read_history(*item) for item in sorted((reply["tasks"] or {}).items()))
            if not (after := reply["after"]):
                return FleetHistory(tasks, reply["quiet_for"] / 1000)

    def read_identity_method(self) -> Literal["run_id", "heap", "none"]:
        """Return how scripts detect a replaced server. See lua/lib/metadata.lua."""
        reply = self.call_script("inspect", {"action": "show", "keys": []})
        method: Literal["run_id", "heap", "none"] = reply["identified_by"]
        return method


def _split_into_pages[Keyed: (messages.Renewal, messages.ReleaseRequest, messages.Missing)](
    items: Sequence[Keyed],
) -> Iterator[list[Keyed]]:
    page: list[Keyed] = []
    keys = 0
    for item in items:
        if page and keys + len(item.keys) > KEYS_PER_SCRIPT:
            yield page
            page, keys = [], 0
        page.append(item)
        keys += len(item.keys)
    if page:
        yield page


def _encode_holder(renewal: messages.Renewal) -> bytes:
    """Encode the holder of `renewal`, with which a lost lease is reclaimed."""
    return dumps(renewal.request.as_holder())


def _decode_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
