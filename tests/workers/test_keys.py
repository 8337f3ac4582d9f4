"""A sender and a worker derive the same keys."""

from celery_singleton_lock import (
    by_arguments,
    current_lock,
)

from ..conftest import get_result
from ..unit.test_keys import Order


def account(self, account_id=7, full=False):
    return current_lock().keys


def ship(self, order: Order, fast: bool = False):
    return current_lock().keys


def get_account_key(account_id, **_):
    return f"account:{account_id}"


def test_sender_and_worker_agree_however_a_value_is_passed(fleet):
    rules = {"template": "account:{account_id}", "function": get_account_key, "all": by_arguments}
    for name, rule in rules.items():
        fleet.task(name, account, lock_key=rule, autoretry_for=(OSError,))
    fleet.task("model", ship, lock_key=["{order.id}@{order.placed}", by_arguments], pydantic=True)
    fleet.start()

    for name in rules:
        task = fleet[name]
        calls = [((7,), {}), ((), {"account_id": 7}), ((), {}), ((7, False), {})]
        keys = {tuple(get_result(task.apply_async(*call))) for call in calls}
        keys |= {task.lock_status(*args, **kwargs).keys for args, kwargs in calls}
        assert len(keys) == 1
        assert task.lock_status(8).keys not in keys
    model = fleet["model"]
    assert model(Order(id=1)) == tuple(get_result(model.delay({"id": 1})))
    assert model(Order(id=1))[0] == "1@2020-01-01T00:00:00+00:00"
