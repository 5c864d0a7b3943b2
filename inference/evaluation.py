"""Exact validation: every image once, in fp32, at any number of ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from exchange.world import World
from inference.loss import figures, summed_loss
from loaders.augment import Augmenter
from loaders.batches import Order
from loaders.loader import Loader
from loaders.sampler import evaluation_rounds
from runfolder.damage import DamageLedger
from runtime.machine import exact_fp32

AfterRound = Callable[[int, int], bool]  # Gets the rounds done and in all; True asks to stop.


@dataclass(frozen=True)
class Score:
    top1: float  # Percent.
    top5: float
    loss: float
    images: int
    damaged: int  # Images left out.

    def fields(self, prefix: str) -> dict[str, float]:
        names = ("loss", "top1", "top5", "images", "damaged")
        return {prefix + name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        left_out = f" ({self.damaged:,} damaged left out)" if self.damaged else ""
        return (
            f"top-1 {self.top1:.2f}%, top-5 {self.top5:.2f}%, loss {self.loss:.4f} "
            f"on {self.images:,} images{left_out}"
        )


@dataclass(frozen=True)
class Evaluator:
    world: World
    loader: Loader
    augmenter: Augmenter
    ledger: DamageLedger
    batch_size: int

    @torch.no_grad()
    def score(
        self,
        network: nn.Module,
        after_round: AfterRound = lambda done, total: False,
        observe: Callable[[Tensor, Tensor], None] = lambda logits, labels: None,
    ) -> Score | None:
        """None if `after_round` asked, on any rank, to stop before the end."""
        world, images = self.world, len(self.ledger.sources["val"])
        rounds = list(evaluation_rounds(images, self.batch_size, world.rank, world.size))
        batches = self.loader.batches([Order("val", indices) for indices in rounds if len(indices)])
        sums = torch.zeros(4, dtype=torch.float64, device=self.loader.device)
        network.eval()
        for done, indices in enumerate(rounds, 1):
            if len(indices):
                batch = next(batches)
                self.ledger.note("val", batch.damaged)
                with exact_fp32():
                    logits, _ = network(self.augmenter(batch.images))
                sums += figures(summed_loss(logits, batch.labels), logits, batch.labels)
                observe(logits, batch.labels)
            wishes = [after_round(done, len(rounds)), len(self.ledger.pending)]
            stop, damaged = world.sum(torch.tensor(wishes, dtype=torch.int32)).tolist()
            if damaged:
                self.ledger.share(world)
            if stop and done < len(rounds):
                return None
        loss, top1, top5, count = world.sum(sums.cpu()).tolist()
        counted = max(count, 1)
        return Score(
            100 * top1 / counted,
            100 * top5 / counted,
            loss / counted,
            int(count),
            images - int(count),
        )
