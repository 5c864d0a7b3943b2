"""Accuracy, bytes and time of each exchange method, beside the default. 30 to 45 minutes.

python benchmarks/exchange.py --data /usr/share/datasets/fashion-mnist --json exchange.json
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

from hvdarts.benchmarks.launching import ROOT, horovodrun, json_rows, print_table, processor
from hvdarts.benchmarks.link import measure_link
from hvdarts.loaders.files.decode import decode
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.finding import SAMPLE, DataPaths
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.files import write_result
from hvdarts.utils.options import Parser, option

Table = dict[str, dict[str, Any]]
PARTS = ("methods", "faults", "straggler", "link")
TRAIN_IMAGES, VAL_IMAGES = 12_000, 4000
# Low momentum, since it amplifies the delays of error feedback and stale weights.
SMALL = "--recipe demo --layers 3 --momentum 0.5 --peak-lr 0.15 --num-workers 0 --no-cuda"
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
class Settings:
    data: str | None = option(None, "Fashion-MNIST. Default: the embedded sample.", metavar="DIR")
    only: tuple[str, ...] = option(PARTS, "The parts to run.", choices=PARTS, metavar="PART")
    seed: int = option(0, "Of every run.", least=0)
    json: str | None = option(None, "Write the results here.", metavar="FILE")


def write_subset(data: str | None, folder: Path, counts: tuple[int, int]) -> Path:
    paths = DataPaths(data or str(SAMPLE))
    dataset = open_dataset(paths, paths.index())
    folder.mkdir()
    for name, source, count in zip(("train", "t10k"), dataset.splits.values(), counts, strict=True):
        indices = range(min(count, len(source)))
        pictures = (decode(source.read(i), exif=False).convert("L") for i in indices)
        images = np.stack([np.asarray(picture) for picture in pictures])
        labels = source.labels[: len(indices)].astype(np.uint8)
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{name}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    return folder


class Bench:
    def __init__(self, settings: Settings, work: Path) -> None:
        self.work, self.seed = work, settings.seed
        self.data = write_subset(settings.data, work / "data", (TRAIN_IMAGES, VAL_IMAGES))

    def train(self, workers: int, runs: dict[str, str]) -> dict[str, Path]:
        """Runs with the same number of processes share a launch."""
        folders = {name: Path(tempfile.mkdtemp(dir=self.work)) for name in runs}
        common = [*SMALL.split(), "--data", str(self.data), f"--seed={self.seed}"]
        for server in (False, True):
            commands = [
                [*common, *flags.split(), "--measure-exchange", "--save", str(folders[name])]
                for name, flags in runs.items()
                if ("server" in flags) == server
            ]
            if commands:
                horovodrun(
                    workers + server, ROOT / "benchmarks/ranks/commands.py", json.dumps(commands)
                )
        return folders

    def methods(self) -> Table:
        """Two workers."""
        found = {}
        for name, folder in self.train(2, METHODS).items():
            rows = json_rows(folder / "metrics.jsonl")
            sent = np.mean([row["exchange"]["bytes_sent"] for row in rows])
            found[name] = rows[-1]["val_top1"], sent, sum(1 / r["images_per_s"] for r in rows)
        _, dense_sent, dense_time = found["dense"]
        return {
            name: {
                "top-1": top1,
                "kB sent a step": sent / 1000,
                "dense bytes ÷ these": dense_sent / sent,
                "time ÷ dense": time / dense_time,
            }
            for name, (top1, sent, time) in found.items()
        }

    def faults(self) -> Table:
        """Five workers, of which one may add Gaussian noise."""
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
        """Two workers for one epoch; the second is three times slower."""
        runs = {
            name: f"{METHODS[name]} --epochs 1 --straggler {1 + ('server' in METHODS[name])}:3"
            for name in ("dense", "bsp", "asp", "ssp", "adaptive overlap")
        }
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
    settings = Settings(**parse_flags(Parser(Settings, "benchmarks/exchange.py", __doc__), None))
    results: dict[str, Any] = {"hardware": processor()}
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(settings, Path(work))
        for part in settings.only:
            results[part] = getattr(bench, part)()
            print_table(part, results[part])
            if settings.json:
                write_result(Path(settings.json), json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
