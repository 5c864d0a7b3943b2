"""Writes a study's figures for a paper, each as PDF and SVG, into the folder `figures`."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.tools.comparison.curves import curve_rows, mean_curves, metrics_of
from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.score_charts import MAX_LINES, NamedChart, in_parts, score_charts
from hvdarts.tools.figures.cells import draw_cells
from hvdarts.tools.figures.charts import draw_chart
from hvdarts.tools.figures.style import Drawing, render
from hvdarts.utils.files import reporting_write_errors

FOLDER, FORMATS = "figures", ("pdf", "svg")
# The stems that a study may write. The user can keep files with other names in the folder.
_OUR_STEMS = re.compile(r"(scores|size)(-\d+)?|(sweep|curve|cell)(-.*)?")
# The report has further curves, which a paper rarely needs.
_PAPER_CURVES = re.compile(r"method-.*|.*-(benchmark_top1|val_top1)|train-train_loss|search-skips")
_MAX_STEM_LENGTH = 150


def _figure_file(path: Path, overwrite: bool) -> OutputFile:
    return OutputFile(path, "figure", "--save", overwrite)


def _existing_figures(study_folder: Path) -> list[Path]:
    files = (path for suffix in FORMATS for path in (study_folder / FOLDER).glob(f"*.{suffix}"))
    return sorted(path for path in files if _OUR_STEMS.fullmatch(path.stem))


def require_figures(study_folder: Path, overwrite: bool) -> None:
    """Raise a UsageError if writing the figures could replace a file of the user's."""
    for path in [study_folder / FOLDER / "scores.pdf", *_existing_figures(study_folder)]:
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


def _file_stem(name: str) -> str:
    """Return `name` without spaces, dots and the other signs that LaTeX cannot take in a path."""
    spelt_out = name.replace(".", "_").replace("=-", "-minus")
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
    require_figures(study_folder, overwrite)
    drawings = figure_drawings(rows)
    for stem, drawing in drawings.items():
        for suffix, content in zip(FORMATS, render(drawing, *FORMATS), strict=True):
            with _figure_file(study_folder / FOLDER / f"{stem}.{suffix}", overwrite).open() as file:
                file.write(content)
    for path in _existing_figures(study_folder):
        if path.stem not in drawings:
            with reporting_write_errors(path):
                _figure_file(path, overwrite).delete_if_unchanged()
    return len(drawings)
