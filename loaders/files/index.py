"""Caches the listings of folders and archives, so that later commands need not list them again.

A cached listing is trusted while the time stamps, size and inode of its folder or archive are
unchanged. The cache is kept outside the data, since the data may be read-only. Deleting the cache
is safe.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hvdarts.loaders.files.stat_signatures import (
    is_signature_reliable,
    stat_signature,
    wait_until_stable,
)
from hvdarts.utils.files import cache_folder, write_atomically

VERSION = 3  # Raise it whenever a reader would list the same folder or archive differently.
# Maps a path to its stat signature and its listing, which is a list of byte blocks.
IndexEntries = dict[str, tuple[list[int], list[bytes]]]


def _has_other_links(folder: Path, images: bytes) -> bool:
    """Return whether `folder` has a symbolic link that is not one of its images.

    `images` holds the images' file names, zero-terminated.
    """
    with os.scandir(os.fsencode(folder)) as entries:
        links = {entry.name for entry in entries if entry.is_symlink()}
    return bool(links and links.difference(images.split(b"\0")))


class ListingIndex:
    """An on-disk cache of the file names in a data set's folders and archives.

    One rank can send its entries to the others, so that only one rank has to list the data.
    """

    # Set while trying to reproduce a stored run's data set. The layout readers then skip the checks
    # and the merging of look-alike labels that a new run gets.
    lenient: bool = False

    def __init__(
        self, name: str, shared: IndexEntries | None = None, writable: bool = True
    ) -> None:
        """Load a data set's cached file listings from disk.

        `name` is any string that identifies the data set, and selects the cache file. `shared`
        holds listings received from another rank, so that this rank need not list the same folders.
        Unless `writable` is true, nothing is saved to disk.
        """
        name_hash = hashlib.sha256(os.fsencode(name)).hexdigest()[:24]
        self.path = cache_folder() / f"index-v{VERSION}" / name_hash
        self.shared = shared or {}
        self.stored = self._load()
        self.entries: IndexEntries = {}
        self.writable, self.changed = writable, False

    def lookup(self, path: Path, read: Callable[[Path], list[bytes]]) -> list[bytes]:
        """Return the listing of a folder or archive, from the cache or else from `read(path)`.

        `read` must return a list of byte strings. For a folder, the first string must hold the
        zero-terminated names of the folder's images.
        """
        key, status = os.path.abspath(path), path.stat()
        signature, reliable = stat_signature(path, status), is_signature_reliable(status)
        for cache in (self.entries, self.shared, self.stored if reliable else {}):
            if key in cache and cache[key][0] == signature:
                self.entries[key] = cache[key]
                return cache[key][1]
        cacheable = wait_until_stable(status)
        blocks = read(path)
        # A link's target can appear or vanish without changing the folder's time stamps, so a
        # folder with links to anything but images is not cached.
        if cacheable and not (path.is_dir() and _has_other_links(path, blocks[0])):
            self.entries[key] = (signature, blocks)
            self.changed |= reliable
        return blocks

    def read_once(self, key: str, read: Callable[[], bytes]) -> bytes:
        """Return `read()`, or reuse the result that another rank has already sent for `key`.

        The result is stored in `self.entries` for sending to other ranks, but is not saved to disk.
        """
        self.entries[key] = self.shared.get(key) or ([], [read()])
        return self.entries[key][1][0]

    def time_stamps_below(self, root: Path) -> list[tuple[str, list[int]]]:
        """Return the path, mtime and ctime of each folder in `root` that has been looked up."""
        prefix = os.path.join(os.path.abspath(root), "")
        listed = ((key, entry[0][:2]) for key, entry in self.entries.items())
        return sorted(item for item in listed if f"{item[0]}/".startswith(prefix))

    def stored_value(self, key: str) -> bytes:
        """Return what `store_value` last saved under `key`, or no bytes."""
        return self.stored[key][1][0] if key in self.stored else b""

    def store_value(self, key: str, value: bytes) -> None:
        """Save `value` in the cache file. It is not sent to other ranks."""
        self.stored[key], self.changed = ([], [value]), True
        self.save()

    def clear(self) -> None:
        """Delete the cache on disk, so that every folder and archive is listed afresh."""
        # For commands that read every image anyway, and so gain little from the cache.
        self.stored = {}
        with suppress(OSError):
            self.path.unlink()

    def save(self) -> None:
        """Write any new folder and archive listings to the cache file, ignoring write errors."""
        if not (self.changed and self.writable):
            return
        self.changed = False
        entries = self.stored | {key: entry for key, entry in self.entries.items() if entry[0]}
        header = {
            key: [signature, list(map(len, parts))] for key, (signature, parts) in entries.items()
        }
        blocks = (part for _, parts in entries.values() for part in parts)
        body = b"".join([json.dumps(header).encode(), b"\n", *blocks])
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, hashlib.sha256(body).digest() + body)

    def _load(self) -> IndexEntries:
        """Return the file listings cached on disk, or {} if the cache is missing or damaged."""
        try:
            raw = self.path.read_bytes()
        except OSError:
            return {}
        if hashlib.sha256(memoryview(raw)[32:]).digest() != raw[:32]:
            return {}
        position = raw.index(b"\n", 32) + 1
        entries: IndexEntries = {}
        for key, (signature, lengths) in json.loads(raw[32:position]).items():
            entries[key] = (signature, [])
            for length in lengths:
                entries[key][1].append(raw[position : position + length])
                position += length
        return entries
