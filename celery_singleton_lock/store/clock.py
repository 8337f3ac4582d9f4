"""The clock that measures leases. All processes of a machine share it."""

import sys
import time
from functools import partial

if sys.platform == "linux":
    # Unlike time.monotonic(), it keeps counting while the machine is suspended.
    now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    now = time.monotonic


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
