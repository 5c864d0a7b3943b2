"""Reads WebDataset shards: tar files in which KEY.jpg has its label in KEY.cls or KEY.json."""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.archives import (
    RangeStore,
    TarMember,
    encode_members,
    iter_tar_files,
    open_tar,
    read_member,
)
from hvdarts.loaders.files.listing import decode_names, is_image
from hvdarts.loaders.files.source import ImageSource, NameList, is_number, source_from_labels
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.spellings import clean_text_labels
from hvdarts.loaders.sets.layouts.base import (
    SCAN_THREADS,
    DataLocation,
    DetectedLayout,
    layout_from_shards,
    require_all_shards,
)
from hvdarts.utils.errors import UsageError

_LABEL_KEYS = ("label", "cls", "class", "class_id", "category", "target")
_MAX_JSON_BYTES = 1 << 20
SampleMembers = dict[str, tarfile.TarInfo]  # The tar members of one sample, by name.


def _sample_key(name: str) -> str:
    """Return a member's WebDataset key: its path up to the first dot of the file name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _group_samples(members: list[tarfile.TarInfo]) -> Iterator[SampleMembers]:
    """Group consecutive tar members into WebDataset samples, such as 001.jpg with 001.cls.

    A new sample starts when the name before the first dot changes, or when a full name repeats.
    """
    sample: SampleMembers = {}
    for member in members:
        if sample and (
            member.name in sample or _sample_key(member.name) != _sample_key(next(iter(sample)))
        ):
            yield sample
            sample = {}
        sample[member.name] = member
    yield sample


def _read_label(tar: tarfile.TarFile, stem: str, *candidates: SampleMembers) -> str | None:
    """Return an image's label from its .cls or .json file in `tar`, or None if it has no valid one.

    `stem` is the image's name without its extension. `candidates` are dicts from file name to tar
    member, and are searched in order.
    """
    for members in candidates:
        member = members.get(f"{stem}.cls")
        if member:
            text = read_member(tar, member, 64).decode(errors="replace").strip()
            return text if is_number(text) else None
    for members in candidates:
        member = members.get(f"{stem}.json")
        if member:
            with suppress(ValueError, TypeError, RecursionError, StopIteration):
                fields = json.loads(read_member(tar, member, _MAX_JSON_BYTES))
                label = next(fields[key] for key in _LABEL_KEYS if key in fields)
                if is_number(str(label)) or (isinstance(label, str) and label.isprintable()):
                    return str(label)
    return None


def list_shard(path: Path) -> list[bytes]:
    """Return the image names, byte ranges and labels in a WebDataset tar file, as byte strings.

    The result is [names, ranges, labels] if the labels are integers, and [names, ranges, b"",
    labels] if they are text.
    """
    images: list[TarMember] = []
    labels: list[str] = []
    with open_tar(path) as tar:
        members = list(iter_tar_files(tar))
        counts = Counter(member.name for member in members)
        # tar may separate a sample's files. A member with a unique name can still be matched.
        unique = {member.name: member for member in members if counts[member.name] == 1}
        for sample in _group_samples(members):
            image_names = [name for name in sample if is_image(f"image.{name.rpartition('.')[2]}")]
            for name in image_names:
                label = _read_label(tar, _stem(name), sample, unique if name in unique else {})
                if label is None and _stem(name) != _sample_key(name):
                    # As KEY.mask.png beside KEY.jpg.
                    if _sample_key(name) in map(_stem, image_names):
                        continue
                    label = (
                        _read_label(tar, _sample_key(name), sample)
                        if len(image_names) == 1
                        else None
                    )
                if not label:
                    raise UsageError(
                        f"{name} in {path} has no .cls member with a class number, and no label "
                        "in a .json member. Add one."
                    )
                images.append((name, sample[name].offset_data, sample[name].size))
                labels.append(label)
    if all(map(is_number, labels)):
        return [*encode_members(images), np.array(list(map(int, labels)), "<i8").tobytes()]
    return [*encode_members(images), b"", NameList.from_strings(labels).block]


def _check_against_info(files: list[Path], count: int) -> None:
    """Raise a UsageError if the WebDataset's _info.json lists a different number of images.

    `count` is the number of images found in the tar `files`. A missing _info.json is ignored.
    """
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


def _read_split(location: DataLocation, files: list[Path]) -> ImageSource:
    """Build a split from WebDataset shards, after checking that no shard is missing."""
    require_all_shards(files)
    with ThreadPoolExecutor(SCAN_THREADS) as pool:
        shards = list(pool.map(lambda file: location.index.lookup(file, list_shard), files))
    names = NameList(b"".join(shard[0] for shard in shards))
    store = RangeStore.from_spans(files, [shard[1] for shard in shards])
    _check_against_info(files, len(names))
    numbers = [np.frombuffer(shard[2], "<i8") for shard in shards]
    if any(shard[3:] for shard in shards):
        texts = (
            decode_names(shard[3]) if shard[3:] else map(str, shard_labels)
            for shard, shard_labels in zip(shards, numbers, strict=True)
        )
        source = source_from_labels(
            names, [text for shard_labels in texts for text in shard_labels], store
        )
        return clean_text_labels(source, files[0].parent, location.index.lenient)
    labels = np.concatenate(numbers)
    return ImageSource(
        names, numbered_classes(labels, location.path), labels.astype(np.int32), store
    )


def find_webdataset(location: DataLocation) -> DetectedLayout | None:
    """Detect WebDataset files such as train-0001.tar. Return a reader for each split, or None."""
    shards = location.files_by_split((".tar",))
    # An unnumbered or per-class tar file is more likely the archive of the folders beside it.
    numbered = {
        s: [f for f in files if f.stem[-1:].isdigit() and not re.fullmatch(r"n\d{8}", f.stem)]
        for s, files in shards.items()
        if s
    }
    return layout_from_shards(
        "WebDataset shards",
        {s: f for s, f in numbered.items() if f},
        partial(_read_split, location),
    )
