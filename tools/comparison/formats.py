"""Renders a report's table as plain text, Markdown or CSV."""

import csv
import io
from collections.abc import Callable

from tabulate import tabulate

from hvdarts.tools.comparison.table import ReportTable
from hvdarts.tools.comparison.values import IntervalEstimate, Statistic
from hvdarts.utils.tables import escape_formula, escape_markdown


def _render_body(table: ReportTable, table_format: str, escape: Callable[[str], str]) -> str:
    """Render the headings and rows of `table` with the tabulate library, in `table_format`.

    `escape` is applied to every heading and value.
    """
    rows = list(map(table.cells, table.rows))
    alignments = ["right" if isinstance(value, Statistic) else "left" for value in rows[0]]
    titles = [escape(column.title) for column in table.columns]
    cells = [[escape(str(value)) for value in row] for row in rows]
    return tabulate(cells, titles, table_format, disable_numparse=True, colalign=alignments)


def to_text(table: ReportTable) -> str:
    """Render the table for a terminal, with aligned columns and the notes below them."""
    body = _render_body(table.without_notes(), "plain", lambda text: " ".join(text.split()))
    return "\n\n".join([body, *table.footnotes, *table.legend]) + "\n"


def to_markdown(table: ReportTable) -> str:
    legend = map(escape_markdown, table.legend)
    return "\n\n".join([_render_body(table, "pipe", escape_markdown), *legend]) + "\n"


def to_csv(table: ReportTable) -> str:
    """Render the table as CSV, with extra columns for standard deviations and interval bounds."""
    rows, cells = [], list(map(table.cells, table.rows))
    spread = [
        column.accuracy not in ("", "Paper") or any(getattr(v, "deviation", None) for v in values)
        for column, *values in zip(table.columns, *cells, strict=True)
    ]
    for values in cells:
        row: dict[str, object] = {}
        for column, value, has_spread in zip(table.columns, values, spread, strict=True):
            row[column.name] = value.mean if isinstance(value, Statistic) else escape_formula(value)
            if isinstance(value, IntervalEstimate):
                low, high = value.interval or (None, None)
                row |= {f"{column.name}_low": low, f"{column.name}_high": high}
            elif isinstance(value, Statistic) and has_spread:
                row[f"{column.name}_std"] = value.deviation
        rows.append({k: round(v, 6) if isinstance(v, float) else v for k, v in row.items()})
    output = io.StringIO()
    writer = csv.DictWriter(output, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()
