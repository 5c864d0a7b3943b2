"""Reads a pack, the output of `hvdarts pack`: tar shards, index files and pack.json."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load

from hvdarts.loaders.files.archives import RangeStore, checksum
from hvdarts.loaders.files.pixels import PixelStore
from hvdarts.loaders.files.source import Dataset, Names, PackFacts, Source
from hvdarts.loaders.sets.layouts.base import Found, Place
from hvdarts.models.provenance import BY_RANK
from hvdarts.utils.errors import UsageError

# A pack is written with the lowest format version that can represent it.
ENCODED_VERSION, RAW_VERSION = 1, 2
PACK_VERSION = RAW_VERSION
DESCRIPTION = "pack.json"
REPAIR = "Copy it again, or rerun hvdarts pack."


def index_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.index.safetensors"


def _is_table(value: Any, item_type: type) -> bool:
    return isinstance(value, dict) and all(isinstance(item, item_type) for item in value.values())


def _migrate(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of any release's pack.json to today's form, by adding missing keys.

    No other code knows which keys a release wrote. An empty value means unknown.
    """
    defaults: dict[str, Any] = {
        "raw": False,
        "quality": None,
        "val_origin": "val",
        "rule": BY_RANK,
        "content": "",
        "shrunk_before": "",
        "source": {},
        "sources": {},
        "sha256": {},
    }
    return defaults | description


def _is_whole(description: dict[str, Any]) -> bool:
    """Return whether a pack's description has the required keys, with values of the right types."""
    shards = description.get("shards", {"train": {}, "val": {}})  # An unfinished pack has none.
    texts = ("val_origin", "content", "shrunk_before")
    return (
        {"fingerprint", "mirror", "long_side"} <= description.keys()
        and isinstance(description.get("classes"), list)
        and all(_is_table(description[key], str) for key in ("sha256", "sources"))
        and isinstance(shards, dict)
        and all(_is_table(shards.get(split), int) for split in ("train", "val"))
        and _is_table(shards.get("test", {}), int)
        and all(isinstance(description[key], str) for key in texts)
        and isinstance(description["source"], dict)
    )


def read_description(folder: Path) -> dict[str, Any]:
    """Read and validate the pack.json in `folder`, and return its content in today's form."""
    path = folder / DESCRIPTION
    damaged = UsageError(f"{path} is damaged. Make the pack again in an empty folder.")
    try:
        description = json.loads(path.read_bytes())
        version = int(description["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise damaged from None
    if version > PACK_VERSION:
        raise UsageError(
            f"{path} has version {version}; this hvdarts reads up to {PACK_VERSION}. Upgrade it."
        )
    description = _migrate(description)
    if not _is_whole(description):
        raise damaged
    return description


def _read_index(path: Path, sha256: str | None) -> dict[str, Any]:
    """Load the arrays of a split's index file, after verifying its SHA-256 if that is known."""
    content = path.read_bytes()
    with suppress(SafetensorError):
        if sha256 in (None, hashlib.sha256(content).hexdigest()):
            return load(content)
    raise UsageError(f"{path} is damaged or from another pack. {REPAIR}")


def _source(folder: Path, description: dict[str, Any], split: str) -> Source:
    """Open one split of a pack, after checking that its shards exist and have the right size."""
    files = [folder / Path(name).name for name in description["shards"][split]]
    for file, size in zip(files, description["shards"][split].values(), strict=True):
        if not file.is_file() or file.stat().st_size != size:
            raise UsageError(f"{file} is missing or cut short. {REPAIR}")
    sha256_of, index = description["sha256"], index_file(folder, split)
    arrays = _read_index(index, sha256_of.get(index.name))
    # Include the test shards, so that `hvdarts check` verifies them although they are not opened.
    checked = files + [folder / Path(name).name for name in description["shards"].get("test", ())]
    checksums = {file: sha256_of[file.name] for file in checked if file.name in sha256_of}
    raw = description["raw"] and split == "train"
    store = (PixelStore if raw else RangeStore)(files, arrays["ranges"], checksums)
    store.sums, store.marks = arrays.get("sums"), arrays.get("marks")
    return Source(Names(arrays["names"].tobytes()), description["classes"], arrays["labels"], store)


def shard_checksums(dataset: Dataset) -> dict[Path, str] | None:
    """Return the known SHA-256 of each pack shard in `dataset`, or None if it is not a pack."""
    stores = [s.store for s in dataset.splits.values() if isinstance(s.store, RangeStore)]
    tables = [store.checksums for store in stores if store.checksums is not None]
    return {path: sha256 for table in tables for path, sha256 in table.items()} if tables else None


def shard_fault(checksums: Mapping[Path, str], path: Path) -> str | None:
    """Return an error message if a shard is unreadable or fails its checksum, or else None."""
    try:
        if checksum(path) == checksums[path]:
            return None
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}. {REPAIR}"
    return f"{path} does not match its checksum. {REPAIR}"


def pack_facts(description: dict[str, Any]) -> PackFacts:
    """Return what a pack's description says about its original data, and how that was shrunk."""
    side, quality = description["long_side"], description["quality"]
    # This text is stored in provenance and compared, so its wording must not change.
    shrink_steps = [description["shrunk_before"]] if description["shrunk_before"] else []
    if side:
        shrink_steps.append(f"to {side} px at quality {quality}" if quality else f"to {side} px")
    return PackFacts(
        fingerprint=description["fingerprint"],
        content=description["content"],
        shrunk=", then ".join(shrink_steps),
        copied=not (shrink_steps or description["raw"]),
        rule=description["rule"],
        source=description["source"],
    )


def find_pack(location: Place) -> Found | None:
    """Detect a pack by its pack.json, and raise a UsageError if the pack is unfinished."""
    if not location.child(DESCRIPTION):
        return None
    description = read_description(location.path)
    if "shards" not in description:
        raise UsageError(
            f"The pack in {location.path} is unfinished. Run the same hvdarts pack again."
        )
    side, pack_type = description["long_side"], "a raw pack" if description["raw"] else "a pack"
    test = partial(_source, location.path, description, "test")
    return Found(
        pack_type
        + (f" with training images of about {side} px" if side else " of original images"),
        partial(_source, location.path, description, "train"),
        partial(_source, location.path, description, "val"),
        description["mirror"],
        description["fingerprint"],
        test=test if "test" in description["shards"] else None,
        val_origin=description["val_origin"],
        pack=pack_facts(description),
    )
