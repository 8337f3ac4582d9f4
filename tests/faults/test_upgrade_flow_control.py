"""Workers of an earlier version read wait queues that have priorities, groups and pauses."""

from harness.process import ROOT, wait_until

from .test_upgrade import Locked, old_tree, start_from  # noqa: F401


def test_earlier_workers_obey_a_pause_and_strand_no_waiter(fleet, old_tree):  # noqa: F811
    fleet.task("render", base=Locked, lock_key={"render": 2, "{key}": 1})
    start_from(old_tree, fleet, "old")
    start_from(ROOT, fleet, "new")
    fleet.locks.pause_key("user0")
    for index in range(60):
        args, queue = (f"user{index % 3}", "render", 0.01), ("old", "new")[index % 2]
        fleet["render"].apply_async(args, queue=queue, priority=index % 5)
    fleet.wait_for_finish("render", 40, timeout=60)
    wait_until(lambda: fleet.locks.status("user0").waiting == 20)
    assert [run for run in fleet.execution_log.list_runs() if "user0" in run.keys] == []
    fleet.locks.resume_key("user0")
    fleet.wait_for_finish("render", 60, timeout=60)
    assert len({run.notes["id"] for run in fleet.execution_log.list_runs()}) == len(
        fleet.execution_log.list_runs()
    )
