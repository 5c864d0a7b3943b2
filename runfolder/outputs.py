"""Telling a command's earlier output, of any release, from a file of the user's. No torch."""

import csv
import json
import mmap
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

Kind = Literal["predictions", "score", "features", "export", "report", "picture"]
_HEAD_BYTES, _MOST_BYTES = 4096, 100 << 20
# A report's columns by name or by title, with only their letters and digits.
_COLUMN = re.compile(
    r"(name|run|cell|recipe|seeds|notes|param(eter)?sm|multaddsm|devicehours|testchoseepoch"
    r"|(val|validation|test)split|(best|last|test|supernet|paper)(balanced)?top[15](error)?"
    r"|(step|compute|codec|blocked|idle|exchange|push|pull)ms|(sent|received)kb"
    r"|(sent|pulled|nonfinite)percent|staleness|localsteps|rejected"
    r"|method|searches|(search|retrain)sd|search(device)?hours|latencyms"
    r"|(testinterval|vsrandom)(error)?(low|high)?)(std)?"
)


def _text(path: Path, most: int = _MOST_BYTES) -> str:
    with path.open("rb") as file:
        return file.read(most).decode(errors="replace")


def _predictions_table(path: Path) -> bool:
    """A label that was corrected by hand mostly shows: it stands twice in its row."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        if not re.fullmatch(
            r"path,label,probability(,label_(\d+),probability_\2)*,error", ",".join(header)
        ):
            return False
        for row in rows:
            labels, shares = row[1:-1:2], row[2:-1:2]
            if len(row) != len(header) or (row[-1] and any(labels)):
                return False
            if not row[-1] and (len(set(labels)) < len(labels) or sum(map(float, shares)) > 1.01):
                return False
    return True


def _predictions_lines(path: Path) -> bool:
    with path.open("rb") as file:
        return all(
            set(row) == {"path", "label", "probability", "top", "error"}
            and row["label"] == (row["top"][0]["label"] if row["top"] else None)
            for row in map(json.loads, file)
        )


def _score(path: Path) -> bool:
    return {"top1", "top5", "loss", "images", "damaged"} <= json.loads(_text(path)).keys()


def _features(path: Path) -> bool:
    """The format has no room for a mark, so any float32 matrix passes."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    return len(shape) == 2 and not by_column and dtype == "<f4"


def _safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_BYTES)))
    return "preprocessing" in json.loads(header["__metadata__"]["hvdarts"])


def _pt2(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.rpartition("/")[2] == "hvdarts" for name in archive.namelist())


def _onnx(path: Path) -> bool:
    key = b"\x0a\x07hvdarts\x12"  # Of a metadata entry, as protobuf writes it.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        return raw.rfind(key) >= 0


def _are_columns(titles: list[str]) -> bool:
    plain = (re.sub(r"[\W_]", "", title.lower()) for title in titles)
    return bool(titles) and all(map(_COLUMN.fullmatch, plain))


def _report_table(path: Path) -> bool:
    return _are_columns(next(csv.reader(_text(path, _HEAD_BYTES).splitlines())))


def _report_markdown(path: Path) -> bool:
    """One table, and a legend with no headings."""
    table, _, legend = _text(path).partition("\n\n")
    titles = table.partition("\n")[0].split("|")[1:-1]
    return table[0] == "|" and _are_columns(titles) and not re.search("^[#|]", legend, re.MULTILINE)


def _report_latex(path: Path) -> bool:
    text = _text(path)
    if text.startswith("% Needs \\usepackage{booktabs}. With graphicx"):
        return text.endswith("\\endgroup\n")
    bare = re.match(r"\\begin\{tabular\}.*\n\\hline\nRun & Cell & Recipe & Seeds & ", text)
    return bool(bare) and text.endswith("\\end{tabular}\n")


def _report_page(path: Path) -> bool:
    return "<title>hvdarts report</title>" in _text(path, _HEAD_BYTES)


def _picture(path: Path) -> bool:
    return bool(re.match(r"<svg [^>]*>\n<title>The cells of ", _text(path, _HEAD_BYTES)))


_FORMS: dict[Kind, dict[str, Callable[[Path], bool]]] = {
    "predictions": {".csv": _predictions_table, ".jsonl": _predictions_lines},
    "score": {".json": _score},
    "features": {".npy": _features},
    "export": {".safetensors": _safetensors, ".pt2": _pt2, ".onnx": _onnx},
    "report": {
        ".csv": _report_table,
        ".md": _report_markdown,
        ".tex": _report_latex,
        ".html": _report_page,
    },
    "picture": {".svg": _picture},
}
# What reading a file of some other form can raise.
_MISFITS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
    *(csv.Error, zipfile.BadZipFile),
)


def is_earlier_output(path: Path, kind: Kind | None) -> bool:
    """With no `kind`, of any that has the file's suffix."""
    for forms in [_FORMS[kind]] if kind else _FORMS.values():
        try:
            if forms[path.suffix.lower()](path):
                return True
        except _MISFITS:
            continue
    return False
