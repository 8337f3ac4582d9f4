"""The formats that released versions store. Every later version must read them."""

import pytest

from celery_singleton_lock import LockUnavailable
from harness.process import wait_until

from ..conftest import STATE, is_granted

# Version 0.1 writes these bytes. An uncontended key, the common case, gets the second form.
RECORDS = {
    "contended": (
        '{"holders":[{"token":"t","limit":1,"process":"p","worker":"w@h","task":"old","id":"1",'
        '"attempt":"1/0/0","fence":"1700000000000001","since":1700000000000,"epoch":"1",'
        '"expires":9000000000000}]}'
    ),
    "uncontended": (
        '{"holders":[ {"token":"t","expires":9000000000000,"fence":"1700000000000001","epoch":"1",'
        '"since":1700000000000,"task":"old","ttl":60000,"limit":1,"keys":["k"],"worker":"w@h",'
        '"id":"1","attempt":"1/0/0","life":600000,"waits":true,"in_line":true,"token":"t",'
        '"process":"p"}]}'
    ),
}


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_a_lock_in_the_first_format_is_read_whole_and_excludes(fleet, record):
    wait_until(fleet.is_granting)
    fleet.redis.client.hset(STATE, "k:k", record)
    [held] = fleet.locks.status("k").holders
    assert (held.task_name, held.task_id, held.worker) == ("old", "1", "w@h")
    assert held.fencing_token == 1700000000000001
    assert not is_granted(fleet.app, "k", limit=2)
    fleet.locks.revoke("k")
    assert [holder.revoked for holder in fleet.locks.status("k").holders] == [True]


def test_a_newer_format_is_rejected(fleet):
    fleet.redis.client.hset(STATE, "marker", '{"format":2}')
    with pytest.raises(LockUnavailable, match="newer format"), fleet.locks.hold("k"):
        pass
