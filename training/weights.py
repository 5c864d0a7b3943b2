"""Saving and loading a network's weights together with their moving average and optimizer state."""

import torch
from torch import Tensor, nn

from hvdarts.exchange.base import Exchange
from hvdarts.runfolder.checkpoint import TrainingState
from hvdarts.runtime.exits import SharedError
from hvdarts.training.ema import MovingAverage


class WeightState:
    """Saves and loads a network's weights, their moving average and the optimizer state."""

    def __init__(self, network: nn.Module, optimizer: Exchange, ema: float = 0.0) -> None:
        self.network, self.optimizer, self.world = network, optimizer, optimizer.world
        self.average = MovingAverage(optimizer.flat, optimizer.weights, ema)

    def load_state_dict(self, saved: TrainingState | None) -> None:
        """Load the weights, their moving average and the optimizer state from `saved`.

        If `saved` is None, broadcast rank 0's initial weights instead. All ranks must call this.
        """
        # Horovod's broadcast_optimizer_state is not used, because it changes the weights of ranks
        # that have no optimizer state yet.
        if saved is None:
            self.broadcast_initial_weights()
            self.optimizer.start({})
            return
        self.network.load_state_dict(self.network.state_dict() | saved.state_dict)
        rows = () if saved.average_statistics is None else saved.average_statistics
        self.average.reset(rows[self.world.rank] if len(rows) == self.world.size else None)
        self.network.load_state_dict(saved.training_state_dict or {}, strict=False)
        self.optimizer.start(saved.exchange, saved.optimizer)

    def broadcast_initial_weights(self) -> None:
        """Start all ranks and the moving average from rank 0's weights, before the first step."""
        weights = self.optimizer.flat.weights
        weights.copy_(self.world.broadcast(weights.cpu()))
        self.average.reset()
        self.optimizer.adopt_weights()

    def state_dict(self) -> TrainingState | None:
        """Return a CPU copy of the weights, their moving average and the optimizer state.

        All ranks must call this, but ranks other than 0 get None. Raises a SharedError if the
        weights are not finite.
        """
        shared = self.optimizer.state_dict()
        with self.optimizer.consensus() as per_worker:
            if not self.world.broadcast(self.optimizer.is_finite()):
                raise SharedError(
                    "The weights are no longer finite, so they were not saved. Start a run with "
                    "a lower learning rate, or with --grad-clip."
                )
            trained = self._cpu_state_dict() if self.world.is_main and self.average.decay else None
            with self.average.applied(self.world) as rows:
                if not self.world.is_main:
                    return None
                moments = self.optimizer.optimizer_state_dict()
                return TrainingState(
                    self._cpu_state_dict(), moments, shared | per_worker, trained, rows
                )

    def _cpu_state_dict(self) -> dict[str, Tensor]:
        """Return a contiguous CPU copy of the network's state dict."""
        return {
            key: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, value in self.network.state_dict().items()
        }
