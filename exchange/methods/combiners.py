"""Rules for merging the workers' messages that tolerate a few faulty workers.

Ties go to the lowest rank.
"""

import torch
from torch import Tensor

CombinerResult = tuple[Tensor, list[int] | None]  # The result, and the workers that were left out.


def _squared_distances(messages: Tensor, point: Tensor) -> Tensor:
    """Return each message's squared distance from `point`.

    It is computed in float64, since a faulty worker's squares can overflow float32.
    """
    point = point.double()
    return torch.stack([(message - point).square().sum() for message in messages])


def trimmed_mean(messages: Tensor, tolerate: int) -> CombinerResult:
    """Return each entry's mean over the workers, without the `tolerate` highest and lowest."""
    return messages.sort(0).values[tolerate : len(messages) - tolerate].mean(0), None


def median(messages: Tensor, tolerate: int) -> CombinerResult:
    """Return each entry's median over the workers."""
    return trimmed_mean(messages, (len(messages) - 1) // 2)


def faba(messages: Tensor, tolerate: int) -> CombinerResult:
    """Drop the message farthest from the mean `tolerate` times, and average the rest (FABA)."""
    kept, rejected = list(range(len(messages))), []
    for _ in range(tolerate):
        rest = messages[kept]
        farthest = int(_squared_distances(rest, rest.mean(0, dtype=torch.float64)).argmax())
        rejected.append(kept.pop(farthest))
    return messages[kept].mean(0), sorted(rejected)


def krum_scores(messages: Tensor, tolerate: int) -> Tensor:
    """Return each message's summed squared distance to its n - tolerate - 2 nearest neighbours."""
    count = len(messages)
    pairs = messages.new_zeros(count, count, dtype=torch.float64)
    for i in range(count - 1):
        pairs[i, i + 1 :] = _squared_distances(messages[i + 1 :], messages[i])
    return (pairs + pairs.T).sort(1).values[:, 1 : count - tolerate - 1].sum(1)


def krum(messages: Tensor, tolerate: int) -> CombinerResult:
    """Choose the one message that is closest to its nearest neighbours (Krum)."""
    chosen = int(krum_scores(messages, tolerate).argmin())
    return messages[chosen], [i for i in range(len(messages)) if i != chosen]


ROBUST_COMBINERS = {"median": median, "trimmed": trimmed_mean, "faba": faba, "krum": krum}


def finite_or_zeros(vector: Tensor) -> Tensor:
    """Return `vector`, or all zeros if any of its entries is not finite."""
    return torch.where(vector.isfinite().all(), vector, 0)


def combine_robustly(name: str, messages: list[Tensor], tolerate: int) -> CombinerResult:
    """Merge the messages with the combiner called `name`. A non-finite message counts as zeros."""
    return ROBUST_COMBINERS[name](
        torch.stack([finite_or_zeros(message) for message in messages]), tolerate
    )
