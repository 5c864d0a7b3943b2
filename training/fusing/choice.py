"""Decides whether a run takes the fused kernels or torch's layers, alike on all ranks."""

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
from hvdarts.training.fusing.ranks import Outcome, SharedTrial, TrialFailed
from hvdarts.training.fusing.trial import Work
from hvdarts.training.fusing.tuning import capability_of

OLDEST_CAPABILITY = 80  # On older GPUs the kernels get no tensor cores, and spill registers.


class Gpu(NamedTuple):
    name: str
    capability: int


@dataclass(frozen=True)
class Choice:
    kernels: str  # "auto" leaves the question open for the next launch, and runs torch's layers.
    gpus: str = ""  # The GPU models for which this choice holds, unless it holds for all.
    lines: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    return Gpu(torch.cuda.get_device_name(device), capability_of(device))


def choose_kernels(
    asked: str,
    work: Work,
    world: World,
    device: torch.device,
    *,
    before: Choice = Choice("auto"),
    timed: bool = True,
    cache: KernelCache | None = None,
    timeout: float = MachineOptions.timeout,
    progress: Callable[[], None] = lambda: None,
) -> Choice:
    """Answer `--kernels`, with a trial where one is needed. This is a collective.

    `before` is a resumed run's choice, which `auto` keeps on the same GPU models. Otherwise `auto`
    takes the faster path, or without `timed` the fused one. A trial fails after `timeout` seconds
    without progress, and calls `progress` while it waits.
    """
    found = world.gather(gpu_of(device))
    gpus = [gpu for gpu in found if gpu]
    models, on_gpus = ", ".join(sorted({gpu.name for gpu in gpus})), len(gpus) == world.size
    if asked == "torch":
        return Choice("torch", lines=("Kernels: torch",) if on_gpus else ())
    obstacle = _obstacle(work, on_gpus)
    if asked == "auto":
        if before.kernels == "torch" and before.gpus in ("", models):
            line = "Kernels: torch, as before; --kernels fused changes that"
            return Choice("torch", before.gpus, (line,) if on_gpus else ())
        if obstacle or not on_gpus:
            return Choice("auto")
        if min(gpu.capability for gpu in gpus) < OLDEST_CAPABILITY:
            line = "Kernels: torch, since the fused kernels are made for Ampere and newer GPUs"
            return Choice("auto", lines=(line,))
        timed = timed and (before.kernels, before.gpus) != ("fused", models)
    if obstacle is None:
        started, insist = time.perf_counter(), asked == "fused"
        try:
            trial = SharedTrial(work, world, device, repr(found[world.rank]), timeout, progress)
            outcome = trial.run(cache, timed and not insist, insist)
        except TrialFailed as error:
            obstacle = str(error)
        else:
            kernels = "fused" if outcome.fused_wins else "torch"
            about = _describe(outcome, work.check, time.perf_counter() - started)
            return Choice(kernels, models, (f"Kernels: {kernels}{about}",), outcome.warnings)
    if asked == "fused":
        raise SharedError(f"The fused kernels cannot be used: {obstacle}. Pass --kernels torch.")
    warning = f"Going on with torch's layers, since the fused kernels cannot be used: {obstacle}."
    return Choice("auto", lines=("Kernels: torch",), warnings=(warning,))


def _obstacle(work: Work, on_gpus: bool) -> str | None:
    """Return why the fused kernels cannot run this work at all, or None if they may."""
    if work.spec.kind != "darts":
        return f"they are for cells, and {work.spec.name} has none"
    if work.spec.cells and (not work.spec.cells.reduce or "noise" in work.spec.cells.operations):
        return "they are for DARTS's cells, without noise"
    if not (on_gpus or INTERPRETED):
        return "they need a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
    if INTERPRETED and work.precision == "bf16":
        return "Triton's interpreter has no bf16"
    return None


def _describe(outcome: Outcome, checked: bool, seconds: float) -> str:
    when = "in an earlier trial" if outcome.cached else f"{seconds:.0f} s"
    if outcome.seconds is None:
        about = "checked against torch's layers" if checked else "not checked"
        return f", {about} ({when})"
    fused, plain = (1000 * each for each in outcome.seconds)
    return f"; a pass takes {fused:.1f} ms fused and {plain:.1f} ms in torch's layers ({when})"
