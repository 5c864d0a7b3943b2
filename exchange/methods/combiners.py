"""Robust alternatives to averaging the workers' gradients, which tolerate a few faulty workers.

If two workers' gradients score the same, the lower rank is picked.
"""

import torch
from torch import Tensor

CombinerResult = tuple[Tensor, list[int] | None]  # The result, and the workers that were left out.


def _squared_distances(messages: Tensor, point: Tensor) -> Tensor:
    """Return the squared distance of each row of `messages` from `point`.

    It is computed in float64, since the squares of a corrupted gradient can overflow float32.
    """
    point = point.double()
    return torch.stack([(message - point).square().sum() for message in messages])


def trimmed_mean(messages: Tensor, tolerate: int) -> CombinerResult:
    """Average the workers' gradients, leaving out each entry's most extreme values.

    The `tolerate` highest and the `tolerate` lowest values of each entry are left out.
    """
    return messages.sort(0).values[tolerate : len(messages) - tolerate].mean(0), None


def median(messages: Tensor, tolerate: int) -> CombinerResult:
    """Return the entry-wise median of the workers' gradients, the rows of `messages`."""
    return trimmed_mean(messages, (len(messages) - 1) // 2)


def faba(messages: Tensor, tolerate: int) -> CombinerResult:
    """Average the workers' gradients after dropping `tolerate` outliers (the FABA rule).

    Each outlier is the row of `messages` farthest from the mean of the remaining rows. Returns the
    average and the indices of the dropped rows.
    """
    kept, rejected = list(range(len(messages))), []
    for _ in range(tolerate):
        rest = messages[kept]
        farthest = int(_squared_distances(rest, rest.mean(0, dtype=torch.float64)).argmax())
        rejected.append(kept.pop(farthest))
    return messages[kept].mean(0), sorted(rejected)


def krum_scores(messages: Tensor, tolerate: int) -> Tensor:
    """Score each of the n workers' gradients by the Krum rule, where outliers score high.

    A score is the sum of squared distances to the n - tolerate - 2 nearest other gradients.
    """
    count = len(messages)
    pairs = messages.new_zeros(count, count, dtype=torch.float64)
    for i in range(count - 1):
        pairs[i, i + 1 :] = _squared_distances(messages[i + 1 :], messages[i])
    return (pairs + pairs.T).sort(1).values[:, 1 : count - tolerate - 1].sum(1)


def krum(messages: Tensor, tolerate: int) -> CombinerResult:
    """Choose the one worker's gradient that is closest to its nearest neighbours (the Krum rule).

    Returns that gradient and the indices of all other workers.
    """
    chosen = int(krum_scores(messages, tolerate).argmin())
    return messages[chosen], [i for i in range(len(messages)) if i != chosen]


ROBUST_COMBINERS = {"median": median, "trimmed": trimmed_mean, "faba": faba, "krum": krum}


def finite_or_zeros(vector: Tensor) -> Tensor:
    """Return `vector`, or all zeros if any of its entries is not finite."""
    return torch.where(vector.isfinite().all(), vector, 0)


def combine_robustly(name: str, messages: list[Tensor], tolerate: int) -> CombinerResult:
    """Merge the workers' gradients by the rule `name`, such as "median" or "krum".

    A gradient with a non-finite entry counts as all zeros. Returns the merged gradient, and the
    workers that the rule rejected, or None if the rule works entry by entry.
    """
    return ROBUST_COMBINERS[name](
        torch.stack([finite_or_zeros(message) for message in messages]), tolerate
    )
