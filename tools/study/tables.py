"""Writes a study's report.html, table.tex and table.csv from the trainings that have finished."""

from dataclasses import replace
from pathlib import Path

from hvdarts.runfolder.ownership import check_output_path
from hvdarts.tools.comparison.columns import LATENCY
from hvdarts.tools.comparison.control import is_tested
from hvdarts.tools.comparison.formats import to_csv, to_latex, to_text
from hvdarts.tools.comparison.groups import group_seeds
from hvdarts.tools.comparison.page import to_html
from hvdarts.tools.comparison.recognition import REPORT
from hvdarts.tools.comparison.runs import read_run
from hvdarts.tools.comparison.table import ReportTable, make_table
from hvdarts.tools.study.plan import StudyPlan
from hvdarts.utils.files import write_result

PAGE, LATEX, CSV = RESULT_FILES = ("report.html", "table.tex", "table.csv")


def require_outputs(folder: Path) -> None:
    """Raise a UsageError unless report.html, table.tex and table.csv can be written in `folder`.

    An existing file of such a name counts as writable only if hvdarts wrote it.
    """
    for name in RESULT_FILES:
        check_output_path(folder / name, "--save", kind=REPORT)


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


def write_tables(plan: StudyPlan) -> str | None:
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
    require_outputs(plan.folder)
    write_result(plan.folder / PAGE, to_html(full, short))
    write_result(plan.folder / LATEX, to_latex(short))
    write_result(plan.folder / CSV, to_csv(make_table(groups, for_csv=True, latency=with_latency)))
    return to_text(short)
