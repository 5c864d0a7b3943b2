"""Tests of --optimizer muon, against a NumPy version that updates one matrix at a time."""

import numpy as np
import pytest
import torch
from torch import nn

from hvdarts import search, train
from hvdarts.exchange import flat as flat_module
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from tests.support import TINY, assert_same_run, checkpoint, error_message_of, train_in_process

MUON = [*TINY, "--optimizer", "muon", "--bias-lr", 0.4, "--epochs", 2]


def reference_step(weight, gradient, momentum, lr):
    """Return the next weight, with Newton–Schulz applied to the singular values alone."""
    u, values, v = np.linalg.svd((gradient + 0.8 * momentum).reshape(len(weight), -1), False)
    values = values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    norm, update = np.linalg.norm(weight), (u * values @ v).reshape(weight.shape)
    moved = weight - lr * norm / len(values) ** 0.5 * update
    return moved * norm / np.linalg.norm(moved)


def muon_for(network):
    def group_of(name, _):
        return ParameterGroup(False, is_bias="bias" in name, is_matrix="weight" in name)

    flat = FlatNetwork(network.double().to(memory_format=torch.channels_last), group_of)
    settings = OptimizerSettings(optimizer="muon", peak_lr=0.1, muon_lr=0.04, bias_lr=0.6)
    return FlatOptimizer(flat, settings, flat.weights, flat.gradient)


@pytest.mark.parametrize("alignment", [1, 4])  # On a GPU, the flat weights have gaps.
def test_batched_steps_equal_the_reference(alignment, monkeypatch):
    monkeypatch.setitem(flat_module.ALIGNMENT, "cpu", alignment)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 5, 3), nn.Conv2d(11, 11, 3, groups=11), nn.Conv2d(3, 5, 3)]
    network = nn.Sequential(*layers, nn.Linear(27, 5), nn.Conv2d(7, 3, 1))
    optimizer = muon_for(network)
    assert len(optimizer.flat.matrix_stacks(optimizer.flat.weights)) == 3
    expected = {name: p.detach().numpy().copy() for name, p in network.named_parameters()}
    momenta = dict.fromkeys(expected, 0)
    for share in (1, 0.5, 0.25):
        for name, parameter in network.named_parameters():
            gradient = parameter.grad.normal_().numpy()
            momenta[name] = (0.9 if "bias" in name else 0.8) * momenta[name] + gradient
            if "bias" in name:
                expected[name] -= 0.6 * share * momenta[name]
            else:
                expected[name] = reference_step(
                    expected[name], gradient, momenta[name], 0.04 * share
                )
        optimizer.step(LrSetting(0.1 * share), torch.ones(()))
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(parameter.detach(), expected[name], atol=1e-7)


def test_a_matrix_of_zeros_grows_and_one_without_gradient_stays():
    network = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = muon_for(network)
    zero, idle, idle_zero = (layer.weight.detach() for layer in network)
    zero.zero_(), idle_zero.zero_()
    before = idle.clone()
    for _ in range(50):
        network[0].weight.grad.copy_(torch.eye(4))
        optimizer.step(LrSetting(0.1), torch.ones(()))
    assert zero.norm().item() == pytest.approx(0.2) and idle.equal(before) and not idle_zero.any()


def test_two_ranks_resume_to_the_same_bits_and_one_rank_continues(two_ranks, photos):
    flags = [*MUON, "--data", photos, "--save"]
    commands = [["train", *flags, "unbroken"], ["stop-at", 4, "train", *flags, "run"]]
    commands += [["train", *flags, "run"], ["train", *flags, "moved", "--max-steps", 11]]
    assert two_ranks(commands)[0] == [None] * 4
    assert_same_run("run", "unbroken")
    train_in_process(*flags, "moved")
    assert checkpoint("moved")["epoch"] == 2


def test_muon_is_refused_where_it_would_mislead(photos, capsys):
    flags = [*TINY, "--data", photos]
    assert "needs --optimizer muon" in error_message_of(
        capsys, train.main, *flags, "--optimizer", "sgd", "--muon-lr", 0.1
    )
    assert "momentum" in error_message_of(
        capsys, train.main, *MUON, "--data", photos, "--momentum", 0
    )
    assert "is for train.py" in error_message_of(capsys, search.main, "--optimizer", "muon")
