"""Measure the test accuracy that train.py's defaults give, each beside its baseline.

    python benchmarks/accuracy.py --photos flowers --cifar10 cifar10 --save runs/accuracy

Every run takes one CPU core, and all of them take about two hours of CPU time. The same command
continues after an interruption.
"""

import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hvdarts.benchmarks.launching import ONE_THREAD, ROOT, output_of, print_table, python
from hvdarts.loaders.files.decode import decode
from hvdarts.loaders.files.source import Dataset, ImageSource
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.models.timm_models import import_timm
from hvdarts.runfolder.final_score import read_final_score
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.utils.errors import UsageError
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import OptionParser, option

PARTS = ("finetune", "small", "epochs")
VAL_FROM_TRAIN, FINETUNE_SIZE = 0.2, 160
PRETRAINED = {"mobilenetv3_small_050.lamb_in1k": "", "resnet18.a1_in1k": "--epochs 1"}
SMALL_NETWORK = "--arch DARTS_V2 --init-channels 16 --layers 5 --image-size 96 --epochs 15"
CIFAR_NETWORK = "--arch DARTS_V2 --init-channels 8 --layers 5"
CIFAR_IMAGES = {"train": 5000, "val": 500, "test": 5000}
# The best SGD settings on validation scores. The rest, such as the schedule, is the recipe's.
TUNED_SGD = "--recipe fast --optimizer sgd --peak-lr 0.05 --bias-lr 0.8 --weight-decay 0.004"


@dataclass(frozen=True, kw_only=True)
class AccuracyOptions:
    photos: str | None = option(None, "Photos in train/ and val/, for finetune and small.")
    cifar10: str | None = option(None, "CIFAR-10 in any layout, for epochs.")
    save: str = option("runs/accuracy", "The folder for the runs.", metavar="DIR")
    only: tuple[str, ...] = option(PARTS, "The parts to run.", choices=PARTS)
    seeds: int = option(3, "Runs of each setting.", min=1, max=100)
    jobs: int | None = option(None, "Runs at a time. Default: one for each core.", min=1)


def _open(data: str, val_from_train: float | None = None) -> Dataset:
    paths = DataPaths(data, val_from_train=val_from_train)
    return open_dataset(paths, paths.index())


def plain_probe(model_name: str, photos: str) -> float:
    """Return the test top-1 of logistic regression on a timm model's frozen features.

    It uses timm's own model and transform, on the images that the fine-tuning runs train on.
    """
    timm = import_timm()
    model = timm.create_model(model_name, pretrained=True, num_classes=0).eval()
    size = {"input_size": (3, FINETUNE_SIZE, FINETUNE_SIZE)}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(size, model=model))

    @torch.no_grad()
    def features(source: ImageSource) -> tuple[Tensor, Tensor]:
        images = (transform(decode(source.read(i), exif=True)) for i in range(len(source)))
        rows = torch.cat([model(image[None]) for image in images])
        return rows, torch.tensor(source.labels).long()

    x, y = features(_open(photos, VAL_FROM_TRAIN).train)
    test_x, test_y = features(_open(photos).val)
    mean, std = x.mean(0), x.std(0) + 1e-6
    weight = torch.zeros(x.shape[1] + 1, int(y.max()) + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=200, line_search_fn="strong_wolfe")

    def logits(rows: Tensor) -> Tensor:
        return (rows - mean) / std @ weight[1:] + weight[0]

    def loss_with_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(logits(x), y) + 0.01 * weight[1:].square().sum()
        loss.backward()
        return loss

    optimizer.step(loss_with_gradient)
    return 100 * logits(test_x).argmax(1).eq(test_y).double().mean().item()


def write_cifar_part(cifar10: str, path: Path) -> None:
    """Write the first training and test images of CIFAR-10, and validation images that follow."""
    dataset, (train, val, test) = _open(cifar10), CIFAR_IMAGES.values()
    parts = {
        "train": (dataset.train, np.arange(train)),
        "val": (dataset.train, train + np.arange(val)),
        "test": (dataset.val, np.arange(test)),
    }
    arrays: dict[str, Any] = {}
    for split, (source, rows) in parts.items():
        images = [decode(source.read(i), exif=False) for i in rows.tolist()]
        arrays[f"{split}_images"] = np.array(images)
        arrays[f"{split}_labels"] = source.labels[rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def settings_of(part: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the train.py flags of each setting that one part compares."""
    if part == "finetune":
        for model, length in PRETRAINED.items():
            flags = f"--arch timm/{model} --pretrained --image-size {FINETUNE_SIZE} {length}"
            yield f"{model}, default", flags
            yield f"{model}, recipe version 1", f"{flags} --recipe-version 1"
    elif part == "small":
        yield "default", SMALL_NETWORK
        yield (
            "msr-darts",
            f"{SMALL_NETWORK} --recipe msr-darts --batch-size 32 --learning-rate 0.05",
        )
    else:
        for epochs in (4, 8):
            yield f"fast, {epochs} epochs", f"{CIFAR_NETWORK} --recipe fast --epochs {epochs}"
            yield f"SGD, {2 * epochs} epochs", f"{CIFAR_NETWORK} {TUNED_SGD} --epochs {2 * epochs}"


def trained_top1(flags: list[str], folder: Path) -> float:
    """Run train.py to its end in `folder`, and return the test top-1 of its best checkpoint."""
    if read_final_score(folder) is None:
        arguments = [*flags, "--num-workers", 0, "--save", folder]
        output_of(python(ROOT / "train.py", *arguments), ONE_THREAD)
    score = read_final_score(folder)
    if score is None:
        raise UsageError(f"{folder} has no test score. See its log.txt.")
    return score.top1


def _summary(scores: list[float]) -> dict[str, object]:
    seeds = ", ".join(f"{score:.1f}" for score in scores)
    return {"mean test top-1": statistics.fmean(scores), "each seed": seeds}


def run_part(part: str, options: AccuracyOptions) -> None:
    """Train every setting of one part with each seed, and print the table of test scores."""
    folder, data = Path(options.save, part), ["--data", str(options.photos)]
    if part == "epochs":
        write_cifar_part(str(options.cifar10), folder / "cifar10-part.npz")
        data = ["--data", str(folder / "cifar10-part.npz")]
    else:
        data += ["--val-from-train", str(VAL_FROM_TRAIN)]
    with ThreadPoolExecutor(options.jobs or usable_cores()) as pool:
        runs = {
            name: [
                pool.submit(
                    trained_top1,
                    [*data, *flags.split(), "--seed", str(seed)],
                    folder / "-".join([*name.replace(",", "").split(), f"seed{seed}"]),
                )
                for seed in range(options.seeds)
            ]
            for name, flags in settings_of(part)
        }
    rows = {name: _summary([run.result() for run in seeds]) for name, seeds in runs.items()}
    if part == "finetune":
        for model in PRETRAINED:
            rows[f"{model}, plain probe"] = _summary([plain_probe(model, str(options.photos))])
    print_table(part, rows)


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        parser = OptionParser(AccuracyOptions, "benchmarks/accuracy.py", __doc__)
        options = AccuracyOptions(**parse_flags(parser, argv))
        for part in options.only:
            needed = "cifar10" if part == "epochs" else "photos"
            if not getattr(options, needed):
                raise UsageError(f"{part} needs --{needed}. Pass it, or choose parts with --only.")
        for part in options.only:
            run_part(part, options)

    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
