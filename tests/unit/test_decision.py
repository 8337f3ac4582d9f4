"""The action for a denied call, for every reason and denial context."""

import pytest

from celery_singleton_lock.store.messages import Reason
from celery_singleton_lock.task.decision import DenialContext, decide_action

COLUMNS = [
    DenialContext(drops=False),  # a direct call
    DenialContext(drops=True),
    DenialContext(drops=False, has_message=True),
    DenialContext(drops=True, has_message=True),
    DenialContext(drops=False, has_message=True, broadcast=True),
    DenialContext(drops=False, has_message=True, out_of_retries=True),
    DenialContext(drops=True, has_message=True, never_drop=True),
]
TABLE = {
    Reason.BUSY: "fail drop wait drop fail fail wait",
    Reason.HELD_BY_PARENT: "fail drop wait wait fail fail wait",
    Reason.RATE_LIMITED: "fail drop wait drop fail fail wait",
    Reason.PAUSED: "fail drop wait drop fail wait wait",
    Reason.QUIET: "fail fail wait wait fail wait wait",
    Reason.UNAVAILABLE: "fail fail wait wait fail wait wait",
    Reason.DUPLICATE: "discard discard wait wait discard wait wait",
    Reason.DONE: "discard " * 7,
    Reason.DIED: "fail " * 7,
    Reason.MISSED: "fail " * 7,
    Reason.FULL: "drop " * 7,
    Reason.SUPERSEDED: "drop " * 7,
    Reason.COALESCED: "drop " * 7,
    Reason.CANCELLED: "drop " * 7,
}


@pytest.mark.parametrize("reason", [reason for reason in Reason if reason is not Reason.FREE])
def test_every_denial(reason):
    assert [decide_action(reason, call).value for call in COLUMNS] == TABLE[reason].split()


def test_a_free_key_is_not_a_denial():
    with pytest.raises(ValueError, match="not a denial"):
        decide_action(Reason.FREE, COLUMNS[0])
