"""The manual's alerts and the exporter's output, checked by Prometheus's own tool."""

import re
import subprocess

from celery_singleton_lock.store.history import TaskHistory
from harness.process import find_executable

from ..conftest import ROOT


def test_the_alerts_are_valid_and_name_real_metrics(fleet, locks):
    [rules] = re.findall(
        r"```yaml\n(groups:.*?)```", (ROOT / "docs/production/monitoring.md").read_text(), re.S
    )
    (fleet.output_directory / "rules.yml").write_text(rules)
    subprocess.run(
        [find_executable("promtool"), "check", "rules", fleet.output_directory / "rules.yml"],
        check=True,
    )

    fleet.locks._store.add_history("worker", 1, 60, [TaskHistory('odd "name"\n\\')])
    output = locks("metrics")
    subprocess.run(
        [find_executable("promtool"), "check", "metrics"], input=output, text=True, check=True
    )
    named = set(re.findall(r"celery_lock_\w+", rules))
    assert len(named) == 4 and named <= set(re.findall(r"^celery_lock_\w+", output, re.M))
