"""Writes steps.jsonl, which gets a line of training metrics whenever progress is logged.

When a run resumes, the lines for steps after its checkpoint are removed.
"""

import json
from contextlib import suppress
from pathlib import Path

from hvdarts.runfolder.progress import MetricsRow
from hvdarts.utils.files import write_atomically

# Unlike the epoch metrics, these rows are too many to store in the checkpoint and rewrite from it.
STEPS_FILE = "steps.jsonl"


def append_step_row(folder: Path, line: str) -> None:
    """Append one line of JSON to steps.jsonl."""
    with (folder / STEPS_FILE).open("a", encoding="utf-8") as file:
        file.write(line)


def truncate_step_rows(folder: Path, step: int) -> list[MetricsRow]:
    """Remove the lines for steps after `step` from steps.jsonl, and return the rest as dicts.

    A run that resumes at `step` repeats the later steps, and would otherwise log them twice. A line
    that a crash left half-written is removed too.
    """
    path, rows = folder / STEPS_FILE, []
    if not path.exists():
        return []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):
            row = json.loads(line)
            if row["step"] <= step:
                rows.append(row)
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
    return rows
