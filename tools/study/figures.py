"""Writes a study's figures for a paper, each as PDF and SVG, into the folder `figures`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.tools.comparison.curves import curve_rows, mean_curves, metrics_of
from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.score_charts import MAX_LINES, NamedChart, in_parts, score_charts
from hvdarts.tools.figures.cells import draw_cells
from hvdarts.tools.figures.charts import draw_chart
from hvdarts.tools.figures.style import Drawing, render
from hvdarts.utils.files import reporting_write_errors, write_atomically

FOLDER, FORMATS = "figures", ("pdf", "svg")
_LIST_FILE = ".written"  # Lists the figures that the study wrote. Any other file is the user's.
# The report has further curves, which a paper rarely needs.
_PAPER_CURVES = re.compile(r"method-.*|.*-(benchmark_top1|val_top1)|train-train_loss|search-skips")
_MAX_STEM_LENGTH = 150


def _figure_file(path: Path, overwrite: bool) -> OutputFile:
    return OutputFile(path, "figure", "--save", overwrite)


def _written_figures(folder: Path) -> set[Path]:
    """Return the files that the study has written in `folder`, and has not deleted."""
    with suppress(OSError):
        names = (folder / _LIST_FILE).read_text("utf-8", "replace").split()
        return {folder / Path(name).name for name in names}
    return set()


def _record_figures(folder: Path, paths: set[Path]) -> None:
    with reporting_write_errors(folder / _LIST_FILE):
        write_atomically(folder / _LIST_FILE, "".join(f"{path.name}\n" for path in sorted(paths)))


def require_figures(study_folder: Path, overwrite: bool) -> None:
    """Raise a UsageError if figures cannot be written, or if the user has edited one of them."""
    folder = study_folder / FOLDER
    for path in sorted({folder / "scores.pdf", *_written_figures(folder)}):
        _figure_file(path, overwrite).check()


def _curve_charts(rows: list[ReportRow]) -> Iterator[NamedChart]:
    for searched in (True, False):
        for plotted in curve_rows(rows, searched).values():
            metrics = metrics_of(plotted, rows[0].benchmark)
            for metric in (metric for metric in metrics if _PAPER_CURVES.fullmatch(metric.name)):
                charts = (mean_curves(metric, part) for part in in_parts(plotted, MAX_LINES))
                yield from ((f"curve-{metric.name}", chart) for chart in charts if chart)


def _cell_drawings(row: ReportRow) -> Iterator[tuple[str, Drawing]]:
    """Yield a picture of the cell that each of a row's searches found, or of its given cell."""
    by_seed = {run.search_seed: run.cells for run in row.runs if run.scores and run.cells}
    for seed, cells in ({None: row.given_cell} if row.given_cell else by_seed).items():
        title = row.name if seed is None else f"{row.name}, seed {seed}"
        yield f"cell-{title}", partial(draw_cells, title, cells)


def _in_ascii(character: str) -> str:
    """Return an ASCII character as it is, a letter such as β by its name, and any other as ""."""
    if character.isascii():
        return character
    return unicodedata.name(character, "x").split()[-1].lower() if character.isalnum() else ""


def _file_stem(name: str) -> str:
    """Return `name` without spaces, dots and the other signs that LaTeX cannot take in a path."""
    decomposed = unicodedata.normalize("NFKD", name)  # This separates letters from their accents.
    spelt_out = "".join(map(_in_ascii, decomposed)).replace(".", "_").replace("=-", "-minus")
    return "-".join(re.findall(r"\w+", spelt_out, re.ASCII))[:_MAX_STEM_LENGTH]


def figure_drawings(rows: list[ReportRow]) -> dict[str, Drawing]:
    """Return every figure of a study, by the stem of its files."""
    charts = (*score_charts(rows), *_curve_charts(rows))
    named: list[tuple[str, Drawing]] = [(name, partial(draw_chart, c)) for name, c in charts]
    named += [item for row in rows for item in _cell_drawings(row)]
    drawings, taken = {}, Counter[str]()
    for name, drawing in named:
        stem = base = _file_stem(name)
        while stem.casefold() in taken:
            taken[base.casefold()] += 1
            stem = f"{base}-{taken[base.casefold()]}"
        taken[stem.casefold()], drawings[stem] = 1, drawing
    return drawings


def write_figures(study_folder: Path, rows: list[ReportRow], overwrite: bool) -> int:
    """Write the figures of `rows`, delete outdated ones, and return the number written."""
    folder, drawings = study_folder / FOLDER, figure_drawings(rows)
    paths = {folder / f"{stem}.{suffix}" for stem in drawings for suffix in FORMATS}
    for path in sorted(paths):
        _figure_file(path, overwrite).check()
    earlier = _written_figures(folder)
    _record_figures(folder, earlier | paths)  # The study may be killed before it ends.
    for stem, drawing in drawings.items():
        for suffix, content in zip(FORMATS, render(drawing, *FORMATS), strict=True):
            with _figure_file(folder / f"{stem}.{suffix}", overwrite).open() as file:
                file.write(content)
    for path in earlier - paths:
        with reporting_write_errors(path):
            _figure_file(path, overwrite).delete_if_unchanged()
    _record_figures(folder, paths)
    return len(drawings)
