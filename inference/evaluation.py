"""Exact validation: every image once, in fp32, at any number of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdarts.exchange.world import World
from hvdarts.inference.loss import Outputs, figures, summed_loss
from hvdarts.loaders.batches.augment import Augmenter
from hvdarts.loaders.batches.loader import Loader
from hvdarts.loaders.batches.sampler import evaluation_rounds
from hvdarts.loaders.batches.worker import DAMAGED, Order
from hvdarts.runfolder.damage import DamageLedger
from hvdarts.runfolder.progress import balanced_words
from hvdarts.runtime.machine import exact_fp32

AfterRound = Callable[[int, int], bool]  # Gets the rounds done and in all; True asks to stop.


@dataclass(frozen=True)
class Score:
    top1: float  # Percent.
    top5: float
    loss: float
    images: int
    damaged: int  # Images left out.
    balanced_top1: float | None = None  # The mean of the classes' own top-1.
    commonest_share: float | None = None  # Percent of the images. None if the classes are even.

    def fields(self, prefix: str) -> dict[str, float]:
        names = ("loss", "top1", "top5", "images", "damaged", "balanced_top1", "commonest_share")
        return {prefix + n: getattr(self, n) for n in names if getattr(self, n) is not None}

    def __str__(self) -> str:
        left_out = f" ({self.damaged:,} damaged left out)" if self.damaged else ""
        return (
            f"top-1 {self.top1:.2f}%, top-5 {self.top5:.2f}%, loss {self.loss:.4f} "
            f"on {self.images:,} images{left_out}{balanced_words(self.fields('val_'))}"
        )

    def doubt(self, classes: int) -> str | None:
        uneven = self.balanced_top1, self.commonest_share
        return doubt_about(self.top1, self.loss, self.images, classes, *uneven)


def _near(score: float, chance: float, images: int) -> bool:
    """Both are percent."""
    share = chance / 100
    margin = 2 * math.sqrt(share * (1 - share) / max(images, 1)) + min(2 * share, 0.02)
    return score / 100 <= share + min(margin, (1 - share) / 2)


def doubt_about(
    top1: float,
    loss: float | None,
    images: int,
    classes: int,
    balanced: float | None = None,
    commonest: float | None = None,
) -> str | None:
    """The last net under a false score: a trained network should do better than guessing."""
    if loss is None or not math.isfinite(loss):
        return "The network's outputs are not finite, so its top-1 and top-5 mean nothing."
    if classes == 1:
        return None
    chance = 100 / classes
    if commonest and balanced is not None and top1 > chance and _near(balanced, chance, images):
        return (
            f"A top-1 of {top1:.2f}% is near chance: always answering the commonest class scores "
            f"{commonest:.2f}%, and the balanced top-1 is {balanced:.2f}%. Train for longer, or "
            "with --balance."
        )
    if not _near(top1, chance, images):
        return None
    return (
        f"A top-1 of {top1:.2f}% is near chance ({chance:.2f}%). The usual causes: labels "
        "that belong to other images; another order of classes (--class-order) or other --mean, "
        "--std or --image-size than in training; another --arch; too little training, or too "
        "high a rate."
    )


def _count_by_class(counts: Tensor, logits: Tensor, labels: Tensor) -> None:
    """Add each class's hits and images to the two rows, with no wait for the device."""
    guesses = logits.topk(min(5, logits.shape[1])).indices[:, 0]  # Ties fall as in `figures`.
    found = torch.stack([guesses == labels, labels != DAMAGED])
    counts.index_add_(1, labels.clamp_min(0), found.to(counts.dtype))


@dataclass(frozen=True)
class Evaluator:
    world: World
    loader: Loader
    augmenter: Augmenter
    ledger: DamageLedger
    batch_size: int
    split: str = "val"  # Its name in the loader and the ledger.

    @torch.no_grad()
    def score(
        self,
        network: Callable[[Tensor], Outputs],
        after_round: AfterRound = lambda done, total: False,
        observe: Callable[[Tensor, Tensor], None] = lambda logits, labels: None,
    ) -> Score | None:
        """Of a network in evaluation mode. None if any rank's `after_round` or `ledger` ends it."""
        world, split = self.world, self.split
        images, classes = len(self.ledger.sources[split]), len(self.ledger.sources[split].classes)
        rounds = list(evaluation_rounds(images, self.batch_size, world.rank, world.size))
        batches = self.loader.batches([Order(split, indices) for indices in rounds if len(indices)])
        sums = torch.zeros(4, dtype=torch.float64, device=self.loader.device)
        by_class = sums.new_zeros(2, classes)
        for done, indices in enumerate(rounds, 1):
            if len(indices):
                batch = next(batches)
                self.ledger.note(split, batch.damaged, batch.outage)
                torch.manual_seed(int(indices[0]))  # For a network that draws, as noise does.
                with exact_fp32():
                    logits, _ = network(self.augmenter(batch.images))
                sums += figures(summed_loss(logits, batch.labels), logits, batch.labels)
                _count_by_class(by_class, logits, batch.labels)
                observe(logits, batch.labels)
            wishes = [
                after_round(done, len(rounds)),
                len(self.ledger.pending),
                bool(self.ledger.outage),
            ]
            stop, damaged, outage = world.sum(torch.tensor(wishes, dtype=torch.int32)).tolist()
            if damaged:
                self.ledger.share(world)
            if outage or self.ledger.excess or (stop and done < len(rounds)):
                return None
        loss, top1, top5, count = world.sum(sums.cpu()).tolist()
        hits, totals = world.sum(by_class.cpu())
        counted, shares = max(count, 1), (hits / totals)[totals > 0]
        return Score(
            100 * top1 / counted,
            100 * top5 / counted,
            loss / counted,
            int(count),
            images - int(count),
            100 * shares.sum().item() / max(len(shares), 1),
            100 * totals.max().item() / counted if len(totals[totals > 0].unique()) > 1 else None,
        )
