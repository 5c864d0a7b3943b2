"""Start-up checks of the devices and ranks, so that a job fails in its first minute, not later."""

import platform
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from hvdarts.exchange.world import World
from hvdarts.loaders.batches.loader import PREFETCH_FACTOR
from hvdarts.models.build import build_network
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.exits import SHARED_MEMORY_ADVICE, SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.rank_errors import synchronised_errors
from hvdarts.runtime.self_test import self_test
from hvdarts.utils.errors import UsageError, first_line

SHARED_MEMORY = Path("/dev/shm")


def describe_versions(world: World) -> str:
    """Describe the versions of Python, torch and CUDA and the communication backend."""
    cuda = f", CUDA {torch.version.cuda}" if torch.cuda.is_available() else ""
    return f"Python {platform.python_version()}, torch {torch.__version__}{cuda}, {world.backend}"


def check_device(device: torch.device) -> None:
    """Raise a UsageError if torch cannot run a small test convolution on `device`.

    This detects, at start-up, a build of torch that has no kernels for the GPU.
    """
    try:
        ones = torch.ones(1, 3, 4, 4, device=device)
        torch.nn.functional.conv2d(ones, ones).item()
    except RuntimeError as error:
        raise UsageError(
            f"torch {torch.__version__} cannot run a convolution on {device} "
            f"({first_line(error)}). Check that the GPU is free, and install a build "
            "of torch for this GPU and driver."
        ) from None


def check_nccl(world: World, device: torch.device, allow_no_nccl: bool) -> None:
    """Raise a UsageError if several ranks use GPUs without NCCL, unless the user allowed that."""
    if device.type == "cuda" and world.size > 1 and not (world.has_nccl or allow_no_nccl):
        raise UsageError(
            "Horovod was built without NCCL, so gradients would go through the CPU. Rebuild it: "
            "python scripts/install_horovod.py --nccl (or pass --allow-no-nccl)."
        )


def check_distinct_gpus(gpu_of_rank: list[str]) -> None:
    """Raise an error if two ranks use the same GPU. `gpu_of_rank` holds each rank's GPU UUID."""
    first_rank: dict[str, int] = {}
    for rank, gpu in enumerate(gpu_of_rank):
        if first_rank.setdefault(gpu, rank) != rank:
            raise SharedError(
                f"Ranks {first_rank[gpu]} and {rank} are both on GPU {gpu}. Start one rank for "
                "each GPU, and let all ranks of a machine see the same CUDA_VISIBLE_DEVICES."
            )


def check_operations(
    spec: NetworkSpec,
    device: torch.device,
    precision: str,
    build: Callable[[NetworkSpec], torch.nn.Module] = lambda spec: build_network(spec).to_device(
        torch.device("cpu")
    ),
) -> str:
    """Build the network that `spec` describes, and check each layer's results on `device`.

    Raises a UsageError if an output or gradient disagrees with a float64 run on the CPU. Returns a
    log line that says how many operations passed.
    """
    if not spec.is_baseline:  # Larger images and more classes only take longer.
        side = min(spec.image_size, 64 if spec.network == "cifar" else 224)
        spec = replace(spec, image_size=side, classes=min(spec.classes, 1000))
    started = time.perf_counter()
    count = self_test(build, spec, device, precision)
    seconds = time.perf_counter() - started
    return f"Self-test: {count} operations in {precision} agree with float64 ({seconds:.1f} s)"


def check_shared_memory(machine: Machine, ranks: int, batch: int, image_size: int) -> None:
    """Raise a UsageError if /dev/shm is too small for the batches that the data loaders queue."""
    if not machine.loader_workers or not SHARED_MEMORY.is_dir():
        return
    needed = ranks * (machine.loader_workers * PREFETCH_FACTOR + 2) * batch * image_size**2 * 3
    size = shutil.disk_usage(SHARED_MEMORY).total
    if 0 < size < needed:
        raise UsageError(
            f"{SHARED_MEMORY} holds {size >> 20} MB, but the loaders need {needed >> 20} MB. "
            + SHARED_MEMORY_ADVICE
        )


def time_all_reduce(world: World, device: torch.device, count: int) -> float:
    """Time an all-reduce of `count` floats, and return the seconds. Raise if the sum is wrong."""
    values = torch.full((count,), world.rank + 1.0, device=device)
    world.sum(values)  # The first use sets up the connections.
    started = time.perf_counter()
    total = world.sum(values)
    seconds = time.perf_counter() - started
    if not all(world.gather(bool((total == world.size * (world.size + 1) / 2).all()))):
        raise SharedError(
            "An all-reduce gave a wrong sum. Rebuild Horovod with scripts/install_horovod.py "
            "--force, and test the GPUs and the network."
        )
    return seconds


def check_ranks(world: World, machine: Machine, allow_no_nccl: bool = False) -> list[str]:
    """Check that all ranks have working devices, the same software and a correct all-reduce.

    Returns lines for the log that describe the software and hardware. All ranks must call this.
    """
    with synchronised_errors(world):
        check_device(machine.device)
    ranks = world.gather(
        (describe_versions(world), machine.device.type, socket.gethostname(), str(machine))
    )
    main_software, main_device = ranks[0][:2]
    for rank, (software, device_type, _, _) in enumerate(ranks):
        if (software, device_type) != (main_software, main_device):
            raise SharedError(
                f"Rank {rank} runs {software} on {device_type}, but rank 0 runs {main_software} on "
                f"{main_device}. Use the same environment and kind of device on every machine."
            )
    if machine.device.type == "cuda":
        check_distinct_gpus(
            world.gather(str(torch.cuda.get_device_properties(machine.device).uuid))
        )
    with synchronised_errors(world):
        check_nccl(world, machine.device, allow_no_nccl)
    counts = Counter(description for _, _, _, description in ranks)
    hardware = "; ".join(f"{count} × ({description})" for description, count in counts.items())
    hosts = {host for _, _, host, _ in ranks}
    lines = [f"Software: {main_software}", f"Hardware: {hardware} on {len(hosts)} host(s)"]
    if world.size > 1:
        seconds = time_all_reduce(world, machine.device, 1 << 18)
        lines.append(f"All-reduce: verified; 1 MB takes {seconds * 1000:.1f} ms")
    return lines
