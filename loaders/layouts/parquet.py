"""Hugging Face parquet files: an image column of bytes, and a column of class numbers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from loaders.classes import numbered_classes
from loaders.layouts.base import Found, Place, from_shards, require_all_shards
from loaders.source import Names, Payload, Source
from utils.errors import UsageError, import_extra

# Reading one image means reading its whole row group, so random access needs them in memory.
MOST_BYTES_IN_MEMORY = 1 << 30
_IMAGE_COLUMNS, _LABEL_COLUMNS = ("image", "img"), ("label", "fine_label", "labels")


def _open(path: Path) -> Any:
    return import_extra("pyarrow.parquet", "parquet", f"Reading {path}").ParquetFile(
        path, pre_buffer=False
    )


def _fits_in_memory(files: list[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= MOST_BYTES_IN_MEMORY


class ParquetStore:
    def __init__(self, groups: list[tuple[Path, int, str]], sizes: list[int], keep: bool) -> None:
        self.groups, self.starts = groups, np.cumsum([0, *sizes])
        self._images = lru_cache(maxsize=None if keep else 2)(self._read_group)
        for number in range(len(groups) if keep else 0):  # Before the workers fork, to share them.
            self._images(number)

    def _read_group(self, number: int) -> Any:
        path, group, column = self.groups[number]
        return _open(path).read_row_group(group, [column], use_threads=False).column(0)

    def read(self, row: int, name: str) -> Payload:
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        image = self._images(number)[row - int(self.starts[number])].as_py()
        return (image["bytes"] if isinstance(image, dict) else image) or b""


def _column(path: Path, present: Sequence[str], wanted: Sequence[str]) -> str:
    for name in wanted:
        if name in present:
            return name
    raise UsageError(f"{path} has no column named {' or '.join(wanted)}. Rename the right one.")


def _class_names(schema: Any, column: str) -> list[str] | None:
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        # ImageNet has two classes called crane.
        return [f"{n} ({i})" if names.count(n) > 1 else str(n) for i, n in enumerate(names)]
    return None


def _source(place: Place, files: list[Path]) -> Source:
    require_all_shards(files)
    groups, sizes, names, parts = [], [], [], []
    try:
        for path in files:
            file = _open(path)
            schema, count = file.schema_arrow, file.num_row_groups
            image, label = (
                _column(path, schema.names, c) for c in (_IMAGE_COLUMNS, _LABEL_COLUMNS)
            )
            column = file.read([label], use_threads=False).column(0)
            parts.append(column.cast("int64").fill_null(-1).to_numpy())
            groups += [(path, group, image) for group in range(count)]
            sizes += [file.metadata.row_group(group).num_rows for group in range(count)]
            names.append(Names.of(f"{path.name}/{row}" for row in range(len(column))).block)
        store = ParquetStore(groups, sizes, _fits_in_memory(files))
    except (ValueError, NotImplementedError) as error:
        raise UsageError(
            f"{path} is damaged, or its labels are not numbers ({error}). Fetch it again."
        ) from None
    labels = np.concatenate(parts)
    if not (labels >= 0).any():
        raise UsageError(f"{files[0]} and its fellows have no labels. Use a labelled split.")
    classes = _class_names(schema, label) or []
    if len(classes) <= labels.max():
        classes = numbered_classes(labels, place.path)
    source = Source(Names(b"".join(names)), classes, labels.astype(np.int32), store)
    return source.select(np.flatnonzero(labels >= 0))


def find_parquet(place: Place) -> Found | None:
    shards = place.files_by_split((".parquet",))
    found = from_shards("parquet files", shards, partial(_source, place))
    train = shards.get("train") or shards.get("") or []
    return found and replace(found, needs_pack=not _fits_in_memory(train))
