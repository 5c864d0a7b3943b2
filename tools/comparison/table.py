"""The comparison as rows, and as plain text, Markdown, CSV and LaTeX."""

import csv
import io
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from tabulate import tabulate

from tools.comparison.runs import RunSummary
from utils.errors import printable
from utils.options import flag_name, shown
from utils.tables import as_text, latex_text, markdown_text


@dataclass(frozen=True)
class Figure:
    mean: float | None
    deviation: float | None = None  # The sample standard deviation over seeds.
    digits: int = 2

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return "–" if self.mean is None else f"{self.mean:.{self.digits}f}{spread}"


Table = list[dict[str, str | Figure]]
CSV_NAMES = {
    "Params (M)": "parameters_m",
    "Mult-adds (M)": "mult_adds_m",
    "Device-hours": "device_hours",
}
# The exchange's figures for each worker and step: a title, its field and the factor between them.
EXCHANGE_COLUMNS = (
    ("Step ms", "step_s", 1e3),
    ("Compute ms", "compute_s", 1e3),
    ("Codec ms", "codec_s", 1e3),
    ("Blocked ms", "comm_s", 1e3),
    ("Idle ms", "idle_s", 1e3),
    ("Exchange ms", "exchange_s", 1e3),
    ("Push ms", "push_s", 1e3),
    ("Pull ms", "pull_s", 1e3),
    ("Sent kB", "bytes_sent", 1e-3),
    ("Received kB", "bytes_received", 1e-3),
    ("Sent percent", "sent_fraction", 100),
    ("Pulled percent", "pull_fraction", 100),
    ("Staleness", "staleness", 1),
    ("Local steps", "local_steps", 1),
    ("Rejected", "rejected", 1),
    ("Non-finite percent", "nonfinite", 100),
)


def _over_seeds(group: list[RunSummary], read: Callable[[RunSummary], float | None]) -> Figure:
    values = [value for value in map(read, group) if value is not None]
    if len(values) < len(group):
        return Figure(None)
    return Figure(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def _score(which: str, key: str) -> Callable[[RunSummary], float | None]:
    """The best top-5 is that of the validation with the best top-1, which model_best holds."""

    def read(run: RunSummary) -> float | None:
        rows = run.scores or [{"val_top1": None}]
        return (
            rows[-1] if which == "Last" else max(rows, key=lambda row: row["val_top1"] or 0)
        ).get(key)

    return read


def _exchange_figures(group: list[RunSummary], runs: list[RunSummary]) -> dict[str, Figure]:
    """Only the columns that some run in `runs` has measured."""
    figures = {}
    for title, key, factor in EXCHANGE_COLUMNS:
        if any(run.exchange_mean(key) is not None for run in runs):
            means = [mean for run in group if (mean := run.exchange_mean(key)) is not None]
            figures[title] = Figure(factor * statistics.fmean(means) if means else None)
    return figures


def _notes(run: RunSummary, varying: list[str]) -> str:
    notes = (
        [] if run.finished else [f"unfinished: {run.progress.epoch} of {run.options.epochs} epochs"]
    )
    if varying:
        notes.append(
            ", ".join(f"{flag_name(key)[2:]}={shown(run.settings[key])}" for key in varying)
        )
    notes += [f"data changed {change}" for change in run.data.changes]
    if run.departures:
        notes.append(f"unlike the paper: {', '.join(run.departures)}")
    if run.paper_top1 and not run.paper_top1[1]:
        notes.append("the paper's figure is unconfirmed")
    return "; ".join(notes)


def make_table(groups: list[list[RunSummary]]) -> Table:
    settings = [group[0].settings for group in groups]
    keys = (key for key in settings[0] if key not in ("arch", "recipe"))
    varying = [key for key in keys if any(other[key] != settings[0][key] for other in settings)]
    table: Table = []
    for group in groups:
        run = group[0]
        scores = {
            f"{which} top-{k}": _over_seeds(group, _score(which, f"val_top{k}"))
            for which in ("Best", "Last")
            for k in (1, 5)
        }
        hours = statistics.fmean(own.progress.device_seconds for own in group) / 3600
        table.append(
            {
                "Run": printable(", ".join(own.name for own in group)),
                "Cell": run.spec.name,
                "Recipe": run.options.recipe,
                "Seeds": Figure(len(group), digits=0),
                **scores,
                "Params (M)": Figure(run.cost.parameters / 1e6),
                "Mult-adds (M)": Figure(run.cost.mult_adds / 1e6, digits=1),
                "Device-hours": Figure(hours),
                **_exchange_figures(group, [run for other in groups for run in other]),
                "Paper top-1": Figure(run.paper_top1[0] if run.paper_top1 else None, digits=1),
                "Notes": printable(_notes(run, varying)),
            }
        )
    return table


def _laid_out(table: Table, form: str, cell: Callable[[str | Figure], str]) -> str:
    rows = [[cell(value) for value in row.values()] for row in table]
    sides = ["right" if isinstance(value, Figure) else "left" for value in table[0].values()]
    titles = list(map(cell, table[0]))
    return tabulate(rows, titles, form, disable_numparse=True, colalign=sides) + "\n"


def to_text(table: Table) -> str:
    """For a terminal: aligned columns, and the notes below them."""
    rows = [{title: row[title] for title in row if title != "Notes"} for row in table]
    notes = [f"\n{row['Run']}: {row['Notes']}\n" for row in table if row["Notes"]]
    return _laid_out(rows, "plain", lambda v: printable(" ".join(str(v).split()))) + "".join(notes)


def to_markdown(table: Table) -> str:
    return _laid_out(table, "pipe", lambda value: markdown_text(str(value)))


def to_csv(table: Table) -> str:
    """Numbers stay numbers, so a deviation has a column of its own."""
    rows = []
    for row in table:
        cells: dict[str, object] = {}
        for title, value in row.items():
            name = CSV_NAMES.get(title, title.lower().replace(" ", "_").replace("-", ""))
            cells[name] = value.mean if isinstance(value, Figure) else as_text(value)
            if isinstance(value, Figure) and title.startswith(("Best", "Last")):
                cells[f"{name}_std"] = value.deviation
        rows.append({k: round(v, 6) if isinstance(v, float) else v for k, v in cells.items()})
    output = io.StringIO()
    writer = csv.DictWriter(output, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def to_latex(table: Table) -> str:
    def cell(value: str | Figure) -> str:
        if isinstance(value, Figure):
            return str(value).replace("±", r"$\pm$").replace("–", "--")
        return latex_text(value)

    return _laid_out(table, "latex_raw", cell)
