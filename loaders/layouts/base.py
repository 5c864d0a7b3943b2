"""What a layout is asked, and what it answers."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loaders.index import Index
from loaders.listing import is_clutter
from loaders.source import Source
from utils.errors import UsageError

SCAN_THREADS = 16  # Network file systems answer many requests at once.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Place:
    path: Path
    index: Index
    val_labels: Path | None = None

    def child(self, *names: str) -> Path | None:
        """The first of these names that exists here."""
        return next((self.path / name for name in names if os.path.exists(self.path / name)), None)

    def files_by_split(self, suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
        """Shards here or in a usual subfolder, by the split that their path names."""
        inner = ("", "data", "plain_text", *(w for words in SPLIT_WORDS.values() for w in words))
        found: dict[str, list[Path]] = {}
        for folder in filter(Path.is_dir, (self.path / name for name in inner)):
            for name in sorted(os.listdir(folder)):
                if name.endswith(suffixes) and not is_clutter(name):
                    words = set(
                        re.split(r"[^a-z]+", str((folder / name).relative_to(self.path)).lower())
                    )
                    split = next((s for s, own in SPLIT_WORDS.items() if words & set(own)), "")
                    found.setdefault(split, []).append(folder / name)
        return found


@dataclass(frozen=True)
class Found:
    """The splits are read on demand: scoring a checkpoint never lists the training images."""

    layout: str
    train: Callable[[], Source] | None
    val: Callable[[], Source] | None
    mirror: bool = True
    identity: str | None = None  # The fingerprint of the data that this is a copy of.
    needs_pack: bool = False  # The training images can only be read in order.


def from_shards(
    layout: str, shards: dict[str, list[Path]], read: Callable[[list[Path]], Source]
) -> Found | None:
    if not shards:
        return None
    train, val = shards.get("train") or shards.get(""), shards.get("val") or shards.get("test")
    if val and "val" not in shards:
        layout += ", validating on the test split"
    return Found(
        layout, (lambda: read(train)) if train else None, (lambda: read(val)) if val else None
    )


def require_all_shards(files: list[Path]) -> None:
    """Shards are numbered without gaps, and some say how many there are."""
    numbers = [
        re.search(r"(\d{1,9})(?:-of-(\d{1,9}))?(?:-[0-9a-f]{16})?\.\w+$", f.name) for f in files
    ]
    if not all(numbers):
        return
    present = {int(found[1]) for found in numbers if found}
    total = max(int(found[2] or 0) for found in numbers if found)
    expected = total or max(present) - min(present) + 1
    if len(present) < expected:
        raise UsageError(
            f"{files[0].parent} has only {len(present):,} of the {expected:,} shards named like "
            f"{files[0].name}. Fetch the rest."
        )
