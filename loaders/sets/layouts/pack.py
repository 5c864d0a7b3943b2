"""What `hvdarts pack` writes: tar shards, an index of arrays, and pack.json."""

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

# A pack carries the lowest version that reads it rightly.
ENCODED_VERSION, RAW_VERSION = 1, 2
PACK_VERSION = RAW_VERSION
DESCRIPTION = "pack.json"
REPAIR = "Copy it again, or rerun hvdarts pack."


def index_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.index.safetensors"


def _is_table(value: Any, kind: type) -> bool:
    return isinstance(value, dict) and all(isinstance(item, kind) for item in value.values())


def _is_whole(description: dict[str, Any]) -> bool:
    shards = description.get("shards", {"train": {}, "val": {}})
    texts = ("val_origin", "content", "shrunk_before")
    return (
        {"fingerprint", "mirror", "long_side"} <= description.keys()
        and isinstance(description.get("classes"), list)
        and all(_is_table(description.get(key, {}), str) for key in ("sha256", "sources"))
        and isinstance(shards, dict)
        and all(_is_table(shards.get(split), int) for split in ("train", "val"))
        and _is_table(shards.get("test", {}), int)
        and all(isinstance(description.get(key, ""), str) for key in texts)
        and isinstance(description.get("source", {}), dict)
    )


def read_description(folder: Path) -> dict[str, Any]:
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
    if not _is_whole(description):
        raise damaged
    return description


def _read_index(path: Path, sha256: str | None) -> dict[str, Any]:
    content = path.read_bytes()
    with suppress(SafetensorError):
        if sha256 in (None, hashlib.sha256(content).hexdigest()):
            return load(content)
    raise UsageError(f"{path} is damaged or from another pack. {REPAIR}")


def _source(folder: Path, description: dict[str, Any], split: str) -> Source:
    files = [folder / Path(name).name for name in description["shards"][split]]
    for file, size in zip(files, description["shards"][split].values(), strict=True):
        if not file.is_file() or file.stat().st_size != size:
            raise UsageError(f"{file} is missing or cut short. {REPAIR}")
    known, index = description.get("sha256", {}), index_file(folder, split)
    arrays = _read_index(index, known.get(index.name))
    # A check of the pack covers its test shards, although a data set does not open them.
    checked = files + [folder / Path(name).name for name in description["shards"].get("test", ())]
    checksums = {file: known[file.name] for file in checked if file.name in known}
    raw = description.get("raw") and split == "train"
    store = (PixelStore if raw else RangeStore)(files, arrays["ranges"], checksums)
    store.sums, store.marks = arrays.get("sums"), arrays.get("marks")
    return Source(Names(arrays["names"].tobytes()), description["classes"], arrays["labels"], store)


def shard_checksums(dataset: Dataset) -> dict[Path, str] | None:
    """None if no split is from a pack."""
    stores = [s.store for s in dataset.splits.values() if isinstance(s.store, RangeStore)]
    known = [store.checksums for store in stores if store.checksums is not None]
    return {path: sha256 for own in known for path, sha256 in own.items()} if known else None


def shard_fault(checksums: Mapping[Path, str], path: Path) -> str | None:
    try:
        if checksum(path) == checksums[path]:
            return None
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}. {REPAIR}"
    return f"{path} does not match its checksum. {REPAIR}"


def pack_facts(description: dict[str, Any]) -> PackFacts:
    side, quality = description["long_side"], description.get("quality")
    own = [f"to {side} px" + f" at quality {quality}" * bool(quality)] * bool(side)
    return PackFacts(
        fingerprint=description["fingerprint"],
        content=description.get("content", ""),
        shrunk=", then ".join(filter(None, [description.get("shrunk_before"), *own])),
        copied=not (side or description.get("raw") or description.get("shrunk_before")),
        rule=description.get("rule", BY_RANK),
        source=description.get("source", {}),
    )


def find_pack(place: Place) -> Found | None:
    if not place.child(DESCRIPTION):
        return None
    description = read_description(place.path)
    if "shards" not in description:
        raise UsageError(
            f"The pack in {place.path} is unfinished. Run the same hvdarts pack again."
        )
    side, kind = description["long_side"], "a raw pack" if description.get("raw") else "a pack"
    test = partial(_source, place.path, description, "test")
    return Found(
        kind + (f" with training images of about {side} px" if side else " of original images"),
        partial(_source, place.path, description, "train"),
        partial(_source, place.path, description, "val"),
        description["mirror"],
        description["fingerprint"],
        test=test if "test" in description["shards"] else None,
        val_origin=description.get("val_origin", "val"),
        pack=pack_facts(description),
    )
