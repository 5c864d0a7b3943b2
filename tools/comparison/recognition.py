"""Tells whether `hvdarts report` or `hvdarts study` wrote a file, and so may overwrite it."""

import csv
import re
from functools import cache
from pathlib import Path

from hvdarts.runfolder.outputs import HEAD_BYTES, OutputKind, read_head
from hvdarts.tools.comparison.columns import all_columns


def _normalised(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


@cache
def _known_headings() -> set[str]:
    """Return every column heading that a report can have, stripped to its letters and digits."""
    columns = all_columns([])
    columns += [column.as_error() for column in columns if column.accuracy]
    headings = []
    for column in columns:
        headings += [column.title, column.name, f"{column.name}_std"]
        if column.has_interval:
            headings += [f"{column.name}_low", f"{column.name}_high"]
    return set(map(_normalised, headings))


def _are_report_headings(headings: list[str]) -> bool:
    return bool(headings) and set(map(_normalised, headings)) <= _known_headings()


def _is_report_csv(path: Path) -> bool:
    return _are_report_headings(next(csv.reader(read_head(path, HEAD_BYTES).splitlines())))


def _is_report_markdown(path: Path) -> bool:
    """Return whether a Markdown file looks like the output of `hvdarts report`.

    Such a file is one table with known column headings, followed only by plain text.
    """
    table, _, legend = read_head(path).partition("\n\n")
    headings = table.partition("\n")[0].split("|")[1:-1]
    has_more = re.search("^[#|]", legend, re.MULTILINE)  # A section heading or a second table.
    return table[0] == "|" and _are_report_headings(headings) and not has_more


def _is_report_latex(path: Path) -> bool:
    text = read_head(path)
    if text.startswith("% Needs \\usepackage{booktabs}. With graphicx"):
        return text.endswith("\\endgroup\n")
    # Earlier releases wrote a bare tabular.
    bare = re.match(r"\\begin\{tabular\}.*\n\\hline\nRun & Cell & Recipe & Seeds & ", text)
    return bool(bare) and text.endswith("\\end{tabular}\n")


def _is_report_html(path: Path) -> bool:
    return "<title>hvdarts report</title>" in read_head(path, HEAD_BYTES)


REPORT = OutputKind(
    "report",
    {
        ".csv": _is_report_csv,
        ".md": _is_report_markdown,
        ".tex": _is_report_latex,
        ".html": _is_report_html,
    },
)
