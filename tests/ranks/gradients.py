"""Check the default exchange against NumPy on real ranks. Run this under a launcher."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import torch

from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup
from hvdarts.exchange.joining import join_world
from hvdarts.exchange.launcher import is_under_torchrun
from hvdarts.exchange.optimizer import LrSetting, OptimizerSettings
from hvdarts.exchange.sync import AllReduce
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.gradients import FlatGradients
from hvdarts.nas.method import Progress
from tests.nas.rig import SMALL, stages_of

world = join_world()
device = torch.device("cuda", world.local_rank) if "--cuda" in sys.argv else torch.device("cpu")
SPEC = NetworkSpec(
    name="", cells=resolve_arch("PDARTS").cells, classes=3, init_channels=4, layers=3
)
LR, DECAY, MOMENTUM = 0.05, 0.01, 0.9


def make_exchange(clip, state=None, **settings):
    torch.manual_seed(0)
    network = build_network(SPEC).to_device(device)
    flat = FlatNetwork(network, lambda name, _: ParameterGroup(is_head="classifier" in name))
    optimizer = OptimizerSettings(weight_decay=DECAY, grad_clip=clip, momentum=MOMENTUM)
    exchange = AllReduce(world, flat, optimizer, **settings)
    if is_under_torchrun():
        assert "horovod" not in sys.modules
    else:
        horovod_class = sys.modules["horovod.torch.optimizer"]._DistributedOptimizer
        assert type(exchange.optimizer.inner).synchronize is horovod_class.synchronize
    if state:
        network.load_state_dict(state[0])
        exchange.optimizer.load_state_dict(state[1])
    return network, exchange


def backward(network, exchange, step):
    generator = torch.Generator().manual_seed(100 * step + world.rank)
    images = torch.randn(4, 3, 64, 64, generator=generator)
    labels = torch.randint(3, (4,), generator=generator)
    exchange.begin_step()
    loss = torch.nn.functional.cross_entropy(network(images.to(device))[0], labels.to(device))
    exchange.scaler.scale(loss).backward()


def flat_numpy(tensors):
    return np.concatenate([tensor.detach().cpu().double().numpy().ravel() for tensor in tensors])


def check_against_numpy(clip, tolerance, **settings):
    network, exchange = make_exchange(clip, **settings)
    weights, momentum = flat_numpy(network.parameters()), 0
    for step in range(4):
        if step == 2:  # As in a resume: only rank 0 has the state.
            state = world.is_main and (network.state_dict(), exchange.optimizer.state_dict())
            network, exchange = make_exchange(clip, world.broadcast(state), **settings)
        backward(network, exchange, step)
        local_gradient = (
            flat_numpy(p.grad for p in network.parameters()) / exchange.scaler.get_scale()
        )
        mean = np.mean(world.gather(local_gradient), axis=0)
        if clip:
            assert np.linalg.norm(mean) > clip
            mean *= clip / np.linalg.norm(mean)
        result = exchange.step(LrSetting(LR), ControlFlags(stop=world.rank == world.size - 1))
        assert (result.applied, result.control) == (True, ControlFlags(stop=True))
        error = np.abs(flat_numpy(p.grad for p in network.parameters()) - mean).max()
        assert error <= tolerance * max(1, np.abs(mean).max()), (settings, error)
        momentum = MOMENTUM * momentum + mean + DECAY * weights
        weights = weights - LR * momentum
        np.testing.assert_allclose(flat_numpy(network.parameters()), weights, atol=10 * tolerance)
        copies = world.gather(flat_numpy(network.parameters()))
        assert all((copy == copies[0]).all() for copy in copies)


def check_overflow_on_one_rank_skips_all():
    network, exchange = make_exchange(1.0, loss_scaling=True)
    before = {key: value.clone() for key, value in network.state_dict().items()}
    backward(network, exchange, 0)
    scale = exchange.scaler.get_scale()
    if world.rank == world.size - 1:
        network.classifier.weight.grad[0, 0] = float("inf")
    assert not exchange.step(LrSetting(LR), ControlFlags()).applied
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)
    assert (exchange.scaler.get_scale(), exchange.failures) == (scale / 2, 0)


def check_statistics_are_averaged():
    _, exchange = make_exchange(0)
    exchange.flat.statistics.fill_(world.rank)
    with exchange.consensus():
        assert (
            exchange.flat.unpad_statistics(exchange.flat.statistics).unique()
            == (world.size - 1) / 2
        )


def check_all_ranks_learn_one_architecture_from_the_mean_gradient():
    supernet, architecture = stages_of(**SMALL, arch_weight_decay=0).build(0)
    learner = Architect(supernet, architecture, make_exchange(0)[1])
    local_gradients = FlatGradients(
        None, torch.full_like(learner.adam.gradient, 3.0 * world.rank - 1)
    )
    learner._accumulate_gradients = lambda *_: local_gradients
    assert learner._architecture_step([], [], LR, Progress(0, 1))
    moment = learner.adam.state_dict()["state"][0]["exp_avg"]
    np.testing.assert_allclose(moment, 0.5 * np.mean(3 * np.arange(world.size) - 1), rtol=1e-6)
    copies = world.gather(flat_numpy(learner.architecture.parameters()))
    assert all((copy == copies[0]).all() for copy in copies)


check_statistics_are_averaged()
check_all_ranks_learn_one_architecture_from_the_mean_gradient()
for clip in (0, 0.1):
    check_against_numpy(clip, 1e-6)
    check_against_numpy(clip, 2e-3, fp16=True)
check_against_numpy(0, 2e-3, fp16=True, predivide=4.0)
check_against_numpy(0.1, 1e-6, loss_scaling=True)
check_overflow_on_one_rank_skips_all()
print("all checks ran")
