"""A corrupt message or record affects no other."""

import json
import re

import pytest

from celery_singleton_lock import LockLost
from celery_singleton_lock.testing import held_elsewhere
from harness.process import wait_until

from ..conftest import DAMAGE, STATE, get_result

LEASE = 3
POSITION = {"id": "a/0/0", "keys": ["k"], "limit": 1, "ticket": "1000000000000001", "life": 60_000}
BAD_FIELDS = [
    *({"delay": delay} for delay in ("5", None, [1], float("nan"))),
    {"refusals": "many"},
    {"outages": {}},
    {"since": "yesterday"},
    {"ticket": ["x"]},
    {"job": {"a": 1}},
    {"reason": 5},
    {"format": "one"},
]
BAD_POSITIONS = [
    *({name: POSITION[name] for name in POSITION if name != missing} for missing in POSITION),
    *(POSITION | {"keys": keys} for keys in ("k", [], [None], {"k": 1})),
    POSITION | {"life": "long"},
    POSITION | {"limit": None},
    "first",
]


def start_beside_a_bystander(fleet):
    fleet.task("job", lock_ttl=LEASE, lock_retry_delay=0.2, lock_retry_delay_max=0.2)
    [worker] = fleet.start(slots=3)
    bystander = fleet["job"].delay("other", "bystander", None)
    fleet.wait_for_start("bystander")
    return worker, bystander


def outlast_a_lease(fleet, worker, bystander):
    """The bystander's lock is renewed, listed and released as if nothing were wrong."""

    def get_holder_age():
        assert worker.status == "running" and not bystander.ready()
        [status] = [status for status in fleet.locks.list() if status.key == "other"]
        return status.holders[0].age

    target_age = get_holder_age() + LEASE
    wait_until(lambda: get_holder_age() > target_age)
    fleet.open_gate("bystander")
    assert get_result(bystander) == "bystander"
    assert "Locks are paused" not in worker.logs()


@pytest.mark.parametrize(
    "faults",
    [BAD_FIELDS, [{"place": position} for position in BAD_POSITIONS]],
    ids=["field", "place"],
)
def test_a_bad_header_counts_as_none(fleet, faults):
    worker, bystander = start_beside_a_bystander(fleet)
    headers = [{"singleton_lock": json.dumps({"format": 1, "delay": 2, **f})} for f in faults]
    with held_elsewhere(fleet.app, "k"):
        results = [
            fleet["job"].apply_async(headers=header, countdown=countdown)
            for header in headers
            for countdown in (2, None)
        ]
        outlast_a_lease(fleet, worker, bystander)
        assert not fleet.locks.revoke("unheld").locked

    assert [get_result(result) for result in results] == ["job"] * len(results)


@pytest.mark.parametrize("damage", ["truncated", "a holder that lacks its fields"])
def test_a_damaged_record_is_named_and_its_key_is_not_granted_while_its_holder_runs(fleet, damage):
    worker, bystander = start_beside_a_bystander(fleet)
    holder = fleet["job"].delay("ledger", "holder", None)
    fleet.wait_for_start("holder")
    fleet.redis.client.hset(STATE, "k:ledger", DAMAGE[damage])
    contender = fleet["job"].delay("ledger", "contender")

    outlast_a_lease(fleet, worker, bystander)
    wait_until(lambda: re.search(r"WARNING.*ledger", worker.logs()), timeout=5)
    fleet.open_gate("holder")
    assert get_result(holder) == "holder" or isinstance(holder.result, LockLost)
    try:
        wait_until(contender.ready, timeout=2 * LEASE)
    except TimeoutError:
        fleet.locks.revoke("ledger")
    assert get_result(contender) == "contender"
