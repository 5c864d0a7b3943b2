"""What `hvdarts pack` writes: tar shards, an index of arrays, and pack.json."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load

from loaders.archives import RangeStore
from loaders.layouts.base import Found, Place
from loaders.pixels import PixelStore
from loaders.source import Names, Source
from utils.errors import UsageError

# A pack carries the lowest version that reads it rightly.
ENCODED_VERSION, RAW_VERSION = 1, 2
PACK_VERSION = RAW_VERSION
DESCRIPTION = "pack.json"


def index_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.index.safetensors"


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
        version = int(description["version"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged. Make the pack again in an empty folder.") from None
    if version > PACK_VERSION:
        raise UsageError(
            f"{path} has version {version}; this hvdarts reads up to {PACK_VERSION}. Upgrade it."
        )
    return description


def _source(folder: Path, description: dict[str, Any], split: str) -> Source:
    files = [folder / Path(name).name for name in description["shards"][split]]
    for file, size in zip(files, description["shards"][split].values(), strict=True):
        if not file.is_file() or file.stat().st_size != size:
            raise UsageError(
                f"{file} is missing or cut short. Copy it again, or rerun hvdarts pack."
            )
    try:
        arrays = load(index_file(folder, split).read_bytes())
    except SafetensorError:
        raise UsageError(f"{index_file(folder, split)} is damaged. Rerun hvdarts pack.") from None
    raw = description.get("raw") and split == "train"
    store = (PixelStore if raw else RangeStore)(files, arrays["ranges"])
    return Source(Names(arrays["names"].tobytes()), description["classes"], arrays["labels"], store)


def find_pack(place: Place) -> Found | None:
    if not place.child(DESCRIPTION):
        return None
    description = read_description(place.path)
    if "shards" not in description:
        raise UsageError(
            f"The pack in {place.path} is unfinished. Run the same hvdarts pack again."
        )
    side, kind = description["long_side"], "a raw pack" if description.get("raw") else "a pack"
    return Found(
        kind + (f" with training images of about {side} px" if side else " of original images"),
        partial(_source, place.path, description, "train"),
        partial(_source, place.path, description, "val"),
        description["mirror"],
        description["fingerprint"],
    )
