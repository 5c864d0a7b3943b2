"""Renders a report as one HTML page that needs no other file and no JavaScript."""

from dataclasses import replace
from functools import partial
from html import escape

from hvdarts.models.genotype.catalog import cell_name
from hvdarts.models.genotype.wiring import Cells
from hvdarts.tools.comparison.curves import curve_rows, metrics_of, run_curves
from hvdarts.tools.comparison.edges import search_section
from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.tools.comparison.score_charts import score_charts
from hvdarts.tools.comparison.table import ReportTable
from hvdarts.tools.comparison.values import Statistic
from hvdarts.tools.figures.cells import cell_picture
from hvdarts.tools.figures.charts import draw_chart, draw_grid
from hvdarts.tools.figures.style import to_svg

CURVES_PER_ROW, CURVE_WIDTH = 4, 2.4  # The width is in inches.
# A page shows only this many, so that it stays quick to write and to open.
MAX_CELL_PICTURES, MAX_SEARCH_SECTIONS = 60, 12
STYLE = """
body { font: 14px/1.4 sans-serif; color: #111; background: #fff; margin: 1.5em; }
table { border-collapse: collapse; }
th, td { padding: .3em .6em; text-align: left; vertical-align: top; }
td { border-top: 1px solid #ccc; }
.notes td { border: 0; padding-top: 0; color: #555; }
.figure { text-align: right; font-variant-numeric: tabular-nums; }
td.figure { white-space: nowrap; }
svg { max-width: 100%; height: auto; vertical-align: top; }
.charts svg { zoom: 1.25; }
p { color: #555; }
"""


def _score_section(rows: list[ReportRow]) -> list[str]:
    """Return an HTML section with the charts that compare the rows' scores, if there are two."""
    charts = [chart for _, chart in score_charts(rows)]
    if sum(len(chart.series) for chart in charts if chart.kind == "ranking") < 2:
        return []
    return [
        "<h2>Scores</h2>",
        "<p>Bars are 95% intervals of the mean, and small dots are single seeds.</p>",
        '<div class="charts">',
        *(to_svg(partial(draw_chart, chart)) for chart in charts),
        "</div>",
    ]


def _curve_section(heading: str, rows: list[ReportRow], searched: bool) -> list[str]:
    """Return an HTML section that plots each metric of the searches, or else the trainings."""
    by_images = curve_rows(rows, searched)
    parts = [f"<h2>{heading}</h2>"] if by_images else []
    for images, plotted in by_images.items():
        runs = [run for row in plotted for run in row.runs]
        if len(by_images) > 1:
            labels = ", ".join(run.label for run in runs)
            parts.append(f"<h3>Validated on {images}: {escape(labels)}</h3>")
        left_out = ", ".join(run.label for run in runs if not run.scores)
        if left_out:
            parts.append(f"<p>Faint curves are of runs with no score: {escape(left_out)}.</p>")
        curves = (run_curves(metric, plotted) for metric in metrics_of(plotted, rows[0].benchmark))
        charts = [replace(chart, title=chart.y_label, y_label="") for chart in curves if chart]
        if charts:
            grid = to_svg(partial(draw_grid, charts, CURVES_PER_ROW, CURVE_WIDTH))
            parts.append(f'<div class="charts">{grid}</div>')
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
    rows = [f"<tr>{headings}</tr>"]
    for row in table.rows:
        cells = "".join(_html_cell("td", value, value) for value in body.cells(row))
        rows.append(f"<tr>{cells}</tr>")
        notes = escape(table.notes(row))
        if notes:
            span = len(body.columns)
            rows.append(f'<tr class="notes"><td colspan="{span}">{notes}</td></tr>')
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
    if run.options.name and run.search_seed is not None:
        return f"{run.options.name}, seed {run.search_seed} ({run.cell_name})"
    return run.cell_name


def _cell_section(rows: list[ReportRow], shown_elsewhere: list[RunSummary]) -> list[str]:
    """Return an HTML section with a picture of each of the rows' cells."""
    folders = {run.folder for run in shown_elsewhere}
    runs = (run for row in rows for run in row.runs if run.folder not in folders)
    named: list[tuple[str, Cells]] = [(_cell_caption(run), run.cells) for run in runs if run.cells]
    named += [(f"{r.name} ({cell_name(r.given_cell)})", r.given_cell) for r in rows if r.given_cell]
    distinct = list(dict.fromkeys(named))
    pictures = [cell_picture(name, cells) for name, cells in distinct[:MAX_CELL_PICTURES]]
    return (
        ["<h2>Cells</h2>", *pictures, *_omitted(len(distinct), len(pictures))] if pictures else []
    )


def _omitted(total: int, shown: int) -> list[str]:
    if total == shown:
        return []
    return [
        f"<p>{total - shown:,} more are not drawn. Give hvdarts report fewer folders for them.</p>"
    ]


def to_html(table: ReportTable, short: ReportTable | None = None) -> str:
    """Return an HTML page with `table`, its runs' training curves, and pictures of their cells.

    `short` is an optional version of the table with fewer columns. If given, it is shown first, and
    the full table is folded away below it.
    """
    tables = [*_html_table(table), "<p>Settings that differ between runs are below each row.</p>"]
    if short:
        tables = [
            *_html_table(short),
            "<details><summary>All columns</summary>",
            *tables,
            "</details>",
        ]
    searches = [run for row in table.rows for run in row.runs if run.is_search]
    detailed = searches[:MAX_SEARCH_SECTIONS]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>hvdarts report</title>\n<style>{STYLE}</style>\n<h1>Runs</h1>",
            *tables,
            *_score_section(table.rows),
            *_curve_section("Curves", table.rows, searched=False),
            *_curve_section("Searches", table.rows, searched=True),
            *_cell_section(table.rows, detailed),
            *(part for run in detailed for part in search_section(run)),
            *_omitted(len(searches), len(detailed)),
            "</html>\n",
        ]
    )
