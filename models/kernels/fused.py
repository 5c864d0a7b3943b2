"""A network's training pass on the kernels. It shares the network's modules, and changes none."""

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
    """After a stem's convolution."""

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
    """Called as its network is."""

    def __init__(self, network: DartsNetwork, progress: Callable[[], None] = lambda: None) -> None:
        """`progress` is called after each launch. A kernel's first launch may have to compile."""
        self.progress = progress
        self.network, device = network, network.classifier.weight.device
        self.cells = fused_cells(list(network.cells))
        stems = (module for name, module in network.named_children() if name.startswith("stem"))
        stem_layers = [m for stem in stems for m in stem.children() if not isinstance(m, nn.ReLU)]
        self.stems = list(zip(stem_layers[::2], stem_layers[1::2], strict=True))
        layers = [*stem_layers[1::2], *(layer for cell in self.cells for layer in cell.layers)]
        self.arena = ParameterArena(layers, device)
        self.streams = [
            torch.cuda.Stream(device) for _ in range(SIDE_STREAMS * (device.type == "cuda"))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy only the network, and rebuild the rest: CUDA streams cannot be copied."""
        return type(self), (self.network,)

    @contextmanager
    def begin_pass(
        self, like: Tensor, record: list[KernelLaunch] | None = None
    ) -> Iterator[FusedPass]:
        device_type = like.device.type
        mixed = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        dtype = torch.get_autocast_dtype(device_type) if mixed else like.dtype
        fused_pass = FusedPass(
            self.arena, dtype, KernelLauncher(self.streams, record, self.progress)
        )
        yield fused_pass
        if record is None:
            fused_pass.update_statistics()

    def __call__(
        self,
        images: Tensor,
        keep_mask: Tensor | None = None,
        record: list[KernelLaunch] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """With a `record`, the launches are added to it, and the results mean nothing."""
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
                older, newer = (
                    newer,
                    _NormAndRelu.apply(
                        fused_pass, norm, convolution(newer), fused_pass.autograd_link
                    ),
                )
            older = newer if len(self.stems) == 1 else older
            for i, cell in enumerate(self.cells):
                output, *next_state = cell(
                    fused_pass, older, newer, cell_masks[i], network.recompute
                )
                older, newer = next_state[0] if next_state else newer, output
                if i == network.auxiliary_cell and network.auxiliary_head is not None:
                    auxiliary = network.auxiliary_head(newer.relu())
        return network.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary


def align_keep_mask(keep_mask: Tensor) -> Tensor:
    """Each row starts on a multiple of 16 bytes, so that any batch uses the same compiled code."""
    return F.pad(keep_mask, (0, -keep_mask.shape[1] % 4)).contiguous()
