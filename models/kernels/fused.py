"""Runs a network's forward and backward passes on fused Triton kernels, for faster training.

`FusedNetwork` shares the original network's modules and parameters, and replaces none of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.arena import FusedPass, ParameterArena
from hvdarts.models.kernels.cells import fused_cells
from hvdarts.models.kernels.launching import FeatureMap, KernelLaunch, KernelLauncher
from hvdarts.models.kernels.terms import add_gradients, add_terms, batch_norm
from hvdarts.models.networks import DartsNetwork

SIDE_STREAMS = 4


class _NormAndRelu(torch.autograd.Function):
    """An autograd function that runs BatchNorm and then ReLU on Triton kernels.

    It is used after the network's input convolutions, which come before the first cell.
    """

    @staticmethod
    def forward(
        context: Any, fused_pass: FusedPass, layer: nn.Module, y: Tensor, autograd_link: Tensor
    ) -> Tensor:
        term, backward = batch_norm(fused_pass, FeatureMap.from_tensor(y), layer, None, relu=True)
        context.saved = fused_pass, term, backward
        return add_terms(fused_pass, [term], term.y.new(), relu=True).tensor()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        fused_pass, term, backward = context.saved
        del context.saved
        g = add_gradients(fused_pass, [FeatureMap.from_tensor(gradient)], [term], relu=True)
        return None, None, backward(g).tensor(), None


class FusedNetwork:
    """A callable that replaces a `DartsNetwork`'s forward pass in training, using fused kernels."""

    def __init__(self, network: DartsNetwork, progress: Callable[[], None] = lambda: None) -> None:
        """Prepare to run `network` on fused Triton kernels.

        `progress` is called after each kernel call. The caller can use it as a heartbeat during the
        first pass, which is slow because Triton compiles each kernel.
        """
        self.progress = progress
        self.network, device = network, network.classifier.weight.device
        self.cells = fused_cells(list(network.cells))
        stems = (module for name, module in network.named_children() if name.startswith("stem"))
        stem_layers = [m for stem in stems for m in stem.children() if not isinstance(m, nn.ReLU)]
        self.stems = list(zip(stem_layers[::2], stem_layers[1::2], strict=True))
        layers = [*stem_layers[1::2], *(layer for cell in self.cells for layer in cell.layers)]
        self.arena = ParameterArena(layers, device)
        on_gpu = device.type == "cuda"
        self.streams = [torch.cuda.Stream(device) for _ in range(SIDE_STREAMS)] if on_gpu else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Make pickle and `copy` build a new `FusedNetwork` from the wrapped network.

        The default behaviour would fail, because this object holds CUDA streams.
        """
        return type(self), (self.network,)

    @contextmanager
    def begin_pass(
        self, like: Tensor, record: list[KernelLaunch] | None = None
    ) -> Iterator[FusedPass]:
        """Yield a `FusedPass`, the buffers that the Triton kernels share during a training step.

        The kernels compute in the autocast dtype if autocast is on, and otherwise in `like.dtype`.
        BatchNorm's running statistics are updated when the `with` block ends. If `record` is a
        list, kernel calls are appended to it instead of being run.
        """
        device_type = like.device.type
        has_autocast = torch.amp.is_autocast_available(device_type)
        mixed = has_autocast and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if mixed else like.dtype
        launcher = KernelLauncher(self.streams, record, self.progress)
        fused_pass = FusedPass(self.arena, dtype, launcher)
        yield fused_pass
        if record is None:
            fused_pass.update_statistics()

    def __call__(
        self,
        images: Tensor,
        keep_mask: Tensor | None = None,
        record: list[KernelLaunch] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the network on fused Triton kernels, and return (logits, auxiliary logits or None).

        If any BatchNorm is in evaluation mode or has no momentum, the network's ordinary `forward`
        runs instead. If `record` is a list, kernel calls are appended to it instead of being run,
        and the logits are meaningless.
        """
        network, auxiliary = self.network, None
        if not all(norm.training and norm.momentum for norm in self.arena.statistics_offsets):
            return network(images, keep_mask)
        cell_masks = (
            [None] * len(self.cells)
            if keep_mask is None
            else align_keep_mask(keep_mask).split(network.edge_counts)
        )
        with self.begin_pass(images, record) as fused_pass:
            older = newer = images
            for convolution, norm in self.stems:
                y = convolution(newer)
                older = newer
                newer = _NormAndRelu.apply(fused_pass, norm, y, fused_pass.autograd_link)
            older = newer if len(self.stems) == 1 else older
            for i, cell in enumerate(self.cells):
                output, *next_state = cell(
                    fused_pass, older, newer, cell_masks[i], network.grad_checkpointing
                )
                older, newer = next_state[0] if next_state else newer, output
                if i == network.auxiliary_cell and network.auxiliary_head is not None:
                    auxiliary = network.auxiliary_head(newer.relu())
        return network.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary


def align_keep_mask(keep_mask: Tensor) -> Tensor:
    """Pad the drop-path mask (edges × samples) so that each row is aligned to 16 bytes.

    Triton recompiles a kernel when a pointer's alignment changes. Without padding, the alignment of
    a row would depend on the batch size.
    """
    return F.pad(keep_mask, (0, -keep_mask.shape[1] % 4)).contiguous()
