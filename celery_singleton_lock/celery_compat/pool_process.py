"""The loop in which a prefork process receives its tasks."""

import sys
import traceback


def exit_after_current_task() -> bool:
    """Make this process exit once it has reported its task, as at `worker_max_tasks_per_child`.

    Return False if the caller is not on the thread that runs billiard's loop.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "billiard.pool" and "maxtasks" in frame.f_locals:
            frame.f_locals["maxtasks"] = frame.f_locals["completed"] + 1
            return True
    return False
