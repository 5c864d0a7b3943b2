"""Runs a network's training pass on the fused Triton kernels.

The fused network uses the original network's modules and parameters, and replaces none of them.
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
    """An autograd function for the fused BatchNorm and ReLU that follow a stem's convolution."""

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
        """Lay out the network's weights for the kernels, and create the CUDA side streams.

        `progress` is called after each kernel launch, because a kernel's first launch may spend a
        long time compiling.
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
        """Pickle or copy only the network, and rebuild the rest: CUDA streams cannot be copied."""
        return type(self), (self.network,)

    @contextmanager
    def begin_pass(
        self, like: Tensor, record: list[KernelLaunch] | None = None
    ) -> Iterator[FusedPass]:
        """Yield the buffers for one pass, and update BatchNorm's running statistics when the block
        ends.

        The pass runs in autocast's precision, or without autocast in the dtype of `like`. If
        `record` is given, launches are appended to it instead of being run, and the statistics are
        not updated.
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
        """Return the logits and the auxiliary logits (or None), as the network's `forward` does.

        The network's torch layers run instead if any fused BatchNorm is in eval mode or has no
        momentum. If `record` is given, the kernel launches are appended to it instead of being run,
        and the returned values are meaningless.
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
    """Pad the drop-path mask so that each row starts on a multiple of 16 bytes.

    Triton compiles a kernel again for each alignment. With padding, all batch sizes share the code.
    """
    return F.pad(keep_mask, (0, -keep_mask.shape[1] % 4)).contiguous()
