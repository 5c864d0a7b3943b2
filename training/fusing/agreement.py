"""The fused kernels against torch's layers: a whole pass, then each kind of cell on its own.

Rounding moves ReLUs' kinks, and over a whole pass in bf16 that builds up until it could hide a
fault. Within one cell it stays small. Both paths are measured against torch in exact fp32, and
the fused one may be only a few times as far off as torch's own is.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdarts.loaders.batches.augment import Augmenter, draw_plans
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.models.kernels.fused import FusedNetwork, aligned
from hvdarts.runtime.machine import exact_fp32
from hvdarts.runtime.precision import DTYPES, autocast

TOLERANCE, NOISE_FACTOR = 0.01, 2  # A share of a result's norm; and times torch's own error.
Results = dict[str, Tensor]


def drop_path_like(edges: int, images: Tensor, wanted: bool) -> Tensor | None:
    return (torch.rand(edges, len(images), device=images.device) > 0.2) / 0.8 if wanted else None


def _results(
    module: nn.Module,
    forward: Callable[..., Any],
    inputs: Sequence[Tensor],
    precision: AbstractContextManager[Any],
) -> Results:
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    leaves = {f"input {i}": x for i, x in enumerate(inputs) if x.requires_grad}
    leaves |= dict(module.named_parameters())
    torch.manual_seed(0)
    with precision:
        outputs = forward(*inputs)
    output = torch.cat([x.flatten() for x in outputs if x is not None])
    changes = [(b - before[name]).flatten() for name, b in module.named_buffers() if b.ndim]
    draws = torch.Generator(output.device).manual_seed(0)
    upstream = torch.randn(output.shape, generator=draws, device=output.device)
    upstream = (upstream / output.numel() ** 0.25).to(output.dtype)  # So fp16 holds all gradients.
    found = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
    for name, buffer in module.named_buffers():
        buffer.copy_(before[name])
    results = {"output": output.detach(), "BatchNorm's update": torch.cat(changes)}
    return results | {f"the gradient of {name}": g for name, g in zip(leaves, found, strict=True)}


def _misfit(fused: Results, plain: Results, exact: Results, numbers: int) -> str | None:
    """`numbers` is the size of the smallest map, in which one moved kink weighs the most."""
    norms = [
        torch.stack([x.norm(), (plain[name] - x).norm(), (fused[name] - x).norm()])
        for name, x in exact.items()
    ]
    sizes, noises, errors = torch.stack(norms).double().cpu().T
    noises = noises.nan_to_num(0, 0)
    usual = (noises / sizes).nan_to_num(0, 0).median()  # A small tensor's own may be lucky.
    allowed = (TOLERANCE + 3 / math.sqrt(numbers)) * sizes
    allowed += NOISE_FACTOR * noises.maximum(usual * sizes) + 1e-4 * sizes.median()
    for name, size, error, most in zip(exact, sizes, errors, allowed, strict=True):
        if not error <= most:
            return f"{name} is {error / size:.0%} off torch's"
    return None


def _with_one_gradient(results: Results) -> Results:
    gradients = [results.pop(name).flatten() for name in list(results)[2:]]
    return results | {"the gradient": torch.cat(gradients)}


def _cell_misfit(
    fused: FusedNetwork, index: int, like: Sequence[Tensor], precision: str, drop_path: bool
) -> str | None:
    device, cell = fused.arena.constants.device, fused.cells[index]
    if cell.gets_state_0:
        like = [like[1][:, : cell.width], like[1]]
    inputs = [
        torch.empty(
            x.shape, dtype=DTYPES[precision], device=device, memory_format=torch.channels_last
        ).normal_()
        for x in like
    ]
    keep = drop_path_like(len(cell.edges), inputs[0], drop_path)
    in_torch, modules = partial(cell.reference, keep=keep), cell.modules

    def on_kernels(older: Tensor, newer: Tensor) -> tuple[Tensor, ...]:
        with fused.one_pass(older) as run:
            factors = None if keep is None else aligned(keep)
            return cell(run, older, newer, factors, fused.network.recompute)

    with exact_fp32():
        whole = [x.detach().float().requires_grad_() for x in inputs]
        exact = _results(modules, in_torch, whole, autocast(device, "fp32"))
    inputs = [x.requires_grad_() for x in inputs]
    plain = _results(modules, in_torch, inputs, autocast(device, precision))
    found = _results(modules, on_kernels, inputs, autocast(device, precision))
    return _misfit(found, plain, exact, exact["output"].numel() // cell.output_states)


def network_misfit(
    fused: FusedNetwork, images: Tensor, precision: str, drop_path: bool
) -> str | None:
    network, device, met = fused.network, images.device, dict[int, list[Tensor]]()
    keep = drop_path_like(network.edges, images, drop_path)

    def note(index: int, cell: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        met[index] = [torch.empty_like(x, device="meta") for x in inputs[:2]]

    def whole(forward: Callable[..., Any], precision: str) -> Results:
        results = _results(
            network, lambda x: forward(x, keep), [images], autocast(device, precision)
        )
        return _with_one_gradient(results)

    found = whole(fused, precision)
    hooks = [c.register_forward_pre_hook(partial(note, i)) for i, c in enumerate(network.cells)]
    asked, network.recompute = (
        network.recompute,
        True,
    )  # A job that barely fits has no room for fp32.
    plain = whole(network, precision)
    with exact_fp32():
        exact = whole(network, "fp32")
    network.recompute = asked
    for hook in hooks:
        hook.remove()
    kinds = {(repr(fused.cells[i].modules), repr(like)): i for i, like in reversed(met.items())}
    for index in sorted(kinds.values()):
        if misfit := _cell_misfit(fused, index, met[index], precision, drop_path):
            return f"in cell {index}, {misfit}"
    smallest = min(like[1].numel() for like in met.values()) // 8
    misfit = _misfit(found, plain, exact, max(smallest, 1))
    return misfit and f"in a whole pass, {misfit}"


def colour_misfit(size: int, device: torch.device) -> str | None:
    settings = Augmentation(jitter=(0.4, 0.4, 0.4, 0.2))
    images = torch.randint(256, (8, size, size, 3), dtype=torch.uint8, device=device)
    plans = draw_plans(settings, 0, np.arange(len(images)), size)
    with torch.autocast(device.type, enabled=False):
        plain, fused = (
            Augmenter(Preprocessing(), device, settings, fused)(images, plans)
            for fused in (False, True)
        )
    error = float((fused - plain).abs().max())
    return None if error <= TOLERANCE else f"colour jitter is {error:.2g} off torch's"
