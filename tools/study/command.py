"""Run the searches that a TOML file lists, train and test each cell found, and tabulate scores.

hvdarts study study.toml --save runs/study
hvdarts study study.toml --save runs/study --launcher "horovodrun -np 8"

Running the same command again resumes the study and skips finished runs. An example study.toml:

  data = "flowers"        # Top-level settings go to every run that has such a flag.
  val_from_train = 0.2
  seeds = 3               # Searches per row. retrain_seeds (default 1) sets trainings per cell.
  [search]
  epochs = 6
  [train]
  epochs = 10
  [rows.PC-DARTS]
  search = { recipe = "pc-darts" }
  sweep = { search.epochs = [6, 12] }   # One row for each value.
  [rows.Random]
  search = { recipe = "random" }
  [rows.DARTS_V2]
  train = { arch = "DARTS_V2" }

With benchmark = "nb201-cifar10" at the top, cells are looked up in that table and not trained.
With baseline = "ROW", the other rows are compared with that row.

Exit code: 0 finished; 75 stopped and saved, so run it again; 2 bad input; 1 a run failed.
"""

from pathlib import Path

from hvdarts.exchange.launcher import is_under_launcher, single_process_advice
from hvdarts.runtime.exits import SharedError, parse_flags, run_command
from hvdarts.tools.study.options import StudyOptions
from hvdarts.utils.options import OptionParser


def main(argv: list[str] | None = None) -> int:
    def command() -> int | None:
        flags = parse_flags(
            OptionParser(StudyOptions, "hvdarts study", __doc__, positional="FILE"), argv
        )
        files = flags.pop("words")
        if len(files) != 1:
            raise SharedError("Give one study file: hvdarts study study.toml --save runs/study")
        if is_under_launcher():
            raise SharedError(
                "Start hvdarts study alone, and give the launcher to its --launcher."
                + single_process_advice()
            )
        # Imported here because torch takes seconds to load, and --help should not.
        from hvdarts.tools.study.run import run_study

        return run_study(Path(files[0]), StudyOptions(**flags))

    return run_command(command)
