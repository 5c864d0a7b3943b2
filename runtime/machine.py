"""Chooses each rank's device, and its numbers of compute threads and data loader workers."""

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
from hvdarts.runtime.rank_errors import synchronised_errors
from hvdarts.utils.errors import UsageError, first_line
from hvdarts.utils.machine import allowed_cores, keep_freed_memory, usable_cores

MAX_LOADER_WORKERS = 16


@dataclass(frozen=True)
class Machine:
    """The resources that one rank uses: its device, compute threads and data loader workers."""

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
    """Return torch's reason for being unable to use CUDA."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "no GPU was found"


def check_unusable_gpus() -> tuple[str, ...]:
    """Check whether this job should have a GPU. Call this only if torch has found no GPU.

    Raises a UsageError if the job clearly should, for example because Slurm allocated a GPU. If
    that is only likely, returns a warning in a tuple. Otherwise the tuple is empty.
    """
    env = os.environ
    granted = []
    if env.get("SLURM_JOB_GPUS"):  # A list of ids, so "0" means one GPU.
        granted.append("SLURM_JOB_GPUS")
    if env.get("SLURM_GPUS_ON_NODE", "") not in ("", "0"):
        granted.append("SLURM_GPUS_ON_NODE")
    visible = env.get("CUDA_VISIBLE_DEVICES")
    # Setting it to nothing, or to no valid id, is the usual way to ask for the CPU.
    hidden = visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)
    hints = [] if visible is None else ["CUDA_VISIBLE_DEVICES"]
    hints += gpu_device_files()[:1]
    if hidden or not (granted or hints):
        return ()
    message = (
        f"This job should have a GPU (going by {' and '.join(granted[:1] or hints)}), but torch "
        f"{torch.__version__} cannot use one: {_why_no_cuda().rstrip('.')}. Check that the driver "
        "is new enough for this torch, and that a container was started with --gpus or --nv. "
        "To use the CPU, pass --no-cuda."
    )
    if granted or len(hints) == 2:
        raise UsageError(message)
    return (message,)


def gpu_index(options: MachineOptions, world: World, gpus: int) -> int | None:
    """Return the index of this rank's GPU among the `gpus` visible GPUs, or None for the CPU.

    A single process uses --gpu, or else GPU 0. With several ranks, each uses its local rank.
    """
    if not (options.cuda and gpus):
        return None
    if world.size == 1:
        if (options.gpu or 0) >= gpus:
            raise UsageError(f"--gpu {options.gpu} does not exist. Choose from 0 to {gpus - 1}.")
        return options.gpu or 0
    if world.local_size > gpus:
        raise UsageError(
            f"{world.local_size} ranks run on this machine, but it shows {gpus} GPU(s). Start one "
            "rank for each GPU and let every rank see them all, or pass --no-cuda."
        )
    return world.local_rank


def share_cores(options: MachineOptions, cores: int, ranks: int, gpu: bool) -> tuple[int, int]:
    """Divide `cores` among `ranks`, and return each rank's (compute threads, loader workers)."""
    share = max(1, cores // ranks)
    # A GPU needs one core to feed it and all the others to decode. A CPU is slow enough that
    # one loader keeps up with several cores.
    workers = min(max(1, share - 1), MAX_LOADER_WORKERS) if gpu else (share + 2) // 4
    if options.workers is not None:
        workers = -(-options.workers // ranks)
    if options.num_workers is not None:
        workers = options.num_workers
    return 1 if gpu else share, workers


def ranks_sharing_cores(world: World) -> int:
    """Count the ranks that run on the same CPU cores as this rank, including this rank.

    All ranks must call this. The count is 1 if the launcher pinned each rank to its own cores.
    """
    bindings = world.gather((socket.gethostname(), allowed_cores()))
    return bindings.count(bindings[world.rank])


def configure_machine(options: MachineOptions, world: World) -> Machine:
    """Choose this rank's device, threads and loader workers, and configure torch to use them.

    All ranks must call this.
    """
    sharing_ranks = ranks_sharing_cores(world)
    with synchronised_errors(world):
        return _configure_machine(options, world, sharing_ranks)


def _configure_machine(options: MachineOptions, world: World, sharing_ranks: int) -> Machine:
    index = gpu_index(options, world, torch.cuda.device_count() if torch.cuda.is_available() else 0)
    device = torch.device("cpu") if index is None else torch.device("cuda", index)
    if index is not None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    threads, workers = share_cores(options, usable_cores(), sharing_ranks, index is not None)
    keep_freed_memory()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    gpu_warnings = check_unusable_gpus() if options.cuda and index is None else ()
    return Machine(device, torch.get_num_threads(), workers, gpu_warnings)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Make cuDNN compute in true fp32 within the block, without TF32 or algorithm benchmarking."""
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32 = cudnn.benchmark = False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = before
