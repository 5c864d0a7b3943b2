"""The interface between the trainer and what it trains, such as a classifier or a supernet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hvdarts.exchange.base import ControlFlags, Exchange, UpdateResult, WorkerPosition
from hvdarts.inference.evaluation import AfterRound, Score
from hvdarts.loaders.batches.sampler import EpochSampler, StepSamples
from hvdarts.loaders.files.source import ImageSource
from hvdarts.runfolder.checkpoint import Experiment, TrainingState
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.progress import MetricsRow, RunProgress


class StepContext(NamedTuple):
    """The sample indices and callbacks that the training loop provides for one optimizer step."""

    step: StepSamples
    number: int  # The step's number in the run, from 1.
    # Reports a batch's split, its unreadable images and any storage outage to the trainer.
    report_damage: Callable[[str, Mapping[int, str], str], None]
    # Counts the step, and returns this rank's control flags and position. Call it exactly once,
    # and pass its result to the optimizer's `step`.
    count_step: Callable[[], tuple[ControlFlags, WorkerPosition]]


@dataclass(frozen=True)
class StepResult:
    """The result of an optimizer step: whether it was applied, its learning rate and metrics."""

    outcome: UpdateResult
    lr: float
    metrics: list[Tensor]  # Per micro-batch: summed loss, top-1 hits, top-5 hits, image count.


class Task(ABC):
    """Base class for what a Trainer trains, such as a classifier or a supernet.

    A task implements the training steps, the evaluation, and saving and loading its state. The
    trainer decides when to validate, save and stop. A task with extra optimizers or data streams
    must include them in its `state_dict`.
    """

    def __init__(self, optimizer: Exchange, sampler: EpochSampler) -> None:
        self.optimizer = optimizer  # Each of its steps also combines the ranks' control flags.
        self.sampler = sampler  # Defines the run's epochs and steps.
        # The images of each split, to name damaged ones.
        self.sources: Mapping[str, ImageSource] = {}
        self.warnings: list[str] = []  # The trainer shows these and empties the list.
        self.probe_images = 0  # The images that `fit_probe` reads, or 0 if the run has no probe.

    @abstractmethod
    def load_state_dict(self, saved: TrainingState | None) -> None:
        """Load the weights and optimizer state from `saved`. All ranks must call this.

        For a new run `saved` is None, and rank 0's initial weights are copied to all ranks instead.
        """

    @abstractmethod
    def state_dict(self) -> TrainingState | None:
        """Return a copy of the weights, optimizer state and other training state for a checkpoint.

        All ranks must call this, but only rank 0's result is used.
        """

    @abstractmethod
    def train(
        self, epoch: int, cursor: int, contexts: Iterator[StepContext]
    ) -> Iterator[StepResult]:
        """Take one optimizer step for each item of `contexts`, and yield each step's result.

        `cursor` is the number of this epoch's samples that were already trained on. All ranks must
        call this, and must reach their first step together.
        """

    @abstractmethod
    def evaluate(self, ledger: DamagedImageTracker, after_round: AfterRound) -> Score | None:
        """Return the network's accuracy and loss on the validation split. All ranks must call this.

        Score the same weights that a checkpoint would hold. Call `after_round` after each batch. If
        that call returns True, stop early and return None.
        """

    def fit_probe(self, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        """Fit the classifier on frozen features, before the first step. All ranks must call this.

        Return True when done. If `after_round` asks for a stop, change nothing and return False.
        """
        raise NotImplementedError

    def begin_epoch(self, epoch: int, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        """Do any set-up that an epoch needs, such as rebuilding a supernet and `self.optimizer`.

        Return True when done. During lengthy work, call `after_round` regularly. If that call
        returns True, stop early and return False. All ranks must call this method.
        """
        # After an early stop, the resumed run calls this again for the same epoch.
        return True

    def describe(self, experiment: Experiment) -> list[str]:
        """Return lines that describe the network being trained, to print when the run starts."""
        return []

    def extra_row_fields(
        self,
        progress: RunProgress,
        ends_epoch: bool,
        ledger: DamagedImageTracker,
        after_round: AfterRound,
    ) -> MetricsRow | None:
        """Return extra values to record with a validation's metrics, such as a derived genotype.

        All ranks must call this. Returns None if the `after_round` callback asks for an early stop.
        """
        return {}

    def result_files(self, progress: RunProgress) -> dict[str, str]:
        """Return extra files to write into the run folder, as a map from file name to text.

        Their content must depend only on the metrics recorded in `progress`, so that a resumed run
        can rebuild them.
        """
        return {}

    def final_lines(self, progress: RunProgress, folder: Path) -> list[str]:
        """Return lines to print when the run has finished, such as a command to try next."""
        return []

    def data_wait_seconds(self) -> float:
        """Return the total number of seconds that this rank has spent waiting for batches."""
        return 0.0

    def workload_key(self, epoch: int) -> Hashable:
        """Return a key that is the same for all epochs whose steps take equally long.

        To estimate a run's duration, --dry-run times the steps of only one epoch per key.
        """
        return None

    def load_seconds(self) -> float:
        """Return the seconds that one core needs to load this rank's images for one step.

        Only a dry run uses this.
        """
        return 0.0

    def close(self) -> None:
        self.optimizer.close()
