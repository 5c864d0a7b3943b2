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

from hvdarts.loaders.files.archives import RangeStore, file_sha256
from hvdarts.loaders.files.pixels import PixelStore
from hvdarts.loaders.files.source import Dataset, ImageSource, NameList, PackInfo
from hvdarts.loaders.sets.layouts.base import DataLocation, DetectedLayout
from hvdarts.models.provenance import BY_RANK
from hvdarts.utils.errors import UsageError

# A pack is written with the lowest format version that can represent it.
ENCODED_VERSION, RAW_VERSION = 1, 2
PACK_VERSION = RAW_VERSION
DESCRIPTION_FILE = "pack.json"
REPAIR_HINT = "Copy it again, or rerun hvdarts pack."


def index_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.index.safetensors"


def _is_dict_of(value: Any, item_type: type) -> bool:
    return isinstance(value, dict) and all(isinstance(item, item_type) for item in value.values())


def _migrate(description: dict[str, Any]) -> dict[str, Any]:
    """Return a parsed pack.json, with defaults for keys that earlier hvdarts versions left out.

    pack.json is the metadata file that `hvdarts pack` writes.
    """
    # No other code needs to know which keys a release wrote. An empty value means unknown.
    defaults: dict[str, Any] = {
        "raw": False,
        "quality": None,
        "val_origin": "val",
        "rule": BY_RANK,
        "content": "",
        "shrunk_before": "",
        "grouped_by": None,
        "group_column": "",
        "source": {},
        "sources": {},
        "sha256": {},
    }
    return defaults | description


def _is_valid(description: dict[str, Any]) -> bool:
    """Return whether a parsed pack.json has the required keys, with values of the right types."""
    shards = description.get("shards", {"train": {}, "val": {}})  # An unfinished pack has none.
    texts = ("val_origin", "content", "shrunk_before", "group_column")
    return (
        {"fingerprint", "mirror", "long_side"} <= description.keys()
        and isinstance(description.get("classes"), list)
        and all(_is_dict_of(description[key], str) for key in ("sha256", "sources"))
        and isinstance(shards, dict)
        and all(_is_dict_of(shards.get(split), int) for split in ("train", "val"))
        and _is_dict_of(shards.get("test", {}), int)
        and all(isinstance(description[key], str) for key in texts)
        and isinstance(description["source"], dict)
        and isinstance(description["grouped_by"], str | None)
    )


def read_pack_description(folder: Path) -> dict[str, Any]:
    """Read, validate and return pack.json, the metadata that `hvdarts pack` wrote in `folder`.

    Keys that earlier hvdarts versions did not write are filled in with defaults.
    """
    path = folder / DESCRIPTION_FILE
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
    if not _is_valid(description):
        raise damaged
    return description


def _read_index(path: Path, sha256: str | None) -> dict[str, Any]:
    """Load the safetensors file that lists a split's image names, labels and byte ranges.

    If `sha256` is given, the file is first verified against it.
    """
    content = path.read_bytes()
    with suppress(SafetensorError):
        if sha256 in (None, hashlib.sha256(content).hexdigest()):
            return load(content)
    raise UsageError(f"{path} is damaged or from another pack. {REPAIR_HINT}")


def _read_split(folder: Path, description: dict[str, Any], split: str) -> ImageSource:
    """Open one split written by `hvdarts pack`, after checking the sizes of its tar files."""
    files = [folder / Path(name).name for name in description["shards"][split]]
    for file, size in zip(files, description["shards"][split].values(), strict=True):
        if not file.is_file() or file.stat().st_size != size:
            raise UsageError(f"{file} is missing or cut short. {REPAIR_HINT}")
    sha256_of, index = description["sha256"], index_file(folder, split)
    arrays = _read_index(index, sha256_of.get(index.name))
    # Include the test shards, so that `hvdarts check` verifies them although they are not opened.
    checked = files + [folder / Path(name).name for name in description["shards"].get("test", ())]
    checksums = {file: sha256_of[file.name] for file in checked if file.name in sha256_of}
    raw = description["raw"] and split == "train"
    store = (PixelStore if raw else RangeStore)(files, arrays["ranges"], checksums)
    store.image_checksums = arrays.get("sums")
    store.partial_hashes, store.content_hashes = arrays.get("marks"), arrays.get("contents")
    return ImageSource(
        NameList(arrays["names"].tobytes()),
        description["classes"],
        arrays["labels"],
        store,
        groups=arrays.get("groups"),
        grouped_by=description["grouped_by"] or "",
        group_column=description["group_column"],
        groups_are_recorded=description["grouped_by"] is not None,
    )


def shard_checksums(dataset: Dataset) -> dict[Path, str] | None:
    """Return the SHA-256 that `hvdarts pack` recorded for each tar file of `dataset`.

    Returns None if the data set was not written by that command.
    """
    stores = [s.store for s in dataset.splits.values() if isinstance(s.store, RangeStore)]
    tables = [store.checksums for store in stores if store.checksums is not None]
    return {path: sha256 for table in tables for path, sha256 in table.items()} if tables else None


def verify_shard(checksums: Mapping[Path, str], path: Path) -> str | None:
    """Return an error message if a file is unreadable or has the wrong SHA-256, or else None."""
    try:
        if file_sha256(path) == checksums[path]:
            return None
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}. {REPAIR_HINT}"
    return f"{path} does not match its checksum. {REPAIR_HINT}"


def pack_info(description: dict[str, Any]) -> PackInfo:
    """Summarise pack.json, the metadata file that `hvdarts pack` writes with a copy of a data set.

    `description` is the parsed file. The result holds hashes of the original data, and says how the
    images were downsized.
    """
    side, quality = description["long_side"], description["quality"]
    # This text is stored in provenance and compared, so its wording must not change.
    shrink_steps = [description["shrunk_before"]] if description["shrunk_before"] else []
    if side:
        shrink_steps.append(f"to {side} px at quality {quality}" if quality else f"to {side} px")
    return PackInfo(
        fingerprint=description["fingerprint"],
        partial_hash=description["content"],
        shrunk=", then ".join(shrink_steps),
        is_exact_copy=not (shrink_steps or description["raw"]),
        split_rule=description["rule"],
        source_options=description["source"],
    )


def find_pack(location: DataLocation) -> DetectedLayout | None:
    """Detect a folder written by `hvdarts pack`, and return a reader for each split.

    Returns None if the folder has no pack.json. Raises a UsageError if packing did not finish.
    """
    if not location.first_existing(DESCRIPTION_FILE):
        return None
    description = read_pack_description(location.path)
    if "shards" not in description:
        raise UsageError(
            f"The pack in {location.path} is unfinished. Run the same hvdarts pack again."
        )
    side, pack_type = description["long_side"], "a raw pack" if description["raw"] else "a pack"
    test = partial(_read_split, location.path, description, "test")
    return DetectedLayout(
        pack_type
        + (f" with training images of about {side} px" if side else " of original images"),
        partial(_read_split, location.path, description, "train"),
        partial(_read_split, location.path, description, "val"),
        description["mirror"],
        description["fingerprint"],
        test=test if "test" in description["shards"] else None,
        val_origin=description["val_origin"],
        pack=pack_info(description),
    )
