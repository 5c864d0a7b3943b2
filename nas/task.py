"""The search-specific part of the training loop: trains the supernet and derives the cell."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from hvdarts.exchange.base import UpdateResult
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound, Evaluator, Score
from hvdarts.loaders.files.source import Dataset
from hvdarts.models.ops.seeding import python_and_numpy_seeded
from hvdarts.nas import method, results
from hvdarts.nas.deriving import CellDeriver, DerivedCell
from hvdarts.nas.final_network import build_budget
from hvdarts.nas.learning.agreement import AgreementError, require_agreement
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.evaluator import HeldOutEvaluator
from hvdarts.nas.learning.hooks import ScoringInterrupted
from hvdarts.nas.learning.stages import (
    SearchStages,
    inherit_state,
    prune_space_within_budget,
    tensor_shapes,
)
from hvdarts.nas.learning.streams import BatchStreams
from hvdarts.nas.plan import plan_lines
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.nas.task_setup import search_options
from hvdarts.runfolder.checkpoint import Experiment, TrainingState
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
from hvdarts.runtime.shared_data import dataset_traits
from hvdarts.training.optimizer import distributed_optimizer
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.task_setup import StartingPoint
from hvdarts.training.task import StepContext, StepResult, Task
from hvdarts.training.weights import WeightState
from hvdarts.utils.options import extract_options
from hvdarts.utils.rng import Purpose, derive_seed

T = TypeVar("T")


class SearchTask(Task):
    """Trains a supernet and its architecture parameters (α), deriving a cell at each validation."""

    def __init__(
        self, start: StartingPoint, splits: Dataset, machine: Machine, world: World
    ) -> None:
        experiment, checkpoint = start.experiment, start.checkpoint
        self.options = options = search_options(experiment)
        self.start, self.world, self.device = start, world, machine.device
        self.traits = dataset_traits(splits)
        self.stages = SearchStages(options, experiment.network, experiment.provenance.method)
        task_state = (checkpoint.state.task if checkpoint else start.task) or {}
        self.budget = build_budget(
            options, self.traits, experiment.network, task_state.get("budget", {})
        )
        # The latest epoch and step that were started.
        self.epoch, self.step = task_state.get("epoch", 0), task_state.get("step", 0)
        self.begun = task_state.get("begun", -1)  # The last epoch whose `before_epoch` has run.
        self._mixture_top1: float | None = None  # The supernet's latest top-1 in this launch.
        self._build_stage(*self.stages.stored_stage(task_state))
        self.streams = BatchStreams(
            splits, experiment.preprocessing, options, machine, self.optimizer
        )
        super().__init__(self.optimizer, self.streams.weights.sampler)
        self.sources = self.streams.weights.sources

    def _build_stage(self, stage: int, space: SearchSpace) -> None:
        """Build the supernet, α and their optimizers for the search stage numbered `stage`."""
        self.stage, options, budget = stage, self.options, self.budget
        self.supernet, self.architecture = self.stages.build(stage, space)
        self.supernet.to_device(self.device)
        self.optimizer = distributed_optimizer(self.supernet, options, self.world)  # Weights only.
        self.weights = WeightState(self.supernet, self.optimizer)
        self.method, self.hooks = self.architecture.method, self.architecture.hooks
        penalty = budget and budget.penalty(space)
        self.architect = Architect(
            self.supernet,
            self.architecture,
            self.optimizer,
            warn=lambda text: self.warnings.append(text),
            budget_penalty=(lambda alpha: options.budget_weight * penalty(alpha))
            if penalty
            else None,
        )

    def _advance_to_epoch(self, epoch: int) -> None:
        """Make `epoch` the current epoch, and switch supernets if it begins a new search stage.

        A new stage may prune candidate operations. All ranks must call this together.
        """
        while self.stage < self.stages.progress(epoch).stage:
            previous, stage = self.architect, self.stages.all[self.stage + 1]
            scores = self.architecture.scores(self._hook_progress)
            space = prune_space_within_budget(
                previous.architecture.space, scores, stage.keep, self.budget
            )
            require_agreement(self.world, self.hooks.name, {"the next stage's candidates": space})
            with synchronised_errors(self.world):
                self._build_stage(self.stage + 1, space)
            next_stage = self.supernet, self.architecture, self.stages.seed(self.stage)
            self._load_state(None if stage.afresh else inherit_state(previous, *next_stage))
        self.epoch = epoch

    @property
    def _hook_progress(self) -> method.Progress:
        """Return the search's current stage, epoch and step, to pass to the search method."""
        return self.stages.progress(self.epoch, self.step)

    def _run_or_roll_back(self, work: Callable[[], T | None]) -> T | None:
        """Call `work` and return its result, or None if a request to stop the run interrupts it.

        After an interruption, α and the search method's tensors are reset to their values before
        the call, so that a resumed run can call `work` again.
        """
        snapshot = self.architecture.clone_state_dict()
        layer_settings = self.hooks.layer_settings.state_dict()
        logged = self.hooks.log.state_dict()
        with suppress(ScoringInterrupted):
            result = work()
            if result is not None:
                return result
        self.architecture.load_state_dict(snapshot)
        self.hooks.layer_settings.load_state_dict(layer_settings)
        self.hooks.log.load_state_dict(logged)
        return None

    def _run_callback(self, hook: str, *scoring: Any) -> bool:
        """Call the search method's callback named `hook`, and return True."""
        # If the callback may measure the supernet's accuracy, `scoring` must hold the evaluator's
        # `ledger` and `after_round` arguments.
        seed = self.architecture.seed(hook, self._hook_progress)
        evaluator = HeldOutEvaluator(self.architect, self.streams.alpha, seed, *scoring)
        message = None
        try:
            self.architecture.run_callback(hook, evaluator, self._hook_progress)
        except SharedError as error:
            if isinstance(error, AgreementError) or not self.hooks.file:
                raise
            message = str(error)  # The hook may have failed on this rank alone.
        self._require_same_alpha(message)
        return True

    def _require_same_alpha(self, error: str | None = None) -> None:
        """Raise an error on all ranks if a user's method has given them different α or state.

        Also raise it if any rank passes an `error`. All ranks must call this together.
        """
        if self.hooks.file and (self.world.size > 1 or error):
            require_agreement(self.world, self.hooks.name, self.architecture.named_state(), error)

    def begin_epoch(self, epoch: int, ledger: DamagedImageTracker, after_round: AfterRound) -> bool:
        """Prepare the supernet for `epoch`, and call the search method's `before_epoch` callback.

        The callback is skipped if it has already run for this epoch. Return False if a request to
        stop the run interrupts the callback, and True otherwise.
        """
        self._advance_to_epoch(epoch)
        work = partial(self._run_callback, "before_epoch", ledger, after_round)
        if self.begun < epoch:
            self.hooks.log.start_epoch()
            if self._run_or_roll_back(work):
                self.begun = epoch
        return self.begun == epoch

    def train(self, epoch: int, cursor: int, turns: Iterator[StepContext]) -> Iterator[StepResult]:
        """Train the weights and α for the rest of `epoch`, and yield the result of each step.

        `cursor` is the number of training images that this epoch has already used.
        """
        self._advance_to_epoch(epoch)
        optimizer, sampler, learner = self.optimizer, self.sampler, self.architect
        learns = learner.trains_alpha_in(self._hook_progress.epoch)
        decay_epochs = self.stages.lr_decay_epochs(self.stage)
        schedule = replace(extract_options(Schedule, self.options), epochs=len(decay_epochs))
        self.supernet.train()
        learner.capture_graphs(self._hook_progress.epoch, self.streams.micro_batch_sizes(learns))

        def update(rates: LrSetting, turn: StepContext) -> UpdateResult:
            self.streams.feed.prefetch()
            return optimizer.step(rates, *turn.count_step())

        self.streams.start(epoch, cursor)
        for turn in turns:
            optimizer.begin_step()
            batches, self.step = self.streams.batches(turn, learns), turn.number
            restore = self.architecture.state_restorer()
            self._run_callback("before_step")
            seed = derive_seed(self.options.seed, Purpose.SEARCH, turn.number)
            torch.manual_seed(seed + self.world.rank)  # A candidate may use random numbers.
            rates = schedule.step_settings(
                epoch - decay_epochs.start, turn.step.index_in_epoch, sampler.steps_per_epoch
            )
            with python_and_numpy_seeded(derive_seed(seed)):  # So may a layer of a user's method.
                outcome, metrics = learner.step(
                    *batches, rates, self._hook_progress, partial(update, rates, turn)
                )
            if not outcome.applied:
                restore()
            yield StepResult(outcome, rates.lr, metrics)
        self._require_same_alpha()  # `before_step` has checked all steps but the last.

    @torch.no_grad()
    def _score(
        self, mixing: Tensor, sparse: bool, ledger: DamagedImageTracker, after_round: AfterRound
    ) -> Score | None:
        """Return the supernet's loss and accuracy on the held-out images.

        `mixing` holds the operations' mixing weights. If `sparse` is true, operations of weight 0
        are not run. Return None if a request to stop the run interrupts the evaluation.
        """
        data = self.streams.weights
        evaluator = Evaluator(self.world, data.loader, data.augmenter, ledger, data.val_batch_size)
        inputs = mixing.to(self.optimizer.weights), (mixing != 0).tolist() if sparse else None
        self.supernet.eval()

        def forward(images: Tensor) -> tuple[Tensor, None]:
            with python_and_numpy_seeded(torch.initial_seed()):  # Each batch has its own seed.
                return self.supernet(images, *inputs), None

        with self.optimizer.consensus():
            return evaluator.score(forward, after_round)

    def evaluate(self, ledger: DamagedImageTracker, after_round: AfterRound) -> Score | None:
        # Validating more often must not change the outcome of the search.
        with self.hooks.layer_settings.restored():
            mixing = self.architecture.mixing(self._hook_progress).detach()
            score = self._score(mixing, self.method.sparse, ledger, after_round)
        self._mixture_top1 = score.top1 if score else None
        return score

    def _validation_mixing(self) -> Tensor:
        """Return the mixing weights under which the supernet is validated."""
        with self.hooks.layer_settings.restored():
            return self.architecture.mixing(self._hook_progress).detach().clone()

    def _derive_cell(self, final: bool) -> DerivedCell:
        """Discretize the current architecture into a cell on rank 0, and return it on every rank.

        `final` is true at the end of the search, when any size or latency limits are checked on the
        real network. All ranks must call this together.
        """
        architecture, scores = self.architecture, self.architecture.scores(self._hook_progress)
        limits = self.options.max_skips, self.budget, self.method.by_source
        deriver = CellDeriver(architecture.space, architecture.choose, *limits)
        # Only rank 0 derives, because latency measurements would differ between ranks.
        derived = run_on_rank_0(self.world, lambda: deriver.derive(scores, final))
        empty = [architecture.space.kinds[kind] for kind in architecture.empty_kinds(scores)]
        if not empty:
            return derived
        warning = f"its method keeps no {' or '.join(empty)} cell, so the strongest edges stand in"
        return replace(derived, warnings=[*derived.warnings, warning])

    def extra_row_fields(
        self,
        progress: RunProgress,
        ends_epoch: bool,
        ledger: DamagedImageTracker,
        after_round: AfterRound,
    ) -> MetricsRow | None:
        """Discretize the architecture into a cell, and return its fields for metrics.jsonl.

        The fields include the genotype, and the supernet's accuracy with only that cell's
        operations active. If `ends_epoch` is true, the search method's `after_epoch` callback runs
        first. Return None if a request to stop the run interrupts the evaluation.
        """

        def work() -> MetricsRow | None:
            self.hooks.log.start_validation()
            validated_mixing = self._validation_mixing()
            if ends_epoch:
                self._run_callback("after_epoch", ledger, after_round)
            with self.hooks.layer_settings.restored():
                return fields(torch.equal(validated_mixing, self._validation_mixing()))

        def fields(has_same_mixing: bool) -> MetricsRow | None:
            new_val_fields = {}
            if self.method.sparse and not self.world.broadcast(has_same_mixing):
                # `after_epoch` has picked other candidates, so the row needs their validation.
                new_score = self.evaluate(ledger, after_round)
                if new_score is None:
                    return None
                new_val_fields = new_score.as_row("val_")
            derived = self._derive_cell(final=progress.epoch + ends_epoch >= self.options.epochs)
            cell_mixing = self.architecture.to_columns(derived.kept.float())
            cell_score = self._score(cell_mixing, True, ledger, after_round)
            if cell_score is None:
                return None
            weights = self.architecture.weights(self._hook_progress)
            mixture_top1 = self._mixture_top1
            mixture_top1 = (
                (progress.last_row or {})["val_top1"] if mixture_top1 is None else mixture_top1
            )
            logged = self.hooks.log.metrics()
            return results.cell_metrics(self.architecture.space, derived.cells, weights) | {
                **new_val_fields,
                "stage": self.stage + 1,
                "cell_top1": cell_score.top1,
                "gap_top1": mixture_top1 - cell_score.top1,
                "costs": derived.costs,
                "doubts": derived.warnings,
                **({"final_width": derived.width} if derived.width else {}),
                **({"method": logged} if logged else {}),
            }

        return self._run_or_roll_back(work)

    def result_files(self, progress: RunProgress) -> dict[str, str]:
        provenance = self.start.experiment.provenance
        return results.result_files(
            self.options, progress, self.method.learns, self.budget, provenance
        )

    def final_lines(self, progress: RunProgress, folder: Path) -> list[str]:
        return results.summary_lines(
            self.options, progress, self.method.learns, self.traits, folder
        )

    def require_result(self, progress: RunProgress) -> None:
        """Raise an error if the search diverged, or if its cell breaks a size or latency limit."""
        results.require_result(self.options, progress, self.budget.limits if self.budget else {})

    def describe(self, experiment: Experiment) -> list[str]:
        return plan_lines(experiment, self.stages, self.budget)

    def _load_state(self, saved: TrainingState | None) -> None:
        """Load the weights, α and both optimizers from `saved`.

        If `saved` is None, every rank copies rank 0's initial weights and α instead.
        """
        structure = {
            "the stages": self.stages.all,
            "the supernet's layers": tensor_shapes(self.supernet.state_dict()),
            "the tensors of state()": tensor_shapes(self.architecture.state_dict()),
        }
        require_agreement(self.world, self.hooks.name, structure)
        self.weights.load_state_dict(saved)
        task_state = (saved.task if saved else None) or {}
        state = task_state.get("architecture") or self.world.broadcast(
            self.architecture.clone_state_dict()
        )
        self.architecture.load_state_dict(state)
        self.hooks.layer_settings.load_state_dict(task_state.get("layers", {}))
        self.hooks.log.load_state_dict(task_state.get("log", {}))
        if task_state.get("optimizer") and self.architect.adam:
            self.architect.adam.load_state_dict(task_state["optimizer"])

    def load_state_dict(self, saved: TrainingState | None) -> None:
        if saved is None and self.start.weights:  # The weights of the --init-from search.
            task_state = self.start.task or {}
            state = self.architecture.clone_state_dict() | task_state["architecture"]
            saved = TrainingState(self.start.weights, {}, task=task_state | {"architecture": state})
        self._load_state(saved)

    def state_dict(self) -> TrainingState | None:
        task_state = {
            "architecture": self.architecture.clone_state_dict(),
            "optimizer": self.architect.adam.state_dict() if self.architect.adam else {},
            "supernet": self.supernet.spec.to_dict(),
            "mixing": self._validation_mixing(),
            "budget": self.budget.measurements() if self.budget else {},
            **{name: getattr(self, name) for name in ("stage", "epoch", "step", "begun")},
        }
        if self.hooks.file:
            task_state["log"] = self.hooks.log.state_dict()
            task_state["layers"] = self.hooks.layer_settings.state_dict()
            with synchronised_errors(self.world):
                self.hooks.refuse_lost_state()
            values = self.architecture.named_state() | task_state["layers"]
            require_agreement(self.world, self.hooks.name, values)
        state = self.weights.state_dict()
        return replace(state, task=task_state) if state else None

    def data_wait_seconds(self) -> float:
        return self.streams.wait_seconds

    def workload_key(self, epoch: int) -> tuple[int, bool]:
        progress = self.stages.progress(epoch)
        return progress.stage, self.architect.trains_alpha_in(progress.epoch)

    def load_seconds(self) -> float:
        batches_per_step = 2 if self.method.learns else 1
        return self.streams.weights.load_seconds() * batches_per_step

    def close(self) -> None:
        super().close()
        self.streams.close()
