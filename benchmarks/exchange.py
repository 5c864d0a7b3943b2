"""Compare ways to synchronise ranks by accuracy, bytes sent and time, in 30 to 45 minutes.

    python benchmarks/exchange.py --data /usr/share/datasets/fashion-mnist --json exchange.json

The ways include compressed gradients, local steps and a parameter server. The baseline, called
"dense", is hvdarts's default: an all-reduce of the whole gradient at every step.
"""

import json
import struct
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from hvdarts.benchmarks.launching import (
    ROOT,
    describe_cpu,
    horovodrun,
    json_rows,
    print_table,
    results_file,
)
from hvdarts.benchmarks.link import measure_link
from hvdarts.loaders.files.decode import decode
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import SAMPLE_DATA, DataPaths
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import OptionParser, option

Table = dict[str, dict[str, Any]]
PARTS = ("methods", "faults", "straggler", "link")
TRAIN_IMAGES, VAL_IMAGES = 12_000, 4000
# Low momentum, since it amplifies the delays of error feedback and stale weights.
SMALL_RUN_FLAGS = "--recipe demo --layers 3 --momentum 0.5 --peak-lr 0.15 --num-workers 0 --no-cuda"
METHODS = {
    "dense": "",
    "fp16": "--codec fp16",
    "topk 1%": "--codec topk",
    "qsgd 4 bits": "--codec qsgd --quant-bits 4",
    "powersgd": "--codec powersgd",
    "change": "--codec change",
    "local 8": "--exchange local --local-steps 8",
    "overlap 8": "--exchange overlap --local-steps 8",
    "adaptive overlap": "--exchange overlap --local-steps 8 --adaptive-steps",
    "pull": "--exchange pull",
    "bsp": "--exchange server",
    "asp": "--exchange server --consistency asp",
    "ssp": "--exchange server --consistency ssp",
}
COMBINERS = ("mean", "median", "trimmed", "faba", "krum")


@dataclass(frozen=True, kw_only=True)
class ExchangeBenchmarkOptions:
    data: str | None = option(
        None, "The Fashion-MNIST folder. Default: the built-in sample.", metavar="DIR"
    )
    only: tuple[str, ...] = option(PARTS, "The parts to run.", choices=PARTS, metavar="PART")
    seed: int = option(0, "The seed of every run.", min=0)
    json: str | None = option(None, "Write the results here.", metavar="FILE")
    overwrite: bool = option(False, OVERWRITE_HELP)


def write_subset(data: str | None, folder: Path, counts: tuple[int, int]) -> Path:
    """Copy the first images of the data set at `data` into MNIST-style files; return `folder`.

    `counts` holds the numbers of training and validation images to copy. If `data` is None, the
    built-in sample is used.
    """
    paths = DataPaths(data or str(SAMPLE_DATA))
    dataset = open_dataset(paths, paths.index())
    folder.mkdir()
    for name, source, count in zip(("train", "t10k"), dataset.splits.values(), counts, strict=True):
        indices = range(min(count, len(source)))
        pictures = (decode(source.read(i), exif=False).convert("L") for i in indices)
        images = np.stack([np.asarray(picture) for picture in pictures])
        labels = source.labels[: len(indices)].astype(np.uint8)
        for content, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{name}-{content}-idx{array.ndim}-ubyte").write_bytes(
                header + array.tobytes()
            )
    return folder


