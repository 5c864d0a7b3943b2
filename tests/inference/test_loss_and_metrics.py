"""Tests of the loss, the accuracy counts and class matching, against hand-computed values."""

import numpy as np
import pytest
import torch

from hvdarts.inference.loss import SmoothedCrossEntropy, batch_metrics
from hvdarts.loaders.batches.worker import DAMAGED_LABEL
from hvdarts.loaders.files.source import ArrayStore, NameList, source_from_labels
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.utils.errors import UsageError


def test_top_1_and_top_5_hits_follow_the_rank_of_the_labels_logit():
    logits = torch.tensor([[7.0, 6, 5, 4, 3, 2, 1, 0]] * 6).roll(3, 1)
    labels = torch.tensor([3, 4, 7, 0, 2, DAMAGED_LABEL])  # Ranked 1st, 2nd, 5th, 6th and last.
    assert batch_metrics(torch.tensor(9.0), logits, labels).tolist() == [9, 1, 3, 5]


def test_mixup_loss_weights_both_labels_by_their_shares():
    logits = np.array([[2.0, 0, -1], [0, 1, 3]])
    negative_log_probs = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
    targets = 0.9 * np.array([[0.7, 0.3, 0], [0.3, 0.7, 0]]) + 0.1 / 3
    loss = SmoothedCrossEntropy(label_smooth=0.1, auxiliary_weight=0.4, mixup=1)
    actual = loss((torch.tensor(logits),) * 2, torch.tensor([0, 1]), torch.tensor(0.7))
    assert actual.item() == pytest.approx(1.4 * (targets * negative_log_probs).sum())


def source_of(*labels):
    """Return an image source with one dummy image for each label."""
    return source_from_labels(NameList.from_strings(labels), labels, ArrayStore(np.zeros(0)))


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["fox", "cat", "fox"], ["fox", "dog", "cat"], [0, 2, 0]),
        (["2", "0"], ["cat", "dog", "fox"], [2, 0]),
    ],
)
def test_classes_are_matched_by_name_or_else_by_number(labels, classes, expected):
    assert match_classes(source_of(*labels), classes, "").labels.tolist() == expected


@pytest.mark.parametrize("labels", [["cat", "owl"], ["0", "3"]])
def test_class_unknown_to_the_network_is_refused(labels):
    with pytest.raises(UsageError, match=labels[1]):
        match_classes(source_of(*labels), ["cat", "dog", "fox"], "")
