"""Measure the fused kernels' compile time and activation memory. It needs Triton, but no GPU.

python benchmarks/kernel_start.py DARTS_V2 MSRDARTS
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton
from torch import Tensor

from hvdarts.benchmarks.kernel_cost import network_specs
from hvdarts.models.kernels.compiling import compile_all, set_compile_target
from hvdarts.models.kernels.fused import FusedNetwork
from hvdarts.models.kernels.launching import KernelLaunch
from hvdarts.models.networks import DartsNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.training.fusing.tuning import distinct_variants, first_launch_per_key
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import OptionParser

BATCHES = (2, 6)  # Subtracting the memory at two batch sizes cancels the fixed-size buffers.


@dataclass(frozen=True)
class KernelStartOptions:
    """An empty set of options: kernel_start.py has no flags, but its parser needs a class."""


def retained_megabytes(forward: Callable[[Tensor], Any], images: Tensor) -> float:
    """Run `forward(images)` in bf16 on the CPU; return the MB kept for the backward pass."""
    with (
        torch.profiler.profile(profile_memory=True) as trace,
        torch.autocast("cpu", cache_enabled=False),
    ):
        kept = forward(images)
    del kept
    return sum(event.self_cpu_memory_usage for event in trace.events()) / 1e6


def measure(spec: NetworkSpec, cache: Path) -> str:
    """Measure the compile time, load time and activation memory of a network's Triton kernels.

    Return the results as one line of text. `cache` is Triton's cache folder, and must be empty.
    """
    network = DartsNetwork(spec)
    fused, launches = FusedNetwork(network.to_device(torch.device("cpu"))), list[KernelLaunch]()
    images = torch.randn(BATCHES[1], 224, 224, 3).permute(0, 3, 1, 2)
    with torch.autocast("cpu"):
        fused(images[:2], None, launches)[0].sum().backward()
    # As in tuning: all candidates for each key's first launch, and one for its other sizes.
    first_launches, variants = first_launch_per_key(launches).values(), distinct_variants(launches)
    jobs = [launch.to_job(tiles) for launch in first_launches for tiles in launch.candidates()]
    jobs += [launch.to_job(launch.candidates()[0]) for launch in variants]
    before = sum(os.times()[2:4])
    causes = set(compile_all(jobs, 90, usable_cores())) - {None}
    if causes:
        raise RuntimeError(causes)
    cold, compiled, started = sum(os.times()[2:4]) - before, set(cache.iterdir()), time.time()
    for launch in variants:
        grid, sizes, keywords = launch.launch_arguments(launch.candidates()[0])
        launch.kernel.warmup(
            *launch.with_zero_operands(torch.device("cpu")).operands, *sizes, grid=grid, **keywords
        )
    warm, missed = time.time() - started, len(set(cache.iterdir()) - compiled)
    fused_megabytes, torch_megabytes = (
        (retained_megabytes(run, images) - retained_megabytes(run, images[: BATCHES[0]]))
        / (BATCHES[1] - BATCHES[0])
        for run in (lambda batch: fused(batch, None, []), network)
    )
    return (
        f"{len(launches)} launches of {len(first_launches)} kinds; {len(compiled)} kernels compile "
        f"in {cold:.0f} s of one core, and load in {warm:.1f} s with {missed} compiled again; "
        f"{fused_megabytes:.1f} MB kept for an image, against {torch_megabytes:.1f} in torch"
    )


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(
        OptionParser(KernelStartOptions, "kernel_start.py", __doc__, positional="CELL..."), argv
    )
    specs = network_specs(flags["words"])
    set_compile_target(90)
    print(f"Triton {triton.__version__}")
    for cell, spec in specs.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TRITON_CACHE_DIR"] = folder
            print(f"{cell}: {measure(spec, Path(folder))}", flush=True)


if __name__ == "__main__":
    sys.exit(run_command(main))
