"""Writers that stream predictions to the terminal, CSV or JSON Lines, and features to .npy."""

import csv
import io
import json
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from hvdarts.runfolder.log import Log
from hvdarts.utils.errors import printable
from hvdarts.utils.tables import escape_formula, escape_path


class Prediction(NamedTuple):
    """One image's most probable labels, best first, or an error if the image was unreadable."""

    path: str
    labels: list[str]  # Empty for an image that could not be read.
    probabilities: list[float]
    error: str


PredictionWriter = Callable[[Prediction], object]


def to_terminal(log: Log) -> PredictionWriter:
    """Return a writer that prints one line for each prediction."""

    def write(row: Prediction) -> None:
        ranked = ", ".join(
            f"{label} {p:.1%}" for label, p in zip(row.labels, row.probabilities, strict=True)
        )
        log.info(f"{row.path}: {ranked or 'error: ' + row.error}")

    return write


def to_json_lines(file: BinaryIO) -> PredictionWriter:
    """Return a writer that appends one JSON object for each prediction to `file`."""

    def write(row: Prediction) -> None:
        top = [
            {"label": label, "probability": p}
            for label, p in zip(row.labels, row.probabilities, strict=True)
        ]
        best = top[0] if top else {"label": None, "probability": None}
        line = {"path": row.path, **best, "top": top, "error": row.error or None}
        file.write(json.dumps(line).encode() + b"\n")

    return write


def to_csv(file: BinaryIO, top_k: int) -> PredictionWriter:
    """Write a CSV header to `file`, and return a function that appends one prediction as a row.

    Each row has columns for `top_k` labels and their probabilities.
    """

    def write_cells(cells: list[str]) -> None:
        line = io.StringIO()
        csv.writer(line).writerow(cells)
        file.write(line.getvalue().encode(errors="backslashreplace"))

    def write(row: Prediction) -> None:
        pairs = zip(row.labels, row.probabilities, strict=True)
        cells = [cell for label, p in pairs for cell in (escape_formula(label), f"{p:.6g}")]
        path = escape_path(row.path)
        write_cells([path, *(cells or [""] * 2 * top_k), escape_formula(printable(row.error))])

    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    write_cells(["path", *(f"{c}{s}" for s in suffixes for c in ("label", "probability")), "error"])
    return write


def append_features(file: BinaryIO, rows: np.ndarray, total: int) -> None:
    """Append `rows`, one feature vector per image, to an open .npy file.

    If the file is still empty, first write a header that declares `total` rows in all.
    """
    if not file.tell():
        header = {"descr": "<f4", "fortran_order": False, "shape": (total, rows.shape[1])}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(rows.astype("<f4").tobytes())
