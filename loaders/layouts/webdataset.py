"""WebDataset shards: tar files of KEY.jpg with KEY.cls."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from loaders.archives import Member, RangeStore, as_blocks, content_of, files_in, open_tar
from loaders.classes import numbered_classes
from loaders.layouts.base import SCAN_THREADS, Found, Place, from_shards, require_all_shards
from loaders.listing import is_image
from loaders.source import Names, Source, is_number
from utils.errors import UsageError


def list_shard(path: Path) -> list[bytes]:
    """The names, spans and labels of a shard's images."""
    images: list[Member] = []
    labels: dict[str, str] = {}
    with open_tar(path) as tar:
        for member in files_in(tar):
            key, _, suffix = member.name.rpartition(".")
            if suffix == "cls":
                labels[key] = content_of(tar, member, 64).decode(errors="replace").strip()
            elif is_image(f"image.{suffix}"):
                images.append((member.name, member.offset_data, member.size))
    found = [labels.get(name.rpartition(".")[0], "") for name, _, _ in images]
    for (name, _, _), label in zip(images, found, strict=True):
        if not is_number(label):
            raise UsageError(f"{name} in {path} has no .cls member with a class number. Add one.")
    return [*as_blocks(images), np.array(list(map(int, found)), "<i8").tobytes()]


def _check_against_info(files: list[Path], count: int) -> None:
    info, expected = files[0].parent / "_info.json", count
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        for split in json.loads(info.read_bytes())["splits"].values():
            if files[0].name in split["filenames"]:
                expected = int(split["num_samples"])
    if expected != count:
        raise UsageError(
            f"{info} counts {expected:,} images in the shards like {files[0].name}, but they hold "
            f"{count:,}. Fetch the missing ones, or remove that file to use these."
        )


def _source(place: Place, files: list[Path]) -> Source:
    require_all_shards(files)
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        shards = list(pool.map(lambda file: place.index.lookup(file, list_shard), files))
    names, spans, label_blocks = zip(*shards, strict=True)
    labels = np.frombuffer(b"".join(label_blocks), "<i8")
    _check_against_info(files, len(labels))
    classes = numbered_classes(labels, place.path)
    return Source(
        Names(b"".join(names)), classes, labels.astype(np.int32), RangeStore.of(files, spans)
    )


def find_webdataset(place: Place) -> Found | None:
    shards = place.files_by_split((".tar",))
    # A lone archive is more likely what the class folders beside it came from.
    numbered = {
        s: [f for f in files if f.stem[-1:].isdigit() and not re.fullmatch(r"n\d{8}", f.stem)]
        for s, files in shards.items()
        if s
    }
    return from_shards(
        "WebDataset shards", {s: f for s, f in numbered.items() if f}, partial(_source, place)
    )
