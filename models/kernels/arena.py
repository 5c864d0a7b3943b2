"""The fused layers' weights, gradients and batch statistics, each as one buffer for a pass.

The modules keep their own tensors, so a state dict does not change. To autograd the arena is one
function of the parameters, which gives their gradients once every kernel has added to them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.launching import KernelLauncher

ALIGN_ELEMENTS = 8  # Every layer starts on a multiple of 16 bytes, in any precision.
STATISTICS = ("scale", "shift", "mean", "inverse_std", "variance")  # As `finish_norm` stores them.


class ParameterArena:
    def __init__(self, layers: Sequence[Any], device: torch.device) -> None:
        """`layers` are BatchNorms, depthwise convolutions, and tuples of 1×1s to be stacked."""
        self.parameters: list[Tensor] = []
        self.offsets: dict[nn.Module, int] = {}
        self.statistics_offsets: dict[nn.Module, int] = {}
        self.size = self.statistics_size = self._parameter_elements = 0
        constants, sources = [0.0, 1.0], []
        for layer in layers:
            first = layer[0] if isinstance(layer, tuple) else layer
            if isinstance(first, nn.BatchNorm2d):
                width, eps = first.num_features, -1 - len(constants)
                constants.append(first.eps)
                rows = [torch.full([width], value) for value in (-2, -1, eps)]
                if first.affine:
                    rows[:2] = self._register(first.weight), self._register(first.bias)
                self.statistics_offsets[first] = self.statistics_size
                self.statistics_size += len(STATISTICS) * (width + -width % ALIGN_ELEMENTS)
            elif isinstance(layer, tuple):
                rows = [self._register(part.weight) for part in layer]
            else:  # A depthwise has a row for each tap.
                rows = [self._register(layer.weight).view(len(layer.weight), -1).T.flatten()]
            self.offsets[first], length = self.size, sum(map(len, rows))
            sources += [*rows, torch.full([-length % ALIGN_ELEMENTS], -1)]
            self.size += length + -length % ALIGN_ELEMENTS
        indices = torch.cat(sources)
        self.constants = torch.tensor(constants, device=device)
        self.gather_index = (
            torch.where(indices < 0, self._parameter_elements - 1 - indices, indices)
            .int()
            .to(device)
        )
        self.gradient_index = (
            indices.argsort()[len(indices) - self._parameter_elements :].int().to(device)
        )

    def _register(self, parameter: Tensor) -> Tensor:
        """Its places, when all parameters lie end to end. Constants count down from -1."""
        self.parameters.append(parameter)
        self._parameter_elements += parameter.numel()
        return torch.arange(self._parameter_elements - parameter.numel(), self._parameter_elements)


class _GatherWeights(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, arena: ParameterArena, gradient: Tensor, *parameters: Tensor
    ) -> Tensor:
        context.arena, context.gradient = arena, gradient
        context.set_materialize_grads(False)
        flat = torch.cat([*(parameter.flatten() for parameter in parameters), arena.constants])
        return flat.index_select(0, arena.gather_index)

    @staticmethod
    def backward(context: Any, _: None) -> tuple[Tensor | None, ...]:
        parameters = context.arena.parameters
        flat = context.gradient.index_select(0, context.arena.gradient_index)
        pieces = zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
        # With its parameter's own strides, each can be added up with the others in a few kernels.
        return None, None, *(piece.as_strided(p.shape, p.stride()) for piece, p in pieces)


class FusedPass:
    """The arena during one forward and its backward."""

    def __init__(self, arena: ParameterArena, dtype: torch.dtype, launch: KernelLauncher) -> None:
        self.arena, self.dtype, self.launch = arena, dtype, launch
        self._gradient = arena.constants.new_zeros(arena.size)
        # Whatever adds to the gradient takes this as an input, so that autograd waits for it.
        self.autograd_link = _GatherWeights.apply(arena, self._gradient, *arena.parameters)
        self._weights = self.autograd_link.detach()
        self._cast_weights = self._weights.to(dtype)
        self._statistics = arena.constants.new_empty(arena.statistics_size)
        self.normalised_rows: dict[Any, int] = {}  # For each BatchNorm that has run.
        self.torch_gradients: dict[Tensor, Tensor] = {}  # Of the modules that a cell runs in torch.

    def weights(self, layer: nn.Module, cast: bool = False) -> Tensor:
        return (self._cast_weights if cast else self._weights)[self.arena.offsets[layer] :]

    def gradient(self, layer: nn.Module) -> Tensor:
        return self._gradient[self.arena.offsets[layer] :]

    def norm_buffers(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        """Return a BatchNorm as the kernels take it: its statistics and its gradients."""
        return self._statistics[self.arena.statistics_offsets[layer] :], self.gradient(layer)

    @torch.no_grad()
    def update_statistics(self) -> None:
        """Update the running mean and variance of each BatchNorm that has run."""
        norms = list(self.normalised_rows)

        def statistic(norm: Any, name: str) -> Tensor:
            start = self.arena.statistics_offsets[norm] + STATISTICS.index(name) * norm.num_features
            return self._statistics.narrow(0, start, norm.num_features)

        means, variances = ([statistic(n, name) for n in norms] for name in ("mean", "variance"))
        unbiased = torch._foreach_mul(
            variances, [rows / (rows - 1) for rows in self.normalised_rows.values()]
        )
        running = [*(n.running_mean for n in norms), *(n.running_var for n in norms)]
        torch._foreach_lerp_(running, [*means, *unbiased], [n.momentum for n in norms] * 2)
        torch._foreach_add_([norm.num_batches_tracked for norm in norms], 1)
