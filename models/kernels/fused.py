"""A network's training pass on the kernels. It shares the network's modules, and changes none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.arena import Arena, Pass
from hvdarts.models.kernels.cells import fused_cells
from hvdarts.models.kernels.launching import Launch, Launcher, Map
from hvdarts.models.kernels.terms import add_gradients, add_terms, normed
from hvdarts.models.networks import DartsNetwork

STREAMS = 4


class _NormAndRelu(torch.autograd.Function):
    """After a stem's convolution."""

    @staticmethod
    def forward(context: Any, run: Pass, layer: nn.Module, y: Tensor, link: Tensor) -> Tensor:
        term, back = normed(run, Map.of(y), layer, None, relu=True)
        context.kept = run, term, back
        return add_terms(run, [term], term.y.new(), relu=True).tensor()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        run, term, back = context.kept
        del context.kept
        g = add_gradients(run, [Map.of(gradient)], [term], relu=True)
        return None, None, back(g).tensor(), None


class FusedNetwork:
    """Called as its network is."""

    def __init__(self, network: DartsNetwork, progress: Callable[[], None] = lambda: None) -> None:
        """`progress` is called after each launch. A kernel's first launch may have to compile."""
        self.progress = progress
        self.network, device = network, network.classifier.weight.device
        self.cells = fused_cells(list(network.cells))
        stems = (module for name, module in network.named_children() if name.startswith("stem"))
        found = [m for stem in stems for m in stem.children() if not isinstance(m, nn.ReLU)]
        self.stems = list(zip(found[::2], found[1::2], strict=True))
        layers = [*found[1::2], *(layer for cell in self.cells for layer in cell.layers)]
        self.arena = Arena(layers, device)
        self.streams = [torch.cuda.Stream(device) for _ in range(STREAMS * (device.type == "cuda"))]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy only the network, and rebuild the rest: CUDA streams cannot be copied."""
        return type(self), (self.network,)

    @contextmanager
    def one_pass(self, like: Tensor, record: list[Launch] | None = None) -> Iterator[Pass]:
        kind = like.device.type
        mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else like.dtype
        run = Pass(self.arena, dtype, Launcher(self.streams, record, self.progress))
        yield run
        if record is None:
            run.update_statistics()

    def __call__(
        self, images: Tensor, keep: Tensor | None = None, record: list[Launch] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """With a `record`, the launches are added to it, and the results mean nothing."""
        network, auxiliary = self.network, None
        if not all(norm.training and norm.momentum for norm in self.arena.statistics_place):
            return network(images, keep)
        keeps = (
            [None] * len(self.cells) if keep is None else aligned(keep).split(network.edge_counts)
        )
        with self.one_pass(images, record) as run:
            older = newer = images
            for convolution, norm in self.stems:
                older, newer = newer, _NormAndRelu.apply(run, norm, convolution(newer), run.link)
            older = newer if len(self.stems) == 1 else older
            for i, cell in enumerate(self.cells):
                output, *next_state = cell(run, older, newer, keeps[i], network.recompute)
                older, newer = next_state[0] if next_state else newer, output
                if i == network.auxiliary_cell and network.auxiliary_head is not None:
                    auxiliary = network.auxiliary_head(newer.relu())
        return network.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary


def aligned(keep: Tensor) -> Tensor:
    """Each row starts on a multiple of 16 bytes, so that any batch uses the same compiled code."""
    return F.pad(keep, (0, -keep.shape[1] % 4)).contiguous()
