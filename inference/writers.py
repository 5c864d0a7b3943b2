"""Predictions as they stream out: to the terminal, CSV or JSON Lines, and features to .npy."""

import csv
import io
import json
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from hvdarts.runfolder.log import Log
from hvdarts.utils.errors import printable
from hvdarts.utils.tables import as_text


class Prediction(NamedTuple):
    path: str
    labels: list[str]  # Empty for an image that could not be read.
    probabilities: list[float]
    error: str


Writer = Callable[[Prediction], object]


def to_terminal(log: Log) -> Writer:
    def write(row: Prediction) -> None:
        ranked = ", ".join(
            f"{label} {p:.1%}" for label, p in zip(row.labels, row.probabilities, strict=True)
        )
        log.say(f"{row.path}: {ranked or 'error: ' + row.error}")

    return write


def to_json_lines(file: BinaryIO) -> Writer:
    def write(row: Prediction) -> None:
        top = [
            {"label": label, "probability": p}
            for label, p in zip(row.labels, row.probabilities, strict=True)
        ]
        best = top[0] if top else {"label": None, "probability": None}
        line = {"path": row.path, **best, "top": top, "error": row.error or None}
        file.write(json.dumps(line).encode() + b"\n")

    return write


def to_csv(file: BinaryIO, ranks: int) -> Writer:
    def write_cells(cells: list[str]) -> None:
        line = io.StringIO()
        csv.writer(line).writerow(cells)
        file.write(line.getvalue().encode(errors="backslashreplace"))

    def write(row: Prediction) -> None:
        pairs = zip(row.labels, row.probabilities, strict=True)
        cells = [cell for label, p in pairs for cell in (as_text(label), f"{p:.6g}")]
        # With ./ in front, a path that looks like a formula is text, and still the same path.
        path = row.path if as_text(row.path) == row.path else f"./{row.path}"
        write_cells([path, *(cells or [""] * 2 * ranks), as_text(printable(row.error))])

    suffixes = ["", *(f"_{rank}" for rank in range(2, ranks + 1))]
    write_cells(["path", *(f"{c}{s}" for s in suffixes for c in ("label", "probability")), "error"])
    return write


def append_features(file: BinaryIO, rows: np.ndarray, total: int) -> None:
    if not file.tell():
        header = {"descr": "<f4", "fortran_order": False, "shape": (total, rows.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(rows.astype("<f4").tobytes())
