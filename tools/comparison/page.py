"""Renders a report as one HTML page that needs no other file and no JavaScript."""

import math
from html import escape

from hvdarts.tools.cell_picture import cell_picture
from hvdarts.tools.comparison.charts import Curve, line_chart, swatch
from hvdarts.tools.comparison.columns import Statistic
from hvdarts.tools.comparison.edges import search_section
from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.results import (
    ImageSet,
    has_finite_outputs,
    representatives,
    validation_set,
)
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.tools.comparison.table import ReportTable
from hvdarts.utils.errors import printable

CURVES = {
    "val_top1": "Validation top-1 (%)",
    "val_loss": "Validation loss",
    "train_loss": "Training loss",
    "lr": "Learning rate",
}
SEARCH_CURVES = {
    "val_top1": "Supernet's top-1 (%)",
    "train_loss": "Supernet's training loss",
    "cell_top1": "The cell's top-1 in the supernet (%)",
    "gap_top1": "Gap: supernet less cell (points)",
    "skips": "Skip connections, normal cell",
    "entropy_normal": "Entropy, normal cell (nats)",
    "entropy_reduce": "Entropy, reduction cell (nats)",
}
STYLE = """
body { font: 14px/1.4 sans-serif; color: #111; background: #fff; margin: 1.5em; }
table { border-collapse: collapse; }
th, td { padding: .3em .6em; text-align: left; vertical-align: top; }
td { border-top: 1px solid #ccc; }
.notes td { border: 0; padding-top: 0; color: #555; }
.figure { text-align: right; font-variant-numeric: tabular-nums; }
td.figure, .key span { white-space: nowrap; }
.key span { margin-right: 1em; }
svg { max-width: 100%; height: auto; vertical-align: top; }
svg.swatch { max-width: none; }
p { color: #555; }
"""


def _curve(style: int, run: RunSummary, key: str) -> Curve:
    """Return the curve of the metric `key` by epoch. It is faint if the run has no score."""
    rows = [row for row in run.progress.history if row.get(key) is not None]
    if key.endswith("_top1"):
        rows = list(filter(has_finite_outputs, rows))
    points = [(row["epoch"], row[key]) for row in rows if math.isfinite(row[key])]
    return Curve(style, run.label, points, faint=not run.scores)


def _curve_charts(
    heading: str, titles: dict[str, str], rows: list[ReportRow], searched: bool
) -> list[str]:
    """Return an HTML section that plots the runs' metrics by epoch, with one chart per metric.

    `titles` maps each metric's key to its chart's title. If `searched` is true, plot the search
    runs in `rows`. Otherwise plot the training runs. Runs share charts only if they were validated
    on the same images.
    """
    plotted = [
        (validation_set(run.experiment, run.progress), style, run)
        for style, row in enumerate(rows)
        for run in row.runs
        if run.experiment and run.is_search == searched
    ]
    chart_of = representatives(images for images, _, _ in plotted)
    by_images: dict[ImageSet, list[tuple[int, RunSummary]]] = {}
    for images, style, run in plotted:
        by_images.setdefault(chart_of[images], []).append((style, run))
    parts = [f"<h2>{heading}</h2>"] if by_images else []
    for images, runs in by_images.items():
        if len(by_images) > 1:
            labels = ", ".join(run.label for _, run in runs)
            parts.append(f"<h3>Validated on {images}: {escape(labels)}</h3>")
        left_out = ", ".join(run.label for _, run in runs if not run.scores)
        if left_out:
            parts.append(f"<p>Faint curves are of runs with no score: {escape(left_out)}.</p>")
        stage_ends = {end for _, run in runs for end in run.stage_ends}
        for key, title in titles.items():
            curves = [_curve(style, run, key) for style, run in runs]
            parts.append(line_chart(title, curves, stage_ends=stage_ends))
    return parts


def _html_cell(tag: str, text: object, sample: str | Statistic) -> str:
    """Return `text` as an HTML table cell, right-aligned if its column holds numbers.

    `tag` is "th" or "td". `sample` is any value from the column, to tell numbers from text.
    """
    css_class = ' class="figure"' if isinstance(sample, Statistic) else ""
    return f"<{tag}{css_class}>{escape(str(text))}</{tag}>"


def _html_rows(table: ReportTable) -> list[str]:
    """Return the <tr> elements of `table`. A row's notes go into an extra row below it."""
    body = table.without_notes()
    titles = zip(body.columns, body.cells(table.rows[0]), strict=True)
    headings = "".join(_html_cell("th", column.title, sample) for column, sample in titles)
    rows = [f"<tr><th></th>{headings}</tr>"]
    for i, row in enumerate(table.rows):
        cells = "".join(_html_cell("td", value, value) for value in body.cells(row))
        rows.append(f"<tr><td>{swatch(i)}</td>{cells}</tr>")
        notes = escape(table.notes(row))
        if notes:
            span = len(body.columns)
            rows.append(f'<tr class="notes"><td></td><td colspan="{span}">{notes}</td></tr>')
    return rows


def _html_table(table: ReportTable) -> list[str]:
    return [
        '<div style="overflow-x: auto"><table>',
        *_html_rows(table),
        "</table></div>",
        "<p>Scores are percentages; ± is the standard deviation over a row's runs.",
        *(f"<br>{escape(line)}" for line in table.legend),
        "</p>",
    ]


def _cell_caption(run: RunSummary) -> str:
    """Return the caption for the picture of a run's DARTS cell: normally the cell's name.

    A cell found by a search is named only by a hash. For such a cell the caption also gives the
    run's --name and the search's seed, provided that the run has a --name.
    """
    if run.options.name and run.cell_origin:
        return f"{printable(run.options.name)}, seed {run.cell_origin['seed']} ({run.cell_name})"
    return run.cell_name


def to_html(table: ReportTable, short: ReportTable | None = None) -> str:
    """Return an HTML page with `table`, its runs' training curves, and pictures of their cells.

    `short` is an optional version of the table with fewer columns. If given, it is shown first, and
    the full table is folded away below it.
    """
    runs = [run for row in table.rows for run in row.runs]
    tables = [*_html_table(table), "<p>Settings that differ between runs are below each row.</p>"]
    if short:
        tables = [
            *_html_table(short),
            "<details><summary>All columns</summary>",
            *tables,
            "</details>",
        ]
    captioned = {(_cell_caption(run), run.cells): None for run in runs if not run.is_search}
    pictures = [cell_picture(name, cells) for name, cells in captioned if cells]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>hvdarts report</title>\n<style>{STYLE}</style>\n<h1>Runs</h1>",
            *tables,
            *_curve_charts("Curves", CURVES, table.rows, searched=False),
            *(["<h2>Cells</h2>", *pictures] if pictures else []),
            *_curve_charts("Searches", SEARCH_CURVES, table.rows, searched=True),
            *(part for run in runs for part in search_section(run)),
            "</html>\n",
        ]
    )
