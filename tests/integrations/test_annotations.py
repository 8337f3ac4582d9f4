"""An annotation may name something that is imported only for the type checker."""

from harness.process import CELERY, Process

from .test_frameworks import run_python

SHOP = """
from typing import TYPE_CHECKING
from celery import Celery
from celery_singleton_lock import LockedTask, by_arguments, current_lock

if TYPE_CHECKING:
    from accounts import AccountId, Keys

app = Celery(broker="URL", backend="URL")

def key_of(account: AccountId) -> Keys:
    return f"function:{account}"

@app.task(base=LockedTask, lock_key=["text:{account}", key_of, by_arguments], lock_unique=True)
def sync(account: AccountId) -> Keys:
    return current_lock().keys
"""

SEND = """
from shop import sync

keys = sync.lock_status(7).keys
assert tuple(sync.delay(7).get(timeout=60)) == sync(7) == keys
print(keys[0], keys[2])
"""


def test_an_annotation_that_only_the_type_checker_can_resolve(fleet):
    (fleet.output_directory / "shop.py").write_text(SHOP.replace("URL", fleet.redis.url))
    command = [*CELERY, "-A", "shop", "worker", "-c", "1", "-l", "INFO", "--without-mingle"]
    fleet.add_teardown(
        Process("worker", command, fleet.output_directory, cwd=fleet.output_directory)
    ).wait_for_output("ready.")

    assert run_python("-c", SEND, cwd=fleet.output_directory) == "function:7 text:7\n"
