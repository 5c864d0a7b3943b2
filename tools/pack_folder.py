"""A pack's folder: which files in it are ours, and what each shard was made from."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdarts.loaders.files.archives import checksum
from hvdarts.loaders.sets.layouts.pack import DESCRIPTION, index_file, read_description
from hvdarts.tools.pack_shards import Record, Shard
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import try_lock, write_atomically

JOURNAL = ".pack.journal"  # The records that pack.json does not have yet.
_MAY_DIFFER = ("val_origin", "content", "rule", "shrunk_before", "source")  # Not all packs say.
_PARTIAL = re.compile(
    r"\.(pack\.json|(train|val|test)(-\d+\.tar|\.index\.safetensors))\.\d+\.partial"
)
_JOURNAL_LINE = re.compile(r"^(\S+) ([0-9a-f]{64}) ([0-9a-f]{64})$", re.MULTILINE)


class PackFolder:
    """Making one only looks, and refuses a folder that is not empty or this very pack."""

    def __init__(self, path: Path, description: dict[str, Any], shards: Sequence[Shard]) -> None:
        self.path, self.description = path, description
        earlier = self._earlier()
        checksums = earlier.get("sha256", {})
        self.records = {
            name: Record(source, checksums.get(name, ""))
            for name, source in earlier.get("sources", {}).items()
        }
        with suppress(FileNotFoundError):
            lines = _JOURNAL_LINE.findall((path / JOURNAL).read_text(errors="replace"))
            self.records |= {name: Record(*digests) for name, *digests in lines}
        listed = {name for sizes in earlier.get("shards", {}).values() for name in sizes}
        for shard in shards:
            known = shard.path.name in listed or shard.path.name in self.records
            if os.path.lexists(shard.path) and not known and not shard.looks_written():
                raise UsageError(
                    f"{shard.path} is not from hvdarts pack, which needs that name. Move it away."
                )

    def _earlier(self) -> dict[str, Any]:
        if not (self.path / DESCRIPTION).exists():
            if self.path.exists() and any(name[0] != "." for name in os.listdir(self.path)):
                raise UsageError(f"{self.path} is not empty, and is no pack. Choose a new folder.")
            return {}
        earlier: dict[str, Any] = {"raw": False} | read_description(self.path)
        compared = [key for key in self.description if key not in _MAY_DIFFER]
        if differing := [key for key in compared if earlier.get(key) != self.description[key]]:
            raise UsageError(
                f"{self.path} is a pack of other data or settings ({', '.join(differing)}). "
                "Choose a new folder."
            )
        return earlier

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("ab") as lock:
            if try_lock(lock) is False:
                raise UsageError(f"Another hvdarts pack is writing {self.path}. Wait for it.")
            self._earlier()  # Another may have come and gone.
            for name in filter(_PARTIAL.fullmatch, os.listdir(self.path)):
                (self.path / name).unlink()
            yield

    def start(self) -> None:
        """Until `finish`, no run opens the pack, whose index may not fit its shards."""
        write_atomically(self.path / DESCRIPTION, json.dumps(self.description | self._digests()))

    def write(self, shard: Shard) -> Record:
        """Workers call this. A line that a crash has cut only has its shard packed again."""
        record = shard.write()
        with (self.path / JOURNAL).open("a") as journal:
            journal.write(f"\n{shard.path.name} {record.source} {record.sha256}\n")
        return record

    def finish(self, splits: dict[str, list[Shard]]) -> int:
        """Returns the bytes in the pack's shards and indices."""
        digests, indices = self._digests(), [index_file(self.path, split) for split in splits]
        digests["sha256"] |= {index.name: checksum(index) for index in indices}
        sizes = {
            split: {shard.path.name: shard.path.stat().st_size for shard in shards}
            for split, shards in splits.items()
        }
        text = json.dumps(self.description | {"shards": sizes} | digests, indent=1)
        write_atomically(self.path / DESCRIPTION, text)
        (self.path / JOURNAL).unlink(missing_ok=True)
        in_shards = sum(size for own in sizes.values() for size in own.values())
        return in_shards + sum(index.stat().st_size for index in indices)

    def _digests(self) -> dict[str, dict[str, str]]:
        records = sorted(self.records.items())
        return {
            "sources": {name: record.source for name, record in records},
            "sha256": {name: record.sha256 for name, record in records},
        }
