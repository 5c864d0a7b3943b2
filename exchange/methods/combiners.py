"""Robust ways to merge one message from each worker. Ties pick the lowest rank."""

import torch
from torch import Tensor

Combined = tuple[Tensor, list[int] | None]  # The result, and the workers that were left out.


def _distances(messages: Tensor, point: Tensor) -> Tensor:
    """In float64, since a bad worker's squares can overflow float32."""
    point = point.double()
    return torch.stack([(message - point).square().sum() for message in messages])


def trimmed(messages: Tensor, tolerate: int) -> Combined:
    return messages.sort(0).values[tolerate : len(messages) - tolerate].mean(0), None


def median(messages: Tensor, tolerate: int) -> Combined:
    return trimmed(messages, (len(messages) - 1) // 2)


def faba(messages: Tensor, tolerate: int) -> Combined:
    kept, rejected = list(range(len(messages))), []
    for _ in range(tolerate):
        rest = messages[kept]
        rejected.append(kept.pop(int(_distances(rest, rest.mean(0, dtype=torch.float64)).argmax())))
    return messages[kept].mean(0), sorted(rejected)


def krum_scores(messages: Tensor, tolerate: int) -> Tensor:
    count = len(messages)
    pairs = messages.new_zeros(count, count, dtype=torch.float64)
    for i in range(count - 1):
        pairs[i, i + 1 :] = _distances(messages[i + 1 :], messages[i])
    return (pairs + pairs.T).sort(1).values[:, 1 : count - tolerate - 1].sum(1)


def krum(messages: Tensor, tolerate: int) -> Combined:
    chosen = int(krum_scores(messages, tolerate).argmin())
    return messages[chosen], [i for i in range(len(messages)) if i != chosen]


ROBUST = {"median": median, "trimmed": trimmed, "faba": faba, "krum": krum}


def finite_or_zeros(vector: Tensor) -> Tensor:
    return torch.where(vector.isfinite().all(), vector, 0)


def combine_robustly(name: str, messages: list[Tensor], tolerate: int) -> Combined:
    return ROBUST[name](torch.stack([finite_or_zeros(message) for message in messages]), tolerate)
