"""Writes a study's report.html, table.tex and table.csv from the trainings that have finished."""

from dataclasses import replace
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.tools.comparison.columns import LATENCY
from hvdarts.tools.comparison.control import is_tested
from hvdarts.tools.comparison.formats import to_csv, to_latex, to_text
from hvdarts.tools.comparison.groups import group_seeds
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
    score = "test" if all(map(is_tested, full.groups)) else "best"
    wanted = (
        *("name", "method", "seeds", f"{score}_top1", f"{score}_balanced_top1", "test_interval"),
        *("search_sd", "retrain_sd", "vs_random", "parameters_m", "mult_adds_m", LATENCY),
        "search_hours",
    )
    return ",".join(name for name in wanted if name in names)


def write_tables(plan: StudyPlan, overwrite: bool = False) -> str | None:
    """Write the study's results as HTML, LaTeX and CSV; return a summary table for the terminal.

    Write nothing and return None if no training has finished.
    """
    order = list(plan.rows)
    jobs = sorted(plan.jobs, key=lambda job: order.index(job.row.name))
    done = [run for job in jobs for run in job.trainings if plan.is_done(job, run)]
    if not done:
        return None
    rows = [checked.row for checked in plan.rows.values()]
    with_latency = any(
        row.options.latency or "max_latency" in row.settings.get("search", ()) for row in rows
    )
    groups = group_seeds([read_run(str(run.folder)) for run in done])
    missing = sum(len(job.trainings) for job in jobs) - len(done)
    with_latency = with_latency and not missing  # Running jobs would spoil the timing.
    full = make_table(groups, latency=with_latency)
    short = make_table(groups, _paper_columns(full))
    if missing:
        line = f"The study is not finished: {missing:,} of its trainings are not in this table."
        full, short = (replace(table, remarks=(line,)) for table in (full, short))
    for_csv = make_table(groups, for_csv=True, latency=with_latency)
    texts = {PAGE: to_html(full, short), LATEX: to_latex(short), CSV: to_csv(for_csv)}
    require_outputs(plan.folder, overwrite)
    for name, text in texts.items():
        _result_file(plan.folder / name, overwrite).write(text)
    return to_text(short)
