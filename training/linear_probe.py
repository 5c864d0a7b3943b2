"""Fits a network's classifier on its frozen features, by logistic regression (a linear probe).

Fine-tuning starts with this. A random classifier would send large, meaningless gradients into the
pretrained layers (Kumar et al. 2022).
"""

from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.inference.evaluation import AfterRound, Evaluator
from hvdarts.loaders.batches.worker import DAMAGED_LABEL
from hvdarts.models.networks import Network
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.rank_errors import synchronised_errors

# On a large data set the probe uses a sample, whose features take at most 256 MB.
MAX_IMAGES, MAX_FEATURE_VALUES = 50_000, 2**26
MAX_LOGITS = 2**24  # The loss is computed for this many logits at a time.
MAX_HISTORY_VALUES = 2**25  # L-BFGS remembers fewer steps of a very large classifier.
PENALTY_PER_FEATURE = 0.25  # The L2 penalty, on standardised features and a summed loss.
ROUNDS, ITERATIONS_PER_ROUND = 20, 5  # Of L-BFGS. The run can stop after each round.

LinearLayer = nn.Linear | nn.Conv2d


def _classifier_layers(network: Network) -> list[LinearLayer]:
    """Return the last layer of each of the network's heads."""
    heads = (network.get_submodule(name).modules() for name in network.head_names())
    return [[layer for layer in head if isinstance(layer, LinearLayer)][-1] for head in heads]


def probe_image_count(network: Network, images: int) -> int:
    """Return how many of the `images` training images the probe of `network` is fitted on."""
    features = sum(layer.weight.shape[1] for layer in _classifier_layers(network))
    return min(images, MAX_IMAGES, MAX_FEATURE_VALUES // features)


class LogisticRegression:
    """Fits one linear layer to fixed features, with L-BFGS and an L2 penalty."""

    def __init__(
        self, layer: LinearLayer, features: Tensor, labels: Tensor, label_smooth: float
    ) -> None:
        self.layer, self.labels, self.label_smooth = layer, labels, label_smooth
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        self.mean = mean if layer.bias is not None else torch.zeros_like(mean)
        # Mixing in the mean variance keeps a nearly constant feature from being magnified.
        self.std = ((variance + variance.mean()) / 2 + 1e-12).sqrt()
        self.features = (features - self.mean).div_(self.std)
        self.weight = features.new_zeros(layer.weight.shape[:2], requires_grad=True)
        self.bias = features.new_zeros(len(layer.weight), requires_grad=layer.bias is not None)
        self.optimizer = torch.optim.LBFGS(
            [self.weight, self.bias],
            max_iter=ITERATIONS_PER_ROUND,
            max_eval=4 * ITERATIONS_PER_ROUND,
            history_size=min(max(MAX_HISTORY_VALUES // self.weight.numel(), 1), 10),
            line_search_fn="strong_wolfe",
        )

    def _loss_with_gradient(self) -> Tensor:
        self.optimizer.zero_grad()
        (images, width), rows = self.features.shape, max(MAX_LOGITS // len(self.weight), 1)
        penalty = PENALTY_PER_FEATURE * width / 2 * self.weight.square().sum() / images
        penalty.backward()
        total = penalty.detach()
        for x, y in zip(self.features.split(rows), self.labels.split(rows), strict=True):
            logits = F.linear(x, self.weight, self.bias)
            loss = F.cross_entropy(logits, y, label_smoothing=self.label_smooth) * len(y) / images
            loss.backward()
            total = total + loss.detach()
        return total

    @exact_fp32()
    def iterate(self) -> None:
        """Take one round of L-BFGS iterations."""
        self.optimizer.step(self._loss_with_gradient)

    @torch.no_grad()
    def write_to_layer(self) -> None:
        """Copy the fit into the layer, with the standardisation folded into its weights."""
        weight = self.weight / self.std
        self.layer.weight.copy_(weight.view_as(self.layer.weight))
        if self.layer.bias is not None:
            self.layer.bias.copy_(self.bias - (weight * self.mean).sum(1))


def _pooled(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return a layer's inputs as images × features, averaged over any pixels or tokens."""
    inputs = inputs.movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs
    return inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(1).nan_to_num(0, 0, 0)


# A batch's image indices, its labels, and its features by the position of the classifier layer.
_FeatureBatch = tuple[np.ndarray, Tensor, dict[int, Tensor]]


def _extract_features(
    network: Network, evaluator: Evaluator, after_round: AfterRound
) -> list[_FeatureBatch] | None:
    """Return the classifiers' inputs for this rank's batches, or None if the run should stop."""
    layers, batches, latest = _classifier_layers(network), list[_FeatureBatch](), {}

    def keep_inputs(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        latest[layers.index(layer)] = _pooled(layer, inputs[0]).cpu()  # type: ignore[arg-type]

    def keep_batch(indices: np.ndarray, _: Tensor, labels: Tensor) -> None:
        batches.append((indices, labels.cpu().clone(), dict(latest)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep_inputs))
        is_complete = evaluator.score(network.eval(), after_round, keep_batch) is not None
    return batches if is_complete else None


def _regressions(
    network: Network, of_ranks: Iterable[list[_FeatureBatch]], label_smooth: float
) -> list[LogisticRegression]:
    """Return a regression for each classifier layer that evaluation uses.

    The batches are put in order, so that the fit is the same for any number of ranks.
    """
    batches = sorted((batch for rank in of_ranks for batch in rank), key=lambda batch: batch[0][0])
    layers, labels = _classifier_layers(network), torch.cat([batch[1] for batch in batches])
    is_readable, device = labels != DAMAGED_LABEL, layers[0].weight.device
    regressions = []
    for position in list(batches[0][2]):
        features = torch.cat([batch[2].pop(position) for batch in batches])[is_readable]
        inputs = features.to(device), labels[is_readable].to(device)
        regressions.append(LogisticRegression(layers[position], *inputs, label_smooth))
    return regressions


def fit_linear_probe(
    network: Network, evaluator: Evaluator, label_smooth: float, after_round: AfterRound
) -> bool:
    """Fit the classifier of rank 0's `network`, on the images that `evaluator` scores.

    The ranks share the forward pass, and all must call this. If `after_round` asks for a stop, the
    network stays unchanged and the result is False.
    """
    world, batches = evaluator.world, _extract_features(network, evaluator, after_round)
    if batches is None:
        return False
    of_ranks = world.collect(batches)
    with synchronised_errors(world):
        regressions = _regressions(network, of_ranks, label_smooth) if world.is_main else []
    for done in range(1, ROUNDS + 1):
        with synchronised_errors(world):
            for regression in regressions:
                regression.iterate()
        if any(world.gather(after_round(done, ROUNDS))):
            return False
    for regression in regressions:
        regression.write_to_layer()
    return True
