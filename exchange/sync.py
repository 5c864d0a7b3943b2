"""The default exchange: Horovod's DistributedOptimizer averages the gradient at every step.

Under torchrun, one all-reduce of the flat gradient does.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from hvdarts.exchange.base import Exchange, Outcome, Place, Votes
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import OptimizerSettings, Rates
from hvdarts.exchange.torch_world import TorchWorld
from hvdarts.exchange.world import Pending, World


class AllReduce(Exchange):
    def __init__(
        self,
        world: World,
        flat: FlatNetwork,
        settings: OptimizerSettings,
        loss_scaling: bool = False,
        *,
        fp16: bool = False,
        predivide: float = 1.0,
    ) -> None:
        super().__init__(world, flat, settings, loss_scaling)
        self._average_gradients: Callable[[], None] = lambda: None
        if isinstance(world, TorchWorld):
            average = world.average_in_place
            self._average_gradients = partial(average, flat.gradient, fp16, predivide)
        elif world.launched:
            from hvdarts.exchange.horovod_optimizer import HorovodOptimizer

            horovod = HorovodOptimizer(cast(Any, world), self.optimizer.inner, fp16, predivide)
            self.optimizer.inner, self.optimizer.update = horovod.inner, horovod.step
            self._average_gradients = horovod.average_gradients

    def _average(self) -> None:
        self._average_gradients()

    def step(self, rates: Rates, votes: Votes, place: Place = Place()) -> Outcome:
        self._flag_bad_statistics()
        tally = self.world.start_sum(votes.tensor())
        if self.flat.gradient.is_cuda:  # This fails at once on a dead rank, where NCCL would wait.
            counted = tally()
            tally = Pending(lambda: counted)
        self._average()
        # All ranks now hold the same gradient, so they unscale, skip and clip alike.
        self.scaler.unscale_(self.optimizer.inner)
        norm = self.optimizer.norm(rates)
        self.gradient_norm = norm.item()  # The step's one wait for the device.
        if finite := math.isfinite(self.gradient_norm):
            self.optimizer.step(rates, norm)
        self.failures = self._conclude(finite, self.failures)
        return Outcome(finite, Votes.counted(tally()), place.last)
