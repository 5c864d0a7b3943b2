"""Reads Hugging Face parquet files, with a column of encoded images and one of labels."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdarts.loaders.files.source import (
    ExtraColumns,
    ImagePayload,
    ImageSource,
    NameList,
    sort_classes,
)
from hvdarts.loaders.labels.classes import numbered_classes
from hvdarts.loaders.labels.spellings import clean_text_labels
from hvdarts.loaders.sets.layouts.base import (
    DataLocation,
    DetectedLayout,
    layout_from_shards,
    require_all_shards,
)
from hvdarts.models.errors import WarningText
from hvdarts.utils.errors import UsageError, import_extra

# Reading one image means reading its whole row group, so random access needs them in memory.
MAX_BYTES_IN_MEMORY = 1 << 30
_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "cls", "class", "category", "target")


def _open(path: Path) -> Any:
    return import_extra("pyarrow.parquet", "parquet", f"Reading {path}").ParquetFile(
        path, pre_buffer=False
    )


def _fits_in_memory(files: list[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= MAX_BYTES_IN_MEMORY


class ParquetStore:
    """Reads images from parquet files, one row group at a time.

    `groups` has a (file, group index, image column) tuple for each row group, and `sizes` has each
    group's number of rows. With `preload`, all groups are held in memory. Otherwise only the two
    most recently used groups are cached.
    """

    def __init__(
        self, groups: list[tuple[Path, int, str]], sizes: list[int], preload: bool
    ) -> None:
        self.groups, self.starts = groups, np.cumsum([0, *sizes])
        self._images = lru_cache(maxsize=None if preload else 2)(self._read_group)
        if preload:  # Load before the workers fork, so that they share the memory.
            for number in range(len(groups)):
                self._images(number)

    def _read_group(self, number: int) -> Any:
        path, group, column = self.groups[number]
        return _open(path).read_row_group(group, [column], use_threads=False).column(0)

    def read(self, row: int, name: str) -> ImagePayload:
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        image = self._images(number)[row - int(self.starts[number])].as_py()
        return (image["bytes"] if isinstance(image, dict) else image) or b""


def _find_column(path: Path, present: Sequence[str], wanted: Sequence[str]) -> str:
    for name in wanted:
        if name in present:
            return name
    raise UsageError(f"{path} has no column named {' or '.join(wanted)}. Rename the right one.")


def _class_names(schema: Any, column: str) -> list[str] | None:
    """Return the class names in a parquet file's Hugging Face metadata, or None if it has none."""
    with suppress(KeyError, TypeError, ValueError):
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        counts = Counter(names)  # ImageNet has two classes called crane.
        return [f"{n} ({i})" if counts[n] > 1 else str(n) for i, n in enumerate(names)]
    return None


def _integer_labels(columns: list[Any], path: Path) -> tuple[np.ndarray, list[str] | None]:
    """Join the label columns of several parquet files, and return (integer labels, class names).

    A missing label becomes -1. The class names are None unless the columns hold text.
    """
    with suppress(ValueError, NotImplementedError):
        return np.concatenate([c.cast("int64").fill_null(-1).to_numpy() for c in columns]), None
    texts = [text for column in columns for text in column.to_pylist()]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise UsageError(
            f"{path} has labels of type {columns[0].type}. Give each image one class, as a whole "
            "number or as text."
        )
    classes = sort_classes(filter(None, texts))
    label_of = {name: label for label, name in enumerate(classes)}
    return np.array([label_of.get(text, -1) for text in texts]), classes


def _read_column(files: list[Path], name: str) -> list[str]:
    """Return a column's value in each row of the parquet files, as text."""
    values = []
    for file in map(_open, files):
        if name in file.schema_arrow.names:
            values += file.read([name], use_threads=False).column(0).to_pylist()
        else:
            values += [None] * file.metadata.num_rows
    return [str(value) if isinstance(value, str | int | float) else "" for value in values]


def _read_split(location: DataLocation, files: list[Path]) -> ImageSource:
    """Build a split from parquet files, leaving out the rows that have no label."""
    require_all_shards(files)
    groups, sizes, names, label_columns = [], [], [], []
    try:
        for path in files:
            file = _open(path)
            schema, count = file.schema_arrow, file.num_row_groups
            image, label = (
                _find_column(path, schema.names, c) for c in (_IMAGE_COLUMNS, _LABEL_COLUMNS)
            )
            column = file.read([label], use_threads=False).column(0)
            label_columns.append(column)
            groups += [(path, group, image) for group in range(count)]
            sizes += [file.metadata.row_group(group).num_rows for group in range(count)]
            names.append(
                NameList.from_strings(f"{path.name}/{row}" for row in range(len(column))).block
            )
        store = ParquetStore(groups, sizes, _fits_in_memory(files))
    except (ValueError, NotImplementedError) as error:
        raise UsageError(f"{path} is damaged ({error}). Fetch it again.") from None
    labels, texts = _integer_labels(label_columns, files[0])
    if not (labels >= 0).any():
        raise UsageError(f"The shards like {files[0]} have no labels. Use a labelled split.")
    classes = texts or _class_names(schema, label) or []
    if len(classes) <= labels.max():
        classes = numbered_classes(labels, location.path)
    source = ImageSource(NameList(b"".join(names)), classes, labels.astype(np.int32), store)
    columns = ExtraColumns(files[0], lambda: list(schema.names), partial(_read_column, files))
    source = replace(source, columns=columns)
    missing = int((labels < 0).sum())
    if missing:
        source = source.with_notes(
            WarningText(
                f"{missing:,} of the {len(labels):,} rows in the shards like {files[0]} have "
                "no label, and are left out."
            )
        )
    source = source.select(np.flatnonzero(labels >= 0))
    return clean_text_labels(source, files[0].parent, location.index.lenient) if texts else source


def find_parquet(location: DataLocation) -> DetectedLayout | None:
    """Detect a data set stored as parquet files, and return a reader for each split, or None.

    If the training files exceed 1 GB, the result has `needs_pack` set. The user must then convert
    them with `hvdarts pack` before training.
    """
    shards = (
        {"": [location.path]} if location.path.is_file() else location.files_by_split((".parquet",))
    )
    detected = layout_from_shards("parquet files", shards, partial(_read_split, location))
    train = shards.get("train") or shards.get("") or []
    return detected and replace(detected, needs_pack=not _fits_in_memory(train))
