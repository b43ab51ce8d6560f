"""The clock for leases and deadlines, which must go on while the machine is suspended."""

import sys
import time

# Linux's CLOCK_MONOTONIC stands still during a suspend. That of macOS does not, but `time.monotonic`
# reads another clock there, which does.
if sys.platform == "linux":
    _CLOCK = time.CLOCK_BOOTTIME
else:
    _CLOCK = time.CLOCK_MONOTONIC


def uptime_s() -> float:
    """Seconds since an arbitrary moment, the same for all processes. Setting the date does not move it."""
    return time.clock_gettime(_CLOCK)
