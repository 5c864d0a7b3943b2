"""Tests of our optimised supernet, mostly against a plain one that runs every edge separately."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from hvdarts.models.build import build_network
from hvdarts.models.genotype.wiring import nb201_cells
from hvdarts.models.kernels.channels_last import to_channels_last
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.learning.backward import GradientTarget, forward_backward
from hvdarts.nas.learning.stages import prune_space
from hvdarts.nas.spaces.rules import darts_rule, random_scores
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.nas.supernet.inheritance import inherit_weights
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.supernet.spec import SupernetSpec
from tests.nas import golden
from tests.nas.rig import SMALL, START, Rig, convert_plain_state, stages_of

SPEC = SupernetSpec(
    space=SearchSpace.uniform(SupernetSpec().space.candidates, 3),
    init_channels=4,
    layers=3,
    image_size=9,
)
RECIPES = ["darts", "pc-darts", "msr-darts", "pdarts", "darts-minus"]


def user_operation(channels, stride, affine):
    """Build a user-defined operation, whose tanh reveals if it wrongly gets a ReLU's output."""
    conv = nn.Conv2d(channels, channels, 3, stride, 1)
    return nn.Sequential(nn.Tanh(), conv, nn.BatchNorm2d(channels, affine=affine))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mine", {"candidates": (*SPEC.space.candidates, "mine"), "nodes": 3}),
        ("mine", {"candidates": ("mine",), "image_size": 8}),
        ("mine", {"candidates": ("max_pool_3x3", "mine"), "network": "imagenet", "image_size": 35}),
        ("mine", {"candidates": ("mine", "sep_conv_7x7", "none"), "partial_channels": 2}),
        ("sep_conv_3x3", {"partial_channels": 4, "edge_normalisation": True}),
        ("mine", {"space": "s1", "nodes": 4, "init_channels": 2}),
    ],
)
def test_supernet_matches_the_plain_one_including_a_user_defined_operation(name, changes):
    rig = Rig(user_operations={name: user_operation}, **SMALL | changes)
    plain, lean, spec, (images, labels) = (
        rig.plain,
        rig.supernet,
        rig.spec,
        golden.batches(rig.spec)[0],
    )

    loss = F.cross_entropy(plain(images, rig.architecture.alpha, rig.architecture.beta), labels)
    loss.backward()
    arch_gradient = rig.learner.adam.gradient.clone()
    rig.gradients((images, labels), GradientTarget.BOTH)

    torch.testing.assert_close(rig.loss, loss.detach())
    torch.testing.assert_close(rig.learner.adam.gradient, arch_gradient)
    gradients = {key: parameter.grad for key, parameter in lean.named_parameters()}
    published = {key: parameter.grad for key, parameter in plain.named_parameters()}
    torch.testing.assert_close(gradients, convert_plain_state(published, spec, gradients))
    state = lean.state_dict()
    torch.testing.assert_close(dict(state), convert_plain_state(plain.state_dict(), spec, state))


def test_every_built_in_operation_is_a_candidate_at_any_image_size():
    spec = replace(SPEC, space=SearchSpace.uniform(tuple(OPERATIONS), 2), partial_channels=2)
    supernet = Supernet(spec).eval()
    for size in ((1, 1), (6, 7), (13, 10)):
        assert supernet(torch.randn(2, 3, *size)).shape == (2, 10)


def convolution_flops(network, *inputs):
    """Count the FLOPs of the candidates' convolutions, without those that mix shared candidates."""
    with FlopCounterMode(display=False) as counter:
        network(*inputs)
    counts = counter.get_flop_counts()
    parts = (".joined.", ".separate.", "._ops.")
    leaves = [name for name in counts if not any(other.startswith(f"{name}.") for other in counts)]
    return sum(sum(counts[name].values()) for name in leaves if any(part in name for part in parts))


@pytest.mark.parametrize("groups", [1, 2])
@torch.no_grad()
def test_skipped_or_pruned_candidates_change_nothing_and_cost_nothing(groups):
    torch.manual_seed(0)
    rig = Rig(**SMALL | {"nodes": 4, "partial_channels": groups})
    images, space = golden.batches(rig.spec)[0][0], rig.spec.space
    weights = torch.rand(space.shape, dtype=torch.float64) * (torch.rand(space.shape) < 0.4)
    weights[:, 2:5] = 0  # No candidate runs on any edge into the second node.
    mixing = rig.architecture.to_columns(weights)
    whole, part = (
        rig.supernet(images, mixing, active) for active in (None, (mixing != 0).tolist())
    )
    torch.testing.assert_close(part, whole)

    scores = random_scores(space, 1)
    three = prune_space(space, scores, 3)
    small = Rig(stage_space=three, **SMALL | {"nodes": 4, "partial_channels": groups})
    expected = convolution_flops(small.plain, images, small.architecture.alpha)
    assert 0 < convolution_flops(small.supernet, images, small.mixing()) == expected
    sampled = rig.architecture.to_columns((scores >= scores.topk(3).values[..., 2:]).double())
    assert convolution_flops(rig.supernet, images, sampled, (sampled != 0).tolist()) == expected


