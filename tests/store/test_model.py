"""The real scripts, on a real Redis, against a reference model.

Only their calls of TIME and INFO are replaced, so that the test can set the clock and
simulate a server restart.
"""

import itertools
from dataclasses import dataclass, field
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from celery_singleton_lock.store import clients, messages, scripts
from celery_singleton_lock.store.messages import AcquireRequest, Granted, LockSpec
from celery_singleton_lock.store.records import replace
from celery_singleton_lock.store.store import Store

MIN_QUIET_PERIOD = 2000
KEYS = ["a", "a:", "1:a"]  # each resembles a prefix of another
PROCESSES = {"p1": 3000, "p2": 8000}  # lease TTLs in milliseconds
REGISTERED_OPTIONS = "unique", "ordered", "supersedes"
STORED = ["{m}:state", "{m}:index", "{m}:due"]

key_sets = st.lists(st.sampled_from(KEYS), min_size=1, max_size=2, unique=True).map(sorted)


@pytest.fixture
def redis(fleet, monkeypatch):
    real_lua, replaced = scripts.read_lua, set()

    def read_lua(name):
        source = real_lua(name)
        for real, fake in [
            (b"redis.call('TIME')", b"redis.call('HMGET', 'environment', 's', 'us')"),
            (b"redis.pcall('INFO', 'server')", b"redis.call('HGET', 'environment', 'info')"),
        ]:
            replaced.update([real] * (real in source))
            source = source.replace(real, fake)
        return source

    monkeypatch.setattr(scripts, "read_lua", read_lua)
    scripts.load_script.cache_clear()
    yield fleet.redis
    scripts.load_script.cache_clear()
    assert len(replaced) == 2


def build_spec(call):
    plain = "limit", "task", "worker", "max_waiting", *REGISTERED_OPTIONS
    return LockSpec(
        **{name: call[name] / 1000 for name in ("ttl", "min_hold") if name in call},
        **{name: call[name] for name in plain if name in call},
        is_registered=any(name in call for name in REGISTERED_OPTIONS),
        outside_worker=call["process"] == "p2",
        missing_after=10**4,
        at_most_once=True,
    )


def build_request(call):
    fields = {name: call[name] for name in AcquireRequest.__struct_fields__ if name in call}
    return AcquireRequest(build_spec(call), **fields)


