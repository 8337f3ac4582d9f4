import re

from celery_singleton_lock.worker.scheduler.task import TRANSITIONS
from harness.process import ROOT


def test_the_diagram_has_the_transitions_that_the_scheduler_enforces():
    page = (ROOT / "docs/how-it-works.md").read_text()
    drawn = set(re.findall(r"^ +([A-Z_]+) --> ([A-Z_]+):", page, re.MULTILINE))
    assert drawn == {(a.name, b.name) for a, targets in TRANSITIONS.items() for b in targets}
