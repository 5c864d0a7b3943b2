"""Count the fused kernels' instructions in a training step. It needs Triton, but no GPU.

    python benchmarks/kernel_cost.py DARTS_V2 MSRDARTS --json cost.json

Each argument (CELL) names a DARTS cell, in any form that train.py's --arch accepts.

Each kernel launch of the step is compiled for sm_90 (224 px, a batch of 128, bf16) and
disassembled. An instruction is counted once for every warp and loop iteration that executes it.
Real training picks each kernel's block sizes by timing; here a rough model of an H100 picks them.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from tabulate import tabulate

from hvdarts.benchmarks.launching import results_file
from hvdarts.benchmarks.machine_code import CompiledLaunch
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.kernels.compiling import compile_all, set_compile_target
from hvdarts.models.kernels.fused import FusedNetwork
from hvdarts.models.kernels.launching import KernelLaunch
from hvdarts.models.networks import DartsNetwork
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.training.fusing.tuning import PROGRAM_COUNTS
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.machine import usable_cores
from hvdarts.utils.options import OptionParser, option

CAPABILITY, BATCH = 90, 128


@dataclass(frozen=True, kw_only=True)
class KernelCostOptions:
    json: str | None = option(None, "Write the results here.", metavar="FILE")
    overwrite: bool = option(False, OVERWRITE_HELP)


def network_specs(cells: list[str]) -> dict[str, NetworkSpec]:
    """Map each cell name, such as "DARTS_V2", to the spec of its ImageNet network.

    Raise a UsageError if `cells` is empty.
    """
    if not cells:
        raise UsageError("Name at least one cell, such as DARTS_V2.")
    return {cell: _network_spec(cell) for cell in cells}


def _network_spec(cell: str) -> NetworkSpec:
    """Return the ImageNet network of a cell: width 48, 14 cells, 224 px."""
    arch = resolve_arch(cell)
    if not (arch.cells and arch.cells.reduce):
        raise UsageError(f"{cell} is not a DARTS cell. Name one, such as DARTS_V2.")
    return NetworkSpec(name=arch.name, cells=arch.cells)


def step_launches(spec: NetworkSpec) -> list[KernelLaunch]:
    """List the Triton kernel launches in a bf16 forward and backward pass of the network `spec`.

    The launches are only recorded, so no GPU is needed.
    """
    network = DartsNetwork(spec).to_device(torch.device("meta"))
    fused, launches = FusedNetwork(network), list[KernelLaunch]()
    for layer in (*(convolution for convolution, _ in fused.stems), network.classifier):
        layer.to(torch.bfloat16)  # The meta device has no autocast.
    shape = (BATCH, spec.image_size, spec.image_size, 3)
    images = torch.empty(shape, dtype=torch.bfloat16, device="meta").permute(0, 3, 1, 2)
    fused(images, None, launches)[0].sum().backward()
    return launches


def _with_best_tiles(launch: KernelLaunch) -> CompiledLaunch:
    """Compile a Triton kernel launch with every candidate block size; return the fastest version.

    Speed is estimated from the machine code. Nothing is run.
    """
    options = [
        CompiledLaunch(launch, tiles._replace(programs=programs))
        for tiles in launch.candidates()
        for programs in (PROGRAM_COUNTS if launch.is_reduction else [tiles.programs])
    ]
    return min(options, key=CompiledLaunch.modelled_cycles)


def compiled_step(spec: NetworkSpec) -> list[CompiledLaunch]:
    """Compile and return every Triton kernel launch in a training step of the network `spec`.

    Each kernel gets the block sizes that are estimated to be fastest.
    """
    launches = step_launches(spec)
    jobs = [launch.to_job(tiles) for launch in launches for tiles in launch.candidates()]
    jobs = list({repr(job): job for job in jobs}.values())
    causes = set(compile_all(jobs, CAPABILITY, usable_cores())) - {None}
    if causes:
        raise RuntimeError(causes)
    return [_with_best_tiles(launch) for launch in launches]


def totals(step: list[CompiledLaunch]) -> dict[str, int]:
    """Summarise compiled kernel launches: their number, total instructions and register spills."""
    return {
        "launches": len(step),
        "warp_instructions": sum(launch.warp_instructions for launch in step),
        "launches_that_spill": sum(launch.code.spilled_bytes > 0 for launch in step),
        "most_spilled_bytes": max(launch.code.spilled_bytes for launch in step),
    }


def measure(spec: NetworkSpec) -> dict[str, Any]:
    """Count the GPU instructions of a network's training step, in total and per Triton kernel."""
    step, by_kernel = compiled_step(spec), dict[str, list[CompiledLaunch]]()
    for compiled in step:
        by_kernel.setdefault(compiled.launch.kernel.__name__, []).append(compiled)
    kernels = {name: totals(launches) for name, launches in by_kernel.items()}
    largest_first = sorted(kernels.items(), key=lambda item: -item[1]["warp_instructions"])
    return totals(step) | {"kernels": dict(largest_first)}


def format_table(cell: str, result: dict[str, Any]) -> str:
    headers = [cell, "Launches", "Warp instructions, G", "Launches that spill", "Most bytes"]
    spills = itemgetter("launches_that_spill", "most_spilled_bytes")
    rows = [
        [name, row["launches"], row["warp_instructions"] / 1e9, *spills(row)]
        for name, row in (result["kernels"] | {"all": result}).items()
    ]
    return tabulate(rows, headers, floatfmt=".2f")


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(
        OptionParser(KernelCostOptions, "kernel_cost.py", __doc__, positional="CELL..."), argv
    )
    specs = network_specs(flags.pop("words"))
    settings, results = KernelCostOptions(**flags), {}
    output = results_file(settings.json, settings.overwrite)
    set_compile_target(CAPABILITY)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("TRITON_CACHE_DIR", cache)
        for cell, spec in specs.items():
            results[cell] = measure(spec)
            print(format_table(cell, results[cell]), end="\n\n", flush=True)
    if output:
        output.write(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
