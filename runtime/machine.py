"""This rank's device, and its share of the machine's cores."""

import glob
import os
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from hvdarts.config.options import MachineOptions
from hvdarts.exchange.world import World
from hvdarts.runtime.together import on_every_rank
from hvdarts.utils.errors import UsageError, first_line
from hvdarts.utils.machine import allowed_cores, keep_freed_memory, usable_cores

MOST_LOADER_WORKERS = 16


@dataclass(frozen=True)
class Machine:
    device: torch.device
    threads: int
    loader_workers: int
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{name}, {self.threads} thread(s), {self.loader_workers} loader worker(s)"


def gpu_device_files() -> list[str]:
    return glob.glob("/dev/nvidia*")


def _why_no_cuda() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "it finds none"


def unusable_gpus() -> tuple[str, ...]:
    """For a process in which torch has no GPU: refuse if it was surely meant to, warn if maybe."""
    env = os.environ
    granted = ["SLURM_JOB_GPUS"] * bool(env.get("SLURM_JOB_GPUS"))  # A list of ids, from 0.
    granted += ["SLURM_GPUS_ON_NODE"] * (env.get("SLURM_GPUS_ON_NODE", "") not in ("", "0"))
    named = env.get("CUDA_VISIBLE_DEVICES")
    # Setting it to nothing, or to no valid id, is the usual way to ask for the CPU.
    hidden = named is not None and not re.match(r"\s*(\d|GPU-|MIG-)", named)
    hints = ["CUDA_VISIBLE_DEVICES"] * (named is not None) + gpu_device_files()[:1]
    if hidden or not (granted or hints):
        return ()
    text = (
        f"This job should have a GPU (going by {' and '.join(granted[:1] or hints)}), but torch "
        f"{torch.__version__} cannot use one: {_why_no_cuda().rstrip('.')}. Check that the driver "
        "is new enough for this torch, and that a container was started with --gpus or --nv. "
        "To use the CPU, pass --no-cuda."
    )
    if granted or len(hints) == 2:
        raise UsageError(text)
    return (text,)


def gpu_index(options: MachineOptions, world: World, gpus: int) -> int | None:
    if not (options.cuda and gpus):
        return None
    if world.size == 1:
        if (options.gpu or 0) >= gpus:
            raise UsageError(f"--gpu {options.gpu} is not here. Choose from 0 to {gpus - 1}.")
        return options.gpu or 0
    if world.local_size > gpus:
        raise UsageError(
            f"{world.local_size} ranks run on this machine, but it shows {gpus} GPU(s). Start one "
            "rank for each GPU and let every rank see them all, or pass --no-cuda."
        )
    return world.local_rank


def share_cores(options: MachineOptions, cores: int, ranks: int, gpu: bool) -> tuple[int, int]:
    """Compute threads and loader workers for one of the `ranks` that share `cores`."""
    share = max(1, cores // ranks)
    # A GPU needs one core to feed it and all the others to decode. A CPU is slow enough that
    # one loader keeps up with several cores.
    workers = min(max(1, share - 1), MOST_LOADER_WORKERS) if gpu else (share + 2) // 4
    if options.workers is not None:
        workers = -(-options.workers // ranks)
    if options.num_workers is not None:
        workers = options.num_workers
    return 1 if gpu else share, workers


def ranks_sharing_cores(world: World) -> int:
    """Count the ranks that run on this rank's cores, itself included. This is a collective.

    A rank that a launcher has bound to cores of its own shares them with nobody.
    """
    places = world.gather((socket.gethostname(), allowed_cores()))
    return places.count(places[world.rank])


def claim_machine(options: MachineOptions, world: World) -> Machine:
    sharing = ranks_sharing_cores(world)
    with on_every_rank(world):
        return _claim(options, world, sharing)


def _claim(options: MachineOptions, world: World, sharing: int) -> Machine:
    index = gpu_index(options, world, torch.cuda.device_count() if torch.cuda.is_available() else 0)
    device = torch.device("cpu") if index is None else torch.device("cuda", index)
    if index is not None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    threads, workers = share_cores(options, usable_cores(), sharing, index is not None)
    keep_freed_memory()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    missed = unusable_gpus() if options.cuda and index is None else ()
    return Machine(device, torch.get_num_threads(), workers, missed)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """cuDNN would otherwise round to TF32, and pick its algorithms by timing them."""
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = before
