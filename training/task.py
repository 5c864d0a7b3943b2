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
    """The inputs that the trainer gives a task for one optimizer step."""

    step: StepSamples
    number: int  # The step's number in the run, from 1.
    # Reports a batch's split, its unreadable images and any storage outage to the trainer.
    report_damage: Callable[[str, Mapping[int, str], str], None]
    # Counts the step, and returns this rank's control flags and position. Call it exactly once,
    # and pass its result to the optimizer's `step`.
    count_step: Callable[[], tuple[ControlFlags, WorkerPosition]]


@dataclass(frozen=True)
class StepResult:
    """The result of one optimizer step, which a task hands back to the trainer."""

    outcome: UpdateResult
    lr: float
    metrics: list[Tensor]  # Per micro-batch: summed loss, top-1 hits, top-5 hits, image count.


class Task(ABC):
    """Base class for what a Trainer runs: a task steps, evaluates, and saves and loads its state.

    The trainer decides when to validate, save and stop. A task may have extra optimizers and data
    streams, and must then include them in its `state_dict`. A method marked as a collective must be
    called by all ranks together.
    """

    def __init__(self, optimizer: Exchange, sampler: EpochSampler) -> None:
        self.optimizer = optimizer  # Each of its steps also combines the ranks' control flags.
        self.sampler = sampler  # Defines the run's epochs and steps.
        # The images of each split, to name damaged ones.
        self.sources: Mapping[str, ImageSource] = {}
        self.warnings: list[str] = []  # The trainer shows these and empties the list.

    @abstractmethod
    def load_state_dict(self, saved: TrainingState | None) -> None:
        """Load the saved state on every rank, or copy rank 0's initial state if `saved` is None.

        This is a collective.
        """

    @abstractmethod
    def state_dict(self) -> TrainingState | None:
        """Return a copy of the task's state for a checkpoint.

        This is a collective, and only rank 0's result is used.
        """

    @abstractmethod
    def train(
        self, epoch: int, cursor: int, contexts: Iterator[StepContext]
    ) -> Iterator[StepResult]:
        """Take one optimizer step for each context that the trainer supplies, and yield its result.

        `cursor` is the number of samples of this epoch that are already done. All ranks must reach
        their first step together.
        """

    @abstractmethod
    def evaluate(self, ledger: DamagedImageTracker, after_round: AfterRound) -> Score | None:
        """Score the weights that a checkpoint would now hold on the validation images.

        This is a collective. It returns None if `after_round` asks to stop.
        """

    def begin_epoch(self, epoch: int, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        """Prepare for an epoch's first step. Return False if `after_round` asks to stop.

        This is a collective. A run that stops before that step calls it again when it resumes. The
        task may replace its `optimizer` here, as a search does when it begins a new stage.
        """
        return True

    def describe(self, experiment: Experiment) -> list[str]:
        """Return the lines that describe this task in the plan that a run prints at its start."""
        return []

    def extra_row_fields(
        self,
        progress: RunProgress,
        ends_epoch: bool,
        ledger: DamagedImageTracker,
        after_round: AfterRound,
    ) -> MetricsRow | None:
        """Return extra fields to record in the metrics row of a validation.

        This is a collective. It returns None if `after_round` asks to stop.
        """
        return {}

    def result_files(self, progress: RunProgress) -> dict[str, str]:
        """Return extra files to write into the run folder, as a map from file name to text.

        Their content must depend only on the metrics rows in `progress`, so that a resume can
        rebuild them.
        """
        return {}

    def final_lines(self, progress: RunProgress, folder: Path) -> list[str]:
        """Return the lines to print at the end of a finished run, such as the next command."""
        return []

    def data_wait_seconds(self) -> float:
        """Return the total number of seconds that this rank has spent waiting for batches."""
        return 0.0

    def workload_key(self, epoch: int) -> Hashable:
        """Return a key that is equal for epochs whose steps take equally long.

        A dry run times only one epoch for each key.
        """
        return None

    def load_seconds(self) -> float:
        """Return the seconds that one core needs to load this rank's images for one step.

        Only a dry run uses this.
        """
        return 0.0

    def close(self) -> None:
        self.optimizer.close()
