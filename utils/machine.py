"""What this process may use of its machine."""

import ctypes
import math
import os
import platform
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(allowed_cores())
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def die_with_parent() -> None:
    """Have the kernel end this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, int(signal.SIGKILL))


def settle_before_fork() -> None:
    """Horovod's thread enters Python just after each collective, through a lock that is not the
    interpreter's. A process forked while that is held hangs before its first line."""
    time.sleep(0.05)
    sys._current_frames()  # Waits for that lock.


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it hands them back to the kernel at once, and
    every activation and image then pays for fresh, zeroed pages."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
