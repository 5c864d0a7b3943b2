"""Checks that the fused Triton kernels give the same results as torch's layers.

Both run in the training precision, and their errors are measured against torch in exact fp32. The
fused kernels' error may be only a few times as large as the error of torch's layers. Single cells
are checked too, because over a whole network bf16 rounding errors can hide a bug.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.loaders.batches.augment import Augmenter, sample_augmentation_plans
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.models.kernels.fused import FusedNetwork, align_keep_mask
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import DTYPES, autocast

TOLERANCE = 0.01  # The error that is always allowed, as a fraction of a tensor's norm.
NOISE_FACTOR = 2  # The further error that is allowed, as a multiple of the error of torch's layers.
PassResults = dict[str, Tensor]


def random_keep_mask(edges: int, images: Tensor, enabled: bool) -> Tensor | None:
    """Return random drop-path factors for each edge and image, or None if not `enabled`."""
    return (torch.rand(edges, len(images), device=images.device) > 0.2) / 0.8 if enabled else None


def _pass_results(
    module: nn.Module,
    forward: Callable[..., Any],
    inputs: Sequence[Tensor],
    precision: AbstractContextManager[Any],
) -> PassResults:
    """Run a forward and backward pass, and return the output, BatchNorm updates and gradients.

    The result's keys are readable names, such as "the output". The module's buffers are restored
    afterwards.
    """
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    leaves = {f"input {i}": x for i, x in enumerate(inputs) if x.requires_grad}
    leaves |= dict(module.named_parameters())
    torch.manual_seed(0)
    with precision:
        outputs = forward(*inputs)
    output = torch.cat([x.flatten() for x in outputs if x is not None])
    changes = [(b - before[name]).flatten() for name, b in module.named_buffers() if b.ndim]
    generator = torch.Generator(output.device).manual_seed(0)
    upstream = torch.randn(output.shape, generator=generator, device=output.device)
    # This scale keeps all gradients within the range of fp16.
    upstream = (upstream / output.numel() ** 0.25).to(output.dtype)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
    for name, buffer in module.named_buffers():
        buffer.copy_(before[name])
    results = {"the output": output.detach(), "the BatchNorm update": torch.cat(changes)}
    return results | {
        f"the gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)
    }


def _mismatch(
    fused: PassResults, plain: PassResults, exact: PassResults, min_elements: int
) -> str | None:
    """Return a message if the fused kernels' results are too inaccurate, or else None.

    `fused`, `plain` and `exact` hold the outputs and gradients of the same pass. They come from the
    fused kernels, from torch in the same precision, and from torch in fp32, respectively.
    `min_elements` is the size of the smallest feature map.
    """
    # Errors are measured against `exact`. The error of `plain` shows how much is just rounding.
    norms = [
        torch.stack([x.norm(), (plain[name] - x).norm(), (fused[name] - x).norm()])
        for name, x in exact.items()
    ]
    sizes, noises, errors = torch.stack(norms).double().cpu().T
    noises = noises.nan_to_num(0, 0)
    # A small tensor's error may be low by chance, so the median relative error is a lower bound.
    median_noise = (noises / sizes).nan_to_num(0, 0).median()
    # Rounding can flip the sign of a ReLU's input, which matters most in a small feature map.
    allowed = (TOLERANCE + 3 / math.sqrt(min_elements)) * sizes
    allowed += NOISE_FACTOR * noises.maximum(median_noise * sizes) + 1e-4 * sizes.median()
    for name, size, error, limit in zip(exact, sizes, errors, allowed, strict=True):
        if not error <= limit:
            return f"{name} differs from torch's by {error / size:.0%}"
    return None


def _merge_gradients(results: PassResults) -> PassResults:
    """Return a pass's outputs and gradients, with the gradients concatenated into one tensor."""
    gradients = [results.pop(name).flatten() for name in list(results)[2:]]
    return results | {"the gradient": torch.cat(gradients)}


