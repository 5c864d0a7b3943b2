"""One stage's supernet and architecture, their two optimizers, and a step of both."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from hvdarts.exchange.base import Exchange, Outcome
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from hvdarts.inference.loss import SmoothedCrossEntropy, figures
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.gradients import Gradients, Passes, VirtualStep, first_order, second_order
from hvdarts.nas.learning.passes import Wanted, run_pass
from hvdarts.nas.method import Progress
from hvdarts.nas.supernet.network import Supernet
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import autocast
from hvdarts.training.cuda_graphs import CudaGraphs, Pass
from hvdarts.training.data import Ready, made_up_batch
from hvdarts.utils.options import group

KINDS = (Wanted.WEIGHTS, Wanted.ARCHITECTURE, Wanted.BOTH)  # Only second order needs the last.


class Learner:
    """A pass ends at the mixing weights. The way from there to α runs on the host."""

    def __init__(
        self,
        supernet: Supernet,
        architecture: Architecture,
        optimizer: Exchange,
        warn: Callable[[str], None] = print,
        cost: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`optimizer` is the weights'. `cost` is a further penalty on α."""
        self.supernet, self.architecture, self.optimizer = supernet, architecture, optimizer
        self.method, self.cost = architecture.method, cost
        self.options = options = self.method.options
        self.loss, spec = group(SmoothedCrossEntropy, options), supernet.spec
        shape = (spec.layers, len(spec.space.edges), len(spec.columns))
        self._mixing = nn.Parameter(optimizer.weights.new_full(shape, 1 / shape[2]))
        self._running: list[list[list[bool]]] | None = None
        flats = [optimizer.flat, FlatNetwork(nn.ParameterList([self._mixing]))]
        self._mixing_gradient = flats[1].gradient
        replays = options.cuda_graphs and not self.method.sparse
        self.graphs = CudaGraphs(optimizer.world, flats, replays, warn)
        self._passes: dict[Wanted, Pass] = {kind: partial(self._learn, kind) for kind in KINDS}
        self.adam = None  # It is outside the weights' update, clip and state dict.
        if self.method.learns:
            flat = FlatNetwork(architecture)
            settings = OptimizerSettings(
                optimizer="adam",
                momentum=options.arch_momentum,
                weight_decay=options.arch_weight_decay,
                grad_clip=options.arch_grad_clip,
            )
            self.adam = FlatOptimizer(flat, settings, flat.weights, flat.gradient)

    def learns_in(self, epoch: int) -> bool:
        """Whether α does, in this epoch of the stage."""
        return self.adam is not None and epoch >= self.options.arch_start_epoch

    def record(self, epoch: int, sizes: set[int]) -> None:
        """A collective: make CUDA graphs of this epoch's passes, for batches of these sizes."""
        kinds = KINDS[: 2 + self.options.unrolled if self.learns_in(epoch) else 1]
        spec = self.supernet.spec
        example = partial(made_up_batch, spec.image_size, spec.classes, self.optimizer)
        examples = [partial(example, size) for size in sorted(sizes, reverse=True)]
        replays = self.graphs.replaying([partial(self._learn, kind) for kind in kinds], examples)
        self._passes |= dict(zip(kinds, replays, strict=True))

    def step(
        self,
        training: Sequence[Ready],
        validation: Sequence[Ready],
        rates: Rates,
        progress: Progress,
        update: Callable[[], Outcome],
    ) -> tuple[Outcome, list[Tensor]]:
        """A collective. `update` is the weights' own. Also returns the training passes' figures."""
        learns, flat = self.learns_in(progress.epoch), self.optimizer.flat
        learn = partial(self._learn_architecture, training, validation, rates.rate, progress)
        finite = not learns or self.method.weights_first or learn()
        sums: list[Tensor] = []
        with torch.no_grad():
            mixing = self._mix(replace(progress, purpose="weights"))
        self._gradients(training, mixing, sums, Wanted.WEIGHTS)
        if not finite:  # So that this counts, and is skipped, as any step that is not finite.
            flat.gradient.fill_(math.nan)
        outcome = update()
        if learns and self.method.weights_first and outcome.applied:
            statistics = flat.copy_statistics()
            if not learn():
                flat.restore_statistics(statistics)
        return outcome, sums

    def _mix(self, progress: Progress) -> Tensor:
        mixing = self.architecture.mixing(progress)
        self._mixing.data.copy_(mixing.detach())
        self._running = (mixing != 0).tolist() if self.method.sparse else None
        return mixing

    def _learn(self, wanted: Wanted, images: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        # Second order's finite difference is far below what half precision and TF32 resolve.
        exact = self.options.unrolled and wanted == Wanted.ARCHITECTURE
        with exact_fp32() if exact else nullcontext():
            loss, logits = run_pass(
                self.supernet,
                self._mixing,
                wanted,
                images,
                labels,
                self.optimizer.scaler.scale(factors[0]),
                running=self._running,
                autocast=partial(
                    autocast, images.device, "fp32" if exact else self.options.precision
                ),
                summed_loss=lambda logits, labels: self.loss((logits, None), labels, factors[1]),
            )
        return figures(loss, logits, labels)

    def _gradients(
        self, batches: Sequence[Ready], mixing: Tensor, sums: list[Tensor], wanted: Wanted
    ) -> Gradients:
        of_weights = self.optimizer.flat.gradient.zero_()
        of_architecture = self.adam.gradient if self.adam else of_weights
        if Wanted.ARCHITECTURE in wanted:
            of_architecture.zero_()
        for batch in batches:
            self._mixing_gradient.zero_()
            sums.append(self._passes[wanted](batch.images, batch.labels, batch.factors))
            if Wanted.ARCHITECTURE in wanted:
                self._add_gradient("mixing", mixing, cast(Tensor, self._mixing.grad).to(mixing))
        return Gradients(of_weights, of_architecture)

    def _add_gradient(self, hook: str, value: Tensor, upstream: Tensor | None = None) -> None:
        """To the architecture's."""
        if not (self.adam and value.requires_grad):
            return
        flat, hooks = self.adam.flat, self.architecture.hooks
        found = torch.autograd.grad(
            value, flat.parameters, upstream, retain_graph=True, materialize_grads=True
        )
        torch._foreach_add_(flat.views(flat.gradient), found)
        # A pass's gradient may be to blame itself, and differs between ranks.
        if upstream is None and hooks.file and not all(own.isfinite().all() for own in found):
            raise hooks.error(hook, "has a gradient that is not finite")

    def _learn_architecture(
        self, training: Sequence[Ready], validation: Sequence[Ready], rate: float, now: Progress
    ) -> bool:
        """False, on all ranks: the gradient was not finite, and nothing moved."""
        adam, now = cast(FlatOptimizer, self.adam), replace(now, purpose="alpha")
        flat, sgd, mixing = self.optimizer.flat, self.optimizer.optimizer, self._mix(now)
        on_training, on_validation = (
            self._unscaled(partial(self._gradients, batches, mixing, []))
            for batches in (training, validation)
        )
        if self.options.unrolled:
            ahead = VirtualStep(
                rate, sgd.settings.momentum, sgd.settings.weight_decay, sgd.velocity
            )
            state = flat.weights, (flat.statistics, flat.counters)
            gradient = second_order(on_training, on_validation, self._average, *state, ahead)
        else:
            gradient = first_order(on_validation, self._average)
        adam.gradient.copy_(gradient)
        self._add_gradient("penalty", self.architecture.penalty(now))
        if self.cost:
            self._add_gradient("penalty", self.cost(self.architecture.current_alpha()))
        rates = Rates(self.options.arch_learning_rate)
        if finite := bool((norm := adam.norm(rates)).isfinite()):
            adam.step(rates, norm)
        else:  # Raises if the method is to blame.
            self._add_gradient("mixing", mixing.square().sum())
        return finite

    def _unscaled(self, passes: Passes) -> Passes:
        if (scale := self.optimizer.scaler.get_scale()) == 1:
            return passes
        return lambda wanted: Gradients(*(vector / scale for vector in passes(wanted)))

    def _average(self, vector: Tensor) -> Tensor:
        return self.optimizer.world.sum(vector) / self.optimizer.world.size
