"""The comparison as one HTML page that needs no other file, and no script."""

import math
from html import escape

from tools.cell_picture import COLOURS, cell_picture
from tools.comparison.runs import RunSummary
from tools.comparison.table import Figure, Table

CURVES = {
    "val_top1": "Validation top-1 (%)",
    "val_loss": "Validation loss",
    "train_loss": "Training loss",
    "lr": "Learning rate",
}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 300, 220, 46, 290, 28, 182
STYLE = """
body { font: 14px/1.4 sans-serif; color: #111; background: #fff; margin: 1.5em; }
table { border-collapse: collapse; }
th, td { padding: .3em .6em; text-align: left; vertical-align: top; }
td { border-top: 1px solid #ccc; }
.notes td { border: 0; padding-top: 0; color: #555; }
.figure { text-align: right; font-variant-numeric: tabular-nums; }
td.figure { white-space: nowrap; }
svg { max-width: 100%; height: auto; vertical-align: top; }
p { color: #555; }
"""


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round numbers that cover the range."""
    rough = (high - low) / 4 or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = max(least_step, next(power * n for n in (1, 2, 5, 10) if power * n >= rough))
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _colour(i: int) -> str:
    return COLOURS[i % len(COLOURS)]


def _chart(key: str, groups: list[list[RunSummary]]) -> str:
    curves = [
        (
            i,
            run.name,
            [
                (r["epoch"], r[key])
                for r in run.progress.history
                if r.get(key) is not None and math.isfinite(r[key])
            ],
        )
        for i, group in enumerate(groups)
        for run in group
    ]
    points = [point for _, _, own in curves for point in own]
    if not points:
        return ""
    across = _ticks(0, max(x for x, _ in points), least_step=1)
    up = _ticks(min(y for _, y in points), max(y for _, y in points))

    def x_at(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / across[-1], 1)

    def y_at(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{LEFT}" y="14" font-weight="bold" font-size="13">{CURVES[key]}</text>']
    for tick in up:
        parts.append(f'<path d="M{LEFT} {y_at(tick)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{LEFT - 5}" y="{y_at(tick) + 4}" text-anchor="end">{tick:.4g}</text>'
        )
    parts += [
        f'<text x="{x_at(t)}" y="{BOTTOM + 15}" text-anchor="middle">{t:g}</text>' for t in across
    ]
    parts.append(
        f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 8}" text-anchor="middle">Epoch</text>'
    )
    for i, name, own in curves:
        # The first point comes twice, so that a run of one epoch shows as a dot.
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in own[:1] + own)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{_colour(i)}" stroke-linecap="round" '
            f'stroke-width="{2 if len(own) > 1 else 6}"><title>{escape(name)}</title></polyline>'
        )
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    return f'<svg {size} font-size="11">{"".join(parts)}</svg>'


def _cell(tag: str, text: object, like: str | Figure) -> str:
    kind = ' class="figure"' * isinstance(like, Figure)
    return f"<{tag}{kind}>{escape(str(text))}</{tag}>"


def _rows(table: Table) -> list[str]:
    """Notes can be long, so they get a line of their own under each run."""
    titles = [title for title in table[0] if title != "Notes"]
    rows = [f"<tr><th></th>{''.join(_cell('th', t, table[0][t]) for t in titles)}</tr>"]
    for i, row in enumerate(table):
        key = f'<td style="color: {_colour(i)}">■</td>'
        rows.append(f"<tr>{key}{''.join(_cell('td', row[t], row[t]) for t in titles)}</tr>")
        if notes := escape(str(row["Notes"])):
            rows.append(f'<tr class="notes"><td></td><td colspan="{len(titles)}">{notes}</td></tr>')
    return rows


def to_html(table: Table, groups: list[list[RunSummary]]) -> str:
    cells = {(run.spec.name, run.spec.cells): None for run, *_ in groups}
    pictures = [cell_picture(name, own) for name, own in cells if own]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>hvdarts report</title>\n<style>{STYLE}</style>\n<h1>Runs</h1>",
            '<div style="overflow-x: auto"><table>',
            *_rows(table),
            "</table></div>",
            "<p>Scores are percentages; ± is the standard deviation over seeds. Under a run "
            "stand the settings that differ between runs.</p>",
            "<h2>Curves</h2>",
            *(_chart(key, groups) for key in CURVES),
            *(["<h2>Cells</h2>", *pictures] if pictures else []),
            "</html>\n",
        ]
    )
