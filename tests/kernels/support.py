"""Helpers for the kernel tests: small networks, and a comparison with torch's layers in float64."""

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


def make_spec(normal, reduce=None, **shape):
    """Return the spec of a tiny network, whose cells are each given as (nodes, concat)."""
    cells = Cells(*(Wiring(*cell) for cell in (normal, reduce or normal)))
    shape = {"network": "cifar", "init_channels": 3, "layers": 3, "image_size": 7} | shape
    return NetworkSpec(name="test", cells=cells, classes=4, **shape)


def random_cell(seed, names, reduction):
    """Return a seeded random three-node cell as (nodes, concat), with operations from `names`."""
    rng = random.Random(f"{seed} {reduction}")
    nodes = tuple(
        tuple((rng.choice(names), rng.randrange(state)) for _ in range(rng.randint(1, 3)))
        for state in (2, 3, 4)
    )
    return nodes, (4, *rng.choices(range(2 if reduction else 0, 5), k=2))


def make_network(spec, seed=0):
    """Build a network with random BatchNorm settings, since default values could hide a fault."""
    torch.manual_seed(seed)
    network = build_network(spec)
    for norm in (m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.eps, norm.momentum = 10 ** -torch.rand(1).item() / 100, 0.1 + torch.rand(1).item() / 2
        for parameter in norm.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
    return network.to_device(DEVICE)


def record_launches(spec, dtype=torch.bfloat16, drop_path=True):
    """Return the kernel launches of a network's forward and backward pass, without running them."""
    network, launches = make_network(spec), []
    images = torch.randn(2, 3, spec.image_size, spec.image_size, device=DEVICE)
    keep_mask = images.new_ones(network.edges, 2) if drop_path else None
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        logits, _ = FusedNetwork(network)(images, keep_mask, launches)
    logits.sum().backward()
    return launches


def colour_job():
    """Return a compile job for the colour jitter kernel."""
    pointers = [{"dtype": name, "address": 16} for name in ["uint8"] + ["float32"] * 4]
    keywords = {"COLUMNS": 22, "BM": 2048, "num_warps": 16}
    return CompileJob(f"{device.__name__}.colour", "jitter", [*pointers, 100], keywords)


def pass_results(network, forward, images, keep_mask):
    """Run a forward and backward pass, and return the logits, buffers and gradients by name."""
    torch.manual_seed(1)
    with exact_fp32():
        outputs = torch.cat([x for x in forward(images, keep_mask) if x is not None])
        statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(
            outputs.sin().sum(), trained.values(), materialize_grads=True
        )
    return {"logits": outputs.detach(), **statistics, **dict(zip(trained, gradients, strict=True))}


def has_relu_input_near_zero(reference, images, keep_mask):
    """Return whether any ReLU's input is so near 0 that fp32 rounding would decide its gradient."""
    near = []

    class WatchRelus(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.overloadpacket in (torch.ops.aten.relu, torch.ops.aten.relu_):
                near.append(((arguments[0] != 0) & (arguments[0].abs() < 3e-7)).any())
            return function(*arguments, **keywords or {})

    network, images = copy.deepcopy(reference), images.double()
    with WatchRelus():
        network(images, keep_mask)
    return any(near)


def assert_matches_float64(network, fused, images=None, drop_path=True, tolerance=2e-4):
    """Assert that a fused pass gives the logits, statistics and gradients of torch in float64.

    Each tensor may differ by the relative `tolerance`, plus three times the error of torch in fp32.
    """
    side, reference = network.spec.image_size, copy.deepcopy(network).double()
    random_images = images is None
    if random_images:
        images = torch.randn(3, side, side + 1, 3, device=DEVICE).permute(0, 3, 1, 2)
    keep_mask = (torch.rand(network.edges, len(images), device=DEVICE) > 0.2) / 0.8
    keep_mask, reference.grad_checkpointing = keep_mask if drop_path else None, False
    while random_images and has_relu_input_near_zero(reference, images, keep_mask):
        images = torch.randn_like(images)
    plain = pass_results(copied := copy.deepcopy(reference).float(), copied, images, keep_mask)
    expected = pass_results(reference, reference, images.double(), keep_mask)
    actual = pass_results(network, fused, images, keep_mask)
    median_norm = torch.stack([value.double().norm() for value in expected.values()]).median()
    for name, value in expected.items():
        error, torch_error = ((x[name] - value).double().norm() for x in (actual, plain))
        assert error <= tolerance * (value.double().norm() + median_norm) + 3 * torch_error, name
