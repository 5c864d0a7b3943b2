"""Schedules for the learning rate, the drop-path rate and the image size. Epochs count from 0."""

import math
from dataclasses import dataclass

from hvdarts.config.options import TechniqueOptions
from hvdarts.exchange.optimizer import LrSetting

LINEAR_TAIL = 5  # In its last 5 epochs, the linear schedule falls more slowly towards zero.


@dataclass(frozen=True, kw_only=True)
class Schedule(TechniqueOptions):
    """A run's learning rate, drop-path rate and image size, as pure functions of epoch and step.

    Each field holds the command-line option of the same name.
    """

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

    def _decay_factor(self, epoch: float, start: float) -> float:
        """Return the factor by which --scheduler scales the learning rate in `epoch`.

        The factor is 1 at epoch `start`, where the decay begins, and then falls towards 0.
        """
        if self.scheduler == "multistep":
            return self.gamma ** sum(epoch >= milestone for milestone in self.milestones)
        elapsed = max(epoch - start, 0)
        if self.scheduler == "triangular":
            return max(1 - elapsed / (self.epochs - start), 0)
        if self.scheduler == "step":
            return self.gamma ** (elapsed // self.decay_period)
        if self.scheduler == "cosine":
            span = self.epochs - (self.warmup_epochs if self.warmup == "smooth" else 0)
            if elapsed > span - 1e-9 and self.schedule_version > 1:
                elapsed = span - min(span, 1) / 2  # Otherwise the last epoch's lr would be 0.
            return (1 + math.cos(math.pi * min(elapsed / span, 1))) / 2
        if self.scheduler != "linear":
            raise ValueError(f"unknown scheduler {self.scheduler}")
        span = self.epochs - start
        main_span = span - LINEAR_TAIL
        if main_span < 1:
            return (span - elapsed) / span
        # Compare whole epochs. With a fractional warm-up, `elapsed` may round to just below
        # `main_span`, and that epoch would run at a learning rate of 0.
        if epoch < self.epochs - LINEAR_TAIL:
            return (main_span - elapsed) / main_span
        return (span - elapsed) / (LINEAR_TAIL * main_span)

    def _decayed_lr(self, epoch: float, start: float) -> float:
        """Return the learning rate in `epoch`, as it decays from the peak towards the minimum.

        `start` is the epoch at which the decay begins. Warm-up is not applied.
        """
        minimum = self.learning_rate_min
        return minimum + (self.peak_lr - minimum) * self._decay_factor(epoch, start)

    def lr_at(self, epoch: int, step: int = 0, steps_per_epoch: int = 1) -> float:
        """Return the learning rate at `step` of `epoch`. Both count from 0.

        Within an epoch, the rate changes only during a warm-up with --warmup smooth, and with
        --scheduler triangular.
        """
        peak, warmup, start_factor = self.peak_lr, self.warmup_epochs, self.warmup_from
        if self.warmup == "smooth":
            time = min(epoch + (step + 1) / steps_per_epoch, epoch + 1)
            if time <= warmup:
                return peak * (start_factor + (1 - start_factor) * time / warmup)
        elif epoch < warmup:
            decay = self._decay_factor(epoch, start=0) if self.warmup == "decaying-stairs" else 1
            return peak * decay * min((epoch + 1) / warmup, 1)
        if self.scheduler == "triangular":
            return self._decayed_lr(epoch + step / steps_per_epoch, start=warmup)
        # As in MSR-DARTS, decay counts from the last epoch of a smooth warm-up.
        return self._decayed_lr(epoch, start=max(warmup - 1, 0) if self.warmup == "smooth" else 0)

    def step_settings(self, epoch: int, step: int, steps_per_epoch: int) -> LrSetting:
        """Return a step's learning rate, and whether it trains only the classifier head."""
        return LrSetting(self.lr_at(epoch, step, steps_per_epoch), self.freezes_body(epoch))

    def freezes_body(self, epoch: int) -> bool:
        """Return whether `epoch` trains only the classifier."""
        return epoch < self.freeze_epochs

    def freezes_batch_norm(self, epoch: int) -> bool:
        """Return whether BatchNorm normalises with its stored statistics in `epoch`."""
        follows_body = self.freeze_batch_norm == "with-body"
        return self.freeze_batch_norm == "always" or (follows_body and self.freezes_body(epoch))

    def drop_path_rate(self, epoch: int) -> float:
        """Return the drop-path probability, which rises linearly from 0 to --drop-path-prob."""
        return self.drop_path_prob * epoch / self.epochs

    def image_size_in(self, epoch: int) -> int:
        """Return the side of the training images in `epoch`, in pixels, for progressive resizing.

        --start-size is the first size, as a fraction of the full size. The size grows from there in
        four equal stages over the first 80% of the run, rounded to multiples of 16.
        """
        length = min(self.growth_epochs or self.epochs, self.epochs)
        stage = min(int(epoch / (0.8 * length) * 4), 4) if epoch < length - 1 else 4
        if stage == 4 or self.start_size == 1 or self.network == "cifar":
            return self.image_size
        share = self.start_size + (1 - self.start_size) * stage / 4
        return min(self.image_size, max(32, 16 * round(share * self.image_size / 16)))

    def image_sizes(self) -> set[int]:
        """Return every training image size that progressive resizing uses during the run."""
        length = min(self.growth_epochs or self.epochs, self.epochs)
        epochs = range(0, length, max(length // 100, 1))  # A stage lasts a fifth of the length.
        return {self.image_size, *map(self.image_size_in, epochs)}
