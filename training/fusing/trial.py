"""The steps of one rank's trial of the fused kernels: tune them, check them and time them.

The steps use no collectives, and their arguments and results are plain values, so they can run in
a child process.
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

from hvdarts.models.kernels.launching import Launch
from hvdarts.models.kernels.tiles import INTERPRETED, TUNED, Tiles
from hvdarts.models.networks import DartsNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.precision import autocast
from hvdarts.training import cuda_graphs
from hvdarts.training.fusing.tuning import Tuner
from hvdarts.utils.errors import first_line

if TYPE_CHECKING:
    from hvdarts.models.kernels.fused import FusedNetwork

WARM_UPS, TIMED_PASSES = 2, 7


@dataclass(frozen=True, kw_only=True)
class Work:
    """The network and the training settings that the kernels are tried with."""

    spec: NetworkSpec
    batch: int
    precision: str
    smaller_sizes: tuple[int, ...] = ()  # The image sizes of early epochs, with --start-size.
    drop_path: bool = False
    recompute: bool = False
    graphs: bool = True
    check: bool = True

    @property
    def image_sizes(self) -> tuple[int, ...]:
        return self.spec.image_size, *self.smaller_sizes

    def to_dict(self) -> dict[str, Any]:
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


class Trial:
    """Each public method is a step. `progress` is called whenever a step gets further."""

    def __init__(self, work: Work, device: torch.device, progress: Callable[[], None]) -> None:
        self.work, self.device, self.progress = work, device, progress

    def open_device(self) -> str | None:
        """Return CUDA's message if this process cannot use the GPU, or None if it can."""
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
                torch.zeros(1, device=self.device).item()
        except RuntimeError as error:
            return first_line(error)
        return None

    def tune(self, share: int, shares: int, processes: int) -> dict[str, Tiles]:
        """Compile one share of the kinds of launch, and return the fastest tiles for each."""
        if INTERPRETED:
            return {}
        launches: list[Launch] = []
        for size in self.work.image_sizes:
            self._pass(partial(self._fused, record=launches), self._images(size))
        # Recording ran torch's layers on unwritten memory, which may have left NaN in their
        # BatchNorm statistics. The next step builds the network again.
        del self._fused
        return Tuner(self.device, processes, self.progress).tune(launches, share, shares)

    def check(self, tiles: dict[str, list[int]]) -> None:
        """Run the kernels with these tiles at every image size, and compare them with torch's."""
        from hvdarts.training.fusing.agreement import colour_misfit, network_misfit

        TUNED.update({kind: Tiles(*values) for kind, values in tiles.items()})
        work = self.work
        for size in work.image_sizes:
            images = self._images(size)
            one_pass = self._as_in_training(self._fused, images)
            one_pass()
            wait_for_gpu()
            del one_pass  # Frees the graph's memory for the comparison.
            colour = colour_misfit(size, self.device)
            if work.check:
                misfit = network_misfit(self._fused, images, work.precision, work.drop_path)
                if misfit or colour:
                    raise RuntimeError(misfit or colour)

    def time(self) -> tuple[float, float]:
        """Return the seconds of a pass on the fused kernels, and of one on torch's layers."""
        torch.backends.cudnn.benchmark = True  # As in training.
        images = self._images(self.work.spec.image_size)
        return self._seconds(self._fused, images), self._seconds(self._fused.network, images)

    @cached_property
    def _fused(self) -> "FusedNetwork":
        from hvdarts.models.kernels.fused import FusedNetwork

        torch.manual_seed(0)
        network = DartsNetwork(self.work.spec).placed(self.device)
        for parameter in network.parameters():
            if parameter.ndim == 1:  # Gains of 1 and biases of 0 would hide a fault.
                parameter.data += 0.2 * torch.randn_like(parameter)
        network.recompute = self.work.recompute
        return FusedNetwork(network, self.progress)

    @cached_property
    def _keep(self) -> Tensor | None:
        from hvdarts.training.fusing.agreement import drop_path_like

        return drop_path_like(self._fused.network.edges, self._images(1), self.work.drop_path)

    def _images(self, size: int) -> Tensor:
        draws = torch.Generator(self.device).manual_seed(size)
        pixels = torch.randn(self.work.batch, size, size, 3, device=self.device, generator=draws)
        return pixels.permute(0, 3, 1, 2)

    def _pass(self, forward: Callable[..., Any], images: Tensor) -> Tensor:
        """Run forward and backward, and return the loss."""
        with autocast(self.device, self.work.precision):
            outputs = forward(images, self._keep)
        loss = torch.stack([x.float().mean() for x in outputs if x is not None]).sum()
        torch.autograd.grad(loss, list(self._fused.network.parameters()), allow_unused=True)
        self.progress()
        return loss.detach()

    def _as_in_training(self, forward: Callable[..., Any], images: Tensor) -> Callable[[], object]:
        """Return a pass as training would run it: the replay of a CUDA graph, where that works."""
        one_pass = partial(self._pass, forward, images)
        if self.work.graphs and cuda_graphs.available(self.device):
            for _ in range(WARM_UPS):
                one_pass()
            with suppress(RuntimeError):  # The run will say that it goes on without graphs.
                return cuda_graphs.capture(one_pass, None)[0].replay
        return one_pass

    def _seconds(self, forward: Callable[..., Any], images: Tensor) -> float:
        """Return the shortest time of a pass, or infinity if it does not fit in memory."""
        times = []
        try:
            run = self._as_in_training(forward, images)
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