class ExchangeBenchmark:
    """Compares ways for ranks to combine their gradients, by training a small network.

    The methods `methods`, `faults`, `straggler` and `link` each run one experiment and return a
    table of results.
    """

    def __init__(self, settings: ExchangeBenchmarkOptions, scratch: Path) -> None:
        self.scratch, self.seed = scratch, settings.seed
        self.data = write_subset(settings.data, scratch / "data", (TRAIN_IMAGES, VAL_IMAGES))

    def train(self, workers: int, runs: dict[str, str]) -> dict[str, Path]:
        """Run one training for each entry of `runs`, which maps a name to train.py flags.

        Return the run folders by name.
        """
        folders = {name: Path(tempfile.mkdtemp(dir=self.scratch)) for name in runs}
        common = [*SMALL_RUN_FLAGS.split(), "--data", str(self.data), f"--seed={self.seed}"]
        # Runs share a horovodrun launch, but those with a parameter server need one more process.
        for server in (False, True):
            commands = [
                [*common, *flags.split(), "--measure-exchange", "--save", str(folders[name])]
                for name, flags in runs.items()
                if ("server" in flags) == server
            ]
            if commands:
                processes = workers + 1 if server else workers
                horovodrun(processes, ROOT / "benchmarks/ranks/commands.py", json.dumps(commands))
        return folders

    def methods(self) -> Table:
        """Train two workers with each way to synchronise; tabulate accuracy, bytes and time."""
        measured = {}
        for name, folder in self.train(2, METHODS).items():
            rows = json_rows(folder / "metrics.jsonl")
            sent = np.mean([row["exchange"]["bytes_sent"] for row in rows])
            measured[name] = rows[-1]["val_top1"], sent, sum(1 / r["images_per_s"] for r in rows)
        _, dense_sent, dense_time = measured["dense"]
        return {
            name: {
                "top-1": top1,
                "kB sent a step": sent / 1000,
                "dense bytes ÷ these": dense_sent / sent,
                "time ÷ dense": time / dense_time,
            }
            for name, (top1, sent, time) in measured.items()
        }

    def faults(self) -> Table:
        """Return the accuracy reached with each rule for combining gradients (mean, median, ...).

        Each rule is used in two trainings on five workers. In the second training, a faulty worker
        adds noise to the gradients that it sends.
        """
        shorter = "--global-batch-size 160 --peak-lr 0.3 --epochs 3"
        runs = {
            f"{name} {faulty}": f"{shorter} --combiner {name} --faulty {faulty}"
            for name in COMBINERS
            for faulty in (0, 1)
        }
        top1 = {
            name: json_rows(folder / "metrics.jsonl")[-1]["val_top1"]
            for name, folder in self.train(5, runs).items()
        }
        return {
            name: {"top-1, all honest": top1[f"{name} 0"], "top-1, one faulty": top1[f"{name} 1"]}
            for name in COMBINERS
        }

    def straggler(self) -> Table:
        """Measure how long two workers wait for each other if one is three times slower.

        Return a table with a row for each way to synchronise that is tried, such as all-reduce or a
        parameter server.
        """
        runs = {}
        for name in ("dense", "bsp", "asp", "ssp", "adaptive overlap"):
            slow_rank = 2 if "server" in METHODS[name] else 1  # A parameter server is rank 0.
            runs[name] = f"{METHODS[name]} --epochs 1 --straggler {slow_rank}:3"
        rows = {
            name: json_rows(folder / "metrics.jsonl")[0]
            for name, folder in self.train(2, runs).items()
        }
        dense = rows["dense"]
        return {
            name: {
                "blocked, ms a step": 1000 * row["exchange"]["comm_s"],
                "idle at the end, ms a step": 1000 * row["exchange"].get("idle_s", 0.0),
                "largest lead": row["exchange"].get("lead_max"),
                "time ÷ dense": dense["images_per_s"] / row["images_per_s"],
            }
            for name, row in rows.items()
        }

    def link(self) -> Table:
        return measure_link()


def main() -> None:
    settings = ExchangeBenchmarkOptions(
        **parse_flags(
            OptionParser(ExchangeBenchmarkOptions, "benchmarks/exchange.py", __doc__), None
        )
    )
    output = results_file(settings.json, settings.overwrite)
    results: dict[str, Any] = {"hardware": describe_cpu()}
    with tempfile.TemporaryDirectory() as scratch:
        bench = ExchangeBenchmark(settings, Path(scratch))
        for part in settings.only:
            results[part] = getattr(bench, part)()
            print_table(part, results[part])
            if output:
                output.write(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
