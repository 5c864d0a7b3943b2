"""Records the network's prediction for every scored image, and summarises its mistakes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdarts.exchange.world import World
from hvdarts.inference.loss import top_predictions
from hvdarts.loaders.batches.worker import DAMAGED_LABEL

MAX_CONFUSED_PAIRS = 10  # This many pairs of confused classes are listed.


@dataclass(frozen=True)
class Predictions:
    """The label, predicted class and confidence of each image of a split, in the split's order."""

    class_names: list[str]
    labels: np.ndarray
    predicted: np.ndarray  # DAMAGED_LABEL for an image that could not be read.
    confidences: np.ndarray  # The softmax probability of the predicted class.

    def most_confident_mistakes(self) -> np.ndarray:
        """Return the indices of all misclassified images, from the most confident to the least."""
        is_wrong = (self.predicted != self.labels) & (self.predicted != DAMAGED_LABEL)
        wrong = np.flatnonzero(is_wrong)
        return wrong[np.argsort(-self.confidences[wrong], kind="stable")]

    def per_class_report(self) -> dict[str, list[dict[str, Any]]]:
        """Return the accuracy of each class, and the most confused pairs of classes."""
        is_scored, names = self.predicted != DAMAGED_LABEL, self.class_names
        labels, predicted = self.labels[is_scored].tolist(), self.predicted[is_scored].tolist()
        pairs, totals = Counter(zip(labels, predicted, strict=True)), Counter(labels)
        wrong = sorted((-count, pair) for pair, count in pairs.items() if pair[0] != pair[1])
        return {
            "per_class": [
                {"label": names[i], "top1": 100 * pairs[i, i] / total, "images": total}
                for i, total in sorted(totals.items())
            ],
            "confused": [
                {"label": names[truth], "taken_for": names[guess], "images": -count}
                for count, (truth, guess) in wrong[:MAX_CONFUSED_PAIRS]
            ],
        }


class PredictionRecorder:
    """Keeps the predictions that one rank makes while it scores its share of a split."""

    def __init__(self) -> None:
        self._batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, indices: np.ndarray, logits: Tensor, labels: Tensor) -> None:
        """Record one batch. `indices` are the images' positions in the split."""
        predicted = top_predictions(logits)[:, 0]
        # In float64, so that very confident predictions can still be ranked.
        confidences = logits.double().softmax(1).amax(1)
        predicted = torch.where(labels == DAMAGED_LABEL, DAMAGED_LABEL, predicted)
        self._batches.append((indices, predicted.cpu().numpy(), confidences.cpu().numpy()))

    def collect(self, world: World, labels: np.ndarray, names: list[str]) -> Predictions | None:
        """Return the predictions of all ranks on rank 0, and None elsewhere. All must call this."""
        batches = [batch for of_rank in world.collect(self._batches) for batch in of_rank]
        if not world.is_main:
            return None
        indices, predicted, confidences = map(np.concatenate, zip(*batches, strict=True))
        order = indices.argsort()
        return Predictions(names, labels, predicted[order], confidences[order])
