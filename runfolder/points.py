"""steps.jsonl: the figures of training within an epoch, one point for each progress line.

They are many, so they stay out of the checkpoint, whose step says which of them count.
"""

import json
from contextlib import suppress
from pathlib import Path

from hvdarts.runfolder.progress import Row
from hvdarts.utils.files import write_atomically

POINTS = "steps.jsonl"


def add_point(folder: Path, line: str) -> None:
    with (folder / POINTS).open("a", encoding="utf-8") as file:
        file.write(line)


def rewind_points(folder: Path, step: int) -> list[Row]:
    """Drop those after `step`, which will be made again, and any that a kill has cut short."""
    path, points = folder / POINTS, []
    if not path.exists():
        return []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, KeyError):
            if (point := json.loads(line))["step"] <= step:
                points.append(point)
    write_atomically(path, "".join(json.dumps(point) + "\n" for point in points))
    return points
