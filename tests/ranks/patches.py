"""Patches with which tests observe or alter the micro-batches of a training run."""

import os
from unittest import mock

import torch

from hvdarts.exchange.launcher import launched_rank
from hvdarts.training.data import TrainingData

RANK = launched_rank()
IS_LAST = int(os.environ.get("HOROVOD_SIZE") or os.environ.get("WORLD_SIZE", 1)) == RANK + 1


def frozen_batch_norm():
    """Return a context manager that keeps every BatchNorm2d in evaluation mode.

    A step then gives the same result however its batch is split.
    """
    return mock.patch.object(
        torch.nn.BatchNorm2d, "train", lambda self, mode=True: torch.nn.Module.train(self, False)
    )


def before_each_micro_batch(action):
    """Return a replacement for `TrainingData.feed` that calls `action(batch, epoch)` on each batch.

    The call comes just before the task uses the micro-batch.
    """
    real_feed = TrainingData.feed

    def feed(self, steps, epoch, *others):
        batches = real_feed(self, steps, epoch, *others)

        class Watched:
            prefetch = batches.prefetch

            def __next__(self):
                batch = next(batches)
                action(batch, epoch)
                return batch

        return Watched()

    return feed
