"""Defines what a checkpoint holds, and converts it to and from the dict in a checkpoint file.

The field names of `Experiment` and `TrainingState` are keys of that dict. If you add a field, also
give it a value in `models/files/migration.py`, so that older checkpoints still load.
"""

import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hvdarts.config.options import ResolvedOptions
from hvdarts.config.resuming import FirstLaunch
from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.models.cost import NetworkCost
from hvdarts.models.files.conventions import stored_classes_and_preprocessing
from hvdarts.models.files.storage import FORMAT_VERSION, is_hvdarts_file
from hvdarts.models.provenance import DataRecord, Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.progress import RunProgress

StoredDict = dict[str, Any]  # A stored dict, with only tensors and plain values.


@dataclass(frozen=True)
class RunIdentity:
    """Identifies the run that wrote a checkpoint, by a random id and the path of its run folder.

    Both are empty if they are unknown.
    """

    id: str = ""
    folder: str = ""

    @classmethod
    def new(cls, folder: Path) -> Self:
        return cls(uuid.uuid4().hex, str(folder.resolve()))


@dataclass(frozen=True)
class Experiment:
    """The fixed description of a run, which training steps do not change.

    It holds the options, the network's specification, the classes and the preprocessing. It also
    records which data, cell and code the run uses (`provenance`).
    """

    options: ResolvedOptions
    network: NetworkSpec
    cost: NetworkCost
    classes: list[str]
    preprocessing: Preprocessing
    provenance: Provenance
    first_start: FirstLaunch
    run: RunIdentity = RunIdentity()
    kernels_chosen_on: str = ""  # The GPU models for which `options.kernels` was chosen.

    @property
    def data(self) -> DataRecord:
        return self.provenance.data


@dataclass(frozen=True)
class TrainingState:
    """A CPU copy of everything that training updates, such as weights and optimizer state.

    The field names are keys in the checkpoint file.
    """

    state_dict: dict[str, Tensor]  # The weights that are scored; with --ema, the average.
    optimizer: StoredDict
    exchange: StoredDict = field(default_factory=dict)
    training_state_dict: dict[str, Tensor] | None = None  # With --ema: the unaveraged weights.
    average_statistics: Tensor | None = None  # With --ema: BatchNorm statistics, a row per rank.
    task: StoredDict | None = (
        None  # Any other state of the task, such as more optimizers or cursors.
    )


@dataclass(frozen=True)
class Checkpoint:
    """Everything needed to resume a run: its description, its training state and its progress."""

    experiment: Experiment
    state: TrainingState
    progress: RunProgress
    micro_batch_sizes: list[int]

    def is_best_of(self, later: "Checkpoint") -> bool:
        """Return whether this checkpoint has the best validation top-1 of its run.

        The run's best score is read from `later`, a newer checkpoint of the same run.
        """
        progress, best_step = self.progress, later.progress.best_step
        is_at_best_step = progress.step == progress.validated_step == best_step
        has_best_score = progress.best_top1 == later.progress.best_top1
        has_same_seed = self.experiment.options.seed == later.experiment.options.seed
        return is_at_best_step and has_best_score and has_same_seed

    def to_content(self) -> StoredDict:
        """Return the dict to store in the checkpoint file."""
        experiment = self.experiment
        return {
            # With state_dict and optimizer, these two are what the DARTS scripts read.
            "epoch": self.progress.epoch,
            "best_acc_top1": self.progress.best_top1 or 0.0,
            **{key: value for key, value in vars(self.state).items() if value is not None},
            "format_version": FORMAT_VERSION,
            "command": experiment.options.command,
            **asdict(experiment),
            **experiment.network.to_content(),
            **_provenance_content(experiment.provenance),
            "images_per_pass": self.micro_batch_sizes,
            "progress": asdict(self.progress),
        }

    @classmethod
    def from_content(cls, content: StoredDict) -> Self | None:
        """Build a Checkpoint from `content`, the dict that was loaded from a checkpoint file.

        Return None if the file was an exported model or another program's checkpoint.
        """
        if not (is_hvdarts_file(content) and "progress" in content):
            return None
        options_class = ResolvedOptions.for_command(content["command"])
        classes, preprocessing = stored_classes_and_preprocessing(content)
        experiment = Experiment(
            # An option that the file does not list takes its default.
            options=options_class(**_select_fields(options_class, content["options"])),
            network=NetworkSpec.from_content(content),
            cost=NetworkCost(**content["cost"]),
            classes=classes,
            preprocessing=preprocessing,
            provenance=Provenance.from_dict(content["provenance"]),
            first_start=FirstLaunch(**content["first_start"]),
            run=RunIdentity(**content["run"]),
            kernels_chosen_on=content["kernels_chosen_on"],
        )
        # Fields that are None are not stored.
        state = TrainingState(**_select_fields(TrainingState, content))
        progress = RunProgress.from_dict(content["progress"])
        return cls(experiment, state, progress, content["images_per_pass"])


def _provenance_content(provenance: Provenance) -> StoredDict:
    """Return the checkpoint entries that record which data, cell and code produced the network."""
    splits = provenance.splits
    data = asdict(provenance.data) | {
        "val_origin": splits.val_origin,
        "test_origin": splits.test_origin,
    }
    data["held_out"] = splits.val and torch.tensor(splits.val.names)
    return {
        "provenance": provenance.to_dict(),
        # hvdarts does not read these two back. They are a plain summary for users' scripts.
        "data": data,
        "cell_origin": provenance.cell_origin or None,
    }


def _select_fields(cls: type, values: StoredDict) -> StoredDict:
    """Return the entries of `values` whose keys are fields of the dataclass `cls`."""
    return {entry.name: values[entry.name] for entry in fields(cls) if entry.name in values}
