"""Robust alternatives to averaging the workers' gradients, which tolerate a few faulty workers.

The rules are the median, the trimmed mean, FABA and Krum. FABA and Krum pick gradients by their
distance from the others, and on a tie they pick the lower rank's.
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
    """Return the entry-wise trimmed mean of the workers' gradients, the rows of `messages`.

    In each column, the `tolerate` highest and the `tolerate` lowest values are left out. The second
    return value is always None, since no worker is rejected as a whole.
    """
    return messages.sort(0).values[tolerate : len(messages) - tolerate].mean(0), None


def median(messages: Tensor, tolerate: int) -> CombinerResult:
    """Return the entry-wise median of the workers' gradients, the rows of `messages`."""
    return trimmed_mean(messages, (len(messages) - 1) // 2)


def faba(messages: Tensor, tolerate: int) -> CombinerResult:
    """Average the workers' gradients, the rows of `messages`, without outliers (the FABA rule).

    The row farthest from the mean of the remaining rows is dropped, and this is done `tolerate`
    times. Returns the average and the indices of the dropped rows.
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
    """Pick the most typical of the workers' gradients, the rows of `messages` (the Krum rule).

    The row with the smallest sum of squared distances to its nearest rows wins. Returns that row,
    and the indices of all the other rows.
    """
    chosen = int(krum_scores(messages, tolerate).argmin())
    return messages[chosen], [i for i in range(len(messages)) if i != chosen]


ROBUST_COMBINERS = {"median": median, "trimmed": trimmed_mean, "faba": faba, "krum": krum}


def finite_or_zeros(vector: Tensor) -> Tensor:
    """Return `vector`, or all zeros if any of its entries is not finite."""
    return torch.where(vector.isfinite().all(), vector, 0)


def combine_robustly(name: str, messages: list[Tensor], tolerate: int) -> CombinerResult:
    """Merge the workers' gradients by the rule `name`, such as "median" or "krum".

    `tolerate` is the number of faulty workers to withstand. A gradient with a non-finite entry
    counts as all zeros. Returns (merged gradient, indices of the rejected workers). The indices are
    None for an entry-wise rule such as the median.
    """
    return ROBUST_COMBINERS[name](
        torch.stack([finite_or_zeros(message) for message in messages]), tolerate
    )
