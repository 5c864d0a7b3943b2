"""Operating-system helpers: available cores, child processes and the memory allocator."""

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
    """Return the number of cores that this process may use, within its container's quota."""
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


def wait_until_fork_is_safe() -> None:
    """Sleep briefly, so that it is safe to fork this process after a Horovod collective.

    Just after each collective, Horovod's background thread briefly holds a lock inside the Python
    interpreter. A child forked at that moment inherits the held lock, and hangs.
    """
    time.sleep(0.05)
    sys._current_frames()  # Waits for that lock.


def keep_freed_memory() -> None:
    """Tell glibc's malloc to keep large freed blocks of memory for reuse.

    By default, glibc returns such blocks to the kernel at once. Allocating the next large tensor is
    then slow, because the kernel must supply and zero new pages.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
