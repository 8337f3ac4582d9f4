"""The requests and replies of the Lua scripts. Durations are seconds."""

import enum
from typing import Any, Literal

from .clock import milliseconds
from .records import WIRE_NAMES, Record, replace
from .status import Holder, read_holder

KeyRate = tuple[str, int, int]  # a key, a count, and a period in milliseconds


class LockSpec(Record, frozen=True, kw_only=True):
    """The part of a request that is the same for every call of a task."""

    ttl: float
    limit: int
    worker: str
    task: str | None = None
    min_hold: float = 0
    max_waiting: int | None = None
    serial: bool = False  # a limit override does not raise its limit of 1
    has_max_retries: bool = False
    outside_worker: bool = False
    acks_late: bool = False  # the message is still unacknowledged while the body runs
    at_most_once: bool = False  # a body that has started must not run again
    # For calls that the sender registers. See lua/lib/registration.lua.
    is_registered: bool = False
    missing_after: float = 0
    unique: bool = False
    ordered: bool = False
    supersedes: bool = False
    preempts: bool = False
    max_debounce: float = 0
    fails_if_missed: bool = False
    drops: bool = False  # for periodic calls: lock_on_busy="drop"
    workflow_max_hold: float = 0
    # For the watchdog.
    max_hold: float | None = None
    continue_on_lost: bool = False


class StoredHolder(Record, frozen=True, rename=WIRE_NAMES | {"at_most_once": "once"}):
    """A holder record in Redis, without the fields of its grant. The field names are stored."""

    token: str
    process: str
    worker: str
    limit: int
    task: str | None = None
    id: str | None = None
    message_id: str | None = None
    delivery_id: str | None = None
    dedup_key: str | None = None
    at_most_once: bool = False
    is_registered: bool = False
    workflow: str | None = None
    member: str | None = None
    ends_with_body: bool = False
    external_lease_ms: int | None = None  # its lease in milliseconds, if it is outside a worker
    subscriber: str | None = None
    tag: str | None = None  # by which its message is restored if it dies, under acks_late
    checksum: int = 0
    publish_id: int | None = None
    serial: bool = False


class Route(Record, frozen=True):
    """The destination of a message. The broker delivers a route's messages in the order sent."""

    id: str
    queues: tuple[str, ...]  # each may have the message
    missing_after: float
    # A worker that has this app's name, or knows this task, is on the right broker to probe it.
    app: str
    task: str
    exchange: str
    routing_key: str
    priority: int | None = None


class FetchPosition(Record, frozen=True):
    """Of two messages with one `stream`, the one with the higher `index` was sent later."""

    stream: str  # one worker and one route
    index: int


class AcquireRequest(Record, frozen=True):
    spec: LockSpec
    keys: tuple[str, ...]
    limits: tuple[int, ...] = ()  # one for each key; empty if `spec.limit` applies to all
    dedup_key: str | None = None  # the same for one task on one set of keys
    id: str | None = None  # of the task
    parent: str | None = None  # the id of the task that sent it
    message_id: str | None = None  # the same for every delivery of one message
    delivery_id: str | None = None  # that message, as one worker received it
    subscriber: str | None = None  # in that worker
    tag: str | None = None  # by which a Redis broker can restore the message
    redelivered: bool = False
    has_duplicate: bool = False  # another delivery of its message has been detected
    returned_by: str | None = None  # the delivery id that republished this message
    never_drop: bool = False
    waits: bool = False  # if denied, it joins the wait queue
    may_stand_by: bool = False
    priority: int = 0  # see worker/priority.py
    group: str | None = None  # waiters of different groups are granted round-robin
    rates: tuple[KeyRate, ...] = ()
    ticket: str | None = None  # its queue position, in case the store has lost it
    denial_count: int = 0
    sender_ticket: str | None = None  # issued when its sender registered the call
    route: Route | None = None  # of a registered call
    fetch: FetchPosition | None = None  # of a superseding call
    periodic_ticket: str | None = None  # issued when beat sent this periodic call
    coalesced_into: str | None = None  # LockHeader.coalesced_into
    publish_id: int | None = None  # if two deliveries both have one, it is equal only in duplicates
    checksum: int = 0  # of body and nonce; distinguishes calls that have the same id
    workflow: str | None = None  # that it starts, or is a member of
    member: str | None = None
    member_sent_at: int = 0  # milliseconds on Redis's clock
    ends_with_body: bool = False  # no worker will report the end of this member
    message: AcquireRequest | None = None  # the message's request, which an inner lease makes
    within: tuple[str, ...] = ()  # the tokens of the leases that enclose it
    token: str = ""  # random, and new for each attempt
    process: str = ""  # names the watchdog that renews it

    def get_limit(self, key: str) -> int:
        return self.limits[self.keys.index(key)] if self.limits else self.spec.limit

    @property
    def is_fast_path_eligible(self) -> bool:
        """True if, on uncontended keys, a grant only has to add a holder to each key."""
        is_periodic = self.periodic_ticket or self.coalesced_into
        is_repeated = self.has_duplicate or self.redelivered
        has_history = self.ticket or is_repeated or is_periodic or self.spec.is_registered
        has_limits = self.limits or self.rates or self.spec.min_hold
        return not (has_history or has_limits or self.workflow)

    def as_holder(self) -> StoredHolder:
        spec = self.spec
        return StoredHolder(
            self.token,
            self.process,
            spec.worker,
            spec.limit,
            spec.task,
            self.id,
            self.message_id,
            self.delivery_id,
            self.dedup_key,
            spec.at_most_once,
            spec.is_registered,
            self.workflow,
            self.member,
            self.ends_with_body,
            milliseconds(spec.ttl) if spec.outside_worker else None,
            self.subscriber,
            self.tag if spec.acks_late else None,
            self.checksum,
            self.publish_id,
            spec.serial,
        )


