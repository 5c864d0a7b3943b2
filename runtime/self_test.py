"""Each kind of operation in a network, forward and backward on the device, against float64.

Operations are tested one at a time, on numbers that every precision holds exactly. Rounding then
neither builds up nor moves a ReLU's kink or a pool's maximum, and only a fault is large.
A whole pass in fp32 then covers what lies between them: shared results, sums in place, layouts.
"""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.dense_maps import concatenate, interleaved
from hvdarts.models.ops.user_operation import own_modules
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import DTYPES, autocast
from hvdarts.utils.errors import UsageError, first_line

# On the mean error, as a share of the mean value. Rounding gives about a tenth of this: bf16 has
# 8 bits, and fp16 and a GPU's TF32 have 11.
TOLERANCES = {"fp32": 0.01, "fp16": 0.01, "bf16": 0.04}
WHOLE_TOLERANCE = 0.1  # One moved kink in a small map gives a few percent.
LEAST_PER_CHANNEL = 64  # BatchNorm over fewer values magnifies rounding.


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]


class _ScaleOnlyNorm(nn.Module):
    """As a supernet weights its candidates."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, self.scale, None, training=True)


def _loss(logits: Tensor) -> Tensor:
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)


@dataclass(frozen=True)
class _Case:
    name: str
    operation: nn.Module
    shape: tuple[int, ...]  # Of one sample.
    channels_last: bool = True


# What networks and supernets do outside their layers.
_BETWEEN_LAYERS = (
    _Case("concatenate", _Function(lambda x: concatenate([x, x + x])), (8, 7, 7)),
    _Case("interleaved", _Function(lambda x: concatenate(list(interleaved(x)))), (8, 8, 8)),
    _Case("global average pool", _Function(lambda x: F.adaptive_avg_pool2d(x, 1)), (8, 7, 7)),
    _Case("max_pool2d of 2×2", _Function(lambda x: F.max_pool2d(x, 2, ceil_mode=True)), (8, 7, 7)),
    _Case("batch_norm with no bias", _ScaleOnlyNorm(8), (8, 7, 7)),
    _Case("relu", _Function(F.relu), (8, 7, 7)),
    _Case("cross_entropy", _Function(_loss), (10,), channels_last=False),
)


def _cases(network: nn.Module, images: Tensor) -> list[_Case]:
    """Each layer's settings, with the first input that such a layer gets."""
    found: dict[str, _Case] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if len(inputs) == 1 and isinstance(x := inputs[0], Tensor) and x.is_floating_point():
            last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
            found.setdefault(repr(layer), _Case(repr(layer), layer, tuple(x.shape[1:]), last))

    layers = (layer for layer in network.modules() if not list(layer.children()))
    own = own_modules(network)  # Of a user's layers, only torch's are known to suit float64.
    layers = (x for x in layers if x not in own or type(x).__module__.startswith("torch.nn."))
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    with torch.no_grad():
        network.train()(images)
    for hook in hooks:
        hook.remove()
    return [*found.values(), *_BETWEEN_LAYERS]


def _exact_input(shape: tuple[int, ...]) -> Tensor:
    """Odd multiples of 1/32, with no two equal in any 8 × 8 pixels."""
    batch = max(2, math.ceil(LEAST_PER_CHANNEL / math.prod(shape[1:])))
    if len(shape) != 3:
        return (torch.randint(64, (batch, *shape)) - 31.5) / 16
    tile = (torch.rand(batch, shape[0], 64).argsort().view(batch, -1, 8, 8) - 31.5) / 16
    return tile.repeat(1, 1, shape[1] // 8 + 1, shape[2] // 8 + 1)[:, :, : shape[1], : shape[2]]


def _results(operation: nn.Module, x: Tensor, context: Any) -> list[Tensor]:
    """The output, the input's gradient, and those of the parameters."""
    x = x.detach().requires_grad_()
    with context:
        output = operation(x.clone())  # The operation may work in place.
    draws = torch.Generator().manual_seed(0)
    upstream = (torch.randint(64, output.shape, generator=draws) - 31.5) / 256
    inputs, gradients = [x, *operation.parameters()], []
    if output.requires_grad:
        upstream = torch.empty_like(output).copy_(upstream)
        gradients = list(torch.autograd.grad(output, inputs, upstream, materialize_grads=True))
    return [result.detach().double().cpu() for result in (output, *gradients)]


def _fault(case: _Case, device: torch.device, precision: str) -> str | None:
    operation, dtype = copy.deepcopy(case.operation), DTYPES[precision]
    for parameter in operation.parameters():
        values = torch.randn_like(parameter) / math.sqrt(math.prod(parameter.shape[1:]))
        parameter.data = values.to(dtype).float()
    x = _exact_input(case.shape)
    reference = copy.deepcopy(operation).double().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    draws = torch.get_rng_state()
    expected = _results(reference, x.double().contiguous(), nullcontext())
    if not torch.equal(draws, torch.get_rng_state()):
        return None  # It draws at random, as dropout does, so no two results agree.
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    try:
        x = x.to(device, dtype, memory_format=layout, copy=True)
        found = _results(operation.to(device), x, autocast(device, precision))
    except RuntimeError as error:
        return f"fails ({first_line(error)})"
    for i, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        error_share = (ours - exact).abs().sum() / exact.abs().sum().clamp(min=1e-6)
        if not error_share <= TOLERANCES[precision]:
            what = ("output", "input's gradient", "weights' gradient")[min(i, 2)]
            return f"is wrong: its {what} is {error_share:.0%} off the float64 result"
    return None


def _whole_pass_fault(network: nn.Module, images: Tensor, device: torch.device) -> str | None:
    """Of a network on the CPU."""
    reference = copy.deepcopy(network).double().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    found, own = [], (network.to(device), images.to(device))
    for each, x in ((reference, images.double().contiguous()), own):
        with exact_fp32():
            loss = _loss(each(x)[0]).sum()
            gradients = torch.autograd.grad(loss, list(each.parameters()), materialize_grads=True)
        found.append(torch.cat([gradient.flatten() for gradient in gradients]).double().cpu())
    error_share = (found[1] - found[0]).abs().sum() / found[0].abs().sum().clamp(min=1e-6)
    return None if error_share <= WHOLE_TOLERANCE else f"its gradient is {error_share:.0%} off"


def self_test(
    build: Callable[[NetworkSpec], nn.Module],
    spec: NetworkSpec,
    device: torch.device,
    precision: str,
) -> int:
    """Returns the number of operations tested. `build` makes a network on the CPU."""

    def images(count: int, side: int) -> Tensor:
        return torch.randn(count, side, side, 3).permute(0, 3, 1, 2)

    def require_none(fault: str | None, where: str) -> None:
        if fault:
            raise UsageError(
                f"The self-test failed: with torch {torch.__version__} on {device}, in {where} "
                f"{fault}. Try another version of torch or another --precision; --no-self-test "
                "trains all the same."
            )

    tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            cases = _cases(build(spec), images(2, spec.image_size))
            for case in cases:
                require_none(_fault(case, device, precision), f"{precision}, {case.name}")
            # Not all of a user's operations suit float64, and no two passes with noise agree.
            if spec.cells and not spec.operations and "noise" not in spec.cells.operations:
                small = replace(spec, layers=3, init_channels=8, auxiliary=False)
                pixels = images(4, 16 if spec.network == "cifar" else 128)
                require_none(_whole_pass_fault(build(small), pixels, device), "a whole pass,")
    finally:
        torch.backends.cudnn.benchmark = tuning
    return len(cases)
