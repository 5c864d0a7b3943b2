"""What a checkpoint holds. No other module knows its keys, but for the network's in `models`."""

import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from config.options import Resolved, ResolvedTraining
from config.resuming import FirstStart
from config.search import ResolvedSearch
from loaders.batches.settings import Preprocessing
from loaders.files.source import HELD_OUT, Dataset
from loaders.sets.datasets import TrainedOn
from loaders.sets.held_out import marks
from models.cost import Cost
from models.files.conventions import read_description
from models.files.storage import FORMAT_VERSION, is_ours
from models.spec import NetworkSpec
from runfolder.progress import Progress

Content = dict[str, Any]  # As torch.load gives it: only tensors and plain values.


@dataclass(frozen=True)
class DataRecord:
    fingerprint: str
    summary: str
    counts: dict[str, int]
    held_out: Tensor | None = None  # The `marks` of the validation images, if we chose them.
    changes: list[str] = field(default_factory=list)  # That a resume has accepted.
    # What the validation images are in the data: "val", "test" or "held out of train".
    val_origin: str = ""  # Older files do not say.
    test_origin: str = ""  # The same for the test images, if there are any.
    held_for_test: Tensor | None = None  # Their `marks`, if we chose them.
    classes: list[str] | None = None  # Those that --classes chose,
    all_classes: list[str] | None = None  # and those that it chose from.

    @classmethod
    def of(cls, dataset: Dataset, before: "DataRecord | None" = None) -> Self:
        counts = {"classes": len(dataset.classes)}
        counts |= {split: len(source) for split, source in dataset.splits.items()}
        held_out = torch.from_numpy(marks(dataset.val)) if dataset.held_out else None
        if before and before.fingerprint == dataset.fingerprint and held_out is None:
            held_out = before.held_out  # A pack of the same data has the split built in.
        changes = before.changes if before else []
        for_test, whole = dataset.held_for_test, dataset.all_classes
        return cls(
            *(dataset.fingerprint, dataset.summary, counts, held_out, changes),
            val_origin=dataset.val_origin if held_out is None else HELD_OUT,
            test_origin=dataset.test_origin,
            held_for_test=None if for_test is None else torch.from_numpy(for_test),
            classes=list(dataset.classes) if whole else None,
            all_classes=list(whole) if whole else None,
        )

    @property
    def trained_on(self) -> TrainedOn:
        val, test = (None if m is None else m.numpy() for m in (self.held_out, self.held_for_test))
        sizes = self.counts["train"], self.counts["val"]
        return TrainedOn(self.fingerprint, *sizes, val, test, self.classes, self.all_classes)


@dataclass(frozen=True)
class RunMark:
    """Which run a checkpoint belongs to. Those of hvdarts 0.1.0 do not say."""

    id: str = ""
    folder: str = ""

    @classmethod
    def new(cls, folder: Path) -> Self:
        return cls(uuid.uuid4().hex, str(folder.resolve()))


@dataclass(frozen=True)
class Experiment:
    """What a run is. Training changes none of it."""

    options: Resolved
    network: NetworkSpec
    cost: Cost
    classes: list[str]
    preprocessing: Preprocessing
    data: DataRecord
    first_start: FirstStart
    run: RunMark = RunMark()
    cell_origin: Content | None = None  # If --arch was a run's folder.


@dataclass(frozen=True)
class State:
    """What a task has learnt, as a copy on the host. The fields are keys of the file."""

    state_dict: dict[str, Tensor]  # The weights that are scored; with --ema, the average.
    optimizer: Content
    exchange: Content = field(default_factory=dict)
    training_state_dict: dict[str, Tensor] | None = None  # With --ema: those that are trained.
    average_statistics: Tensor | None = None  # With --ema: a row for each rank.
    task: Content | None = None  # All else that it needs: further optimizers, further cursors.


@dataclass(frozen=True)
class Checkpoint:
    experiment: Experiment
    state: State
    progress: Progress
    images_per_pass: list[int]

    def is_best_of(self, later: "Checkpoint") -> bool:
        """Whether this is the very state that gave `later`'s best score."""
        own, step = self.progress, later.progress.best_step
        scored = (own.step, own.validated_step, own.best_top1) == (
            step,
            step,
            later.progress.best_top1,
        )
        return scored and self.experiment.options.seed == later.experiment.options.seed

    def write(self) -> Content:
        experiment = self.experiment
        return {
            # With state_dict and optimizer, these two are what the DARTS scripts read.
            "epoch": self.progress.epoch,
            "best_acc_top1": self.progress.best_top1 or 0.0,
            **{key: value for key, value in vars(self.state).items() if value is not None},
            "format_version": FORMAT_VERSION,
            **asdict(experiment),
            **experiment.network.to_content(),
            "images_per_pass": self.images_per_pass,
            "progress": asdict(self.progress),
        }

    @classmethod
    def read(cls, content: Content) -> Self | None:
        """None for an export, or another program's file. What a file lacks takes its default."""
        if not (is_ours(content) and "progress" in content):
            return None
        network = NetworkSpec.from_content(content)
        options = ResolvedSearch if network.kind == "supernet" else ResolvedTraining
        classes, preprocessing = read_description(content)
        typed: Content = {
            "options": options(**_known(options, {"schedule_version": 1} | content["options"])),
            "network": network,
            "cost": Cost(**content["cost"]),
            "classes": classes,
            "preprocessing": preprocessing,
            "data": DataRecord(**content["data"]),
            "first_start": FirstStart(**content["first_start"]),
            "run": RunMark(**content.get("run", {})),
        }
        experiment = Experiment(**_known(Experiment, content) | typed)  # Plain fields need no line.
        progress = Progress.from_dict(content["progress"])
        return cls(
            experiment, State(**_known(State, content)), progress, content["images_per_pass"]
        )


def _known(cls: type, values: Content) -> Content:
    return {own.name: values[own.name] for own in fields(cls) if own.name in values}
