"""Decides which images each rank trains on at each step, and which it evaluates.

An epoch is one seeded permutation of the images, the same on every rank. A cursor counts how many
of them have been used, so training can resume at any step with any number of ranks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hvdarts.utils.rng import Purpose, permutation

MIN_MICRO_BATCH = 2  # BatchNorm cannot train on one image.


@dataclass(frozen=True)
class StepSamples:
    """The samples that one rank trains on in one optimizer step, split into micro-batches."""

    index_in_epoch: int  # The step's index in its epoch, from 0.
    global_size: int  # The size of the global batch, over all ranks.
    micro_batches: list[np.ndarray]  # This rank's sample indices, one array for each micro-batch.


def balanced_samples(labels: np.ndarray, keys: tuple[int, ...]) -> np.ndarray:
    """Return one epoch of sample indices in which all classes occur equally often.

    There are as many samples as images, taken from the classes in turn. A class repeats an image
    only after all its images have been used. An image's k-th repeat has the index `index + k ×
    images`, so that it is augmented differently. `keys` seed the shuffling.
    """
    images, shuffled = len(labels), permutation((*keys, 0), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rounds, positions = np.divmod(np.arange(images), len(counts))
    classes = permutation((*keys, 1), len(counts))[positions]  # The last round may be partial.
    repeats, members = np.divmod(rounds, counts[classes])
    return by_class[starts[classes] + members] + repeats * images


@dataclass(frozen=True, kw_only=True)
class EpochSampler:
    """Divides each epoch into global batches, and gives one rank its share as micro-batches.

    A "worker" here is a rank that trains, and not a loader process.
    """

    images: int
    global_batch: int
    max_micro_batch: int  # The largest micro-batch wanted. No micro-batch is cut below two images.
    workers: int = 1
    worker: int | None = 0  # None for a rank that counts the steps but takes no images.
    seed: int = 0
    balance: np.ndarray | None = field(default=None, compare=False)  # All labels, for --balance.

    def batch_size_at(self, cursor: int) -> int:
        """Return the size of the global batch that starts at `cursor`, or 0 if the epoch is over.

        A last batch with fewer than two images for each worker is dropped.
        """
        samples = min(self.global_batch, self.images - cursor)
        return samples if samples >= MIN_MICRO_BATCH * self.workers else 0

    @property
    def steps_per_epoch(self) -> int:
        full = self.images // self.global_batch
        return full + bool(self.batch_size_at(full * self.global_batch))

    def micro_batch_count(self, local_batch: int) -> int:
        """Return the number of micro-batches into which a rank splits its `local_batch` images."""
        return min(math.ceil(local_batch / self.max_micro_batch), local_batch // MIN_MICRO_BATCH)

    def micro_batch_counts_and_sizes(self) -> tuple[list[int], list[int]]:
        """Return the micro-batch counts and the micro-batch sizes that occur on any rank in a full
        step.
        """
        shares = {self.global_batch // self.workers, -(-self.global_batch // self.workers)}
        counts = {share: self.micro_batch_count(share) for share in shares}
        sizes = {size for share, n in counts.items() for size in (share // n, -(-share // n))}
        return sorted(set(counts.values())), sorted(sizes)

    def local_micro_batch_sizes(self) -> set[int]:
        """Return every micro-batch size that this rank gets in an epoch, including a short last
        step.
        """
        last = self.batch_size_at(self.images // self.global_batch * self.global_batch)
        steps = (np.arange(samples) for samples in (self.global_batch, last) if samples)
        return {len(indices) for step in steps for indices in self._local_micro_batches(step)}

    def steps(self, epoch: int, cursor: int = 0) -> Iterator[StepSamples]:
        """Yield this rank's samples for each remaining step of `epoch`, starting at sample
        `cursor`.
        """
        order = permutation((self.seed, Purpose.ORDER, epoch), self.images)
        if self.balance is not None:
            order = balanced_samples(self.balance, (self.seed, Purpose.BALANCE, epoch))[order]
        while samples := self.batch_size_at(cursor):
            batch = order[cursor : cursor + samples]
            yield StepSamples(
                cursor // self.global_batch, samples, self._local_micro_batches(batch)
            )
            cursor += samples

    def _local_micro_batches(self, batch: np.ndarray) -> list[np.ndarray]:
        """Return this rank's share of a global batch, split into micro-batches."""
        if self.worker is None:
            return []
        share = batch[self.worker :: self.workers].copy()
        return np.array_split(share, self.micro_batch_count(len(share)))

    def advance_cursor(self, cursor: int, steps: int) -> int:
        """Return the cursor `steps` steps after `cursor` in the same epoch. `steps` may be
        negative.
        """
        return min((-(-cursor // self.global_batch) + steps) * self.global_batch, self.images)


def evaluation_rounds(images: int, batch: int, rank: int, ranks: int) -> Iterator[np.ndarray]:
    """Yield the image indices that `rank` evaluates in each round. The last batch may be empty.

    Whole batches are assigned to ranks, so an image is in the same batch at any number of ranks.
    """
    for start in range(0, images, batch * ranks):
        first = start + rank * batch
        yield np.arange(first, min(first + batch, images))
