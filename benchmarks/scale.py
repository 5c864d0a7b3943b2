"""How start-up and memory grow with the number of files, in training and in prediction.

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

from hvdarts.benchmarks.launching import ONE_THREAD, ROOT, print_table, processor, python
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import write_result
from hvdarts.utils.options import Parser, option

CLASSES = 1000
# So little network that the files are what is measured.
SMALL = [
    *("--arch", "DARTS_V2", "--network", "imagenet", "--init-channels", 2, "--layers", 1),
    *("--image-size", 28, "--color-jitter", 0, "--no-auxiliary", "--epochs", 1),
    *("--global-batch-size", 500, "--batch-size", 500, "--no-cuda", "--num-workers", 2),
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    files: int = option(1_280_000, "Training files in the largest set.", least=20 * CLASSES)
    json: str | None = option(None, "Write the results here.", metavar="FILE")


def write_files(folder: Path, count: int) -> Path:
    """Hard links to one tiny JPEG in each class, named as ImageNet's files are."""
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
    """Of a process and its workers. A page that they share counts once."""
    members = [process, *process.children(recursive=True)]
    return sum(member.memory_full_info().pss for member in members) / 1e6


def watch(command: list[str], work: Path, mark: str) -> tuple[float, list[float]]:
    """Seconds until `mark` is printed, and the memory every half second from then on."""
    log, started, reached, memory = work / "output.txt", time.perf_counter(), 0.0, []
    with log.open("w") as output:
        env = ONE_THREAD | {"XDG_CACHE_HOME": str(work)}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
    while process.poll() is None:
        if not reached and mark in log.read_text():
            reached = time.perf_counter() - started
        if reached:
            with suppress(psutil.Error):
                memory.append(megabytes(process))
        time.sleep(0.5 if reached else 0.02)
    if process.returncode:
        raise UsageError(f"A benchmark's command failed:\n{log.read_text()[-3000:]}")
    return reached, memory


def training(work: Path, count: int) -> dict[str, Any]:
    data = write_files(work / f"data{count}", count)
    time.sleep(3)  # A folder that has only just changed is not trusted to the cache.
    command = python(ROOT / "train.py", *SMALL, "--data", data, "--save")
    first, _ = watch([*command, str(data) + "-trial", "--max-steps", "1"], work, " step 1/")
    second, memory = watch([*command, str(data) + "-run"], work, " step 1/")
    tenth = len(memory) // 10
    return {
        "first start, s": first,
        "second start, s": second,
        "most memory, MB": max(memory),
        "after 10% of the epoch": memory[tenth] if tenth else None,
        "after 90%": memory[-tenth - 1] if tenth else None,
    }


def prediction(work: Path, count: int, checkpoint: Path) -> dict[str, Any]:
    folder = write_files(work / f"predict{count}", count) / "train"
    flags = ["--checkpoint", checkpoint, "--output", work / "out.csv", "--no-cuda"]
    _, memory = watch(python(ROOT / "infer.py", folder, *flags, "--num-workers", 2), work, "")
    return {"most memory, MB": max(memory)}


def main() -> None:
    settings = Settings(**parse_flags(Parser(Settings, "benchmarks/scale.py", __doc__), None))
    with tempfile.TemporaryDirectory() as name:
        work, counts = Path(name), (CLASSES, settings.files // 10, settings.files)
        trained = {f"{count:,}": training(work, count) for count in counts}
        print_table("Training files", trained)
        checkpoint = work / f"data{CLASSES}-run" / "checkpoint.pth.tar"
        predicted = {f"{n:,}": prediction(work, n, checkpoint) for n in (10_000, 100_000)}
        print_table("Files to predict", predicted)
    if settings.json:
        results = {"hardware": processor(), "training": trained, "prediction": predicted}
        write_result(Path(settings.json), json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
