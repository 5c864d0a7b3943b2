"""An exponential moving average of the weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.world import World


class MovingAverage:
    """An exponential moving average (EMA) of a network's weights and BatchNorm statistics.

    With a decay of 0 it is switched off, and takes no memory.
    """

    def __init__(self, flat: FlatNetwork, global_weights: Tensor, decay: float) -> None:
        self.flat, self.decay = flat, decay
        self._sources = [global_weights, flat.statistics] if decay else []
        self._live = [flat.weights, flat.statistics] if decay else []
        self.vectors = [vector.clone() for vector in self._live]

    def update(self, step: int) -> None:
        """Move the moving average towards the current weights and BatchNorm statistics.

        `step` is the number of the optimizer step just taken, counted from 1. Early steps use a
        lower decay.
        """
        # The decay starts lower, or the random initial weights would linger for thousands of steps.
        decay = min(self.decay, step / (step + 9))
        for average, followed in zip(self.vectors, self._sources, strict=True):
            average.lerp_(followed, 1 - decay)

    def reset(self, statistics: Tensor | None = None) -> None:
        """Reset the moving average to the network's current weights and BatchNorm statistics.

        If `statistics` is given, it is used in place of the network's BatchNorm statistics.
        """
        for average, live in zip(self.vectors, self._live, strict=True):
            average.copy_(live)
        if self.decay and statistics is not None:
            self.vectors[1].copy_(self.flat.pad_statistics(statistics))

    @contextmanager
    def applied(self, world: World) -> Iterator[Tensor | None]:
        """Load the averaged weights and BatchNorm statistics into the network for a `with` block.

        Yields the moving average of each rank's BatchNorm statistics, as a tensor with one row per
        rank. The network gets the mean of those rows. Yields None if the moving average is switched
        off. All ranks must call this.
        """
        if not self.decay:
            yield None
            return
        weights, statistics = self._live
        backup = weights.clone(), statistics.clone()
        rows = world.stack(self.flat.unpad_statistics(self.vectors[1]))
        weights.copy_(self.vectors[0])
        statistics.copy_(self.flat.pad_statistics(rows.double().mean(0)))
        try:
            yield rows
        finally:
            weights.copy_(backup[0])
            statistics.copy_(backup[1])
