"""An epoch is one seeded permutation and a cursor, the same on every rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hvdarts.utils.draws import Purpose, permutation

LEAST_PER_PASS = 2  # BatchNorm cannot train on one image.


@dataclass(frozen=True)
class Step:
    place: int  # In its epoch, from 0.
    samples: int  # In the whole global batch.
    passes: list[np.ndarray]  # This worker's samples, for each forward and backward pass.


def balanced_samples(labels: np.ndarray, keys: tuple[int, ...]) -> np.ndarray:
    """As many samples as images, from the classes in turn. A class repeats only once it is spent.

    An image's k-th repeat is the sample `index + k × images`, so that it gets draws of its own.
    """
    images, shuffled = len(labels), permutation((*keys, 0), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    turns, places = np.divmod(np.arange(images), len(counts))
    classes = permutation((*keys, 1), len(counts))[places]  # The last turn may be cut short.
    repeats, members = np.divmod(turns, counts[classes])
    return by_class[starts[classes] + members] + repeats * images


@dataclass(frozen=True, kw_only=True)
class Sampler:
    images: int
    global_batch: int
    most_per_pass: int
    workers: int = 1
    worker: int | None = 0  # None: a rank that keeps count of the steps, but takes no images.
    seed: int = 0
    balance: np.ndarray | None = field(default=None, compare=False)  # The labels to even out.

    def samples_at(self, cursor: int) -> int:
        """The size of the step that starts at `cursor`; 0 when the epoch is over."""
        samples = min(self.global_batch, self.images - cursor)
        return samples if samples >= LEAST_PER_PASS * self.workers else 0

    @property
    def steps_per_epoch(self) -> int:
        full = self.images // self.global_batch
        return full + bool(self.samples_at(full * self.global_batch))

    def passes_for(self, share: int) -> int:
        return min(math.ceil(share / self.most_per_pass), share // LEAST_PER_PASS)

    def pass_sizes(self) -> tuple[list[int], list[int]]:
        """The numbers of passes, and of images in a pass, that occur in a full step."""
        shares = {self.global_batch // self.workers, -(-self.global_batch // self.workers)}
        counts = {share: self.passes_for(share) for share in shares}
        sizes = {size for share, n in counts.items() for size in (share // n, -(-share // n))}
        return sorted(set(counts.values())), sorted(sizes)

    def own_pass_sizes(self) -> set[int]:
        """All that this worker meets in an epoch, those of a short last step included."""
        last = self.samples_at(self.images // self.global_batch * self.global_batch)
        steps = (np.arange(samples) for samples in (self.global_batch, last) if samples)
        return {len(indices) for step in steps for indices in self._own_passes(step)}

    def steps(self, epoch: int, cursor: int = 0) -> Iterator[Step]:
        order = permutation((self.seed, Purpose.ORDER, epoch), self.images)
        if self.balance is not None:
            order = balanced_samples(self.balance, (self.seed, Purpose.BALANCE, epoch))[order]
        while samples := self.samples_at(cursor):
            batch = order[cursor : cursor + samples]
            yield Step(cursor // self.global_batch, samples, self._own_passes(batch))
            cursor += samples

    def _own_passes(self, batch: np.ndarray) -> list[np.ndarray]:
        if self.worker is None:
            return []
        share = batch[self.worker :: self.workers].copy()
        return np.array_split(share, self.passes_for(len(share)))

    def moved(self, cursor: int, steps: int) -> int:
        """The cursor some steps later, or earlier, in the same epoch."""
        return min((-(-cursor // self.global_batch) + steps) * self.global_batch, self.images)


def evaluation_rounds(images: int, batch: int, rank: int, ranks: int) -> Iterator[np.ndarray]:
    """This rank's batch in each round, which may be empty in the last.

    Whole batches are dealt out, so an image has the same neighbours at any number of ranks.
    """
    for start in range(0, images, batch * ranks):
        first = start + rank * batch
        yield np.arange(first, min(first + batch, images))
