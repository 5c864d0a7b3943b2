"""Recognises files that hvdarts wrote, so that a command overwrites only its own earlier output.

Outputs of earlier releases are recognised too. This module does not import torch.
"""

import csv
import json
import mmap
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HEAD_BYTES, _MAX_BYTES = 4096, 100 << 20


@dataclass(frozen=True)
class OutputKind:
    """A type of file that hvdarts writes, such as predictions, with functions that recognise it."""

    name: str  # As messages call it.
    recognisers: dict[str, Callable[[Path], bool]]  # By suffix.

    def __str__(self) -> str:
        return self.name


def read_head(path: Path, max_bytes: int = _MAX_BYTES) -> str:
    """Return the start of a file as text, reading at most `max_bytes` bytes."""
    with path.open("rb") as file:
        return file.read(max_bytes).decode(errors="replace")


def _is_predictions_csv(path: Path) -> bool:
    """Return whether a CSV file looks like infer.py's predictions, with no edits by hand."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        if not re.fullmatch(
            r"path,label,probability(,label_(\d+),probability_\2)*,error", ",".join(header)
        ):
            return False
        for row in rows:
            labels, probabilities = row[1:-1:2], row[2:-1:2]
            if len(row) != len(header) or (row[-1] and any(labels)):
                return False
            # A label corrected by hand usually repeats one of the row's other top-k labels.
            if not row[-1] and (
                len(set(labels)) < len(labels) or sum(map(float, probabilities)) > 1.01
            ):
                return False
    return True


def _is_predictions_jsonl(path: Path) -> bool:
    """Return whether a JSON-lines file holds predictions as infer.py wrote them."""
    with path.open("rb") as file:
        return all(
            set(row) == {"path", "label", "probability", "top", "error"}
            and row["label"] == (row["top"][0]["label"] if row["top"] else None)
            for row in map(json.loads, file)
        )


def _is_score_json(path: Path) -> bool:
    return {"top1", "top5", "loss", "images", "damaged"} <= json.loads(read_head(path)).keys()


def _is_feature_matrix(path: Path) -> bool:
    """Return whether a .npy file could have been written by infer.py --features.

    A .npy file cannot record which program wrote it, so any float32 matrix is accepted.
    """
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    return len(shape) == 2 and not fortran_order and dtype == "<f4"


def _is_safetensors_export(path: Path) -> bool:
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_BYTES)))
    return "preprocessing" in json.loads(header["__metadata__"]["hvdarts"])


def _is_pt2_export(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.rpartition("/")[2] == "hvdarts" for name in archive.namelist())


def _is_onnx_export(path: Path) -> bool:
    key = b"\x0a\x07hvdarts\x12"  # The metadata key "hvdarts", as protobuf encodes it.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        return raw.rfind(key) >= 0


def _is_cell_picture(path: Path) -> bool:
    return bool(re.match(r"<svg [^>]*>\n<title>The cells of ", read_head(path, HEAD_BYTES)))


PREDICTIONS = OutputKind(
    "predictions", {".csv": _is_predictions_csv, ".jsonl": _is_predictions_jsonl}
)
SCORE = OutputKind("score", {".json": _is_score_json})
FEATURES = OutputKind("features", {".npy": _is_feature_matrix})
EXPORT = OutputKind(
    "export",
    {".safetensors": _is_safetensors_export, ".pt2": _is_pt2_export, ".onnx": _is_onnx_export},
)
PICTURE = OutputKind("picture", {".svg": _is_cell_picture})
# What a recogniser can raise when it reads a file of another format.
_FORMAT_ERRORS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
    *(csv.Error, zipfile.BadZipFile),
)


def is_earlier_output(path: Path, kind: OutputKind | None) -> bool:
    """Return whether the file at `path` looks like output of an earlier hvdarts command.

    `kind` restricts this to one type of output, such as predictions. With None, any type that this
    module defines counts.
    """
    for candidate in [kind] if kind else [PREDICTIONS, SCORE, FEATURES, EXPORT, PICTURE]:
        try:
            if candidate.recognisers[path.suffix.lower()](path):
                return True
        except _FORMAT_ERRORS:
            continue
    return False
