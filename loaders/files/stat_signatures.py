"""Tells cheaply whether a folder or file has changed, from its time stamps, size and inode."""

import os
import stat
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

# A change within one tick of the file system's clock would leave the time stamps as they are.
SETTLE_SECONDS, FINE_TICK_SECONDS = 2, 0.02
SAMPLE_BYTES = 1 << 16
NO_SIGNATURE = 0
MOUNTS = Path("/proc/self/mountinfo")
# Mounted buckets, disk images and Windows file systems. On these, a folder's time stamps may stay
# the same when its content changes, and inode numbers are made up at each mount.
UNRELIABLE_FILE_SYSTEMS = (
    "fuse",
    "squashfs",
    "erofs",
    "iso9660",
    "vfat",
    "exfat",
    "ntfs",
    "cifs",
    "smb",
    "9p",
)


@cache
def _unreliable_devices() -> set[int]:
    """Return the device numbers of mounts with unreliable time stamps and inodes, such as FUSE."""
    devices = set()
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").split("\n"):
            mount, _, file_system = line.partition(" - ")
            if file_system.startswith(UNRELIABLE_FILE_SYSTEMS):
                devices.add(os.makedev(*map(int, mount.split(" ")[2].split(":"))))
    return devices


def stat_signature(path: Path, status: os.stat_result) -> list[int]:
    """Return a list of numbers that changes whenever the file or folder at `path` changes.

    The numbers are the mtime, ctime, size and inode. On mounts without stable inodes, such as FUSE,
    a CRC of the file's first and last 64 KB replaces the inode.
    """
    # cp -p, rsync and tar restore the mtime, but cannot restore the ctime.
    signature = [status.st_mtime_ns, status.st_ctime_ns, status.st_size]
    if status.st_dev not in _unreliable_devices() or not stat.S_ISREG(status.st_mode):
        return [*signature, status.st_ino]
    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
        file.seek(max(0, status.st_size - SAMPLE_BYTES))
        return [*signature, zlib.crc32(start + file.read())]


def file_signatures(paths: Iterable[bytes]) -> list[int]:
    """Return a 64-bit number for each file that changes whenever the file does.

    The number is NO_SIGNATURE if the file is missing, if it changed in the last two seconds, or if
    it is on a mount with unreliable time stamps.
    """
    settled, unreliable = time.time_ns() - SETTLE_SECONDS * 10**9, _unreliable_devices()
    signatures = []
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            signatures.append(NO_SIGNATURE)
            continue
        if status.st_ctime_ns > settled or status.st_dev in unreliable:
            signatures.append(NO_SIGNATURE)
        else:  # Python's hash of integers is the same in every process.
            signatures.append(
                hash((status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))
            )
    return signatures


def is_signature_reliable(status: os.stat_result) -> bool:
    """Return whether a change to this file or folder is sure to show in its stat result.

    Returns False for a folder on a mount such as a cloud bucket. There, a folder's time stamps may
    stay the same when its content changes.
    """
    return not (stat.S_ISDIR(status.st_mode) and status.st_dev in _unreliable_devices())


def wait_until_stable(status: os.stat_result) -> bool:
    """Return whether a file or folder is old enough for its time stamps to reveal the next change.

    Returns False if it was modified in the last two seconds. May sleep for 20 ms.
    """
    # Two changes within one tick of the file system's clock get the same time stamp.
    age = abs(time.time() - status.st_ctime)
    if abs(time.time() - status.st_mtime) <= SETTLE_SECONDS:
        return False
    if status.st_ctime_ns % 10**9 == 0:
        return age > SETTLE_SECONDS
    if age < FINE_TICK_SECONDS:
        time.sleep(FINE_TICK_SECONDS)
    return True
