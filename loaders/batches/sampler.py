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

    The epoch has `len(labels)` samples, so the images of small classes repeat. The k-th repeat of
    image i is returned as `i + k * len(labels)`. Augmentation is seeded by this index, so each
    repeat looks different. The integers in `keys` are the seed for shuffling.
    """
    images, shuffled = len(labels), permutation((*keys, 0), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    # The classes take turns. A class repeats an image only after all its images have been used.
    rounds, positions = np.divmod(np.arange(images), len(counts))
    classes = permutation((*keys, 1), len(counts))[positions]  # The last round may be partial.
    repeats, members = np.divmod(rounds, counts[classes])
    return by_class[starts[classes] + members] + repeats * images


@dataclass(frozen=True, kw_only=True)
class EpochSampler:
    """Divides each epoch into global batches, and gives one rank its share as micro-batches.

    The fields `workers` and `worker` refer to training ranks, not to DataLoader processes.
    """

    images: int
    global_batch: int
    max_micro_batch: int  # The largest micro-batch wanted. No micro-batch is cut below two images.
    workers: int = 1
    worker: int | None = 0  # None for a rank that counts the steps but takes no images.
    seed: int = 0
    balance: np.ndarray | None = field(default=None, compare=False)  # All labels, for --balance.

    def batch_size_at(self, cursor: int) -> int:
        """Return the size of the next global batch, after `cursor` samples of the epoch are used.

        Returns 0 if the epoch is over. A last batch with fewer than two images per rank is dropped.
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
        """Return the possible numbers of micro-batches per rank, and their possible sizes.

        Both are sorted lists, for a full global batch. For example, ([2], [16, 17]) means that
        every rank gets 2 micro-batches, of 16 or 17 images each.
        """
        shares = {self.global_batch // self.workers, -(-self.global_batch // self.workers)}
        counts = {share: self.micro_batch_count(share) for share in shares}
        sizes = {size for share, n in counts.items() for size in (share // n, -(-share // n))}
        return sorted(set(counts.values())), sorted(sizes)

    def local_micro_batch_sizes(self) -> set[int]:
        """Return every micro-batch size that this rank gets during a whole epoch."""
        last = self.batch_size_at(self.images // self.global_batch * self.global_batch)
        steps = (np.arange(samples) for samples in (self.global_batch, last) if samples)
        return {len(indices) for step in steps for indices in self._local_micro_batches(step)}

    def order(self, epoch: int) -> np.ndarray:
        """Return the sample indices of a whole epoch, for all ranks together."""
        order = permutation((self.seed, Purpose.ORDER, epoch), self.images)
        if self.balance is None:
            return order
        return balanced_samples(self.balance, (self.seed, Purpose.BALANCE, epoch))[order]

    def steps(self, epoch: int, cursor: int = 0) -> Iterator[StepSamples]:
        """Yield this rank's samples for each step of `epoch`.

        To resume partway, pass as `cursor` the number of samples that all ranks have already used.
        """
        order = self.order(epoch)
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
        """Return how many samples of the epoch will have been used after `steps` more steps.

        `cursor` is the number used so far. `steps` may be negative. The result is capped at the
        size of the epoch.
        """
        return min((-(-cursor // self.global_batch) + steps) * self.global_batch, self.images)


def evaluation_rounds(images: int, batch: int, rank: int, ranks: int) -> Iterator[np.ndarray]:
    """Yield the image indices of each batch that `rank` evaluates.

    Whole batches are dealt to the ranks in turn, so a batch's content does not depend on the number
    of ranks. Every rank gets the same number of batches, so a rank's last batch may be empty.
    """
    for start in range(0, images, batch * ranks):
        first = start + rank * batch
        yield np.arange(first, min(first + batch, images))
