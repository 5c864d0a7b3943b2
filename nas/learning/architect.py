"""The bilevel step of DARTS, which updates the architecture (α) and the weights in turn."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from hvdarts.exchange.base import Exchange, UpdateResult
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from hvdarts.inference.loss import SmoothedCrossEntropy, batch_metrics
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.backward import GradientTarget, forward_backward
from hvdarts.nas.learning.gradients import (
    FlatGradients,
    GradientFn,
    VirtualStep,
    first_order,
    second_order,
)
from hvdarts.nas.method import Progress
from hvdarts.nas.supernet.network import Supernet
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import autocast
from hvdarts.training.cuda_graphs import CudaGraphs, GraphFunction
from hvdarts.training.data import DeviceBatch, dummy_batch
from hvdarts.utils.options import extract_options

# Only second order needs BOTH.
GRADIENT_TARGETS = (
    GradientTarget.WEIGHTS,
    GradientTarget.ARCHITECTURE,
    GradientTarget.BOTH,
)


class Architect:
    """Runs DARTS's bilevel steps: α learns on held-out images, the weights on training images.

    The supernet runs on the training device, possibly in a CUDA graph. α stays on the CPU, where
    the search method turns it into mixing weights. The gradient of those mixing weights is copied
    back to the CPU and backpropagated to α there.
    """

    def __init__(
        self,
        supernet: Supernet,
        architecture: Architecture,
        optimizer: Exchange,
        warn: Callable[[str], None] = print,
        budget_penalty: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Create the Adam optimizer for α, and a device buffer for the mixing weights.

        `optimizer` updates the supernet's weights. `budget_penalty` maps α to an extra loss term
        that penalises costly cells.
        """
        self.supernet, self.architecture, self.optimizer = supernet, architecture, optimizer
        self.method, self.budget_penalty = architecture.method, budget_penalty
        self.options = options = self.method.options
        self.loss, spec = extract_options(SmoothedCrossEntropy, options), supernet.spec
        shape = (spec.layers, len(spec.space.edges), len(spec.columns))
        self._mixing = nn.Parameter(optimizer.weights.new_full(shape, 1 / shape[2]))
        self._active: list[list[list[bool]]] | None = None
        flats = [optimizer.flat, FlatNetwork(nn.ParameterList([self._mixing]))]
        self._mixing_gradient = flats[1].gradient
        use_graphs = options.cuda_graphs and not architecture.hooks.cuda_graph_obstacle
        self.graphs = CudaGraphs(optimizer.world, flats, use_graphs, warn)
        self._pass_functions: dict[GradientTarget, GraphFunction] = {
            target: partial(self._run_micro_batch, target) for target in GRADIENT_TARGETS
        }
        self.adam = None  # α's optimizer, with a clip and a state dict apart from the weights'.
        if self.method.learns:
            flat = FlatNetwork(architecture)
            settings = OptimizerSettings(
                optimizer="adam",
                momentum=options.arch_momentum,
                weight_decay=options.arch_weight_decay,
                grad_clip=options.arch_grad_clip,
            )
            self.adam = FlatOptimizer(flat, settings, flat.weights, flat.gradient)

    def trains_alpha_in(self, epoch: int) -> bool:
        """Return whether α is trained in `epoch`.

        In a search with several stages, such as P-DARTS, `epoch` restarts from 0 in each stage.
        """
        return self.adam is not None and epoch >= self.options.arch_start_epoch

    def capture_graphs(self, epoch: int, sizes: set[int]) -> None:
        """Capture CUDA graphs of the forward and backward passes that `epoch` will run.

        `sizes` holds the micro-batch sizes to capture. All ranks must call this together.
        """
        targets: Sequence[GradientTarget] = GRADIENT_TARGETS[:1]
        if self.trains_alpha_in(epoch):
            targets = GRADIENT_TARGETS if self.options.unrolled else GRADIENT_TARGETS[:2]
        spec = self.supernet.spec
        example = partial(dummy_batch, spec.image_size, spec.classes, self.optimizer)
        examples = [partial(example, size) for size in sorted(sizes, reverse=True)]
        if self.architecture.hooks.can_change_layers_between_epochs:
            self.graphs.discard()
        replays = self.graphs.wrap(
            [partial(self._run_micro_batch, target) for target in targets], examples
        )
        self._pass_functions |= dict(zip(targets, replays, strict=True))

    def step(
        self,
        training: Sequence[DeviceBatch],
        validation: Sequence[DeviceBatch],
        rates: LrSetting,
        progress: Progress,
        update: Callable[[], UpdateResult],
    ) -> tuple[UpdateResult, list[Tensor]]:
        """Run one bilevel step: update α on the `validation` batch and the weights on `training`.

        `update` is a callback that steps the weights' optimizer. Returns the callback's result, and
        the loss and accuracy counts of each training micro-batch. All ranks must call this
        together.
        """
        learns, flat = self.trains_alpha_in(progress.epoch), self.optimizer.flat
        architecture_step = partial(
            self._architecture_step, training, validation, rates.lr, progress
        )
        finite = True
        if learns and not self.method.weights_first:
            finite = architecture_step()
        metrics: list[Tensor] = []
        with torch.no_grad():
            mixing = self._set_mixing(replace(progress, purpose="weights"))
        self._accumulate_gradients(training, mixing, metrics, GradientTarget.WEIGHTS)
        if not finite:  # Make the weights' optimizer skip this step, and count it as non-finite.
            flat.gradient.fill_(math.nan)
        outcome = update()
        if learns and self.method.weights_first and outcome.applied:
            statistics = flat.copy_statistics()
            if not architecture_step():
                flat.restore_statistics(statistics)
        return outcome, metrics

    def _set_mixing(self, progress: Progress) -> Tensor:
        """Compute the operations' mixing weights from α, and return them.

        They are also copied into the device buffer that the supernet reads.
        """
        mixing = self.architecture.mixing(progress)
        self._mixing.data.copy_(mixing.detach())
        self._active = (mixing != 0).tolist() if self.method.sparse else None
        return mixing

    def _run_micro_batch(
        self, target: GradientTarget, images: Tensor, labels: Tensor, factors: Tensor
    ) -> Tensor:
        """Run forward and backward on one micro-batch, and return its loss and accuracy counts."""
        # Second order's finite difference is far below what half precision and TF32 resolve.
        exact = self.options.unrolled and target == GradientTarget.ARCHITECTURE
        with exact_fp32() if exact else nullcontext():
            loss, logits = forward_backward(
                self.supernet,
                self._mixing,
                target,
                images,
                labels,
                self.optimizer.scaler.scale(factors[0]),
                active=self._active,
                autocast=partial(
                    autocast, images.device, "fp32" if exact else self.options.precision
                ),
                summed_loss=lambda logits, labels: self.loss((logits, None), labels, factors[1]),
            )
        return batch_metrics(loss, logits, labels)

    def _accumulate_gradients(
        self,
        batches: Sequence[DeviceBatch],
        mixing: Tensor,
        metrics: list[Tensor],
        target: GradientTarget,
    ) -> FlatGradients:
        """Run forward and backward on each micro-batch, and return the summed gradients.

        `target` selects the gradients to compute: those of the supernet's weights, of α, or both.
        Each micro-batch's loss and accuracy counts are appended to `metrics`.
        """
        weight_gradient = self.optimizer.flat.gradient.zero_()
        arch_gradient = self.adam.gradient if self.adam else weight_gradient
        if GradientTarget.ARCHITECTURE in target:
            arch_gradient.zero_()
        for batch in batches:
            self._mixing_gradient.zero_()
            metrics.append(
                self._pass_functions[target](batch.images, batch.labels, batch.loss_factors)
            )
            if GradientTarget.ARCHITECTURE in target:
                self._add_gradient("mixing", mixing, cast(Tensor, self._mixing.grad).to(mixing))
        return FlatGradients(weight_gradient, arch_gradient)

    def _add_gradient(self, hook: str, value: Tensor, upstream: Tensor | None = None) -> None:
        """Backpropagate from `value` to α, and add the result to α's gradient.

        `hook` names the search method's function that computed `value`, for error messages.
        """
        if not (self.adam and value.requires_grad):
            return
        flat, hooks = self.adam.flat, self.architecture.hooks
        gradients = torch.autograd.grad(
            value, flat.parameters, upstream, retain_graph=True, materialize_grads=True
        )
        torch._foreach_add_(flat.views(flat.gradient), gradients)
        # With an upstream gradient the hook may be innocent, and the ranks might not all raise.
        if (
            upstream is None
            and hooks.file
            and not all(gradient.isfinite().all() for gradient in gradients)
        ):
            raise hooks.error(hook, "has a gradient that is not finite")

    def _architecture_step(
        self,
        training: Sequence[DeviceBatch],
        validation: Sequence[DeviceBatch],
        lr: float,
        progress: Progress,
    ) -> bool:
        """Update α with one Adam step, using DARTS's first-order or second-order gradient.

        Return True if α was updated. If the gradient is not finite, all ranks skip the update and
        return False.
        """
        adam, progress = cast(FlatOptimizer, self.adam), replace(progress, purpose="alpha")
        flat = self.optimizer.flat
        sgd = self.optimizer.optimizer
        mixing = self._set_mixing(progress)
        on_training, on_validation = (
            self._unscaled(partial(self._accumulate_gradients, batches, mixing, []))
            for batches in (training, validation)
        )
        if self.options.unrolled:
            virtual_step = VirtualStep(
                lr, sgd.settings.momentum, sgd.settings.weight_decay, sgd.momentum_buffer
            )
            state = flat.weights, (flat.statistics, flat.counters)
            gradient = second_order(on_training, on_validation, self._average, *state, virtual_step)
        else:
            gradient = first_order(on_validation, self._average)
        adam.gradient.copy_(gradient)
        self._add_gradient("penalty", self.architecture.penalty(progress))
        if self.budget_penalty:
            self._add_gradient("penalty", self.budget_penalty(self.architecture.current_alpha()))
        rates = LrSetting(self.options.arch_learning_rate)
        norm = adam.compute_gradient_norm(rates)
        finite = bool(norm.isfinite())
        if finite:
            adam.step(rates, norm)
        else:  # This raises an error if a user's `mixing` hook caused the non-finite gradient.
            self._add_gradient("mixing", mixing.square().sum())
        return finite

    def _unscaled(self, gradient_fn: GradientFn) -> GradientFn:
        """Wrap `gradient_fn` so that its gradients are divided by the fp16 loss scale."""
        scale = self.optimizer.scaler.get_scale()
        if scale == 1:
            return gradient_fn
        return lambda target: FlatGradients(*(vector / scale for vector in gradient_fn(target)))

    def _average(self, vector: Tensor) -> Tensor:
        return self.optimizer.world.sum(vector) / self.optimizer.world.size
