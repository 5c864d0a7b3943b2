"""The task of searching: a learner for each stage, and each validation's cell."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from hvdarts.exchange.base import Outcome
from hvdarts.exchange.optimizer import Rates
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound, Evaluator, Score
from hvdarts.loaders.files.source import Dataset
from hvdarts.nas import method, results
from hvdarts.nas.deriving import Derived, Deriver
from hvdarts.nas.final import budget_of
from hvdarts.nas.learning.hooks import Interrupted
from hvdarts.nas.learning.judge import Judge
from hvdarts.nas.learning.learner import Learner
from hvdarts.nas.learning.stages import Stages, handed_on, pruned_within
from hvdarts.nas.learning.streams import Streams
from hvdarts.nas.opening import search_options
from hvdarts.nas.plan import plan_lines
from hvdarts.nas.spaces.space import Space
from hvdarts.runfolder.checkpoint import Experiment, State
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runfolder.progress import Progress, Row
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.shared_data import traits_of
from hvdarts.runtime.together import from_rank_0, on_every_rank
from hvdarts.training.optimizer import distributed_optimizer
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.opening import Start
from hvdarts.training.task import Stepped, Task, Turn
from hvdarts.training.weights import Weights
from hvdarts.utils.draws import Purpose, derive_seed
from hvdarts.utils.options import group

T = TypeVar("T")


class Search(Task):
    def __init__(self, start: Start, parts: Dataset, machine: Machine, world: World) -> None:
        experiment, saved = start.experiment, start.checkpoint
        self.options = options = search_options(experiment)
        self.start, self.world, self.device = start, world, machine.device
        self.traits = traits_of(parts)
        self.stages = Stages(options, experiment.network)
        own = (saved.state.task if saved else start.task) or {}
        self.budget = budget_of(options, self.traits, experiment.network, own.get("budget", {}))
        self.epoch, self.step = own.get("epoch", 0), own.get("step", 0)  # The last that began.
        self.begun = own.get("begun", -1)  # The last epoch whose `before_epoch` has run.
        self._mixture_top1: float | None = None  # Of this launch's last validation.
        self._enter(*self.stages.stored(own))
        self.streams = Streams(parts, experiment.preprocessing, options, machine, self.optimizer)
        super().__init__(self.optimizer, self.streams.weights.sampler)
        self.sources = self.streams.weights.sources

    def _enter(self, stage: int, space: Space) -> None:
        self.stage, options, budget = stage, self.options, self.budget
        self.supernet, self.architecture = self.stages.build(stage, space)
        self.supernet.placed(self.device)
        self.optimizer = distributed_optimizer(self.supernet, options, self.world)  # Not α's.
        self.weights, self.method = Weights(self.supernet, self.optimizer), self.architecture.method
        penalty = budget and budget.penalty(space)
        self.learner = Learner(
            self.supernet,
            self.architecture,
            self.optimizer,
            warn=lambda text: self.warnings.append(text),
            cost=(lambda alpha: options.budget_weight * penalty(alpha)) if penalty else None,
        )

    def _reach(self, epoch: int) -> None:
        """A collective: begin the stage of this epoch, unless that is under way."""
        while self.stage < self.stages.progress(epoch).stage:
            old, stage = self.learner, self.stages.all[self.stage + 1]
            scores = self.architecture.scores(self._now)
            space = pruned_within(old.architecture.space, scores, stage.keep, self.budget)
            with on_every_rank(self.world):
                self._enter(self.stage + 1, space)
            new = self.supernet, self.architecture, self.stages.seed(self.stage)
            self._take(None if stage.afresh else handed_on(old, *new))
        self.epoch = epoch

    @property
    def _now(self) -> method.Progress:
        return self.stages.progress(self.epoch, self.step)

    def _whole_or_not_at_all(self, work: Callable[[], T | None]) -> T | None:
        """What a stop cuts short comes again after the resume, so it must leave no trace."""
        before = self.architecture.copied()
        with suppress(Interrupted):
            if (result := work()) is not None:
                return result
        self.architecture.load_state_dict(before)
        return None

    def _notify(self, hook: str, *scoring: Any) -> bool:
        seed = self.architecture.seed(hook, self._now)
        self.architecture.notify(
            hook, Judge(self.learner, self.streams.alpha, seed, *scoring), self._now
        )
        return True

    def begin_epoch(self, epoch: int, ledger: DamageLedger, after_round: AfterRound) -> bool:
        self._reach(epoch)
        work = partial(self._notify, "before_epoch", ledger, after_round)
        if self.begun < epoch and self._whole_or_not_at_all(work):
            self.begun = epoch
        return self.begun == epoch

    def train(self, epoch: int, cursor: int, turns: Iterator[Turn]) -> Iterator[Stepped]:
        self._reach(epoch)
        optimizer, sampler, learner = self.optimizer, self.sampler, self.learner
        learns, decay = learner.learns_in(self._now.epoch), self.stages.decay_of(self.stage)
        schedule = replace(group(Schedule, self.options), epochs=len(decay))
        self.supernet.train()
        learner.record(self._now.epoch, self.streams.pass_sizes(learns))

        def update(rates: Rates, turn: Turn) -> Outcome:
            self.streams.feed.look_ahead()
            return optimizer.step(rates, *turn.vote())

        self.streams.start(epoch, cursor)
        for turn in turns:
            optimizer.begin_step()
            batches, self.step = self.streams.batches(turn, learns), turn.number
            restore = self.architecture.state_restorer()
            self._notify("before_step")
            seed = derive_seed(self.options.seed, Purpose.SEARCH, turn.number)
            torch.manual_seed(seed + self.world.rank)  # A candidate may draw.
            rates = schedule.rates(epoch - decay.start, turn.step.place, sampler.steps_per_epoch)
            outcome, sums = learner.step(*batches, rates, self._now, partial(update, rates, turn))
            if not outcome.applied:
                restore()
            yield Stepped(outcome, rates.rate, sums)

    @torch.no_grad()
    def _score(
        self, mixing: Tensor, sparse: bool, ledger: DamageLedger, after_round: AfterRound
    ) -> Score | None:
        data = self.streams.weights
        evaluator = Evaluator(self.world, data.loader, data.augmenter, ledger, data.val_batch_size)
        given = mixing.to(self.optimizer.weights), (mixing != 0).tolist() if sparse else None
        self.supernet.eval()
        with self.optimizer.consensus():
            return evaluator.score(
                lambda images: (self.supernet(images, *given), None), after_round
            )

    def evaluate(self, ledger: DamageLedger, after_round: AfterRound) -> Score | None:
        mixing = self.architecture.mixing(self._now).detach()
        score = self._score(mixing, self.method.sparse, ledger, after_round)
        self._mixture_top1 = score.top1 if score else None
        return score

    def _derived(self, final: bool) -> Derived:
        """A collective. Only rank 0 derives, since a timing is its own."""
        architecture, scores = self.architecture, self.architecture.scores(self._now)
        limits = self.options.max_skips, self.budget, self.method.by_source
        deriver = Deriver(architecture.space, architecture.rule, *limits)
        derived = from_rank_0(self.world, lambda: deriver.derive(scores, final))
        empty = [architecture.space.kinds[kind] for kind in architecture.empty_kinds(scores)]
        stand_in = f"its method keeps no {' or '.join(empty)} cell, so the strongest edges stand in"
        return replace(derived, doubts=derived.doubts + [stand_in] * bool(empty))

    def row_fields(
        self, progress: Progress, ends_epoch: bool, ledger: DamageLedger, after_round: AfterRound
    ) -> Row | None:
        def work() -> Row | None:
            validated, again = self.architecture.mixing(self._now), {}
            if ends_epoch:
                self._notify("after_epoch", ledger, after_round)
            if self.method.sparse and not torch.equal(
                validated, self.architecture.mixing(self._now)
            ):
                # The method has picked other candidates, and the row must be theirs.
                if (picked := self.evaluate(ledger, after_round)) is None:
                    return None
                again = picked.fields("val_")
            derived = self._derived(final=progress.epoch + ends_epoch >= self.options.epochs)
            alone = self.architecture.spread(derived.kept.float())
            if (score := self._score(alone, True, ledger, after_round)) is None:
                return None
            weights = self.architecture.weights(self._now)
            mixture = self._mixture_top1
            mixture = (progress.last_row or {})["val_top1"] if mixture is None else mixture
            return results.cell_row(self.architecture.space, derived.cells, weights) | {
                **again,
                "stage": self.stage + 1,
                "cell_top1": score.top1,
                "gap_top1": mixture - score.top1,
                "costs": derived.costs,
                "doubts": derived.doubts,
            }

        return self._whole_or_not_at_all(work)

    def results(self, progress: Progress) -> dict[str, str]:
        return results.files_of(self.options, progress, self.method.learns)

    def closing(self, progress: Progress, folder: Path) -> list[str]:
        return results.ending(self.options, progress, self.method.learns, self.traits, folder)

    def require_result(self, progress: Progress) -> None:
        results.require_result(self.options, progress, self.budget.limits if self.budget else {})

    def describe(self, experiment: Experiment) -> list[str]:
        return plan_lines(experiment, self.stages, self.budget)

    def _take(self, saved: State | None) -> None:
        self.weights.take(saved)
        own = (saved.task if saved else None) or {}
        state = own.get("architecture") or self.world.broadcast(self.architecture.copied())
        self.architecture.load_state_dict(state)
        if own.get("optimizer") and self.learner.adam:
            self.learner.adam.load_state_dict(own["optimizer"])

    def take_state(self, saved: State | None) -> None:
        if saved is None and self.start.weights:  # Of the search that this one goes on from.
            own = self.start.task or {}
            state = self.architecture.copied() | own["architecture"]
            saved = State(self.start.weights, {}, task=own | {"architecture": state})
        self._take(saved)

    def give_state(self) -> State | None:
        own = {
            "architecture": self.architecture.copied(),
            "optimizer": self.learner.adam.state_dict() if self.learner.adam else {},
            "supernet": self.supernet.spec.to_dict(),
            "mixing": self.architecture.mixing(self._now).detach().clone(),
            "budget": self.budget.measured() if self.budget else {},
            **{name: getattr(self, name) for name in ("stage", "epoch", "step", "begun")},
        }
        return replace(state, task=own) if (state := self.weights.give()) else None

    def data_wait(self) -> float:
        return self.streams.waited

    def workload(self, epoch: int) -> tuple[int, bool]:
        now = self.stages.progress(epoch)
        return now.stage, self.learner.learns_in(now.epoch)

    def load_seconds(self) -> float:
        return self.streams.weights.load_seconds() * (1 + self.method.learns)

    def close(self) -> None:
        super().close()
        self.streams.close()
