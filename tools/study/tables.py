"""Writes a study's report.html, table.tex and table.csv from the results of its trainings."""

from dataclasses import replace
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.tools.comparison.columns import LATENCY
from hvdarts.tools.comparison.formats import to_csv, to_text
from hvdarts.tools.comparison.groups import ReportRow, group_seeds
from hvdarts.tools.comparison.latex import to_latex
from hvdarts.tools.comparison.page import to_html
from hvdarts.tools.comparison.runs import read_run
from hvdarts.tools.comparison.table import ReportTable, make_table
from hvdarts.tools.study.plan import StudyPlan

PAGE, LATEX, CSV = RESULT_FILES = ("report.html", "table.tex", "table.csv")


def _result_file(path: Path, overwrite: bool) -> OutputFile:
    return OutputFile(path, "report", "--save", overwrite)


def require_outputs(folder: Path, overwrite: bool = False) -> None:
    """Raise a UsageError unless report.html, table.tex and table.csv can be written in `folder`.

    Without `overwrite`, an existing file is replaced only if hvdarts wrote it and it is unchanged.
    """
    for name in RESULT_FILES:
        _result_file(folder / name, overwrite).check()


def _paper_columns(full: ReportTable) -> str:
    """Return the comma-separated names of those columns of `full` that belong in a publication.

    They are a fixed selection: name, method, seeds, top-1 and its spread, network size and cost.
    """
    names = [column.name for column in full.columns]
    tested = [row.test_set is not None for row in full.rows if row.scores]
    sources = ["test"] if any(tested) else []
    if not (tested and all(tested)):
        sources.append("best")
    scores = [f"{source}_{metric}" for source in sources for metric in ("top1", "balanced_top1")]
    wanted = (
        *("name", "method", "seeds", *scores, "test_interval", "search_sd", "retrain_sd"),
        *("vs_random", "parameters_m", "mult_adds_m", LATENCY, "search_hours"),
    )
    return ",".join(name for name in wanted if name in names)


def _table_rows(plan: StudyPlan, name: str) -> list[ReportRow]:
    """Return the table's rows for the study's row `name`, which account for all its trainings.

    There are several only if some of the finished trainings must not be averaged.
    """
    done, pending = [], {}
    for job in plan.jobs:
        for run in job.trainings if job.row.name == name else ():
            no_score = plan.why_not_done(job, run)
            if no_score:
                pending[str(run.folder)] = no_score
            else:
                done.append(read_run(str(run.folder)))
    first, *others = group_seeds(done) or [ReportRow(name, [])]
    return [replace(first, pending=pending), *others]


def _write(folder: Path, rows: list[ReportRow], latency: bool, overwrite: bool) -> str:
    """Write the three result files in `folder`, and return a summary table for the terminal."""
    full = make_table(rows, latency=latency)
    short = make_table(rows, _paper_columns(full))
    missing = sum(len(row.pending) for row in rows)
    if missing:
        line = f"The study is not finished: {missing:,} of its trainings are not in this table."
        full, short = (replace(table, remarks=(line,)) for table in (full, short))
    for_csv = make_table(rows, for_csv=True, latency=latency)
    texts = {PAGE: to_html(full, short), LATEX: to_latex(short), CSV: to_csv(for_csv)}
    require_outputs(folder, overwrite)
    for name, text in texts.items():
        _result_file(folder / name, overwrite).write(text)
    return to_text(short)


def write_tables(plan: StudyPlan, overwrite: bool = False) -> str | None:
    """Write the study's results as HTML, LaTeX and CSV; return a summary table for the terminal.

    Write nothing and return None if no training has finished or failed.
    """
    rows = [row for name in plan.rows for row in _table_rows(plan, name)]
    pending = {result.kind for row in rows for result in row.pending.values()}
    if not ("failed" in pending or any(row.runs for row in rows)):
        return None
    # The scores are written first, because timing is refused on a busy machine.
    summary = _write(plan.folder, rows, False, overwrite)
    wants_latency = any(
        checked.row.options.latency or "max_latency" in checked.row.settings.get("search", ())
        for checked in plan.rows.values()
    )
    if wants_latency and "unfinished" not in pending:  # Running jobs would spoil the timing.
        return _write(plan.folder, rows, True, overwrite)
    return summary
