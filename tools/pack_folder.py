"""Manages the output folder of `hvdarts pack`: locks it, and records what it holds in pack.json."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdarts.loaders.files.archives import file_sha256
from hvdarts.loaders.sets.layouts.pack import DESCRIPTION_FILE, index_file, read_pack_description
from hvdarts.tools.pack_shards import Shard, ShardHashes
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import remove_partial_files, try_lock, write_atomically

JOURNAL = ".pack.journal"  # The hashes of shards that are written but not yet in pack.json.
# Keys of pack.json that are not compared, since packs of earlier releases may lack them.
_MAY_DIFFER = (
    "val_origin",
    "content",
    "rule",
    "shrunk_before",
    "source",
    "grouped_by",
    "group_column",
)
_BEGUN = ShardHashes("0" * 64, "0" * 64)  # The record of a shard whose writing has begun.
_JOURNAL_LINE = re.compile(r"^(\S+) ([0-9a-f]{64}) ([0-9a-f]{64})$", re.MULTILINE)


class PackFolder:
    """The output folder of `hvdarts pack`, with the hashes of the tar files already in it.

    The constructor writes nothing. It raises a UsageError unless the folder is empty, or was
    written by `hvdarts pack` from the same data and settings. A file that has a tar file's name,
    but that the pack has no record of, is replaced only with `overwrite`.
    """

    def __init__(
        self,
        path: Path,
        description: dict[str, Any],
        shards: Sequence[Shard],
        overwrite: bool = False,
    ) -> None:
        self.path, self.description = path, description
        earlier = self._read_existing()
        checksums = earlier.get("sha256", {})
        self.records = {
            name: ShardHashes(source, checksums.get(name, ""))
            for name, source in earlier.get("sources", {}).items()
        }
        with suppress(FileNotFoundError):
            lines = _JOURNAL_LINE.findall((path / JOURNAL).read_text(errors="replace"))
            self.records |= {name: ShardHashes(*hashes) for name, *hashes in lines}
        listed = {name for sizes in earlier.get("shards", {}).values() for name in sizes}
        for shard in shards:
            is_recorded = shard.path.name in listed or shard.path.name in self.records
            if os.path.lexists(shard.path) and not is_recorded and not overwrite:
                raise UsageError(
                    f"hvdarts pack has no record of writing {shard.path}, and needs that name. "
                    "Move the file away, or pass --overwrite to replace it."
                )

    def _read_existing(self) -> dict[str, Any]:
        """Return the content of the folder's pack.json, or an empty dict if the folder is new.

        Raise a UsageError if the folder holds unrelated files, or was packed from other data or
        with other settings.
        """
        if not (self.path / DESCRIPTION_FILE).exists():
            if self.path.exists() and any(name[0] != "." for name in os.listdir(self.path)):
                raise UsageError(f"{self.path} is not empty, and not a pack. Choose a new folder.")
            return {}
        earlier: dict[str, Any] = read_pack_description(self.path)
        compared = [key for key in self.description if key not in _MAY_DIFFER]
        differing = [key for key in compared if earlier.get(key) != self.description[key]]
        if differing:
            raise UsageError(
                f"{self.path} is a pack of other data or settings ({', '.join(differing)}). "
                "Choose a new folder."
            )
        return earlier

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold a lock on the output folder, so that no other `hvdarts pack` writes to it.

        On entry, delete any half-written files that an interrupted `hvdarts pack` left there.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("ab") as lock:
            if try_lock(lock) is False:
                raise UsageError(f"Another hvdarts pack is writing {self.path}. Wait for it.")
            self._read_existing()  # Another process may have written a pack meanwhile.
            remove_partial_files(self.path)
            yield

    def start(self) -> None:
        """Mark the folder as unfinished in pack.json, so that train.py refuses to read it."""
        write_atomically(
            self.path / DESCRIPTION_FILE, json.dumps(self.description | self._hashes())
        )

    def write(self, shard: Shard) -> ShardHashes:
        """Write one tar file of images, and return its hashes. This runs in a worker process.

        The hashes are also appended to a journal file, so that an interrupted `hvdarts pack` can
        skip the finished tar files when it is run again.
        """
        self._add_to_journal(shard, _BEGUN)  # So that a crash leaves no tar file without a record.
        record = shard.write()
        self._add_to_journal(shard, record)
        return record

    def _add_to_journal(self, shard: Shard, record: ShardHashes) -> None:
        # If a crash cuts this line short, the shard is simply packed again.
        with (self.path / JOURNAL).open("a") as journal:
            journal.write(f"\n{shard.path.name} {record.source} {record.sha256}\n")
            journal.flush()
            os.fsync(journal.fileno())

    def finish(self, splits: dict[str, list[Shard]]) -> int:
        """Mark the folder as complete, by listing its tar files and checksums in pack.json.

        Return the total bytes of the tar files and their index files.
        """
        hashes, indices = self._hashes(), [index_file(self.path, split) for split in splits]
        hashes["sha256"] |= {index.name: file_sha256(index) for index in indices}
        sizes = {
            split: {shard.path.name: shard.path.stat().st_size for shard in shards}
            for split, shards in splits.items()
        }
        text = json.dumps(self.description | {"shards": sizes} | hashes, indent=1)
        write_atomically(self.path / DESCRIPTION_FILE, text)
        (self.path / JOURNAL).unlink(missing_ok=True)
        in_shards = sum(size for split_sizes in sizes.values() for size in split_sizes.values())
        return in_shards + sum(index.stat().st_size for index in indices)

    def _hashes(self) -> dict[str, dict[str, str]]:
        records = sorted(self.records.items())
        return {
            "sources": {name: record.source for name, record in records},
            "sha256": {name: record.sha256 for name, record in records},
        }
