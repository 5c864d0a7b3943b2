"""The learning rate, drop-path and image size, as functions of progress. Epochs count from 0."""

import math

from config.options import Options

LINEAR_TAIL = 5  # The linear schedule spends this many last epochs on its final step down.


def _decay(options: Options, epoch: int, start: float) -> float:
    """The share of the peak in `epoch`, for a decay that counts from epoch `start`."""
    assert options.gamma is not None
    if options.scheduler == "multistep":
        return options.gamma ** sum(epoch >= milestone for milestone in options.milestones)
    elapsed = max(epoch - start, 0)
    if options.scheduler == "step":
        return options.gamma ** (elapsed // options.decay_period)
    if options.scheduler == "cosine":
        span = options.epochs - (options.warmup_epochs if options.warmup == "smooth" else 0)
        return (1 + math.cos(math.pi * min(elapsed / span, 1))) / 2
    span = options.epochs - start
    main = span - LINEAR_TAIL
    if main < 1:
        return (span - elapsed) / span
    return (main - elapsed) / main if elapsed < main else (span - elapsed) / (LINEAR_TAIL * main)


def learning_rate(options: Options, epoch: int, step: int, steps_per_epoch: int) -> float:
    """The rate for a step, counted from 0 within its epoch. Decay moves once an epoch."""
    peak, warmup, low = options.peak_lr, options.warmup_epochs, options.warmup_from
    assert peak is not None and low is not None
    if options.warmup == "smooth":
        time = min(epoch + (step + 1) / steps_per_epoch, epoch + 1)
        if time <= warmup:
            return peak * (low + (1 - low) * time / warmup)
        # As in MSR-DARTS, decay counts from the last epoch of warm-up.
        return peak * _decay(options, epoch, start=max(warmup - 1, 0))
    if epoch >= warmup:
        return peak * _decay(options, epoch, start=0)
    along = _decay(options, epoch, start=0) if options.warmup == "decaying-stairs" else 1
    return peak * along * min((epoch + 1) / warmup, 1)


def drop_path_rate(options: Options, epoch: int) -> float:
    return options.drop_path_prob * epoch / options.epochs


def image_size(options: Options, epoch: int) -> int:
    """Grows in four equal stages over the first 80% of the run, on a grid of 16 px."""
    full = options.image_size
    assert full is not None
    stage = min(int(epoch / (0.8 * options.epochs) * 4), 4) if epoch < options.epochs - 1 else 4
    if stage == 4 or options.start_size == 1 or options.network == "cifar":
        return full
    share = options.start_size + (1 - options.start_size) * stage / 4
    return min(full, max(32, 16 * round(share * full / 16)))
