"""Compare runs in a table. Runs that differ only in seed share a row: mean ± standard deviation.

hvdarts report runs/* --output report.html
hvdarts report runs/* --columns name,test_top1,parameters_m --error --output table.tex
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.tools.comparison.formats import to_csv, to_latex, to_markdown, to_text
from hvdarts.tools.comparison.groups import ReportRow, group_seeds
from hvdarts.tools.comparison.page import to_html
from hvdarts.tools.comparison.runs import read_run
from hvdarts.tools.comparison.table import make_table
from hvdarts.utils.errors import UsageError, printable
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


def report(folders: list[str], options: ReportOptions) -> None:
    """Print a table that compares the runs in `folders`, or write it to `options.output`."""
    suffix = ".md" if options.output is None else Path(options.output).suffix.lower()
    if suffix not in RENDERERS:
        raise UsageError(f"--output {options.output} must end in .md, .csv, .tex or .html.")
    if not folders:
        raise UsageError("Give one or more run folders: hvdarts report runs/*")
    output = None
    if options.output is not None:
        output = OutputFile(Path(options.output), "report", overwrite=options.overwrite)
        output.check()
    runs = list(map(read_run, {os.path.realpath(folder): folder for folder in folders}.values()))
    single_rows = [ReportRow(run.options.name or "", [run]) for run in runs]
    table = make_table(
        group_seeds(runs) if options.group else single_rows,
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