def _cell_mismatch(
    fused: FusedNetwork, index: int, like: Sequence[Tensor], precision: str, drop_path: bool
) -> str | None:
    """Check that one cell gives the same results with the fused kernels as with torch's layers.

    Cell number `index` is run both ways on random inputs, shaped as the tensors in `like`. The
    outputs, gradients and BatchNorm updates are compared. Returns a description of the first
    difference that is too large, or None.
    """
    device, cell = fused.arena.constants.device, fused.cells[index]
    if cell.gets_state_0:
        like = [like[1][:, : cell.width], like[1]]
    inputs = [
        torch.empty(
            x.shape, dtype=DTYPES[precision], device=device, memory_format=torch.channels_last
        ).normal_()
        for x in like
    ]
    keep_mask = random_keep_mask(len(cell.edges), inputs[0], drop_path)
    run_reference, modules = partial(cell.reference, keep_mask=keep_mask), cell.modules

    def run_fused(older: Tensor, newer: Tensor) -> tuple[Tensor, ...]:
        with fused.begin_pass(older) as fused_pass:
            factors = None if keep_mask is None else align_keep_mask(keep_mask)
            return cell(fused_pass, older, newer, factors, fused.network.grad_checkpointing)

    with exact_fp32():
        float_inputs = [x.detach().float().requires_grad_() for x in inputs]
        exact = _pass_results(modules, run_reference, float_inputs, autocast(device, "fp32"))
    inputs = [x.requires_grad_() for x in inputs]
    plain = _pass_results(modules, run_reference, inputs, autocast(device, precision))
    actual = _pass_results(modules, run_fused, inputs, autocast(device, precision))
    return _mismatch(actual, plain, exact, exact["the output"].numel() // cell.output_states)


def network_mismatch(
    fused: FusedNetwork, images: Tensor, precision: str, drop_path: bool
) -> str | None:
    """Check that a network gives the same results with the fused kernels as with torch's layers.

    Outputs, gradients and BatchNorm updates are compared, for each distinct cell and for the whole
    network. Returns a description of the first difference that is too large, or None.
    """
    network, device, cell_inputs = fused.network, images.device, dict[int, list[Tensor]]()
    keep_mask = random_keep_mask(network.edges, images, drop_path)

    def record_inputs(index: int, cell: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        cell_inputs[index] = [torch.empty_like(x, device="meta") for x in inputs[:2]]

    def run_network(forward: Callable[..., Any], precision: str) -> PassResults:
        results = _pass_results(
            network, lambda x: forward(x, keep_mask), [images], autocast(device, precision)
        )
        return _merge_gradients(results)

    actual = run_network(fused, precision)
    hooks = [
        c.register_forward_pre_hook(partial(record_inputs, i)) for i, c in enumerate(network.cells)
    ]
    # Without gradient checkpointing, a job that barely fits would have no room for an fp32 pass.
    checkpointing, network.grad_checkpointing = network.grad_checkpointing, True
    plain = run_network(network, precision)
    with exact_fp32():
        exact = run_network(network, "fp32")
    network.grad_checkpointing = checkpointing
    for hook in hooks:
        hook.remove()
    distinct_cells = {
        (repr(fused.cells[i].modules), repr(like)): i for i, like in reversed(cell_inputs.items())
    }
    for index in sorted(distinct_cells.values()):
        mismatch = _cell_mismatch(fused, index, cell_inputs[index], precision, drop_path)
        if mismatch:
            return f"in cell {index}, {mismatch}"
    smallest = min(like[1].numel() for like in cell_inputs.values()) // 8
    mismatch = _mismatch(actual, plain, exact, max(smallest, 1))
    return mismatch and f"in a whole pass, {mismatch}"


def colour_mismatch(size: int, device: torch.device) -> str | None:
    """Return a message if the fused colour-jitter kernel disagrees with torch, or else None."""
    settings = Augmentation(jitter=(0.4, 0.4, 0.4, 0.2))
    images = torch.randint(256, (8, size, size, 3), dtype=torch.uint8, device=device)
    plans = sample_augmentation_plans(settings, 0, np.arange(len(images)), size)
    with torch.autocast(device.type, enabled=False):
        plain, fused = (
            Augmenter(Preprocessing(), device, settings, fused)(images, plans)
            for fused in (False, True)
        )
    error = float((fused - plain).abs().max())
    return None if error <= TOLERANCE else f"colour jitter differs from torch's by {error:.2g}"
