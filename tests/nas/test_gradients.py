"""Tests of the first- and second-order gradients of the architecture parameters (α)."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hvdarts.nas.learning.backward import GradientTarget
from hvdarts.nas.learning.gradients import FlatGradients, VirtualStep, first_order, second_order
from tests.nas import golden
from tests.nas.rig import SMALL, Rig

STEP = VirtualStep(
    lr=0.1, momentum=0.9, weight_decay=0.01, velocity=golden.seeded_normal("velocity", 3)
)


def single_rank_average(tensor):
    """Average a tensor over a single rank, which leaves it unchanged."""
    return tensor


class Toy:
    """A toy problem with the loss ½‖w ⊙ α − target‖².

    Its gradient with respect to α is quadratic in w, so central finite differences are exact.
    """

    def __init__(self):
        self.weights, self.alpha = golden.seeded_normal("w", 3), golden.seeded_normal("alpha", 3)
        self.seen = torch.zeros((), dtype=torch.float64)  # Stands in for BatchNorm's statistics.

    def passes(self, target, noise=0.0):
        def run(wanted):
            self.seen += target.sum()
            error = self.weights * self.alpha - target
            extra = noise * torch.randn(3) if wanted == GradientTarget.ARCHITECTURE else 0
            return FlatGradients(error * self.alpha, error * self.weights + extra)

        return run

    def second_order(self, training, validation, average=single_rank_average, noise=0.0):
        passes = self.passes(training, noise), self.passes(validation)
        return second_order(*passes, average, self.weights, [self.seen], STEP)


def unrolled_gradient(trainings, validations):
    """Return autograd's gradient of α through one SGD step, on the mean of the ranks' losses."""
    weights, alpha = Toy().weights.requires_grad_(), Toy().alpha.requires_grad_()

    def loss(w, targets):
        return (w * alpha - targets).square().sum(1).mean() / 2

    (gradient,) = torch.autograd.grad(loss(weights, trainings), weights, create_graph=True)
    ahead = weights - 0.1 * (0.9 * STEP.velocity + gradient + 0.01 * weights)
    return torch.autograd.grad(loss(ahead, validations), alpha)[0]


def on_fake_ranks(count, work):
    """Run `work(rank, average)` on `count` threads that act as ranks, and return the results."""
    barrier, offered = threading.Barrier(count, timeout=20), [None] * count

    def run(rank):
        def average(tensor):
            offered[rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(torch.stack(offered).mean(0))
            barrier.wait()
            return tensor

        return work(rank, average)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("ranks", [1, 3])
def test_all_ranks_get_the_gradient_of_the_whole_batch(ranks):
    trainings = golden.seeded_normal("train", ranks, 3)
    validations = golden.seeded_normal("val", ranks, 3)
    toy = Toy()
    first = on_fake_ranks(ranks, lambda i, mean: first_order(Toy().passes(validations[i]), mean))
    second = on_fake_ranks(
        ranks, lambda i, mean: Toy().second_order(trainings[i], validations[i], mean)
    )
    by_hand = (toy.weights * toy.alpha - validations.mean(0)) * toy.weights
    torch.testing.assert_close(first[0], by_hand)
    torch.testing.assert_close(second[0], unrolled_gradient(trainings, validations))
    assert all(
        torch.equal(gradient, results[0]) for results in (first, second) for gradient in results
    )


def test_random_numbers_cancel_in_the_finite_difference():
    training, validation = golden.seeded_normal("train", 1, 3), golden.seeded_normal("val", 1, 3)
    gradient = Toy().second_order(training[0], validation[0], noise=1.0)
    torch.testing.assert_close(gradient, unrolled_gradient(training, validation))


def test_statistics_keep_the_three_training_passes_and_not_the_virtual_one():
    toy = Toy()
    toy.second_order(torch.full((3,), 1.0), torch.full((3,), 100.0))
    assert toy.seen == 3 * 3


@pytest.mark.parametrize("spoilt", [False, True])
def test_second_order_restores_the_weights_bit_for_bit(spoilt):
    toy = Toy()
    training = golden.seeded_normal("train", 3)
    validation = golden.seeded_normal("val", 3)
    gradient = toy.second_order(training, validation * torch.nan if spoilt else validation)
    assert gradient.isfinite().all() != spoilt
    assert torch.equal(toy.weights, Toy().weights)


class WeightGradients(TorchDispatchMode):
    """Counts the convolution backward calls that compute a weight gradient."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.convolution_backward.default:
            self.count += args[-1][1]
        return operation(*args, **kwargs or {})


def test_backward_pass_computes_only_the_requested_gradients():
    search = Rig(**SMALL)
    batch, _ = golden.batches(search.spec)
    both = [gradient.clone() for gradient in search.gradients(batch, GradientTarget.BOTH)]
    with WeightGradients() as in_weight_pass:
        gradients = search.gradients(batch, GradientTarget.WEIGHTS)
    torch.testing.assert_close(gradients.weights, both[0])
    assert torch.equal(gradients.architecture, both[1])
    with WeightGradients() as in_alpha_pass:
        gradients = search.gradients(batch, GradientTarget.ARCHITECTURE)
    torch.testing.assert_close(gradients.architecture, both[1])
    assert not gradients.weights.any()
    # Only the convolution that mixes the shared candidates remains: once per cell and state.
    assert in_alpha_pass.count <= 3 * 3 < in_weight_pass.count