@dataclass
class Lease:
    call: dict
    grant: Granted
    expected_record: bytes
    expires: int  # 0 once released
    cools_until: int
    stored: bool = True  # False from a loss of data until it is reclaimed
    revoked: bool = False


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, redis):
        super().__init__()
        self.redis = clients.create_server_client({"port": redis.port, "host": "127.0.0.1"})
        self.redis.flushall()
        self.store = Store(clients.Address("model", "{m}", lambda: self.redis))
        self.numbers = itertools.count()
        self.now = 1_800_000_000_000
        self.set_environment(restart=True)

    def set_environment(self, restart=False, jump=False):
        if not jump:  # some watchdog has been checking in
            self.redis.hset(STORED[0], "used", self.now)
        environment = {"s": self.now // 1000, "us": self.now % 1000 * 1000}
        if restart:
            self.store.drop_idle_connections()
            environment["info"] = f"run_id:{next(self.numbers):040}\r\n"
        self.redis.hset("environment", mapping=environment)

    def teardown(self):
        """Check that no record remains once everything has expired."""
        for _ in range(2):  # a deactivated waiter keeps its ticket for a while
            self.now += 10**9
            self.set_environment()
            while self.store.check_in(messages.CheckIn("last", 1, True)).more:
                pass
        permanent_fields = {b"marker", b"used", b"counter", b"roster", b"p:last"}
        assert set(self.redis.hkeys(STORED[0])) - {b"open"} == permanent_fields
        assert [self.redis.zcard(name) for name in STORED[1:]] == [2, 1]
        self.redis.close()


class Model(StoreMachine):
    def __init__(self, redis):
        super().__init__(redis)
        self.fence = 0
        self.leases, self.wait_queue, self.claims, self.snapshot = [], [], {}, None
        self.sent = []  # registered, and not in a wait queue
        self.record_data_loss()
        self.check_in_all()
        self.advance_time(MIN_QUIET_PERIOD)
        self.check_in_all()

    def list_leases(self, key, stored=True):
        return [
            lease
            for lease in self.leases
            if key in lease.call["keys"]
            and lease.stored >= stored
            and max(lease.expires, lease.cools_until) > self.now
        ]

    def is_quiet(self):
        return self.now < max([self.lost_at + MIN_QUIET_PERIOD, *self.awaited.values()])

    def is_admissible(self, call):
        earlier = [other for other in self.wait_queue if other["order"] < call["order"]]
        for key in call["keys"]:
            others = [lease.call for lease in self.list_leases(key)]
            others += [waiter for waiter in earlier if key in waiter["keys"]]
            if len(others) >= min(other["limit"] for other in [call, *others]):
                return False
        return True

    def predict_reply(self, call):
        if "newer" in call:
            return "superseded"
        if self.is_quiet():
            return "quiet"
        duplicate_count = sum(
            "dedup_key" in call and waiter.get("dedup_key") == call["dedup_key"]
            for waiter in self.wait_queue
        )
        is_full = call not in self.wait_queue and duplicate_count >= call.get("max_waiting", 99)
        return "granted" if self.is_admissible(call) else "full" if is_full else "busy"

    def attempt_acquire(self, call, lose_reply=False):
        expected, attempt = self.predict_reply(call), {**call, "token": f"t{next(self.numbers)}"}
        for _ in range(1 + (lose_reply and expected != "superseded")):
            reply, expected_record = self.store.acquire(build_request(attempt))
            assert expected == ("granted" if isinstance(reply, Granted) else reply.reason.value)
        joins = expected == "busy" or (expected == "quiet" and "max_waiting" not in call)
        joins = (joins and call["waits"]) or (call in self.wait_queue and expected == "quiet")
        assert bool(getattr(reply, "ticket", None)) == joins

        self.sent = [other for other in self.sent if other is not call]
        self.wait_queue = [waiter for waiter in self.wait_queue if waiter is not call]
        self.wait_queue += [call] * joins
        self.wait_queue.sort(key=lambda waiter: waiter["order"])
        if expected == "granted":
            assert int(reply.fence) > self.fence
            self.fence = int(reply.fence)
            cools_until = self.now + call.get("min_hold", 0)
            self.leases.append(
                Lease(attempt, reply, expected_record, self.now + call["ttl"], cools_until)
            )
            if self.claims.get(call.get("dedup_key")) == call["id"]:
                del self.claims[call["dedup_key"]]

    def create_call(self, keys, process, **options):
        name = f"n{(order := next(self.numbers))}"
        call = {"keys": keys, "process": process, "ttl": PROCESSES[process], "order": order}
        call |= {"id": name, "message_id": name, "task": "task", "worker": "w"}
        return call | {"limit": 1, "waits": True} | options

    @rule(
        keys=key_sets,
        process=st.sampled_from(sorted(PROCESSES)),
        limit=st.sampled_from([1, 1, 2, 3]),
        waits=st.booleans(),
        extra=st.sampled_from([{}, {}, {"min_hold": 4000}, {"max_waiting": 1}]),
        lose_reply=st.booleans(),
    )
    def acquire(self, keys, process, limit, waits, extra, lose_reply):
        call = self.create_call(keys, process, limit=limit, waits=waits, **extra)
        if "max_waiting" in extra:
            call["dedup_key"] = "+".join(keys)
        self.attempt_acquire(call, lose_reply)

    @rule(
        keys=key_sets,
        process=st.sampled_from(sorted(PROCESSES)),
        option=st.sampled_from(REGISTERED_OPTIONS),
    )
    def send(self, keys, process, option):
        call = self.create_call(
            keys, process, dedup_key="+".join([option, *keys]), **{option: True}
        )
        name, dedup_key, unique = call["id"], call["dedup_key"], option == "unique"
        flags = dict.fromkeys(["claims", "may_merge", "while_running"], unique)
        request = messages.SendRequest(build_spec(call), keys, dedup_key, name, name, **flags)
        sent = self.store.send(request)
        if unique:
            running = [
                x for x in self.list_leases(keys[0]) if x.expires > self.now and not x.revoked
            ]
            merge_targets = [
                lease.call["id"] for lease in running if lease.call.get("dedup_key") == dedup_key
            ]
            merge_targets = [self.claims[dedup_key]] if dedup_key in self.claims else merge_targets
            assert ([sent.task_id] if isinstance(sent, messages.Merged) else []) == merge_targets
            if merge_targets:
                return
            self.claims[dedup_key] = name
        if sent.must_confirm:
            self.store.send(replace(request, published=sent.ticket))
        for older in self.sent + self.wait_queue if option == "supersedes" else ():
            if older.get("dedup_key") == dedup_key:
                older["newer"] = name
        (self.wait_queue if option == "ordered" else self.sent).append(call)

    @precondition(lambda self: self.wait_queue or self.sent)
    @rule(index=st.integers(0, 9), lose_reply=st.booleans())
    def attempt_pending_call(self, index, lose_reply):
        messages = self.sent + self.wait_queue
        self.attempt_acquire(messages[index % len(messages)], lose_reply)

    @precondition(lambda self: self.leases)
    @rule(index=st.integers(0, 9))
    def release(self, index):
        """Release any lease, including one that is already released, expired or replaced."""
        lease = self.leases[-1 - index % len(self.leases)]
        request = messages.ReleaseRequest(lease.call["token"], lease.call["keys"], "finished")
        self.store.release(request, lease.expected_record)
        lease.expires = 0

    @rule(process=st.sampled_from(sorted(PROCESSES)))
    def renew(self, process):
        own = [x for x in self.leases if x.call["process"] == process and x.expires]
        own = [x for x in own if x.stored or (x.expires > self.now and not x.revoked)]
        renewals = [messages.Renewal(build_request(x.call), x.grant) for x in own]
        check_in = messages.CheckIn(
            process, PROCESSES[process] / 1000, True, counter=str(self.fence)
        )
        reply = self.store.check_in(
            replace(check_in, renewals=renewals, remembered=tuple(PROCESSES.items()))
        )
        for lease in own:
            lost = "gone" if lease.expires <= self.now else "revoked" if lease.revoked else None
            assert reply.renewed[lease.call["token"]].lost == lost
            if lost == "gone":
                lease.expires = 0
            else:  # a revoked lease is renewed until its body has stopped
                lease.expires, lease.stored = self.now + lease.call["ttl"], True
                lease.grant = replace(lease.grant, epoch=reply.epoch)
        self.store.check_in(replace(check_in, reclaimed_epoch=reply.epoch))
        self.awaited.pop(process, None)

    def check_in_all(self):
        for process in PROCESSES:
            self.renew(process)

    @rule(milliseconds=st.sampled_from([1, 999, 1000, 2000, 2999, 3000, 8000]))
    def advance_time(self, milliseconds):
        for waiter in self.sent + self.wait_queue:  # slow waiters are tested on workers
            gone = messages.Withdrawal(waiter["message_id"], ends_call=True)
            self.store.enqueue(messages.Batch("subscriber", withdrawals=(gone,)))
        self.sent, self.wait_queue, self.claims = [], [], {}
        self.now += milliseconds
        self.set_environment()

    @rule(key=st.sampled_from(KEYS))
    def revoke(self, key):
        if any(len(lease.call["keys"]) > 1 for lease in self.list_leases(key)):
            return  # the model keeps one state for all of a lease's keys
        if any("ordered" in waiter for waiter in self.wait_queue):
            return  # a revoke abandons its message
        self.store.revoke(key)
        for lease in self.list_leases(key):
            lease.revoked, lease.cools_until = True, 0
        self.claims = {
            dedup_key: id
            for dedup_key, id in self.claims.items()
            if key not in dedup_key.split("+")
        }

    def record_data_loss(self):
        self.lost_at, self.wait_queue, self.claims = self.now, [], {}
        self.awaited = {process: self.now + lease for process, lease in PROCESSES.items()}
        for lease in self.leases:
            lease.stored = False
            if lease.expires <= self.now or lease.revoked:
                lease.expires = lease.cools_until = 0

    def simulate_restart(self):
        self.advance_time(0)
        self.now += 1  # epochs come from the clock
        self.set_environment(restart=True)
        self.record_data_loss()

    @rule(first_process=st.sampled_from(sorted(PROCESSES)))
    def lose_all_data(self, first_process):
        self.simulate_restart()
        self.redis.delete(*STORED)
        self.renew(first_process)

    @precondition(lambda self: not (self.wait_queue or self.sent))
    @rule()
    def save_snapshot(self):
        if not any(
            x.revoked or "min_hold" in x.call for key in KEYS for x in self.list_leases(key)
        ):
            self.snapshot = {name: self.redis.dump(name) for name in STORED}

    @precondition(lambda self: self.snapshot)
    @rule()
    def restart_from_snapshot(self):
        self.simulate_restart()
        self.redis.delete(*STORED)
        for name, dump in self.snapshot.items():
            if dump:
                self.redis.restore(name, 0, dump)
        self.check_in_all()

    @invariant()
    def check_limits(self):
        for key in KEYS:
            running = [x for x in self.list_leases(key, stored=False) if x.expires > self.now]
            assert all(len(running) <= lease.call["limit"] for lease in running)

    @invariant()
    def check_status(self):
        for status in self.store.status(KEYS):
            fences = sorted(int(lease.grant.fence) for lease in self.list_leases(status.key))
            assert sorted(holder.fencing_token for holder in status.holders) == fences
            waiters = [waiter["id"] for waiter in self.wait_queue if status.key in waiter["keys"]]
            assert [waiter.task_id for waiter in status.waiters] == waiters[:20]
            assert bool(status.quiet_for) == self.is_quiet()


TTL, MISSING_AFTER = 3000, 10_000


@dataclass(eq=False)
class Owner:
    """A workflow, or with no id a plain task."""

    id: str | None
    key: str
    active_at: int = 0  # when a member last started, ended or was sent
    seen_at: int = 0  # when a body of it was last renewed
    queued: list = field(default_factory=list)
    outstanding: int = 1  # members that were sent and have not ended
    is_disturbed: bool = False  # by a death, a revoke or a loss of data
    was_overtaken: bool = False


@dataclass(eq=False)
class Body:
    owner: Owner
    member: str | None
    renewal: messages.Renewal
    expires: int


class WorkflowModel(StoreMachine):
    """Requires mutual exclusion always, and the exact reply until a fault occurs."""

    def __init__(self, redis):
        super().__init__(redis)
        self.owners, self.bodies = [], []
        self.lose_all_data()
        self.advance_time(MIN_QUIET_PERIOD, renewed=True)

    def acquire(self, owner, member):
        token = f"t{next(self.numbers)}"
        spec = LockSpec(ttl=TTL / 1000, limit=1, worker="w", task="task")
        spec = replace(spec, missing_after=MISSING_AFTER / 1000)
        request = AcquireRequest(spec, (owner.key,), id=token, workflow=owner.id, member=member)
        request = replace(request, token=token, process="p")
        reply, _ = self.store.acquire(request)
        if not isinstance(reply, Granted):
            return False
        for other in self.owners:
            other.was_overtaken |= other.key == owner.key and other is not owner
        renewal = messages.Renewal(request, reply)
        self.bodies.append(Body(owner, member, renewal, self.now + TTL))
        owner.active_at = self.now
        return True

    def update_member(self, owner, member, event):
        update = messages.MemberUpdate(owner.id, member, event)
        self.store.enqueue(messages.Batch("", members=(update,)))
        owner.active_at = self.now

    @rule(key=st.sampled_from("aaab"), is_workflow=st.sampled_from([True, True, False]))
    def acquire_as_contender(self, key, is_workflow):
        owner = Owner(f"f{next(self.numbers)}" if is_workflow else None, key, self.now)
        others = [other for other in self.owners if other.key == key and not other.was_overtaken]
        must_wait = self.now < self.quiet_until or any(
            other.outstanding
            and not other.is_disturbed
            and self.now < other.active_at + MISSING_AFTER
            for other in others
        )
        may_wait = must_wait or any(
            (other.outstanding or other.is_disturbed)
            and self.now <= max(other.active_at, other.seen_at) + TTL + MISSING_AFTER
            for other in others
        )
        if self.acquire(owner, owner.id and "root"):
            assert not must_wait
            self.owners.append(owner)
            for _ in range(2 * is_workflow):
                self.send_member(owner)
        else:
            assert may_wait

    @precondition(lambda self: any(body.owner.id for body in self.bodies))
    @rule(index=st.integers(0, 9))
    def send_member_from_body(self, index):
        senders = [body.owner for body in self.bodies if body.owner.id]
        self.send_member(senders[index % len(senders)])

    def send_member(self, owner):
        member = f"m{next(self.numbers)}"
        self.update_member(owner, member, "sent")
        owner.queued.append(member)
        owner.outstanding += 1

    @precondition(lambda self: self.now >= self.quiet_until and any(x.queued for x in self.owners))
    @rule(index=st.integers(0, 9))
    def deliver_member(self, index):
        owners = [owner for owner in self.owners if owner.queued]
        owner = owners[index % len(owners)]
        member = owner.queued.pop()
        if self.acquire(owner, member):
            assert not owner.was_overtaken  # or two would interleave
        else:
            assert owner.was_overtaken or owner.is_disturbed
            self.update_member(owner, member, "ended")
            owner.outstanding -= 1

    @precondition(lambda self: self.bodies)
    @rule(index=st.integers(0, 9))
    def end_body(self, index):
        body = self.bodies.pop(index % len(self.bodies))
        request = body.renewal.request
        self.store.release(messages.ReleaseRequest(request.token, request.keys, "finished"))
        if body.owner.id:
            self.update_member(body.owner, body.member, "ended")
        body.owner.outstanding -= 1

    def renew(self):
        check_in = messages.CheckIn("p", TTL / 1000, True)
        reply = self.store.check_in(
            replace(check_in, renewals=[body.renewal for body in self.bodies])
        )
        for body in self.bodies:
            assert reply.renewed[body.renewal.request.token].lost in (None, "revoked")
            grant = replace(body.renewal.grant, epoch=reply.epoch)
            body.renewal, body.expires = replace(body.renewal, grant=grant), self.now + TTL
            body.owner.seen_at = self.now
        self.store.check_in(replace(check_in, reclaimed_epoch=reply.epoch))

    @rule(milliseconds=st.sampled_from([1, 2000, 4000, 12_000, 22_000]), renewed=st.booleans())
    def advance_time(self, milliseconds, renewed):
        while milliseconds:
            step = min(milliseconds, 2000)
            if renewed:
                self.renew()
            self.now, milliseconds = self.now + step, milliseconds - step
            self.set_environment()
            for body in [body for body in self.bodies if body.expires <= self.now]:
                body.owner.is_disturbed = True
                self.bodies.remove(body)

    @precondition(lambda self: len(self.owners) % 3 == 0)  # or few would go undisturbed
    @rule(key=st.sampled_from("ab"))
    def revoke(self, key):
        self.store.revoke(key)
        for owner in self.owners:
            owner.is_disturbed |= owner.key == key

    @precondition(lambda self: len(self.owners) % 3 == 0)
    @rule()
    def lose_all_data(self):
        self.now += 1
        self.set_environment(restart=True)
        self.redis.delete(*STORED)
        self.quiet_until = self.now + MIN_QUIET_PERIOD
        self.bodies = [body for body in self.bodies if body.expires > self.now]
        self.renew()
        for owner in self.owners:
            owner.is_disturbed = True
            owner.was_overtaken = False  # Redis has lost that too

    @invariant()
    def check_single_owner(self):
        owners = {body.owner for body in self.bodies}
        assert len(owners) == len({owner.key for owner in owners})


@pytest.mark.load
@pytest.mark.parametrize("model", [Model, WorkflowModel])
def test_the_script_agrees_with_the_model(redis, model):
    quick = settings(
        max_examples=150, stateful_step_count=50, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(partial(model, redis), settings=quick)


def test_a_member_that_a_snapshot_brings_back_does_not_hold_its_workflow_for_ever(redis):
    model = WorkflowModel(redis)
    model.acquire_as_contender("a", is_workflow=True)
    [owner] = model.owners
    fetched = messages.MemberUpdate(owner.id, owner.queued[0], "fetched", subscriber="w")
    model.store.enqueue(messages.Batch("", members=(fetched,)))
    model.now += 1  # the member ends after this snapshot, and Redis restarts from it
    model.set_environment(restart=True)
    model.renew()
    model.advance_time(MIN_QUIET_PERIOD, renewed=True)
    model.end_body(0)

    for _ in range(2 * MISSING_AFTER // 2000):
        model.store.heartbeat(messages.Heartbeat("w", 3, None))
        model.advance_time(2000, renewed=True)
    assert model.acquire(Owner(None, "a"), None)


@pytest.mark.parametrize("jump", [2500, 3000, 10**7])
@pytest.mark.parametrize("is_alive", [True, False])
def test_a_jump_of_redis_clock_ends_only_leases_that_are_not_renewed(redis, jump, is_alive):
    model = WorkflowModel(redis)
    assert model.acquire(Owner(None, "a"), None)
    model.now += jump
    model.set_environment(jump=True)
    assert model.acquire(Owner(None, "unrelated"), None)  # which must not hide the jump

    for _ in range(2):  # the holder's watchdog renews as late as possible
        assert not model.acquire(Owner(None, "a"), None)
        model.now += 500
        model.set_environment()
    model.bodies = model.bodies[:is_alive]
    model.advance_time(MIN_QUIET_PERIOD, renewed=True)
    assert model.acquire(Owner(None, "a"), None) is not is_alive


def test_a_clock_that_is_set_back_and_forth_neither_frees_a_key_nor_stalls_the_others(redis):
    model = WorkflowModel(redis)
    assert model.acquire(Owner(None, "a"), None)
    for number, jump in enumerate([10**7, -(10**7), -(10**7), 10**7]):
        model.now += jump
        model.set_environment(jump=True)
        assert not model.acquire(Owner(None, "a"), None)
        model.advance_time(MIN_QUIET_PERIOD, renewed=True)
        assert model.acquire(Owner(None, f"other{number}"), None)
