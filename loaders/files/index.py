"""Remembers what folders and archives hold, so that a second start does not list them again.

An entry is trusted while the stamp of its folder or file is unchanged; adding or removing a file
changes its folder's. The cache lies outside the data, which may be read-only, and losing it costs
only time.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hvdarts.loaders.files.stamps import lasts, settle, stamp_of
from hvdarts.utils.files import cache_folder, write_atomically

VERSION = 3  # Raise it whenever a reader would list the same folder or archive differently.
Entries = dict[str, tuple[list[int], list[bytes]]]  # Path: its stamp, and what was read from it.


def _follows_links(folder: Path, images: bytes) -> bool:
    """What a link leads to can come and go with no trace in the folder that holds the link."""
    with os.scandir(os.fsencode(folder)) as entries:
        links = {entry.name for entry in entries if entry.is_symlink()}
    return bool(links and links.difference(images.split(b"\0")))


class Index:
    lenient: bool = False  # The data of a stored run is being read as it was then.

    def __init__(self, name: str, shared: Entries | None = None) -> None:
        """`name` identifies the data set; `shared` is what another rank has just read."""
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:24]
        self.path = cache_folder() / f"index-v{VERSION}" / digest
        self.shared = shared or {}
        self.stored = self._load()
        self.entries: Entries = {}
        self.changed = False

    def lookup(self, path: Path, read: Callable[[Path], list[bytes]]) -> list[bytes]:
        """For a folder, the first block that `read` returns has the names of its images."""
        key, status = os.path.abspath(path), path.stat()
        stamp, lasting = stamp_of(path, status), lasts(status)
        for known in (self.entries, self.shared, self.stored if lasting else {}):
            if key in known and known[key][0] == stamp:
                self.entries[key] = known[key]
                return known[key][1]
        settled = settle(status)
        parts = read(path)
        if settled and not (path.is_dir() and _follows_links(path, parts[0])):
            self.entries[key] = (stamp, parts)
            self.changed |= lasting
        return parts

    def once(self, key: str, read: Callable[[], bytes]) -> bytes:
        """For this start alone: what one rank has read, the others take from it."""
        self.entries[key] = self.shared.get(key) or ([], [read()])
        return self.entries[key][1][0]

    def forget(self) -> None:
        """For commands that read every image anyway, and so have no need to trust a stamp."""
        self.stored = {}
        with suppress(OSError):
            self.path.unlink()

    def save(self) -> None:
        if not self.changed:
            return
        entries = self.stored | {key: own for key, own in self.entries.items() if own[0]}
        header = {key: [stamp, list(map(len, parts))] for key, (stamp, parts) in entries.items()}
        blocks = (part for _, parts in entries.values() for part in parts)
        body = b"".join([json.dumps(header).encode(), b"\n", *blocks])
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, hashlib.sha256(body).digest() + body)

    def _load(self) -> Entries:
        try:
            raw = self.path.read_bytes()
        except OSError:
            return {}
        if hashlib.sha256(memoryview(raw)[32:]).digest() != raw[:32]:
            return {}
        position = raw.index(b"\n", 32) + 1
        entries: Entries = {}
        for key, (stamp, lengths) in json.loads(raw[32:position]).items():
            entries[key] = (stamp, [])
            for length in lengths:
                entries[key][1].append(raw[position : position + length])
                position += length
        return entries
