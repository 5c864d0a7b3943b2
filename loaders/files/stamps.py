"""Telling, without reading all of it, whether a folder or file is still what it was."""

import os
import stat
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

# A change within one tick of the file system's clock would leave the time stamps as they are.
SETTLE_SECONDS, FINE_TICK_SECONDS = 2, 0.02
SAMPLE_BYTES = 1 << 16
MOUNTS = Path("/proc/self/mountinfo")
# Mounted buckets, images, and the file systems of Windows: a folder's times may stay as they are
# when its content changes, and inode numbers are made up at each mount.
VAGUE = ("fuse", "squashfs", "erofs", "iso9660", "vfat", "exfat", "ntfs", "cifs", "smb", "9p")


@cache
def _vague_devices() -> set[int]:
    devices = set()
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").split("\n"):
            mount, _, kind = line.partition(" - ")
            if kind.startswith(VAGUE):
                devices.add(os.makedev(*map(int, mount.split(" ")[2].split(":"))))
    return devices


def stamp_of(path: Path, status: os.stat_result) -> list[int]:
    """cp -p, rsync and tar restore the modification time, but not the time of the last change."""
    stamp = [status.st_mtime_ns, status.st_ctime_ns, status.st_size]
    if status.st_dev not in _vague_devices() or not stat.S_ISREG(status.st_mode):
        return [*stamp, status.st_ino]
    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
        file.seek(max(0, status.st_size - SAMPLE_BYTES))
        return [*stamp, zlib.crc32(start + file.read())]


def lasts(status: os.stat_result) -> bool:
    """Whether an equal stamp on another day would mean an equal content."""
    return not (stat.S_ISDIR(status.st_mode) and status.st_dev in _vague_devices())


def settle(status: os.stat_result) -> bool:
    """Whether a change from now on would show in the stamp. Waits out a tick that is short."""
    age = abs(time.time() - status.st_ctime)
    if abs(time.time() - status.st_mtime) <= SETTLE_SECONDS:
        return False
    if status.st_ctime_ns % 10**9 == 0:
        return age > SETTLE_SECONDS
    if age < FINE_TICK_SECONDS:
        time.sleep(FINE_TICK_SECONDS)
    return True
