"""Distributed evaluation that scores every image exactly once, in fp32, at any number of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvdarts.exchange.world import World
from hvdarts.inference.loss import NetworkOutputs, batch_metrics, summed_loss, top_predictions
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.loader import BatchLoader
from hvdarts.loaders.batches.sampler import evaluation_rounds
from hvdarts.loaders.batches.worker import DAMAGED_LABEL, BatchRequest
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.progress import balanced_top1_suffix
from hvdarts.runtime.machine import exact_fp32

# Called after each round of evaluation, in which every rank scores at most one batch. It receives
# the number of rounds done and their total, and returns True to ask for a stop.
AfterRound = Callable[[int, int], bool]


@dataclass(frozen=True)
class Score:
    """The accuracy and mean loss of a network on one split of a data set."""

    top1: float  # Percent.
    top5: float
    loss: float
    images: int
    damaged: int  # The number of unreadable images, which were left out.
    balanced_top1: float | None = None  # The mean of the per-class top-1 accuracies.
    # The percentage of images in the largest class. None if all classes have the same size.
    commonest_share: float | None = None

    def as_row(self, prefix: str) -> dict[str, float]:
        """Return the metrics as a dict, leaving out None values. Each key starts with `prefix`."""
        names = ("loss", "top1", "top5", "images", "damaged", "balanced_top1", "commonest_share")
        return {prefix + n: getattr(self, n) for n in names if getattr(self, n) is not None}

    def __str__(self) -> str:
        left_out = f" ({self.damaged:,} damaged left out)" if self.damaged else ""
        return (
            f"top-1 {self.top1:.2f}%, top-5 {self.top5:.2f}%, loss {self.loss:.4f} "
            f"on {self.images:,} images{left_out}{balanced_top1_suffix(self.as_row('val_'))}"
        )

    def warning(self, classes: int) -> str | None:
        """Return a warning if this score is near chance or the loss is not finite, or else None."""
        imbalance = self.balanced_top1, self.commonest_share
        return score_warning(self.top1, self.loss, self.images, classes, *imbalance)


def _is_near_chance(score: float, chance: float, images: int) -> bool:
    """Return whether the accuracy `score` is little better than random guessing.

    `score` and `chance` are percentages, and `images` is the number of images scored.
    """
    chance_fraction = chance / 100
    # The margin is two standard errors, plus up to two percentage points.
    margin = 2 * math.sqrt(chance_fraction * (1 - chance_fraction) / max(images, 1)) + min(
        2 * chance_fraction, 0.02
    )
    return score / 100 <= chance_fraction + min(margin, (1 - chance_fraction) / 2)


def score_warning(
    top1: float,
    loss: float | None,
    images: int,
    classes: int,
    balanced: float | None = None,
    commonest: float | None = None,
) -> str | None:
    """Return a warning if a top-1 accuracy is near chance or the loss is not finite, or else None.

    For imbalanced classes, pass the mean per-class top-1 as `balanced` and the percentage of images
    in the largest class as `commonest`.
    """
    if loss is None or not math.isfinite(loss):
        return "The network's outputs are not finite, so its top-1 and top-5 mean nothing."
    if classes == 1:
        return None
    chance = 100 / classes
    if (
        commonest
        and balanced is not None
        and top1 > chance
        and _is_near_chance(balanced, chance, images)
    ):
        return (
            f"A top-1 of {top1:.2f}% is near chance: always answering the commonest class scores "
            f"{commonest:.2f}%, and the balanced top-1 is {balanced:.2f}%. Train for longer, or "
            "with --balance."
        )
    if not _is_near_chance(top1, chance, images):
        return None
    return (
        f"A top-1 of {top1:.2f}% is near chance ({chance:.2f}%). The usual causes are too "
        "little training, too high a learning rate, or labels that belong to other images. For a "
        "checkpoint of another program, also check --arch, --class-order, --mean, --std and "
        "--image-size."
    )


def _count_by_class(counts: Tensor, logits: Tensor, labels: Tensor) -> None:
    """Add one batch to the per-class totals in `counts`, a 2 × classes tensor.

    Row 0 counts correct top-1 predictions, and row 1 counts images. This does not wait for the GPU.
    """
    predictions = top_predictions(logits)[:, 0]
    increments = torch.stack([predictions == labels, labels != DAMAGED_LABEL])
    counts.index_add_(1, labels.clamp_min(0), increments.to(counts.dtype))


@dataclass(frozen=True)
class Evaluator:
    """Computes a network's accuracy and loss on a data split, dividing the batches among ranks."""

    world: World
    loader: BatchLoader
    augmenter: Augmenter
    ledger: DamagedImageTracker
    batch_size: int
    split: str = "val"  # The split's key in the loader and the ledger.
    subset: np.ndarray | None = None  # The indices of the images to score, if not all.

    @torch.no_grad()
    def score(
        self,
        network: Callable[[Tensor], NetworkOutputs],
        after_round: AfterRound = lambda done, total: False,
        observe: Callable[[np.ndarray, Tensor, Tensor], None] | None = None,
    ) -> Score | None:
        """Return the accuracy and loss of `network` on the whole split. All ranks must call this.

        The network must be in evaluation mode. `observe` receives each batch's image indices,
        logits and labels. `after_round(done, total)` is called after each batch, and can return
        True to stop early. The result is None after an early stop, a storage failure or too many
        unreadable images.
        """
        world, split = self.world, self.split
        images, classes = len(self.ledger.sources[split]), len(self.ledger.sources[split].classes)
        images = images if self.subset is None else len(self.subset)
        rounds = list(evaluation_rounds(images, self.batch_size, world.rank, world.size))
        rounds = rounds if self.subset is None else [self.subset[indices] for indices in rounds]
        batches = self.loader.batches(
            [BatchRequest(split, indices) for indices in rounds if len(indices)]
        )
        sums = torch.zeros(4, dtype=torch.float64, device=self.loader.device)
        by_class = sums.new_zeros(2, classes)
        for done, indices in enumerate(rounds, 1):
            if len(indices):
                batch = next(batches)
                self.ledger.record(split, batch.damaged, batch.outage)
                torch.manual_seed(int(indices[0]))  # For random operations, such as `noise`.
                with exact_fp32():
                    logits, _ = network(self.augmenter(batch.images))
                sums += batch_metrics(summed_loss(logits, batch.labels), logits, batch.labels)
                _count_by_class(by_class, logits, batch.labels)
                if observe:
                    observe(indices, logits, batch.labels)
            flags = [
                after_round(done, len(rounds)),
                len(self.ledger.pending),
                bool(self.ledger.outage),
            ]
            stop, damaged, outage = world.sum(torch.tensor(flags, dtype=torch.int32)).tolist()
            if damaged:
                self.ledger.synchronize(world)
            if outage or self.ledger.limit_error or (stop and done < len(rounds)):
                return None
        loss, top1, top5, count = world.sum(sums.cpu()).tolist()
        hits, totals = world.sum(by_class.cpu())
        denominator, class_accuracies = max(count, 1), (hits / totals)[totals > 0]
        is_imbalanced = len(totals[totals > 0].unique()) > 1
        return Score(
            100 * top1 / denominator,
            100 * top5 / denominator,
            loss / denominator,
            int(count),
            images - int(count),
            100 * class_accuracies.sum().item() / max(len(class_accuracies), 1),
            100 * totals.max().item() / denominator if is_imbalanced else None,
        )
