"""The default distributed optimizer, which averages the gradient over all ranks at every step.

Under horovodrun it uses Horovod's DistributedOptimizer. Under torchrun it uses a single all-reduce
for the whole gradient.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from hvdarts.exchange.base import ControlFlags, Exchange, UpdateResult, WorkerPosition
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.optimizer import LrSetting, OptimizerSettings
from hvdarts.exchange.torch_world import TorchWorld
from hvdarts.exchange.world import PendingCollective, World


class AllReduce(Exchange):
    """Synchronous data-parallel training: every rank applies the mean of all ranks' gradients."""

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

    def step(
        self,
        lr_setting: LrSetting,
        control: ControlFlags,
        position: WorkerPosition = WorkerPosition(),
    ) -> UpdateResult:
        self._propagate_nonfinite_statistics()
        pending_flags = self.world.start_sum(control.to_tensor())
        if self.flat.gradient.is_cuda:
            # Finish this CPU collective first: it fails at once on a dead rank, where NCCL hangs.
            flag_sum = pending_flags()
            pending_flags = PendingCollective(lambda: flag_sum)
        self._average()
        # All ranks now hold the same gradient, so they unscale, skip and clip alike.
        self.scaler.unscale_(self.optimizer.inner)
        norm = self.optimizer.compute_gradient_norm(lr_setting)
        self.gradient_norm = norm.item()  # The step's one wait for the device.
        finite = math.isfinite(self.gradient_norm)
        if finite:
            self.optimizer.step(lr_setting, norm)
        self.failures = self._update_scaler(finite, self.failures)
        return UpdateResult(finite, ControlFlags.from_sum(pending_flags()), position.is_last)
