"""Writes a study's report.html, table.tex, table.csv and figures from the results of its runs."""

from contextlib import suppress
from dataclasses import replace

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import USER_ERRORS
from hvdarts.tools.comparison.columns import LATENCY, PERCENTILE
from hvdarts.tools.comparison.formats import to_csv, to_text
from hvdarts.tools.comparison.groups import ReportRow, group_seeds, with_benchmark
from hvdarts.tools.comparison.latex import to_latex
from hvdarts.tools.comparison.page import to_html
from hvdarts.tools.comparison.runs import RunSummary, read_run
from hvdarts.tools.comparison.table import ReportTable, make_table
from hvdarts.tools.study.figures import require_figures, write_figures
from hvdarts.tools.study.jobs import StudyJob, StudyRun
from hvdarts.tools.study.plan import StudyPlan

PAGE, LATEX, CSV = RESULT_FILES = ("report.html", "table.tex", "table.csv")


def _result_files(plan: StudyPlan, overwrite: bool) -> dict[str, OutputFile]:
    inputs = [plan.benchmark.name] if plan.benchmark else []
    return {
        name: OutputFile(plan.folder / name, "report", "--save", overwrite, inputs)
        for name in RESULT_FILES
    }


def require_outputs(plan: StudyPlan, overwrite: bool = False) -> None:
    """Raise a UsageError unless the tables and the figures of a study can be written.

    Without `overwrite`, an existing file is replaced only if hvdarts wrote it and it is unchanged.
    """
    for file in _result_files(plan, overwrite).values():
        file.check()
    require_figures(plan.folder, overwrite)


def _paper_columns(full: ReportTable) -> str:
    """Return the comma-separated names of those columns of `full` that belong in a publication.

    They are a fixed selection: name, method, seeds, top-1 and its spread, network size and cost.
    """
    names = [column.name for column in full.columns]
    benchmark, compared = full.rows[0].benchmark, ("vs_random", "vs_baseline")
    tested = [row.test_set is not None for row in full.rows if row.scores]
    sources = ["test"] if any(tested) else []
    if not (tested and all(tested)):
        sources.append("best")
    scores = [f"{source}_{metric}" for source in sources for metric in ("top1", "balanced_top1")]
    wanted = (
        *("name", "method", "seeds", *scores, "test_interval", "search_sd", "retrain_sd"),
        *(*compared, "parameters_m", "mult_adds_m", LATENCY, "search_hours"),
    )
    if benchmark:
        size = ["parameters_m"] if benchmark.count_parameters else []
        wanted = ("name", "seeds", "benchmark_top1", PERCENTILE, *compared, *size, "search_hours")
    return ",".join(name for name in wanted if name in names)


def _read_named(run: StudyRun, name: str) -> RunSummary:
    """Read a run under its row's name. A search that was copied from another row has that row's."""
    summary = read_run(str(run.folder))
    return replace(summary, options=replace(summary.options, name=name))


def _finished_searches(plan: StudyPlan, name: str, jobs: list[StudyJob]) -> list[RunSummary]:
    """Return the searches behind a row's trainings, for their curves."""
    searches = []
    for job in jobs:
        if job.search and job.trainings and plan.is_done(job, job.search):
            with suppress(*USER_ERRORS):  # The user may have deleted its checkpoints.
                searches.append(_read_named(job.search, name))
    return searches


def _table_rows(plan: StudyPlan, name: str, jobs: list[StudyJob]) -> list[ReportRow]:
    """Return the table's rows for the study's row `name`, which account for all its `jobs`.

    There are several only if some of the finished runs must not be averaged.
    """
    done, pending, checked = [], {}, plan.rows[name]
    for job in jobs:
        for run in job.trainings or job.runs:
            no_score = plan.why_not_done(job, run)
            if no_score:
                pending[str(run.folder)] = no_score
            else:
                done.append(_read_named(run, name))
    first, *others = group_seeds(done) or [ReportRow(name, [], given_cell=checked.given_cell)]
    searches, point = _finished_searches(plan, name, jobs), checked.row.point
    is_baseline = name == plan.baseline
    first = replace(first, pending=pending, is_baseline=is_baseline, searches=searches, point=point)
    return [first, *others]


def read_results(plan: StudyPlan) -> list[ReportRow]:
    """Return the rows of a study's table, from its run folders as they are now."""
    jobs: dict[str, list[StudyJob]] = {name: [] for name in plan.rows}
    for job in plan.jobs:
        jobs[job.row.name].append(job)
    rows = [row for name in plan.rows for row in _table_rows(plan, name, jobs[name])]
    return with_benchmark(rows, plan.benchmark)


def _write_tables(plan: StudyPlan, rows: list[ReportRow], latency: bool, overwrite: bool) -> str:
    """Write the three result files, and return a summary table for the terminal."""
    full = make_table(rows, latency=latency)
    short = make_table(rows, _paper_columns(full))
    missing = sum(len(row.pending) for row in rows)
    if missing:
        runs = "searches" if rows[0].benchmark else "trainings"
        line = f"The study is not finished: {missing:,} of its {runs} are not in this table."
        full, short = (replace(table, remarks=(line,)) for table in (full, short))
    for_csv = make_table(rows, for_csv=True, latency=latency)
    for_paper = replace(short, columns=[c for c in short.columns if c.name != "method"])
    texts = {PAGE: to_html(full, short), LATEX: to_latex(for_paper), CSV: to_csv(for_csv)}
    files = _result_files(plan, overwrite)
    for file in files.values():
        file.check()
    for name, text in texts.items():
        files[name].write(text)
    return to_text(short)


def _wants_latency(plan: StudyPlan) -> bool:
    return not plan.benchmark and any(
        checked.row.options.latency or "max_latency" in checked.row.settings.get("search", ())
        for checked in plan.rows.values()
    )


def write_results(plan: StudyPlan, overwrite: bool = False) -> str | None:
    """Write the study's tables and figures, and return a summary of them for the terminal.

    Write nothing and return None if no run has finished or failed.
    """
    rows = read_results(plan)
    pending = {result.kind for row in rows for result in row.pending.values()}
    if not ("failed" in pending or any(row.runs or row.given_cell for row in rows)):
        return None
    # The scores are written first, because timing is refused on a busy machine.
    table, files = _write_tables(plan, rows, False, overwrite), ", ".join(RESULT_FILES)
    if "unfinished" in pending:  # A figure could not say so, and running jobs would spoil timings.
        return f"{table}\nWrote {files} in {plan.folder}. The figures wait for the remaining jobs."
    count = write_figures(plan.folder, rows, overwrite)
    if _wants_latency(plan):
        table = _write_tables(plan, rows, True, overwrite)
    return f"{table}\nWrote {files} and {count:,} figures in {plan.folder}."
