"""A start-up test that checks whether torch computes a network correctly on the training device.

Results on the device are compared with float64 results from the CPU, in two parts:

1. Each kind of operation is run forward and backward alone. Its inputs are exact even in bf16, so
   rounding errors stay small and a large error means a real fault.
2. A whole small network is run in fp32. This catches faults that arise between operations, for
   example in in-place sums or in changes of memory format.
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

from hvdarts.models.kernels.channels_last import concatenate, even_and_odd_pixels
from hvdarts.models.ops.user_operation import user_defined_modules
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import DTYPES, autocast
from hvdarts.utils.errors import UsageError, first_line

# Limits on the mean error, relative to the mean magnitude. Rounding gives about a tenth of these:
# bf16 has 8 significant bits, and fp16 and a GPU's TF32 have 11.
TOLERANCES = {"fp32": 0.01, "fp16": 0.01, "bf16": 0.04}
NETWORK_TOLERANCE = 0.1  # One flipped ReLU in a small feature map gives a few percent.
MIN_VALUES_PER_CHANNEL = 64  # BatchNorm over fewer values magnifies rounding.


class _FunctionModule(nn.Module):
    """A module that wraps a plain function of one tensor."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]


class _ScaleOnlyNorm(nn.Module):
    """BatchNorm with a learnt scale but no bias, as used in supernets."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, self.scale, None, training=True)


def _loss(logits: Tensor) -> Tensor:
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)


@dataclass(frozen=True)
class _OperationCase:
    """One operation to test, with the shape and memory format of its input."""

    name: str
    operation: nn.Module
    shape: tuple[int, ...]  # Without the batch dimension.
    channels_last: bool = True


# The operations that networks and supernets call as functions, outside any leaf module.
_FUNCTIONAL_CASES = (
    _OperationCase("concatenate", _FunctionModule(lambda x: concatenate([x, x + x])), (8, 7, 7)),
    _OperationCase(
        "interleaved",
        _FunctionModule(lambda x: concatenate(list(even_and_odd_pixels(x)))),
        (8, 8, 8),
    ),
    _OperationCase(
        "global average pool", _FunctionModule(lambda x: F.adaptive_avg_pool2d(x, 1)), (8, 7, 7)
    ),
    _OperationCase(
        "max_pool2d of 2×2",
        _FunctionModule(lambda x: F.max_pool2d(x, 2, ceil_mode=True)),
        (8, 7, 7),
    ),
    _OperationCase("batch_norm with no bias", _ScaleOnlyNorm(8), (8, 7, 7)),
    _OperationCase("relu", _FunctionModule(F.relu), (8, 7, 7)),
    _OperationCase("cross_entropy", _FunctionModule(_loss), (10,), channels_last=False),
)


def _collect_cases(network: nn.Module, images: Tensor) -> list[_OperationCase]:
    """Return the operations to test: each distinct layer of `network`, and functions such as relu.

    `network` is run once on `images` to find each layer's input shape.
    """
    cases: dict[str, _OperationCase] = {}

    def record(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        x = inputs[0] if len(inputs) == 1 else None
        if isinstance(x, Tensor) and x.is_floating_point():
            channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
            name = repr(layer)
            cases.setdefault(name, _OperationCase(name, layer, tuple(x.shape[1:]), channels_last))

    leaves = (layer for layer in network.modules() if not list(layer.children()))
    # Inside user-defined operations, only torch's layers are known to work in float64.
    user_defined = user_defined_modules(network)
    hooks = [
        layer.register_forward_pre_hook(record)
        for layer in leaves
        if layer not in user_defined or type(layer).__module__.startswith("torch.nn.")
    ]
    with torch.no_grad():
        network.train()(images)
    for hook in hooks:
        hook.remove()
    return [*cases.values(), *_FUNCTIONAL_CASES]


def _exact_input(shape: tuple[int, ...]) -> Tensor:
    """Return a random batch of inputs that bf16 and fp16 represent exactly.

    The values are odd multiples of 1/32. No two are equal in any 8 × 8 window, so max pooling has
    no ties.
    """
    batch = max(2, math.ceil(MIN_VALUES_PER_CHANNEL / math.prod(shape[1:])))
    if len(shape) != 3:
        return (torch.randint(64, (batch, *shape)) - 31.5) / 16
    tile = (torch.rand(batch, shape[0], 64).argsort().view(batch, -1, 8, 8) - 31.5) / 16
    return tile.repeat(1, 1, shape[1] // 8 + 1, shape[2] // 8 + 1)[:, :, : shape[1], : shape[2]]


def _forward_backward(operation: nn.Module, x: Tensor, context: Any) -> list[Tensor]:
    """Run `operation` forward on `x` inside `context`, such as autocast, and then run backward.

    Returns [output, gradient of `x`, *gradients of the parameters], in float64 on the CPU.
    """
    x = x.detach().requires_grad_()
    with context:
        output = operation(x.clone())  # The operation may work in place.
    generator = torch.Generator().manual_seed(0)
    upstream = (torch.randint(64, output.shape, generator=generator) - 31.5) / 256
    inputs, gradients = [x, *operation.parameters()], []
    if output.requires_grad:
        upstream = torch.empty_like(output).copy_(upstream)
        gradients = list(torch.autograd.grad(output, inputs, upstream, materialize_grads=True))
    return [result.detach().double().cpu() for result in (output, *gradients)]


def _operation_mismatch(case: _OperationCase, device: torch.device, precision: str) -> str | None:
    """Run one operation on `device` and in float64 on the CPU, and compare outputs and gradients.

    Returns a description of the mismatch, or None if the two runs agree.
    """
    operation, dtype = copy.deepcopy(case.operation), DTYPES[precision]
    for parameter in operation.parameters():
        values = torch.randn_like(parameter) / math.sqrt(math.prod(parameter.shape[1:]))
        parameter.data = values.to(dtype).float()
    x = _exact_input(case.shape)
    reference = copy.deepcopy(operation).double().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    rng_state = torch.get_rng_state()
    expected = _forward_backward(reference, x.double().contiguous(), nullcontext())
    if not torch.equal(rng_state, torch.get_rng_state()):
        return None  # The operation uses random numbers, like dropout, so no two runs agree.
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    try:
        x = x.to(device, dtype, memory_format=layout, copy=True)
        actual = _forward_backward(operation.to(device), x, autocast(device, precision))
    except RuntimeError as error:
        return f"fails ({first_line(error)})"
    for i, (result, exact) in enumerate(zip(actual, expected, strict=True)):
        relative_error = (result - exact).abs().sum() / exact.abs().sum().clamp(min=1e-6)
        if not relative_error <= TOLERANCES[precision]:
            quantity = ("output", "input's gradient", "weights' gradient")[min(i, 2)]
            return f"is wrong: its {quantity} is {relative_error:.0%} off the float64 result"
    return None


def _network_mismatch(network: nn.Module, images: Tensor, device: torch.device) -> str | None:
    """Backpropagate in fp32 on `device` and in float64 on the CPU, and compare the gradients.

    Returns a description of the mismatch, or None if the two gradients agree. `network` must start
    on the CPU, and is moved to `device`.
    """
    reference = copy.deepcopy(network).double().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def flat_gradient(model: nn.Module, x: Tensor) -> Tensor:
        with exact_fp32():
            loss = _loss(model(x)[0]).sum()
            gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).double().cpu()

    expected = flat_gradient(reference, images.double().contiguous())
    actual = flat_gradient(network.to(device), images.to(device))
    relative_error = (actual - expected).abs().sum() / expected.abs().sum().clamp(min=1e-6)
    if relative_error <= NETWORK_TOLERANCE:
        return None
    return f"its gradient is {relative_error:.0%} off"


def self_test(
    build: Callable[[NetworkSpec], nn.Module],
    spec: NetworkSpec,
    device: torch.device,
    precision: str,
) -> int:
    """Raise a UsageError if any operation of the network `spec` gives wrong results on `device`.

    The reference is a float64 run on the CPU. `build` must create the network on the CPU. Returns
    the number of operations tested.
    """

    def images(count: int, side: int) -> Tensor:
        return torch.randn(count, side, side, 3).permute(0, 3, 1, 2)

    def raise_on_fault(fault: str | None, where: str) -> None:
        if fault:
            raise UsageError(
                f"The self-test failed: with torch {torch.__version__} on {device}, in {where} "
                f"{fault}. Try another version of torch or another --precision, or skip this "
                "test with --no-self-test."
            )

    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            cases = _collect_cases(build(spec), images(2, spec.image_size))
            for case in cases:
                raise_on_fault(
                    _operation_mismatch(case, device, precision), f"{precision}, {case.name}"
                )
            # User-defined operations may not support float64, and `noise` differs on every pass.
            if spec.cells and not spec.operations and "noise" not in spec.cells.operations:
                small = replace(spec, layers=3, init_channels=8, auxiliary=False)
                pixels = images(4, 16 if spec.network == "cifar" else 128)
                raise_on_fault(_network_mismatch(build(small), pixels, device), "a whole pass,")
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
    return len(cases)
