"""examples/nightly_import.py, on real workers."""

import json
import os
import subprocess
import sys

from harness.process import CELERY, ROOT, Process, wait_until

EDITIONS = ["Monday", "Tuesday", "Wednesday"]
SEND = f"""
import json
from examples.nightly_import import import_feed
results = [import_feed.delay("books", edition) for edition in {EDITIONS}]
print(json.dumps([result.get(timeout=60) for result in results]))
"""


def test_imports_that_are_sent_together_each_publish_only_their_own_pages(fleet):
    env = {"REDIS_URL": fleet.redis.url}
    for name in ("alpha", "beta"):
        command = [*CELERY, "-A", "examples.app", "worker", "-c", "2", "-n", f"{name}@example"]
        fleet.add_teardown(Process(name, command, fleet.output_directory, env))

    output = subprocess.check_output([sys.executable, "-c", SEND], env=os.environ | env, cwd=ROOT)

    assert json.loads(output) == [[f"{day}, page {n}" for n in range(6)] for day in EDITIONS]
    wait_until(lambda: fleet.locks.list() == [])
