"""The learning rate, drop-path and image size, as functions of progress. Epochs count from 0."""

import math
from dataclasses import dataclass

from hvdarts.config.options import AidOptions
from hvdarts.exchange.optimizer import Rates

LINEAR_TAIL = 5  # The linear schedule spends this many last epochs on its final step down.


@dataclass(frozen=True, kw_only=True)
class Schedule(AidOptions):
    """Its fields are the options of the same names."""

    epochs: int
    peak_lr: float
    scheduler: str
    warmup: str
    warmup_epochs: float
    warmup_from: float
    gamma: float
    learning_rate_min: float
    decay_period: int
    milestones: tuple[int, ...]
    network: str
    image_size: int

    def _decay(self, epoch: int, start: float) -> float:
        """The share of the peak in `epoch`, for a decay that counts from epoch `start`."""
        if self.scheduler == "multistep":
            return self.gamma ** sum(epoch >= milestone for milestone in self.milestones)
        elapsed = max(epoch - start, 0)
        if self.scheduler == "step":
            return self.gamma ** (elapsed // self.decay_period)
        if self.scheduler == "cosine":
            span = self.epochs - (self.warmup_epochs if self.warmup == "smooth" else 0)
            if elapsed > span - 1e-9 and self.schedule_version > 1:
                elapsed = span - min(span, 1) / 2  # The last epoch would run at rate 0.
            return (1 + math.cos(math.pi * min(elapsed / span, 1))) / 2
        if self.scheduler != "linear":
            raise ValueError(f"no decay is written for {self.scheduler}")
        span = self.epochs - start
        main = span - LINEAR_TAIL
        if main < 1:
            return (span - elapsed) / span
        return (
            (main - elapsed) / main if elapsed < main else (span - elapsed) / (LINEAR_TAIL * main)
        )

    def _decayed(self, epoch: int, start: float) -> float:
        least = self.learning_rate_min
        return least + (self.peak_lr - least) * self._decay(epoch, start)

    def rate(self, epoch: int, step: int = 0, steps_per_epoch: int = 1) -> float:
        """The rate for a step, counted from 0 within its epoch. Decay moves once an epoch."""
        peak, warmup, low = self.peak_lr, self.warmup_epochs, self.warmup_from
        if self.warmup == "smooth":
            time = min(epoch + (step + 1) / steps_per_epoch, epoch + 1)
            if time <= warmup:
                return peak * (low + (1 - low) * time / warmup)
            # As in MSR-DARTS, decay counts from the last epoch of warm-up.
            return self._decayed(epoch, start=max(warmup - 1, 0))
        if epoch >= warmup:
            return self._decayed(epoch, start=0)
        along = self._decay(epoch, start=0) if self.warmup == "decaying-stairs" else 1
        return peak * along * min((epoch + 1) / warmup, 1)

    def rates(self, epoch: int, step: int, steps_per_epoch: int) -> Rates:
        return Rates(self.rate(epoch, step, steps_per_epoch), head_only=epoch < self.freeze_epochs)

    def drop_path_rate(self, epoch: int) -> float:
        return self.drop_path_prob * epoch / self.epochs

    def image_size_in(self, epoch: int) -> int:
        """Grows in four equal stages over the first 80% of the run, on a grid of 16 px."""
        length = min(self.growth_epochs or self.epochs, self.epochs)
        stage = min(int(epoch / (0.8 * length) * 4), 4) if epoch < length - 1 else 4
        if stage == 4 or self.start_size == 1 or self.network == "cifar":
            return self.image_size
        share = self.start_size + (1 - self.start_size) * stage / 4
        return min(self.image_size, max(32, 16 * round(share * self.image_size / 16)))

    def image_sizes(self) -> set[int]:
        """Return every size that `image_size_in` gives during the run."""
        length = min(self.growth_epochs or self.epochs, self.epochs)
        epochs = range(0, length, max(length // 100, 1))  # A stage lasts a fifth of the length.
        return {self.image_size, *map(self.image_size_in, epochs)}
