"""One key's record is damaged, and no holder is left to repair it."""

import pytest

from harness.process import wait_until

from ..conftest import DAMAGE, STATE, is_granted


@pytest.mark.parametrize("record", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_record_is_listed_spares_other_keys_and_yields_to_revoke(fleet, locks, record):
    fleet.settings["lock_ttl"] = 3
    wait_until(fleet.is_granting)
    with fleet.locks.hold("other") as other:
        fleet.redis.client.hset(STATE, "k:ledger", record)
        listing = locks("list")
        assert "ledger" in listing and "other" in listing
        assert is_granted(fleet.app, "third")
        other.check()

    fleet.locks.revoke("ledger")
    with fleet.locks.hold("ledger", wait=15):
        pass
    assert fleet.locks.list() == []
