"""Measure how the start-up time and memory of train.py and infer.py grow with the image count.

python benchmarks/scale.py --json scale.json
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil
from PIL import Image

from hvdarts.benchmarks.launching import (
    ONE_THREAD,
    ROOT,
    describe_cpu,
    print_table,
    python,
    results_file,
)
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

CLASSES = 1000
# A tiny network, so that handling the files dominates the measurement.
SMALL_RUN_FLAGS = [
    *("--arch", "DARTS_V2", "--network", "imagenet", "--init-channels", 2, "--layers", 1),
    *("--image-size", 28, "--color-jitter", 0, "--no-auxiliary", "--epochs", 1),
    *("--recipe", "msr-darts"),  # The same at every number of images.
    *("--global-batch-size", 500, "--batch-size", 500, "--no-cuda", "--num-workers", 2),
]


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    files: int = option(1_280_000, "Training files in the largest set.", min=20 * CLASSES)
    json: str | None = option(None, "Write the results here.", metavar="FILE")
    overwrite: bool = option(False, OVERWRITE_HELP)


def write_files(folder: Path, count: int) -> Path:
    """Write an ImageNet-style folder of `count` training files, and return its path.

    Each class's files are hard links to one tiny JPEG.
    """
    for label in range(CLASSES):
        name = f"n{label:08}"
        for split in ("train", "val"):
            (folder / split / name).mkdir(parents=True)
            path = folder / split / name / f"{name}_0.JPEG"
            Image.new("RGB", (32, 32), "teal").save(path, comment=split + name)  # No two alike.
        train = f"{folder}/train/{name}/{name}"
        for i in range(1, count // CLASSES):
            os.link(f"{train}_0.JPEG", f"{train}_{i}.JPEG")
    return folder


def megabytes(process: psutil.Process) -> float:
    """Return the memory of a process and its children in MB, counting shared pages once."""
    members = [process, *process.children(recursive=True)]
    return sum(member.memory_full_info().pss for member in members) / 1e6


def run_and_watch(command: list[str], scratch: Path, marker: str) -> tuple[float, list[float]]:
    """Run a command, and return its start-up time in seconds and samples of its memory in MB.

    Start-up ends when the command prints `marker`. From then on, memory is sampled every half
    second.
    """
    log, started, reached, memory = scratch / "output.txt", time.perf_counter(), 0.0, []
    with log.open("w") as output:
        env = ONE_THREAD | {"XDG_CACHE_HOME": str(scratch)}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
    while process.poll() is None:
        if not reached and marker in log.read_text():
            reached = time.perf_counter() - started
        if reached:
            with suppress(psutil.Error):
                memory.append(megabytes(process))
        time.sleep(0.5 if reached else 0.02)
    if process.returncode:
        raise UsageError(f"A benchmark's command failed:\n{log.read_text()[-3000:]}")
    return reached, memory


def training(scratch: Path, count: int) -> dict[str, Any]:
    """Run train.py on `count` tiny image files, and return its start-up times and memory use."""
    data = write_files(scratch / f"data{count}", count)
    time.sleep(3)  # The file index of a folder that has only just changed is not cached.
    command = python(ROOT / "train.py", *SMALL_RUN_FLAGS, "--data", data, "--save")
    first, _ = run_and_watch(
        [*command, str(data) + "-trial", "--max-steps", "1"], scratch, " step 1/"
    )
    second, memory = run_and_watch([*command, str(data) + "-run"], scratch, " step 1/")
    tenth = len(memory) // 10
    return {
        "first start, s": first,
        "second start, s": second,
        "most memory, MB": max(memory),
        "after 10% of the epoch": memory[tenth] if tenth else None,
        "after 90%": memory[-tenth - 1] if tenth else None,
    }


def prediction(scratch: Path, count: int, checkpoint: Path) -> dict[str, Any]:
    """Measure the peak memory of predicting labels for `count` files with infer.py."""
    folder = write_files(scratch / f"predict{count}", count) / "train"
    flags = ["--checkpoint", checkpoint, "--output", scratch / "out.csv", "--no-cuda"]
    _, memory = run_and_watch(
        python(ROOT / "infer.py", folder, *flags, "--num-workers", 2), scratch, ""
    )
    return {"most memory, MB": max(memory)}


def main() -> None:
    settings = ScaleOptions(
        **parse_flags(OptionParser(ScaleOptions, "benchmarks/scale.py", __doc__), None)
    )
    output = results_file(settings.json, settings.overwrite)
    with tempfile.TemporaryDirectory() as name:
        scratch, counts = Path(name), (CLASSES, settings.files // 10, settings.files)
        trained = {f"{count:,}": training(scratch, count) for count in counts}
        print_table("Training files", trained)
        checkpoint = scratch / f"data{CLASSES}-run" / "checkpoint.pth.tar"
        predicted = {f"{n:,}": prediction(scratch, n, checkpoint) for n in (10_000, 100_000)}
        print_table("Files to predict", predicted)
    if output:
        results = {"hardware": describe_cpu(), "training": trained, "prediction": predicted}
        output.write(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
