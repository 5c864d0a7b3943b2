"""Small networks for the kernels, and what a training pass through them gives."""

import copy
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hvdarts.models.build import build_network
from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.models.kernels import device
from hvdarts.models.kernels.compiling import CompileJob
from hvdarts.models.kernels.fused import FusedNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.machine import exact_fp32

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def spec_of(normal, reduce=None, **shape):
    cells = Cells(*(Wiring(*cell) for cell in (normal, reduce or normal)))
    shape = {"network": "cifar", "init_channels": 3, "layers": 3, "image_size": 7} | shape
    return NetworkSpec(name="test", cells=cells, classes=4, **shape)


def random_cell(seed, names, reduction):
    draws = random.Random(f"{seed} {reduction}")
    nodes = tuple(
        tuple((draws.choice(names), draws.randrange(state)) for _ in range(draws.randint(1, 3)))
        for state in (2, 3, 4)
    )
    return nodes, (4, *draws.choices(range(2 if reduction else 0, 5), k=2))


def network_of(spec, seed=0):
    torch.manual_seed(seed)
    network = build_network(spec)
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.eps, norm.momentum = 10 ** -torch.rand(1).item() / 100, 0.1 + torch.rand(1).item() / 2
        for parameter in norm.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
    return network.placed(DEVICE)


def launches_of(spec, dtype=torch.bfloat16, drop_path=True):
    network, found = network_of(spec), []
    images = torch.randn(2, 3, spec.image_size, spec.image_size, device=DEVICE)
    keep_mask = images.new_ones(network.edges, 2) if drop_path else None
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        logits, _ = FusedNetwork(network)(images, keep_mask, found)
    logits.sum().backward()
    return found


def colour_job():
    pointers = [{"dtype": name, "address": 16} for name in ["uint8"] + ["float32"] * 4]
    named = {"COLUMNS": 22, "BM": 2048, "num_warps": 16}
    return CompileJob(f"{device.__name__}.colour", "jitter", [*pointers, 100], named)


def results(network, forward, images, keep_mask):
    torch.manual_seed(1)
    with exact_fp32():
        outputs = torch.cat([x for x in forward(images, keep_mask) if x is not None])
        statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        found = torch.autograd.grad(outputs.sin().sum(), trained.values(), materialize_grads=True)
    return {"logits": outputs.detach(), **statistics, **dict(zip(trained, found, strict=True))}


def meets_a_kink(reference, images, keep_mask):
    """Whether a ReLU's input is so near 0 that fp32's rounding decides its gradient."""
    near = []

    class WatchRelus(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.overloadpacket in (torch.ops.aten.relu, torch.ops.aten.relu_):
                near.append(((arguments[0] != 0) & (arguments[0].abs() < 3e-7)).any())
            return function(*arguments, **named or {})

    network, images = copy.deepcopy(reference), images.double()
    with WatchRelus():
        network(images, keep_mask)
    return any(near)


def assert_like_float64(network, fused, images=None, drop_path=True, tolerance=2e-4):
    side, reference = network.spec.image_size, copy.deepcopy(network).double()
    drawn = images is None
    if drawn:
        images = torch.randn(3, side, side + 1, 3, device=DEVICE).permute(0, 3, 1, 2)
    keep_mask = (torch.rand(network.edges, len(images), device=DEVICE) > 0.2) / 0.8
    keep_mask, reference.recompute = keep_mask if drop_path else None, False
    while drawn and meets_a_kink(reference, images, keep_mask):
        images = torch.randn_like(images)
    plain = results(copied := copy.deepcopy(reference).float(), copied, images, keep_mask)
    expected = results(reference, reference, images.double(), keep_mask)
    found = results(network, fused, images, keep_mask)
    usual = torch.stack([value.double().norm() for value in expected.values()]).median()
    for name, value in expected.items():
        error, torchs = ((x[name] - value).double().norm() for x in (found, plain))
        assert error <= tolerance * (value.double().norm() + usual) + 3 * torchs, name