class ResolvedKeys(Record, frozen=True):
    """The keys and limits of one call. The fields are those of an AcquireRequest."""

    keys: tuple[str, ...] = ()
    limits: tuple[int, ...] = ()
    dedup_key: str | None = None
    rates: tuple[KeyRate, ...] = ()
    group: str | None = None

    def apply_to(self, request: AcquireRequest) -> AcquireRequest:
        dedup_key = request.dedup_key or self.dedup_key  # preset if periodic or registered
        return replace(
            request,
            keys=self.keys,
            limits=self.limits,
            dedup_key=dedup_key,
            rates=self.rates,
            group=self.group,
        )


class Granted(Record, frozen=True):
    fence: str
    since: int  # milliseconds on Redis's clock
    epoch: str  # changes whenever Redis may have lost data


class Reason(enum.Enum):
    BUSY = "busy"
    HELD_BY_PARENT = "held_by_parent"  # the task that sent it, or its own earlier attempt
    PAUSED = "paused"  # by Locks.pause_key
    RATE_LIMITED = "rate_limited"
    FULL = "full"  # lock_max_waiting
    DUPLICATE = "duplicate"  # another delivery of this message is running
    DONE = "done"  # another delivery has finished it
    DIED = "died"  # another delivery started it and died, and it must not run twice
    SUPERSEDED = "superseded"  # by a newer call
    CANCELLED = "cancelled"  # by Locks.cancel_waiters
    COALESCED = "covered"  # into an earlier periodic call
    MISSED = "missed"  # its queue position expired after lock_missing_after
    QUIET = "quiet"
    UNAVAILABLE = "unavailable"  # Redis did not reply
    FREE = "free"  # only from Store.enqueue, which grants nothing: acquire now


class Denied(Record, frozen=True):
    reason: Reason
    key: str | None = None
    holder: Holder | None = None
    quiet_for: float = 0
    error: str = ""
    other: str | None = None  # the id of the task that runs instead
    is_store_full: bool = False  # so it has no queue position
    blocked_for: float | None = None  # at least, by a rate or by a pause with a duration
    rate: tuple[int, float] | None = None  # that blocks it: a count and a period
    waiter_count: int = 0  # on `key`, if the request does not join them
    # Set if the request has joined the wait queue.
    ticket: str | None = None
    denial_count: int = 0
    ahead: int = 0
    mean_grant_interval: float = 0  # seconds between grants

    @property
    def is_outage(self) -> bool:
        return self.reason in (Reason.QUIET, Reason.UNAVAILABLE)


def read_denial(reply: dict[str, Any]) -> Denied:
    return Denied(
        Reason(reply["outcome"]),
        reply.get("key"),
        read_holder(reply["holder"], reply["now"]) if "holder" in reply else None,
        reply.get("quiet_for", 0) / 1000,
        other=reply.get("other"),
        is_store_full="is_store_full" in reply,
        blocked_for=reply["blocked_for"] / 1000 if "blocked_for" in reply else None,
        rate=(reply["rate"][0], reply["rate"][1] / 1000) if "rate" in reply else None,
        waiter_count=reply.get("waiter_count", 0),
        ticket=reply.get("ticket"),
        denial_count=reply.get("refusals", 0),
        ahead=reply.get("ahead", 0),
        mean_grant_interval=reply.get("pace", 0) / 1000,
    )


