"""What the trainer runs. It never learns which task that is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hvdarts.exchange.base import Exchange, Outcome, Place, Votes
from hvdarts.inference.evaluation import AfterRound, Score
from hvdarts.loaders.batches.sampler import Sampler, Step
from hvdarts.loaders.files.source import Source
from hvdarts.runfolder.checkpoint import Experiment, State
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runfolder.progress import Progress, Row


class Turn(NamedTuple):
    """The trainer's leave to take one step."""

    step: Step
    number: int  # In the run, from 1.
    note: Callable[[str, Mapping[int, str], str], None]  # A batch's split, damage and outage.
    vote: Callable[[], tuple[Votes, Place]]  # Call it once, for the optimizer's `step`.


@dataclass(frozen=True)
class Stepped:
    outcome: Outcome
    rate: float
    figures: list[Tensor]  # For each pass: the loss, top-1 hits, top-5 hits and images.


class Task(ABC):
    """It may have further optimizers and streams of batches, whose state is then its own."""

    def __init__(self, optimizer: Exchange, sampler: Sampler) -> None:
        self.optimizer = optimizer  # Its steps carry the ranks' votes.
        self.sampler = sampler  # Its epochs are the run's.
        self.sources: Mapping[str, Source] = {}  # By split, to name damaged images.
        self.warnings: list[str] = []  # For the trainer to show.

    @abstractmethod
    def take_state(self, saved: State | None) -> None:
        """A collective. Afterwards all ranks hold the saved state, or else rank 0's."""

    @abstractmethod
    def give_state(self) -> State | None:
        """A collective. Only rank 0's result counts."""

    @abstractmethod
    def train(self, epoch: int, cursor: int, turns: Iterator[Turn]) -> Iterator[Stepped]:
        """Take a step in each turn. All ranks get to the first turn together."""

    @abstractmethod
    def evaluate(self, ledger: DamageLedger, after_round: AfterRound) -> Score | None:
        """A collective. Score what `give_state` would give; None if `after_round` ends it."""

    def begin_epoch(self, epoch: int, ledger: DamageLedger, after_round: AfterRound) -> bool:
        """A collective, before an epoch's first step; after a stop there, it comes again.

        It may begin a stage, with another `optimizer`. False if `after_round` ends it.
        """
        return True

    def describe(self, experiment: Experiment) -> list[str]:
        """Lines for the plan."""
        return []

    def row_fields(
        self, progress: Progress, ends_epoch: bool, ledger: DamageLedger, after_round: AfterRound
    ) -> Row | None:
        """A collective: further fields for a validation's row. None if `after_round` ends it."""
        return {}

    def results(self, progress: Progress) -> dict[str, str]:
        """Further files for the run folder. They follow from the rows alone, as all records do."""
        return {}

    def closing(self, progress: Progress, folder: Path) -> list[str]:
        """The last lines of a run that has finished."""
        return []

    def data_wait(self) -> float:
        """Seconds spent waiting for batches, so far."""
        return 0.0

    def workload(self, epoch: int) -> Hashable:
        """For a dry run: equal for epochs whose steps cost the same."""
        return None

    def load_seconds(self) -> float:
        """For a dry run: how long one core takes to load this rank's images for a step."""
        return 0.0

    def close(self) -> None:
        self.optimizer.close()
