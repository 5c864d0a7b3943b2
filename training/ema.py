"""An exponential moving average of the weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from hvdarts.exchange.flat import FlatNetwork
from hvdarts.exchange.world import World


class MovingAverage:
    """With a decay of 0 it does nothing and holds nothing."""

    def __init__(self, flat: FlatNetwork, global_weights: Tensor, decay: float) -> None:
        self.flat, self.decay = flat, decay
        self._followed = [global_weights, flat.statistics] if decay else []
        self._live = [flat.weights, flat.statistics] if decay else []
        self.vectors = [vector.clone() for vector in self._live]

    def update(self, step: int) -> None:
        # Early on the decay is lower, or the random start would linger for thousands of steps.
        decay = min(self.decay, step / (step + 9))
        for average, followed in zip(self.vectors, self._followed, strict=True):
            average.lerp_(followed, 1 - decay)

    def restart(self, statistics: Tensor | None = None) -> None:
        """Set the average to the network's present state, but for this rank's `statistics`."""
        for average, live in zip(self.vectors, self._live, strict=True):
            average.copy_(live)
        if self.decay and statistics is not None:
            self.vectors[1].copy_(self.flat.from_row(statistics))

    @contextmanager
    def applied(self, world: World) -> Iterator[Tensor | None]:
        """A collective. The network becomes the average. Yields each rank's own statistics."""
        if not self.decay:
            yield None
            return
        weights, statistics = self._live
        own = weights.clone(), statistics.clone()
        rows = world.stack(self.flat.to_row(self.vectors[1]))
        weights.copy_(self.vectors[0])
        statistics.copy_(self.flat.from_row(rows.double().mean(0)))
        try:
            yield rows
        finally:
            weights.copy_(own[0])
            statistics.copy_(own[1])
