"""Gathers the weights, gradients and batch statistics for the Triton kernels into 1-D tensors.

The torch modules keep their own parameters, so the state dict does not change. Each forward pass
copies all parameters into one weight tensor. In the backward pass, the kernels add to one gradient
tensor, and autograd then splits it among the parameters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.launching import KernelLauncher

ALIGN_ELEMENTS = 8  # Makes every layer start on a multiple of 16 bytes, in any precision.
# A BatchNorm's rows in the statistics buffer, in the order that `finish_norm` stores them.
STATISTICS = ("scale", "shift", "mean", "inverse_std", "variance")


class ParameterArena:
    """Assigns each layer an offset in three 1-D tensors that the Triton kernels use.

    The tensors hold the weights, the gradients and the BatchNorm statistics of all layers.
    `FusedPass` allocates them.
    """

    def __init__(self, layers: Sequence[Any], device: torch.device) -> None:
        """Assign each layer an offset in one 1-D tensor that holds the weights of all layers.

        Each item of `layers` is a BatchNorm, a depthwise convolution, or a tuple of 1×1
        convolutions. The weights in a tuple are stacked into one matrix.
        """
        self.parameters: list[Tensor] = []
        self.offsets: dict[nn.Module, int] = {}
        self.statistics_offsets: dict[nn.Module, int] = {}
        self.size = self.statistics_size = self._parameter_elements = 0
        # The index -1 stands for constants[0], -2 for constants[1], and so on.
        constants, sources = [0.0, 1.0], []
        for layer in layers:
            first = layer[0] if isinstance(layer, tuple) else layer
            if isinstance(first, nn.BatchNorm2d):
                width, eps = first.num_features, -1 - len(constants)
                constants.append(first.eps)
                # Rows for the weight, bias and epsilon. Without `affine`, these are 1, 0 and eps.
                rows = [torch.full([width], value) for value in (-2, -1, eps)]
                if first.affine:
                    rows[:2] = self._register(first.weight), self._register(first.bias)
                self.statistics_offsets[first] = self.statistics_size
                self.statistics_size += len(STATISTICS) * (width + -width % ALIGN_ELEMENTS)
            elif isinstance(layer, tuple):
                rows = [self._register(part.weight) for part in layer]
            else:  # A depthwise convolution has a row of channels for each position in its kernel.
                rows = [self._register(layer.weight).view(len(layer.weight), -1).T.flatten()]
            self.offsets[first], length = self.size, sum(map(len, rows))
            sources += [*rows, torch.full([-length % ALIGN_ELEMENTS], -1)]
            self.size += length + -length % ALIGN_ELEMENTS
        indices = torch.cat(sources)
        self.constants = torch.tensor(constants, device=device)
        total = self._parameter_elements
        # `gather_index` builds the weight buffer from the concatenated parameters and constants.
        # `gradient_index` extracts the concatenated parameters' gradients from the gradient buffer.
        self.gather_index = torch.where(indices < 0, total - 1 - indices, indices).int().to(device)
        self.gradient_index = indices.argsort()[len(indices) - total :].int().to(device)

    def _register(self, parameter: Tensor) -> Tensor:
        """Append a parameter to `self.parameters`, and return the positions of its elements.

        The positions index the 1-D tensor made by flattening and concatenating `self.parameters`.
        """
        self.parameters.append(parameter)
        self._parameter_elements += parameter.numel()
        return torch.arange(self._parameter_elements - parameter.numel(), self._parameter_elements)


class _GatherWeights(torch.autograd.Function):
    """An autograd function that copies many parameters into one 1-D tensor for Triton kernels."""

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
        # The kernels bypass autograd and add their weight gradients to `context.gradient`. So the
        # incoming gradient is ignored, and that tensor is split among the parameters.
        parameters = context.arena.parameters
        flat = context.gradient.index_select(0, context.arena.gradient_index)
        pieces = zip(flat.split([p.numel() for p in parameters]), parameters, strict=True)
        # Gradients that have their parameters' strides can all be accumulated in a few kernels.
        return None, None, *(piece.as_strided(p.shape, p.stride()) for piece, p in pieces)


class FusedPass:
    """The state that the fused Triton kernels share during one forward and backward pass.

    It holds a kernel launcher, and 1-D tensors with all layers' weights, gradients and BatchNorm
    statistics.
    """

    def __init__(self, arena: ParameterArena, dtype: torch.dtype, launch: KernelLauncher) -> None:
        self.arena, self.dtype, self.launch = arena, dtype, launch
        self._gradient = arena.constants.new_zeros(arena.size)
        # Every function that adds to the gradient buffer takes this tensor as an input, so that
        # autograd runs them all before it reads the buffer.
        self.autograd_link = _GatherWeights.apply(arena, self._gradient, *arena.parameters)
        self._weights = self.autograd_link.detach()
        self._cast_weights = self._weights.to(dtype)
        self._statistics = arena.constants.new_empty(arena.statistics_size)
        # For each BatchNorm that has run, the number of values per channel that it normalised.
        self.normalised_rows: dict[Any, int] = {}
        # The gradients of parameters whose modules have no fused kernel, and so run in torch.
        self.torch_gradients: dict[Tensor, Tensor] = {}

    def weights(self, layer: nn.Module, cast: bool = False) -> Tensor:
        """Return a 1-D view that starts at `layer`'s weights, for use as a Triton pointer.

        With `cast`, the weights are in the compute dtype, such as bf16.
        """
        return (self._cast_weights if cast else self._weights)[self.arena.offsets[layer] :]

    def gradient(self, layer: nn.Module) -> Tensor:
        """Return a 1-D view that starts at `layer`'s weight gradient, for Triton to add to."""
        return self._gradient[self.arena.offsets[layer] :]

    def norm_buffers(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        """Return (batch statistics, weight and bias gradients) of the BatchNorm `layer`.

        Both are views into 1-D tensors shared by all layers. Triton kernels use them as pointers.
        """
        return self._statistics[self.arena.statistics_offsets[layer] :], self.gradient(layer)

    @torch.no_grad()
    def update_statistics(self) -> None:
        """Update the running mean and variance of each BatchNorm that ran in this forward pass."""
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