# unstarted: no body ran, so lock_min_hold does not apply. finished: a duplicate of the message
# need not run. unfinished: the same message may be delivered again. died: its process died.
Ending = Literal["unstarted", "finished", "unfinished", "died"]


class ReleaseRequest(Record, frozen=True):
    token: str
    keys: tuple[str, ...]
    ending: Ending


class Withdrawal(Record, frozen=True):
    """A request to remove the waiter `message_id` from its wait queues."""

    message_id: str
    delivery_id: str | None = None
    id: str | None = None
    dedup_key: str | None = None
    ends_call: bool = False  # the task has ended, so its call and its claim end too
    # A later call may have the same `message_id`. Either field distinguishes the two.
    ticket: str | None = None
    call_token: str | None = None
    has_run: bool = False  # but its acknowledgement may be lost, causing a redelivery
    unsent: bool = False  # its message could not be published
    is_requeued: bool = False  # to the broker, so its queue position is kept
    tag: str | None = None  # with `has_run`: a Redis broker's, which every delivery of it has
    checksum: int = 0  # with `has_run`


class CallArrival(Record, frozen=True):
    """A report that a worker has fetched the message of a registered call."""

    message_id: str
    subscriber: str
    tag: str | None = None


# discarded: it was a duplicate, so it has ended unless a worker still has the other delivery.
MemberEvent = Literal["sent", "fetched", "returned", "discarded", "ended"]


class MemberUpdate(Record, frozen=True):
    workflow: str
    member: str
    event: MemberEvent
    label: str = ""
    subscriber: str | None = None  # the worker that has or had its message
    due_in: float = 0
    polls: bool = False  # it only waits for other members
    route: Route | None = None  # with "sent"


class Batch(Record, frozen=True):
    """The requests and updates that a subscriber sends in one script call."""

    subscriber: str
    subscribed: bool = False
    registers: bool = False  # with the store, so that its waiters are notified
    requests: tuple[AcquireRequest, ...] = ()
    withdrawals: tuple[Withdrawal, ...] = ()
    recalls: tuple[str, ...] = ()  # message ids whose standby is to end
    arrivals: tuple[CallArrival, ...] = ()
    members: tuple[MemberUpdate, ...] = ()


class BatchReply(Record, frozen=True):
    is_registered: bool  # if False, the store deactivates the subscriber's waiters
    denials: list[Denied]
    now: int  # milliseconds on Redis's clock


class Notification(Record, frozen=True):
    message_id: str
    standby: bool  # the waiter is near the head of the queue, and cannot acquire yet
    is_cancelled: bool = False


class LostCall(Record, frozen=True):
    task: str
    task_id: str
    started: bool
    was_merged_into: bool  # by a caller that expects its result
    entry: str  # in the index


class Probe(Record, frozen=True):
    route: Route
    needs_marker: bool = False  # unless its queues are empty


class ProbeResult(Record, frozen=True):
    route_id: str
    empty_at: int = 0  # if its queues were empty: a time before that, on Redis's clock
    is_marked: bool = False


class QueueLoad(Record, frozen=True):
    queue: str
    waiter_count: int
    runnable_count: int  # waiters whose keys are free, and that have no slot


class CapacityReport(Record, frozen=True):
    app: str
    queues: tuple[str, ...]  # that the worker consumes, and that others may consume too
    has_idle_slot: bool
    loads: tuple[QueueLoad, ...]


class Heartbeat(Record, frozen=True):
    subscriber: str
    expires_in: float  # after which the worker is considered dead
    broker: str | None = None  # names its broker, if that is Redis
    tasks: tuple[tuple[str, float], ...] = ()  # whose losses it can report, and their missing_after
    takes: bool = False  # it is ready to restore messages
    restore_count: int = 0  # how many replies' tags it has restored
    reported_calls: tuple[LostCall, ...] = ()  # those of the last reply
    capacity: CapacityReport | None = None
    is_draining: bool = False  # it is shutting down, and requeues its waiters
    has_drained: bool = False  # so none of its messages is to be restored
    # Observations of routes. See lua/lib/probes.lua.
    fetched: dict[str, int] | None = None  # by route id, the latest `sent_at` of a message
    probe_results: tuple[ProbeResult, ...] = ()
    blocked_queues: tuple[str, ...] = ()
    blocked_for: float = 0


