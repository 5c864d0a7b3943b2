"""--kernels: which path a run takes, settled alike on all ranks."""

import gc
import importlib.util
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from exchange.world import World
from models.kernels.compiling import cause_of
from models.kernels.tiles import INTERPRETED
from models.networks import DartsNetwork
from models.spec import NetworkSpec
from runtime.exits import SharedError
from runtime.precision import autocast
from training import cuda_graphs
from training.fusing.tuning import Tuner, use_cache
from utils.errors import UsageError, first_line

T = TypeVar("T")
WARM_UPS, TIMED_PASSES = 2, 5


@dataclass(frozen=True, kw_only=True)
class Work:
    """What the kernels are tried on."""

    spec: NetworkSpec
    batch: int
    precision: str
    drop_path: bool = False
    recompute: bool = False
    graphs: bool = True
    check: bool = True


@dataclass(frozen=True)
class Choice:
    kernels: str  # "auto" leaves the question open for the next launch, and runs torch's layers.
    lines: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class _Unusable(Exception):
    """On all ranks."""


def on_a_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


class _Trial:
    def __init__(
        self, work: Work, world: World, device: torch.device, progress: Callable[[], None]
    ) -> None:
        self.work, self.world, self.device, self.progress = work, world, device, progress
        self.together(self._build)

    def together(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result, or the first rank's failure on all of them."""
        self.progress()
        try:
            own: tuple[Any, str | None] = step(), None
        except Exception as error:
            own = None, cause_of(error)
        found = self.world.gather(own)
        for rank, (_, cause) in enumerate(found):
            if cause:
                raise _Unusable(f"on rank {rank}, " * (self.world.size > 1) + cause.rstrip(". "))
        return [result for result, _ in found]

    def _build(self) -> None:
        if not importlib.util.find_spec("triton"):
            raise RuntimeError("Triton is not installed; it comes with torch's CUDA builds")
        from models.kernels.fused import FusedNetwork
        from training.fusing.agreement import drop_path_like

        torch.manual_seed(0)
        self.network = DartsNetwork(self.work.spec).placed(self.device)
        for parameter in self.network.parameters():
            if parameter.ndim == 1:  # Gains of 1 and biases of 0 would hide a fault.
                parameter.data += 0.2 * torch.randn_like(parameter)
        self.network.recompute, side = self.work.recompute, self.work.spec.image_size
        self.fused = FusedNetwork(self.network)
        pixels = torch.randn(self.work.batch, side, side, 3, device=self.device)
        self.images = pixels.permute(0, 3, 1, 2)
        self.keep = drop_path_like(self.network.edges, self.images, self.work.drop_path)

    def _pass(self, forward: Callable[..., Any]) -> Tensor:
        with autocast(self.device, self.work.precision):
            outputs = forward(self.images, self.keep)
        loss = torch.stack([x.float().mean() for x in outputs if x is not None]).sum()
        torch.autograd.grad(loss, list(self.network.parameters()), allow_unused=True)
        return loss

    def tune(self, run_folder: Path | None) -> None:

        def begin() -> set[str]:
            launches: list[Any] = []
            self._pass(partial(self.fused, record=launches))
            self.tuner = Tuner(launches, use_cache(run_folder), self.world, self.progress)
            return self.tuner.unknown()

        unknown = sorted(set().union(*self.together(begin)))
        shares = self.together(lambda: self.tuner.tune_share(unknown))
        found = {kind: tiles for share in shares for kind, tiles in share.items()}
        self.together(lambda: self.tuner.adopt(found, set(shares[self.world.rank])))
        del self.tuner

    def check(self) -> None:
        from training.fusing.agreement import colour_misfit, network_misfit

        work = self.work
        misfit = network_misfit(self.fused, self.images, work.precision, work.drop_path)
        if misfit := misfit or colour_misfit(work.spec.image_size, self.device):
            raise RuntimeError(misfit)

    def seconds(self, forward: Callable[..., Any]) -> float:
        """Of forward and backward, as the run would do them."""
        run: Callable[[], object] = partial(self._pass, forward)
        try:
            for _ in range(WARM_UPS):
                run()
            if self.work.graphs and cuda_graphs.available(self.device):
                run = cuda_graphs.capture(partial(self._pass, forward), None)[0].replay
        except torch.OutOfMemoryError:
            return math.inf
        except RuntimeError:  # The run will say that it goes on without graphs.
            pass
        times = []
        for _ in range(TIMED_PASSES):
            started = time.perf_counter()
            run()
            self.images[0, 0, 0, 0].item()  # Waits for the device.
            times.append(time.perf_counter() - started)
        return min(times)


def _why_not(work: Work, device: torch.device) -> str | None:
    if work.spec.kind != "darts":
        return f"they are for cells, and {work.spec.name} has none"
    if work.spec.cells and (not work.spec.cells.reduce or "noise" in work.spec.cells.operations):
        return "they are for DARTS's cells, without noise"
    if not (on_a_gpu(device) or INTERPRETED):
        return "they need a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
    if INTERPRETED and work.precision == "bf16":
        return "Triton's interpreter has no bf16"
    return None


def _tried(
    work: Work,
    race: bool,
    world: World,
    device: torch.device,
    cache: Path | None,
    progress: Callable[[], None],
) -> Choice:
    started, trial = time.perf_counter(), _Trial(work, world, device, progress)
    if device.type == "cuda" and not INTERPRETED:
        trial.tune(cache)
    if work.check:
        trial.together(trial.check)
    about = "checked against torch's layers" if work.check else "not checked"
    if not race:
        return Choice(
            "fused", (f"Kernels: fused, {about} ({time.perf_counter() - started:.0f} s)",)
        )
    # The slowest rank sets the pace.
    fused, plain = (
        max(trial.together(partial(trial.seconds, forward)))
        for forward in (trial.fused, trial.network)
    )
    faster = "fused" if fused < plain else "torch"
    times = f"a pass takes {1000 * fused:.1f} ms fused and {1000 * plain:.1f} ms in torch's layers"
    return Choice(faster, (f"Kernels: {faster}; {times} ({time.perf_counter() - started:.0f} s)",))


def choose_kernels(
    asked: str,
    before: str,
    work: Work,
    world: World,
    device: torch.device,
    cache: Path | None = None,
    progress: Callable[[], None] = lambda: None,
) -> Choice:
    """A collective. `before` is the choice of the run that is resumed, which `auto` keeps.

    `cache` is the run folder by which compiled kernels are kept. Without one, they are not.
    """
    reason = _why_not(work, device)
    if asked == "torch" or (asked == "auto" and before == "torch"):
        why = "" if asked == "torch" else ", as before; --kernels fused changes that"
        return Choice("torch", (f"Kernels: torch{why}",) * on_a_gpu(device))
    if asked == "auto" and (reason or not on_a_gpu(device)):
        return Choice("auto")
    if reason is None:
        try:
            with torch.random.fork_rng([device] * (device.type == "cuda")):
                return _tried(work, asked == before == "auto", world, device, cache, progress)
        except _Unusable as error:
            reason = str(error)
        finally:
            _release_memory(device)
    if asked == "fused":
        raise SharedError(f"--kernels fused cannot run: {reason}. Pass --kernels torch.")
    warning = f"Going on with torch's layers, since the fused kernels cannot be used: {reason}."
    return Choice("auto", ("Kernels: torch",), (warning,))


def _release_memory(device: torch.device) -> None:
    gc.collect()
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:  # After such a fault, CUDA refuses all work in this process.
        raise UsageError(
            f"The GPU failed in a trial of the fused kernels ({first_line(error)}). Pass "
            "--kernels torch."
        ) from None
