"""Compare runs in a table. Runs that differ only in seed share a row: mean ± standard deviation.

hvdarts report runs/* --output report.html
hvdarts report runs/* --columns name,test_top1,parameters_m --error --output table.tex
hvdarts report runs/search-* --benchmark nb201-cifar10
"""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from hvdarts.nas.benchmark.loading import load_benchmark
from hvdarts.nas.options import BENCHMARK_HELP
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.tools.comparison.formats import to_csv, to_markdown, to_text
from hvdarts.tools.comparison.groups import ReportRow, group_seeds, row_label, with_benchmark
from hvdarts.tools.comparison.latex import to_latex
from hvdarts.tools.comparison.page import to_html
from hvdarts.tools.comparison.runs import read_run
from hvdarts.tools.comparison.table import make_table
from hvdarts.utils.errors import UsageError, join_first, printable
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

RENDERERS = {".md": to_markdown, ".csv": to_csv, ".tex": to_latex, ".html": to_html}


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    output: str | None = option(
        None,
        "Ends in .md, .csv, .tex or .html. Default: print it; Markdown when piped.",
        metavar="FILE",
    )
    overwrite: bool = option(False, OVERWRITE_HELP)
    group: bool = option(True, "Put the seeds of one experiment in one row.")
    columns: str | None = option(
        None, "Show only these columns, by their CSV names.", metavar="A,B"
    )
    sort: str | None = option(
        None, "Sort by these columns: scores descending, others ascending.", metavar="A,B"
    )
    error: bool = option(False, "Show error in place of accuracy.")
    latency: bool = option(False, "Time each network in onnxruntime, on one core of this machine.")
    benchmark: str | None = option(None, BENCHMARK_HELP, metavar="NAME|FILE.csv")
    baseline: str | None = option(
        None, "Compare each row with the row of this name or run folder.", metavar="ROW"
    )


def _with_baseline(rows: list[ReportRow], name: str) -> list[ReportRow]:
    """Return `rows` with one marked as the baseline, chosen by its name or one of its folders."""
    folder = os.path.realpath(name)
    chosen = [
        row
        for row in rows
        if row.name == name or any(os.path.realpath(run.folder) == folder for run in row.runs)
    ]
    if len(chosen) != 1:
        labels = join_first((row_label(row, rows) for row in chosen or rows), 10)
        raise UsageError(
            f"--baseline {name} matches {len(chosen)} rows. Give the name or a run folder of one "
            f"of: {labels}."
        )
    return [replace(row, is_baseline=row is chosen[0]) for row in rows]


def report(folders: list[str], options: ReportOptions) -> None:
    """Print a table that compares the runs in `folders`, or write it to `options.output`."""
    suffix = ".md" if options.output is None else Path(options.output).suffix.lower()
    if suffix not in RENDERERS:
        raise UsageError(f"--output {options.output} must end in .md, .csv, .tex or .html.")
    if not folders:
        raise UsageError("Give one or more run folders: hvdarts report runs/*")
    output = None
    if options.output is not None:
        output = OutputFile(
            Path(options.output), "report", overwrite=options.overwrite, inputs=[options.benchmark]
        )
        output.check()
    benchmark = None if options.benchmark is None else load_benchmark(options.benchmark)
    runs = list(map(read_run, {os.path.realpath(folder): folder for folder in folders}.values()))
    single_rows = [ReportRow(run.options.name or "", [run]) for run in runs]
    rows = with_benchmark(group_seeds(runs) if options.group else single_rows, benchmark)
    table = make_table(
        rows if options.baseline is None else _with_baseline(rows, options.baseline),
        options.columns,
        options.sort,
        options.error,
        for_csv=suffix == ".csv",
        latency=options.latency,
    )
    text = RENDERERS[suffix](table)
    if output is None:
        print(to_text(table) if sys.stdout.isatty() else text, end="")
    else:
        output.write(text)
        print(printable(f"Wrote {options.output}."))


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        flags = parse_flags(
            OptionParser(ReportOptions, "hvdarts report", __doc__, positional="RUN ..."), argv
        )
        report(flags.pop("words"), ReportOptions(**flags))

    return run_command(command)
