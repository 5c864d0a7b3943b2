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
    """Base class for what a Trainer trains, such as a classifier or a supernet.

    A task implements the training steps, the evaluation, and saving and loading its state. The
    trainer decides when to validate, save and stop. A task with extra optimizers or data streams
    must include them in its `state_dict`. A method marked as a collective must be called by all
    ranks together.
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
        """Take one optimizer step for each item of `contexts`, and yield each step's result.

        `cursor` is the number of this epoch's samples that were already trained on. All ranks must
        reach their first step together.
        """

    @abstractmethod
    def evaluate(self, ledger: DamagedImageTracker, after_round: AfterRound) -> Score | None:
        """Return the network's score on the validation split. This is a collective.

        Score the same weights that `state_dict` would save, such as the moving average. Call
        `after_round` after each batch, and return None if it asks to stop.
        """

    def begin_epoch(self, epoch: int, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        """Prepare for an epoch, before its first step. This is a collective.

        Lengthy work should call `after_round` regularly, and return False if it asks to stop. The
        resumed run then calls this method again for the same epoch. A task may replace its
        `optimizer` here, for example after rebuilding its supernet.
        """
        return True

    def describe(self, experiment: Experiment) -> list[str]:
        """Return lines about this task for the summary that a run prints at its start."""
        return []

    def extra_row_fields(
        self,
        progress: RunProgress,
        ends_epoch: bool,
        ledger: DamagedImageTracker,
        after_round: AfterRound,
    ) -> MetricsRow | None:
        """Return extra values to record with a validation's metrics, such as a derived genotype.

        This is a collective. It returns None if the `after_round` callback asks it to stop early.
        """
        return {}

    def result_files(self, progress: RunProgress) -> dict[str, str]:
        """Return extra files to write into the run folder, as a map from file name to text.

        Their content must depend only on the metrics recorded in `progress`, so that a resumed run
        can rebuild them.
        """
        return {}

    def final_lines(self, progress: RunProgress, folder: Path) -> list[str]:
        """Return the lines to print at the end of a finished run, such as the next command."""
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
