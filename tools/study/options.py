"""The flags of `hvdarts study`."""

from dataclasses import dataclass

from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import option


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    save: str | None = option(None, "The study's folder. Default: runs/FILE.", metavar="DIR")
    launcher: str | None = option(
        None, 'The command that starts each run, such as "horovodrun -np 8".', metavar="TEXT"
    )
    job: int | None = option(
        None, "Run only this job: one search and the trainings of its cell.", min=1
    )
    dry_run: int | None = option(
        None, "Write nothing: list the jobs, and add up their time and disk for N workers.",
        min=0, max=100_000, bare="0",
    )  # fmt: skip
    overwrite: bool = option(False, OVERWRITE_HELP)