def test_nb201_supernet_with_one_candidate_per_edge_equals_that_cells_network():
    rig = Rig(plain=False, space="nb201", init_channels=4, layers=3, image_size=9)
    space = rig.spec.space
    kept = darts_rule(space, random_scores(space, 3))
    names = [space.candidates[slot] for slot in kept[0].nonzero()[:, 1]]
    assert {"nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"} <= set(names)
    sizes = {"network": "cifar", "init_channels": 4, "layers": 3, "classes": 10}
    network = build_network(NetworkSpec(name="", cells=nb201_cells(names), **sizes)).double()
    state = {key: x for key, x in rig.supernet.state_dict().items() if "cells." not in key}
    network.load_state_dict(state, strict=False)
    for cell, search_cell in zip(network.cells, rig.supernet.cells, strict=True):
        for op, name, (node, source) in zip(cell._ops, names, space.edges, strict=True):
            if "conv" in name:
                candidates = search_cell.leaving[source].separate[str(space.candidates.index(name))]
                op.load_state_dict(candidates[node - source].state_dict(), strict=False)
    images = golden.batches(rig.spec)[0][0]
    logits = rig.supernet(images, rig.architecture.to_columns(kept.double()))
    torch.testing.assert_close(logits, network(images)[0])


@torch.no_grad()
def test_a_pruned_supernet_keeps_its_function_and_a_wider_one_copies_whole_channels():
    torch.manual_seed(0)
    spec = replace(SPEC, init_channels=6, partial_channels=3)
    old, three = Supernet(spec), prune_space(spec.space, random_scores(spec.space, 0), 3)
    same, wide = (Supernet(replace(spec, space=three, partial_channels=k)) for k in (3, 2))
    for new in (same, wide):
        new.load_state_dict(inherit_weights(old, new, old.state_dict(), seed=1))
    images, mixing = torch.randn(2, 3, 9, 9), torch.zeros(3, 9, 8)
    for cell, kind in enumerate(spec.kinds):
        for edge in range(9):
            mixing[cell, edge, replace(spec, space=three).edge_columns(kind, edge)] = torch.rand(3)
    torch.testing.assert_close(same(images, mixing), old(images, mixing))

    pairs = zip(
        same.cells[0].leaving[0].joined.values(),
        wide.cells[0].leaving[0].joined.values(),
        strict=True,
    )
    for before, after in (
        blocks for ops in pairs for blocks in zip(*(op.blocks for op in ops), strict=True)
    ):
        (spread, mix), (wide_spread, wide_mix) = (
            [layer.weight[:n].flatten(1) for layer in block[:2]]
            for block, n in ((before, 2), (after, 3))
        )
        assert torch.equal(wide_spread[:2], spread) and torch.equal(wide_mix[:2, :2], mix)
        copied = [torch.equal(row, wide_spread[2]) for row in spread].index(True)
        assert torch.equal(wide_mix[:, 2], wide_mix[:, copied])
        assert any(torch.equal(row, wide_mix[2]) for row in wide_mix[:2])


def prepare_pass(recipe, device):
    """Return a function that runs a supernet forward and backward, and its gradient tensors."""
    stages = stages_of(recipe, **SMALL | {"partial_channels": 2} if "pc" in recipe else SMALL)
    supernet, architecture = stages.build(0)
    mixing = nn.Parameter(architecture.mixing(START).detach().to(device))
    for parameter in (*supernet.to_device(torch.device(device)).parameters(), mixing):
        parameter.grad = torch.zeros_like(parameter)
    images = to_channels_last(torch.randn(8, 3, 9, 9, device=device))
    labels = torch.arange(8, device=device)
    run = partial(
        forward_backward, supernet, mixing, GradientTarget.BOTH, images, labels, torch.ones(())
    )
    return run, [parameter.grad for parameter in supernet.parameters()]


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_forward_and_backward_never_read_a_value_on_the_host(recipe):
    """Tensors on the `meta` device have no values, so reading one would raise an error."""
    assert prepare_pass(recipe, "meta")[0]()[1].shape == (8, 10)


@pytest.mark.parametrize("recipe", RECIPES[:3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_stays_close_to_fp32(recipe, dtype, device):
    run, gradients = prepare_pass(recipe, device)
    _, exact = run()
    gradient = torch.cat([tensor.flatten() for tensor in gradients])
    torch._foreach_zero_(gradients)
    _, logits = run(autocast=partial(torch.autocast, device, dtype))
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float(), exact, atol=0.05, rtol=0)
    assert (
        F.cosine_similarity(torch.cat([tensor.flatten() for tensor in gradients]), gradient, 0)
        > 0.9
    )


def test_an_edge_mixes_by_the_softmax_of_alpha_times_that_of_beta():
    flags = {"candidates": ("none", "skip_connect"), "edge_normalisation": True, "layers": 4}
    rig = Rig(plain=False, dtype=torch.float32, beta_decay=0.5, **SMALL | flags)
    alpha = torch.tensor([[1.0, 3.0], [1.0, 1.0]]).log()[:, None].expand(2, 5, 2)
    beta = torch.tensor([1.0, 4.0, 1.0, 1.0, 2.0]).log().expand(2, 5)
    rig.architecture.load_state_dict({"alpha": alpha, "beta": beta})
    shares = torch.tensor([0.2, 0.8, 0.25, 0.25, 0.5])[:, None]
    normal, reduce = shares * torch.tensor([0.25, 0.75]), shares * torch.tensor([0.5, 0.5])
    torch.testing.assert_close(rig.mixing(), torch.stack([normal, reduce, reduce, normal]))
    penalty = rig.architecture.penalty(replace(START, epoch=2))
    assert penalty.item() == pytest.approx(math.log(1 + 3) + math.log(1 + 1))