class HeartbeatReply(Record, frozen=True):
    overdue: bool  # a worker on the same broker has missed its heartbeat deadline
    tags: list[str]  # of that worker's messages, in wait queue order
    lost_calls: list[LostCall]
    probes: list[Probe]
    idle_peer_queues: frozenset[str]  # those of its queues on which another worker has an idle slot
    epoch: str
    now: int  # milliseconds on Redis's clock


class SendRequest(Record, frozen=True):
    spec: LockSpec
    keys: tuple[str, ...]
    dedup_key: str
    id: str
    message_id: str
    limits: tuple[int, ...] = ()
    earlier: str | None = None  # the id of the message that this call retries or replaces
    call_token: str | None = None  # distinguishes it from other calls that may have its id
    parent: str | None = None
    within: tuple[str, ...] = ()  # the tokens of its sender's leases, which it does not preempt
    due_in: float = 0
    expires_in: float = 0  # 0: never
    ignores_result: bool = False
    claims: bool = False  # later calls may merge into it
    may_merge: bool = False
    while_running: bool = False  # also into a call that has started
    route: Route | None = None
    has_ended: str | None = None  # the id of a task not to merge into
    published: str | None = None  # its ticket, to confirm that its message is published


class Registered(Record, frozen=True):
    dedup_key: str
    ticket: str
    sent_at: int  # milliseconds on Redis's clock
    must_confirm: bool  # its publish, which then supersedes or preempts an older call
    due_in: float | None = None  # its delay under lock_max_debounce


class IdInUse(Record, frozen=True):
    """The call was not registered, because another call has its `message_id`."""


class Merged(Record, frozen=True):
    task_id: str
    is_workflow: bool  # which continues after its first task has ended


SendReply = Registered | Merged | IdInUse | None  # None: the request has no `keys` or `earlier`


class Renewal(Record, frozen=True):
    request: AcquireRequest
    grant: Granted | None = None  # until the holder has received it

    @property
    def keys(self) -> tuple[str, ...]:
        return self.request.keys


class Renewed(Record, frozen=True):
    epoch: str
    lost: Literal["gone", "revoked", "preempted", "overtime"] | None


class KeyControl(Record, frozen=True):
    """The pause and the limit override of a key, as stored. See lua/lib/controls.lua."""

    key: str
    sequence: str  # increases with each change to any key
    expires: int  # milliseconds on Redis's clock, like `paused_until`
    paused_until: int | None = None
    pause_version: str | None = None
    resume_version: str | None = None
    limit: int | None = None
    limit_version: str | None = None


class CheckIn(Record, frozen=True):
    """The renewals, releases and state that a watchdog sends in one round trip."""

    process: str
    lease: float  # the maximum lease duration of this process
    in_worker: bool
    renewals: tuple[Renewal, ...] = ()
    releases: tuple[ReleaseRequest, ...] = ()
    reclaimed_epoch: str | None = None  # in which it has reclaimed all its leases
    leaving: bool = False
    counter: str | None = None
    registry_version: str | None = None
    remembered: tuple[tuple[str, int], ...] = ()  # the watchdog registry before a data loss
    controls: tuple[KeyControl, ...] = ()  # to restore
    # From the last reply, to get only the controls that have changed since.
    known_epoch: str | None = None
    control_sequence: str | None = None


class CheckInReply(Record, frozen=True):
    epoch: str
    counter: str
    quiet_for: float
    renewed: dict[str, Renewed]  # by token
    more: bool  # more expired records remain to be swept
    damaged: str | None  # a key whose record could not be read
    registry_version: str
    registry: dict[str, int] | None  # None if unchanged; leases in milliseconds, as stored
    external_leases: dict[str, tuple[str, int]]  # external leases, by token: process and duration
    now: int  # milliseconds on Redis's clock
    controls: list[KeyControl]  # a page of those that have changed
    control_sequence: str | None


class Missing(Record, frozen=True):
    """A claim, queue position or workflow that blocks keys while no worker has its message."""

    field: str  # of its record
    kind: Literal["claim", "place", "workflow"]
    task: str
    task_id: str
    keys: tuple[str, ...]
    version: str  # changes whenever its message is observed
    queues: tuple[str, ...]  # that may still have its message, unless they are empty
