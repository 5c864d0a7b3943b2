"""Tunes, checks and times the fused kernels on one rank.

This work can run in a child process, because it needs no other rank and its arguments and results
are JSON values.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from hvdarts.models.kernels.launching import KernelLaunch
from hvdarts.models.kernels.tiles import INTERPRETED, TUNED_TILES, TileConfig
from hvdarts.models.networks import DartsNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.precision import autocast
from hvdarts.training import cuda_graphs
from hvdarts.training.fusing.tuning import TileTuner
from hvdarts.utils.errors import first_line

if TYPE_CHECKING:
    from hvdarts.models.kernels.fused import FusedNetwork

WARMUP_PASSES, TIMED_PASSES = 2, 7


@dataclass(frozen=True, kw_only=True)
class KernelWorkload:
    """The network and the training settings for which the fused kernels are tuned and tested."""

    spec: NetworkSpec
    batch: int
    precision: str
    smaller_sizes: tuple[int, ...] = ()  # The image sizes of early epochs, with --start-size.
    drop_path: bool = False
    gradient_checkpointing: bool = False
    graphs: bool = True
    check: bool = True

    @property
    def image_sizes(self) -> tuple[int, ...]:
        return self.spec.image_size, *self.smaller_sizes

    def to_dict(self) -> dict[str, Any]:
        """Return the network and settings as JSON values, to send to a child process or to hash."""
        file = self.spec.operations
        return vars(self) | {"spec": self.spec.to_content(), "operations": file and file.path}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        values = dict(values)
        spec, path = NetworkSpec.from_content(values["spec"]), values.pop("operations")
        if spec.operations:
            spec = replace(spec, operations=replace(spec.operations, path=path))
        values.update(spec=spec, smaller_sizes=tuple(values["smaller_sizes"]))
        return cls(**values)


class KernelTrial:
    """Tunes, checks and times the fused kernels on one device, with random weights and images.

    It usually runs in a child process. Slow methods call the `progress` callback regularly, so that
    the parent can tell that the child has not hung.
    """

    def __init__(
        self, workload: KernelWorkload, device: torch.device, progress: Callable[[], None]
    ) -> None:
        self.workload, self.device, self.progress = workload, device, progress

    def open_device(self) -> str | None:
        """Try to allocate a tensor on the GPU. Return CUDA's error message, or None on success."""
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
                torch.zeros(1, device=self.device).item()
        except RuntimeError as error:
            return first_line(error)
        return None

    def tune(self, share: int, shares: int, processes: int) -> dict[str, TileConfig]:
        """Find the fastest tile sizes for each fused kernel, and return them in a dict by kernel.

        The kernels are divided among `shares` ranks, and this rank tunes part number `share`.
        `processes` is the number of parallel compilers.
        """
        if INTERPRETED:
            return {}
        launches: list[KernelLaunch] = []
        for size in self.workload.image_sizes:
            self._run_pass(partial(self._fused, record=launches), self._images(size))
        # Recording ran torch's layers on unwritten memory, which may have left NaN in their
        # BatchNorm statistics. The next step builds the network again.
        del self._fused
        return TileTuner(self.device, processes, self.progress).tune(launches, share, shares)

    def check(self, tiles: dict[str, list[int]]) -> None:
        """Test the fused kernels with a forward and backward pass at each training image size.

        `tiles` holds each kernel's tuned tile sizes. Unless result checking is turned off, a
        RuntimeError is raised if the results differ from torch's.
        """
        from hvdarts.training.fusing.agreement import colour_mismatch, network_mismatch

        TUNED_TILES.update({key: TileConfig(*values) for key, values in tiles.items()})
        workload = self.workload
        for size in workload.image_sizes:
            images = self._images(size)
            one_pass = self._training_pass(self._fused, images)
            one_pass()
            wait_for_gpu()
            del one_pass  # Frees the graph's memory for the comparison.
            colour = colour_mismatch(size, self.device)
            if workload.check:
                mismatch = network_mismatch(
                    self._fused, images, workload.precision, workload.drop_path
                )
                if mismatch or colour:
                    raise RuntimeError(mismatch or colour)

    def time(self) -> tuple[float, float]:
        """Return the seconds per forward and backward pass, as (fused kernels, torch's layers)."""
        torch.backends.cudnn.benchmark = True  # As in training.
        images = self._images(self.workload.spec.image_size)
        return self._time_pass(self._fused, images), self._time_pass(self._fused.network, images)

    @cached_property
    def _fused(self) -> "FusedNetwork":
        from hvdarts.models.kernels.fused import FusedNetwork

        torch.manual_seed(0)
        network = DartsNetwork(self.workload.spec).to_device(self.device)
        for parameter in network.parameters():
            if parameter.ndim == 1:  # BatchNorm weights of 1 and biases of 0 could hide a fault.
                parameter.data += 0.2 * torch.randn_like(parameter)
        network.grad_checkpointing = self.workload.gradient_checkpointing
        return FusedNetwork(network, self.progress)

    @cached_property
    def _keep_mask(self) -> Tensor | None:
        from hvdarts.training.fusing.agreement import random_keep_mask

        return random_keep_mask(self._fused.network.edges, self._images(1), self.workload.drop_path)

    def _images(self, size: int) -> Tensor:
        """Return a batch of seeded random channels_last images with sides of `size` pixels."""
        generator = torch.Generator(self.device).manual_seed(size)
        pixels = torch.randn(
            self.workload.batch, size, size, 3, device=self.device, generator=generator
        )
        return pixels.permute(0, 3, 1, 2)

    def _run_pass(self, forward: Callable[..., Any], images: Tensor) -> Tensor:
        """Run one forward and backward pass with a dummy loss, and return that loss."""
        with autocast(self.device, self.workload.precision):
            outputs = forward(images, self._keep_mask)
        loss = torch.stack([x.float().mean() for x in outputs if x is not None]).sum()
        torch.autograd.grad(loss, list(self._fused.network.parameters()), allow_unused=True)
        self.progress()
        return loss.detach()

    def _training_pass(self, forward: Callable[..., Any], images: Tensor) -> Callable[[], object]:
        """Return a function that runs one forward and backward pass of `forward` on `images`.

        As in training, the pass is replayed as a CUDA graph if possible.
        """
        one_pass = partial(self._run_pass, forward, images)
        if self.workload.graphs and cuda_graphs.supports_graphs(self.device):
            for _ in range(WARMUP_PASSES):
                one_pass()
            with suppress(RuntimeError):  # Training will warn that it runs without graphs.
                return cuda_graphs.capture(one_pass, None)[0].replay
        return one_pass

    def _time_pass(self, forward: Callable[..., Any], images: Tensor) -> float:
        """Time several forward and backward passes on `images`, and return the lowest in seconds.

        Returns infinity if the GPU runs out of memory.
        """
        times = []
        try:
            run = self._training_pass(forward, images)
            for _ in range(TIMED_PASSES):
                started = time.perf_counter()
                run()
                wait_for_gpu()
                times.append(time.perf_counter() - started)
        except torch.OutOfMemoryError:
            return math.inf
        return min(times)


def wait_for_gpu() -> None:
    """Wait until the current GPU has finished its work, if this process has used CUDA."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
