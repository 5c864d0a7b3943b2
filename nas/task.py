"""The task of searching: each step updates the architecture on one stream, then the weights."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor

from config.resolve import DataTraits
from config.search import ResolvedSearch
from exchange.base import Exchange
from inference.evaluation import AfterRound, Evaluator, Score
from inference.loss import SmoothedCrossEntropy, figures
from loaders.batches.settings import Preprocessing
from loaders.files.source import Dataset
from models.genotype.wiring import Cells
from nas import results
from nas.architecture import Architecture, Learnt, StableRanks
from nas.gradients import Gradients
from nas.learner import ArchitectureLearner
from nas.methods.spectral import power_iteration
from nas.passes import Wanted, run_pass
from nas.supernet.network import Supernet
from runfolder.checkpoint import State
from runfolder.damage import DamageLedger
from runfolder.progress import Progress, Row
from runtime.exits import SharedError
from runtime.machine import Machine, exact_fp32
from runtime.precision import autocast
from training.cuda_graphs import CudaGraphs, Pass
from training.data import Ready, TrainingData, made_up_batch
from training.schedules import Schedule
from training.task import Stepped, Task, Turn
from training.weights import Weights
from utils.draws import Purpose, derive_seed
from utils.options import group


def search_data(
    parts: Dataset,
    settings: Preprocessing,
    options: ResolvedSearch,
    machine: Machine,
    optimizer: Exchange,
) -> tuple[TrainingData, TrainingData]:
    """The weights' stream and the architecture's. `parts.val` is a part of the training set."""
    batch = min(options.global_batch_size, len(parts.val))
    seed = derive_seed(options.seed, Purpose.SEARCH)
    own = replace(options, global_batch_size=batch, seed=seed)
    return (
        TrainingData(parts, settings, options, machine, optimizer),
        TrainingData(replace(parts, train=parts.val), settings, own, machine, optimizer),
    )


class Search(Task):
    def __init__(
        self,
        supernet: Supernet,
        architecture: Architecture,
        optimizer: Exchange,
        data: TrainingData,
        arch_data: TrainingData,
        schedule: Schedule,
        options: ResolvedSearch,
        traits: DataTraits,
    ) -> None:
        super().__init__(optimizer, data.sampler)
        self.supernet, self.architecture, self.options = supernet, architecture, options
        self.data, self.arch_data, self.schedule = data, arch_data, schedule
        self.sources, self.loss = data.sources, group(SmoothedCrossEntropy, options)
        self.traits = traits
        self.weights, flats = Weights(supernet, optimizer), [optimizer.flat]
        self.learner = None
        if isinstance(architecture, Learnt):
            self.learner = ArchitectureLearner(architecture, optimizer, options)
            flats.append(self.learner.flat)
        self._gradients = Gradients(flats[0].gradient, flats[-1].gradient)
        self.graphs = CudaGraphs(optimizer.world, flats, options.cuda_graphs, self.warnings.append)

    def train(self, epoch: int, cursor: int, turns: Iterator[Turn]) -> Iterator[Stepped]:
        optimizer, sampler = self.optimizer, self.sampler
        learner = self.learner if epoch >= self.options.arch_start_epoch else None
        kinds = [Wanted.WEIGHTS, *(learner.kinds_of_pass if learner else ())]
        self.supernet.train()
        passes = dict(zip(kinds, self._replaying(kinds), strict=True))

        def gradients(batches: list[Ready], wanted: Wanted, sums: list[Tensor]) -> Gradients:
            for vector in self._gradients:
                vector.zero_()
            sums += [passes[wanted](b.images, b.labels, b.factors) for b in batches]
            return self._gradients

        size, steps_before = self.options.image_size, epoch * sampler.steps_per_epoch
        feed = self.data.feed(sampler.steps(epoch, cursor), epoch, size, lambda _: None)
        arch_steps = self._arch_steps(steps_before + cursor // sampler.global_batch)
        for turn in turns:
            optimizer.begin_step()
            training = [next(feed) for _ in turn.step.passes]
            validation = next(arch_steps) if learner else []
            self._prepare(turn, training, validation)
            rates = self.schedule.rates(epoch, turn.step.place, sampler.steps_per_epoch)
            learnt = learner is None or learner.step(
                partial(gradients, training, sums=[]),
                partial(gradients, validation, sums=[]),
                rates.rate,
                epoch,
            )
            sums: list[Tensor] = []
            gradient = gradients(training, Wanted.WEIGHTS, sums).weights
            if not learnt:  # So that this counts, and is skipped, as any step that is not finite.
                gradient.fill_(math.nan)
            feed.look_ahead()
            yield Stepped(optimizer.step(rates, *turn.vote()), rates.rate, sums)

    def _learn(self, wanted: Wanted, images: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        # Second order's finite difference is far below what half precision and TF32 resolve.
        exact = self.options.unrolled and wanted == Wanted.ARCHITECTURE
        with exact_fp32() if exact else nullcontext():
            loss, logits = run_pass(
                self.supernet,
                self.architecture,
                wanted,
                images,
                labels,
                self.optimizer.scaler.scale(factors[0]),
                autocast=partial(
                    autocast, images.device, "fp32" if exact else self.options.precision
                ),
                summed_loss=lambda logits, labels: self.loss((logits, None), labels, factors[1]),
            )
        return figures(loss, logits, labels)

    def _replaying(self, kinds: list[Wanted]) -> list[Pass]:
        sizes = self.sampler.own_pass_sizes()
        if len(kinds) > 1:
            sizes |= set(self.arch_data.sampler.pass_sizes()[1])
        spec = self.supernet.spec
        example = partial(made_up_batch, spec.image_size, spec.classes, self.optimizer)
        examples = [partial(example, size) for size in sorted(sizes, reverse=True)]
        return self.graphs.replaying([partial(self._learn, kind) for kind in kinds], examples)

    def _arch_steps(self, first: int) -> Iterator[list[Ready]]:
        """This rank's passes in each step from `first`. The stream has epochs of its own."""
        sampler = self.arch_data.sampler
        length = sampler.images // sampler.global_batch  # A short last batch is left out.
        for epoch in count(first // length):
            place = max(first - epoch * length, 0)
            steps = list(islice(sampler.steps(epoch, place * sampler.global_batch), length - place))
            feed = self.arch_data.feed(steps, epoch, self.options.image_size, lambda _: None)
            for step in steps:
                yield [next(feed) for _ in step.passes]

    def _prepare(self, turn: Turn, training: list[Ready], validation: list[Ready]) -> None:
        for split, batches in (("train", training), ("val", validation)):
            for batch in batches:
                turn.note(split, batch.damaged, batch.outage)
        if any(batch.outage for batch in training):  # Then the architecture must not move either.
            for batch in validation:
                batch.factors.fill_(math.nan)
        seed = derive_seed(self.options.seed, Purpose.SEARCH, turn.number)
        if self.supernet.spec.spectral_norm:
            power_iteration(self.supernet, seed)
        torch.manual_seed(seed + self.optimizer.world.rank)  # A user's candidate may draw.

    def evaluate(self, ledger: DamageLedger, after_round: AfterRound) -> Score | None:
        data, world = self.data, self.optimizer.world
        evaluator = Evaluator(world, data.loader, data.augmenter, ledger, data.val_batch_size)
        self.supernet.eval()
        torch.manual_seed(self.options.seed)
        with self.optimizer.consensus(), torch.no_grad():
            mixing = self.architecture()
            return evaluator.score(
                lambda images: (self.supernet(images, mixing), None), after_round
            )

    def row_fields(self, ends_epoch: bool) -> Row:
        if ends_epoch and isinstance(self.architecture, StableRanks):
            self.architecture.refresh(self.supernet)
        return results.architecture_row(self.architecture, self.options.max_skips)

    def results(self, progress: Progress) -> dict[str, str]:
        if not (row := progress.last_row):
            return {}
        return results.genotype_file(Cells.from_dict(row["cells"]), self.options, progress)

    def require_finite(self, progress: Progress) -> None:
        """For the end of a search. All ranks have the same rows."""
        if (row := progress.last_row) and not results.is_finite(row):
            clip = ", or a --grad-clip above 0" * (not self.options.grad_clip)
            raise SharedError(
                "The search diverged: the supernet's outputs are not finite, so its cell means "
                f"nothing. Search again in another --save, with a lower --peak-lr{clip}."
            )

    def closing(self, progress: Progress, folder: Path) -> list[str]:
        if not (row := progress.last_row):
            return []
        cells = Cells.from_dict(row["cells"])
        warnings = results.doubt_lines(cells, self.options, progress)
        whose = "These scores are the supernet's. The cell has none until it is trained."
        return [whose, *warnings, *results.closing_lines(cells, self.options, self.traits, folder)]

    def describe(self) -> list[str]:
        options, order = self.options, "second" if self.options.unrolled else "first"
        method = "by stable rank"
        if self.learner:
            method = f"{order} order, from epoch {options.arch_start_epoch + 1}"
            method += f", Adam at {options.arch_learning_rate:g}"
        return [
            f"Search: {method}; candidates {' '.join(options.candidates)}",
            "Its validation images are a part of the training set, and judge the architecture.",
        ]

    def take_state(self, saved: State | None) -> None:
        self.weights.take(saved)
        own = saved.task if saved else None
        if own is None and isinstance(self.architecture, StableRanks):
            self.architecture.refresh(self.supernet)
        state = own["architecture"] if own else self.optimizer.world.broadcast(self._copied())
        self.architecture.load_state_dict(state)
        if own and self.learner:
            self.learner.adam.load_state_dict(own["optimizer"])

    def give_state(self) -> State | None:
        moments = self.learner.adam.state_dict() if self.learner else {}
        own = {"architecture": self._copied(), "optimizer": moments}
        return replace(state, task=own) if (state := self.weights.give()) else None

    def _copied(self) -> dict[str, Tensor]:
        return {k: v.to("cpu", copy=True) for k, v in self.architecture.state_dict().items()}

    def data_wait(self) -> float:
        return self.data.loader.waited + self.arch_data.loader.waited

    def workload(self, epoch: int) -> bool:
        return epoch >= self.options.arch_start_epoch

    def load_seconds(self) -> float:
        return self.data.load_seconds() * (2 if self.learner else 1)

    def close(self) -> None:
        super().close()
        self.data.loader.close()
        self.arch_data.loader.close()
