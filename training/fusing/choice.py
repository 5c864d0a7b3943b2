"""Decides whether a run uses the fused kernels or torch's layers. All ranks get the same answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hvdarts.config.options import MachineOptions
from hvdarts.exchange.world import World
from hvdarts.models.kernels.tiles import INTERPRETED
from hvdarts.runtime.exits import SharedError
from hvdarts.training.fusing.cache import KernelCache
from hvdarts.training.fusing.ranks import DistributedTrial, TrialFailed, TrialOutcome
from hvdarts.training.fusing.trial import KernelWorkload
from hvdarts.training.fusing.tuning import compute_capability

MIN_CAPABILITY = 80  # On older GPUs the kernels get no tensor cores, and spill registers.


class GpuModel(NamedTuple):
    """A GPU's model name, and its compute capability as an integer (90 for 9.0)."""

    name: str
    capability: int


@dataclass(frozen=True)
class KernelChoice:
    """The decision between running a network on the fused Triton kernels or on torch's layers."""

    kernels: str  # "fused" or "torch"; "auto" runs torch's layers and decides at the next launch.
    gpus: str = ""  # The GPU models for which this choice holds. Empty if it holds for all.
    lines: tuple[str, ...] = ()  # Printed at start-up, to explain the decision.
    warnings: tuple[str, ...] = ()


def describe_gpu(device: torch.device) -> GpuModel | None:
    """Return the model and compute capability of a CUDA device, or None for any other device."""
    if device.type != "cuda":
        return None
    return GpuModel(torch.cuda.get_device_name(device), compute_capability(device))


def choose_kernels(
    requested: str,
    workload: KernelWorkload,
    world: World,
    device: torch.device,
    *,
    previous: KernelChoice = KernelChoice("auto"),
    timed: bool = True,
    cache: KernelCache | None = None,
    timeout: float = MachineOptions.timeout,
    progress: Callable[[], None] = lambda: None,
) -> KernelChoice:
    """Decide between the fused Triton kernels and torch's layers. All ranks must call this.

    `requested` is the value of --kernels: "fused", "torch" or "auto". "auto" normally times both
    and takes the faster. With `timed=False`, it takes the fused kernels if they work. A resumed run
    on the same GPU models keeps its `previous` choice.

    The decision can take minutes, so `progress` is called regularly as a heartbeat.
    """
    rank_gpus = world.gather(describe_gpu(device))
    gpus = [gpu for gpu in rank_gpus if gpu]
    models, on_gpus = ", ".join(sorted({gpu.name for gpu in gpus})), len(gpus) == world.size
    if requested == "torch":
        return KernelChoice("torch", lines=("Kernels: torch",) if on_gpus else ())
    obstacle = _obstacle(workload, on_gpus)
    if requested == "auto":
        if previous.kernels == "torch" and previous.gpus in ("", models):
            line = "Kernels: torch, as in the previous launch; pass --kernels fused to switch"
            return KernelChoice("torch", previous.gpus, (line,) if on_gpus else ())
        if obstacle or not on_gpus:
            return KernelChoice("auto")
        if min(gpu.capability for gpu in gpus) < MIN_CAPABILITY:
            line = "Kernels: torch, since the fused kernels are made for Ampere and newer GPUs"
            return KernelChoice("auto", lines=(line,))
        timed = timed and (previous.kernels, previous.gpus) != ("fused", models)
    if obstacle is None:
        started, forced = time.perf_counter(), requested == "fused"
        try:
            trial = DistributedTrial(
                workload, world, device, repr(rank_gpus[world.rank]), timeout, progress
            )
            outcome = trial.run(cache, timed and not forced, forced)
        except TrialFailed as error:
            obstacle = str(error)
        else:
            kernels = "fused" if outcome.fused_wins else "torch"
            details = _describe(outcome, workload.check, time.perf_counter() - started)
            return KernelChoice(
                kernels, models, (f"Kernels: {kernels}{details}",), outcome.warnings
            )
    if requested == "fused":
        raise SharedError(f"The fused kernels cannot be used: {obstacle}. Pass --kernels torch.")
    warning = f"Using torch's layers, since the fused kernels cannot be used: {obstacle}."
    return KernelChoice("auto", lines=("Kernels: torch",), warnings=(warning,))


def _obstacle(workload: KernelWorkload, on_gpus: bool) -> str | None:
    """Return why the fused kernels do not support this network, device or precision, or None."""
    if workload.spec.kind != "darts":
        return f"they support only cell-based networks, and {workload.spec.name} has no cells"
    cells = workload.spec.cells
    if cells and (not cells.reduce or "noise" in cells.operations):
        return "they support only DARTS cells without the noise operation"
    if not (on_gpus or INTERPRETED):
        return "they need a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
    if INTERPRETED and workload.precision == "bf16":
        return "Triton's interpreter does not support bf16"
    return None


def _describe(outcome: TrialOutcome, checked: bool, seconds: float) -> str:
    """Return the details for the start-up message about the choice of fused kernels or torch.

    For example: "; a pass takes 9.1 ms fused and 20.4 ms in torch's layers (45 s)". The last number
    is `seconds`, the time spent on tuning and testing the fused kernels.
    """
    when = "in an earlier trial" if outcome.cached else f"{seconds:.0f} s"
    if outcome.seconds is None:
        details = "checked against torch's layers" if checked else "not checked"
        return f", {details} ({when})"
    fused, plain = (1000 * value for value in outcome.seconds)
    return f"; a pass takes {fused:.1f} ms fused and {plain:.1f} ms in torch's layers ({when})"
