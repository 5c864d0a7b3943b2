"""The architecture's own optimizer. It is outside the weights' update, clip and state dict."""

import torch
from torch import Tensor

from config.search import MethodOptions
from exchange.base import Exchange
from exchange.flat import FlatNetwork
from exchange.optimizer import FlatOptimizer, OptimizerSettings, Rates
from nas.architecture import Learnt
from nas.gradients import Gradients, Passes, VirtualStep, first_order, second_order
from nas.passes import Wanted

FIRST_BETA = 0.5


class ArchitectureLearner:
    def __init__(self, architecture: Learnt, optimizer: Exchange, options: MethodOptions) -> None:
        """`optimizer` is the weights', whose next step second order looks ahead to."""
        self.architecture, self.optimizer, self.options = architecture, optimizer, options
        self.flat = flat = FlatNetwork(architecture)
        settings = OptimizerSettings(
            optimizer="adam",
            momentum=FIRST_BETA,
            weight_decay=options.arch_weight_decay,
            grad_clip=options.arch_grad_clip,
        )
        self.adam = FlatOptimizer(flat, settings, flat.weights, flat.gradient)
        self.kinds_of_pass = [Wanted.ARCHITECTURE, *[Wanted.BOTH] * options.unrolled]

    def step(self, training: Passes, validation: Passes, rate: float, epoch: int) -> bool:
        """A collective. False, on all ranks: the gradient was not finite, and nothing moved."""
        flat, sgd = self.optimizer.flat, self.optimizer.optimizer
        training, validation = self._unscaled(training), self._unscaled(validation)
        if self.options.unrolled:
            ahead = VirtualStep(
                rate, sgd.settings.momentum, sgd.settings.weight_decay, sgd.velocity
            )
            state = flat.weights, (flat.statistics, flat.counters)
            gradient = second_order(training, validation, self._average, *state, ahead)
        else:
            gradient = first_order(validation, self._average)
        self.flat.gradient.copy_(gradient)
        if strength := self.options.beta_decay * epoch:
            alpha = self.architecture.alpha
            (decay,) = torch.autograd.grad(strength * self.architecture.beta_decay(), alpha)
            self.flat.views(self.flat.gradient)[0].add_(decay)
        rates = Rates(self.options.arch_learning_rate)
        if finite := bool((norm := self.adam.norm(rates)).isfinite()):
            self.adam.step(rates, norm)
        return finite

    def _unscaled(self, passes: Passes) -> Passes:
        if (scale := self.optimizer.scaler.get_scale()) == 1:
            return passes
        return lambda wanted: Gradients(*(vector / scale for vector in passes(wanted)))

    def _average(self, vector: Tensor) -> Tensor:
        return self.optimizer.world.sum(vector) / self.optimizer.world.size
