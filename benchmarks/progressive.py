"""The fast recipe against the same training at a fixed size: time to equal accuracy.

python benchmarks/progressive.py --data photos
"""

import itertools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.launching import ONE_THREAD, ROOT, json_rows, output_of, print_table, python
from models.files.storage import read_file
from runtime.exits import parse_flags, run_command
from utils.errors import UsageError
from utils.files import write_result
from utils.options import Parser, option

FLAGS = [
    *("--recipe", "fast", "--init-channels", 16, "--layers", 5, "--image-size", 128),
    *("--no-auxiliary", "--global-batch-size", 32, "--peak-lr", 0.05, "--num-workers", 0),
]
FORMS = {"fixed": ["--start-size", "1"], "fast": []}


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: str | None = option(None, "A small set of photos.", metavar="DIR")
    seeds: int = option(3, "Runs of each form.", least=1)
    epochs: int = option(12, "Length of a run.", least=5)
    save: str | None = option(None, "Keep the run folders here.", metavar="DIR")
    json: str | None = option(None, "Write the results here.", metavar="FILE")


def curve(settings: Settings, work: Path, seed: int, form: str) -> list[tuple[float, float]]:
    """Seconds of training so far, and top-1, after each epoch."""
    save = work / f"{form}{seed}"
    own = ["--data", settings.data, "--epochs", settings.epochs, "--seed", seed, "--save", save]
    output_of(python(ROOT / "train.py", *FLAGS, *own, *FORMS[form]), ONE_THREAD)
    images = read_file(save / "checkpoint.pth.tar")["data"]["counts"]["train"]
    rows = json_rows(save / "metrics.jsonl")
    seconds = itertools.accumulate(images / row["images_per_s"] for row in rows)
    return list(zip(seconds, (row["val_top1"] for row in rows), strict=True))


def compare(curves: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    """Equal accuracy is the best top-1 that both runs reach."""
    target = min(max(top1 for _, top1 in own) for own in curves.values())
    times = {form: next(t for t, top1 in own if top1 >= target) for form, own in curves.items()}
    return {
        **{f"{form}: last top-1": own[-1][1] for form, own in curves.items()},
        "whole run, fixed ÷ fast": curves["fixed"][-1][0] / curves["fast"][-1][0],
        "top-1 that both reach": target,
        "time to it, fixed ÷ fast": times["fixed"] / times["fast"],
    }


def main() -> None:
    settings = Settings(**parse_flags(Parser(Settings, "benchmarks/progressive.py", __doc__), None))
    if settings.data is None:
        raise UsageError("Pass --data with a small set of photos.")
    results = {}
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(len(FORMS)) as pool:
        for seed in range(settings.seeds):
            curves = pool.map(partial(curve, settings, Path(settings.save or work), seed), FORMS)
            results[str(seed)] = compare(dict(zip(FORMS, curves, strict=True)))
    print_table("Seed", results)
    if settings.json:
        write_result(Path(settings.json), json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
