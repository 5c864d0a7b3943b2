"""The multi-rank benchmarks, run under horovodrun or torchrun. Rank 0 prints results as JSON."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
from torch.nn.parallel import DistributedDataParallel

from hvdarts.benchmarks import ours, plain
from hvdarts.benchmarks.steps import plain_network
from hvdarts.exchange.joining import join_world
from hvdarts.exchange.launcher import launched_rank, launched_tasks
from hvdarts.exchange.world import World
from hvdarts.utils.machine import usable_cores

ARCH, TINY_BATCH, TINY_SIZE, TINY_STEPS = "DARTS_V2", 2, 32, 30
RANK, RANKS = launched_rank(), max(1, launched_tasks()[1])


def median_seconds(steps: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Time several step functions in turns, and return each one's median seconds per step."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for burst in range(1 + TINY_STEPS // 5):
        for name, step in steps.items():
            for i in range(6):
                started = time.perf_counter()
                step()
                # The first burst is a warm-up, and each burst's first step only aligns the ranks.
                if burst > 0 and i > 0:
                    times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def tiny_task(world: World, device: torch.device) -> Any:
    """Return an object that trains the DARTS_V2 ImageNet network on batches of two 32 px images.

    Such tiny inputs make computation cheap, so the cost of communication stands out in a step's
    time.
    """
    task = ours.make_task(
        ARCH,
        TINY_BATCH,
        world,
        image_size=TINY_SIZE,
        cuda=device.type == "cuda",
        gpu=device.index,
        precision="fp32",
        cuda_graphs=False,
    )
    torch.set_num_threads(max(1, usable_cores() // RANKS))
    return task


def tiny_plain_step(
    device: torch.device, wrap: Callable[[Any, Any], tuple[Any, Any]], channels_last: bool
) -> Callable[[], Any]:
    """Return a function that runs one ordinary PyTorch training step on two 32 px images.

    The network is hvdarts's DARTS_V2. `wrap` takes the network and its optimizer, and returns their
    distributed versions.
    """
    from hvdarts.models.build import build_network

    network = build_network(tiny_task(World(), device).network.spec).to(device)
    images, labels = ours.random_batch(TINY_BATCH, TINY_SIZE, device)
    if channels_last:  # Horovod refuses channels_last weights.
        network, images = (
            network.to_device(device),
            images.contiguous(memory_format=torch.channels_last),
        )
    wrapped, optimizer = wrap(network, plain.make_optimizer(network))
    return lambda: plain.step(wrapped, optimizer, images, labels)


def with_horovod(network: Any, optimizer: Any) -> tuple[Any, Any]:
    import horovod.torch as hvd

    hvd.init()
    hvd.broadcast_parameters(network.state_dict(), root_rank=0)
    return network, hvd.DistributedOptimizer(optimizer, network.named_parameters())


def with_ddp(network: Any, optimizer: Any, group: Any = None) -> tuple[Any, Any]:
    settings: dict[str, Any] = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
    return DistributedDataParallel(network, process_group=group, **settings), optimizer


def exchange_ours(device: torch.device, _: Path) -> dict[str, float]:
    """Return the seconds of hvdarts's training step, with and without gradient all-reduce."""
    tasks = {"with": tiny_task(join_world(), device), "without": tiny_task(World(), device)}
    return median_seconds({name: ours.make_step(task, TINY_BATCH) for name, task in tasks.items()})


def exchange_default(device: torch.device, _: Path) -> dict[str, float]:
    """Return the seconds of a plain PyTorch step, with and without hvd.DistributedOptimizer."""
    wraps = {"with": with_horovod, "without": lambda *both: both}
    return median_seconds(
        {name: tiny_plain_step(device, wrap, channels_last=False) for name, wrap in wraps.items()}
    )


def exchange_ddp(device: torch.device, scratch: Path) -> dict[str, float]:
    """Return the seconds of a plain PyTorch training step under DistributedDataParallel."""
    backend, rendezvous = "nccl" if device.type == "cuda" else "gloo", f"file://{scratch}/ddp"
    torch.distributed.init_process_group(backend, rendezvous, rank=RANK, world_size=RANKS)
    result = median_seconds({"with": tiny_plain_step(device, with_ddp, channels_last=True)})
    torch.distributed.destroy_process_group()
    return result


def ours_and_ddp(device: torch.device, _: Path) -> dict[str, float]:
    """Return the seconds per training step of hvdarts and of DistributedDataParallel.

    The two are timed alternately in the same processes. Start the ranks with torchrun, so that both
    communicate through torch.distributed.
    """
    task = tiny_task(join_world(), device)
    group = torch.distributed.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    ddp = tiny_plain_step(device, partial(with_ddp, group=group), channels_last=True)
    return median_seconds({"ours": ours.make_step(task, TINY_BATCH), "ddp": ddp})


def plain_epochs(device: torch.device, data: Path, batch: int) -> dict[str, float]:
    """Train in plain PyTorch on JPEGs for two epochs; return the second epoch's images/s."""
    share = max(1, usable_cores() // RANKS)
    torch.set_num_threads(share)
    network = plain_network(ARCH, device)
    optimizer = plain.make_optimizer(network)
    if "HOROVOD_SIZE" in os.environ:
        network, optimizer = with_horovod(network, optimizer)
    dataset = plain.image_folder(data / "train", jitter=True)
    sampler: Any = torch.utils.data.DistributedSampler(dataset, RANKS, RANK)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch,
        sampler=sampler,
        num_workers=max(1, share - 1),
        pin_memory=device.type == "cuda",
    )
    for epoch in range(2):
        started = time.perf_counter()
        sampler.set_epoch(epoch)
        for images, labels in loader:
            plain.step(network, optimizer, images.to(device, non_blocking=True), labels.to(device))
    return {"images_per_s": len(dataset) / (time.perf_counter() - started)}


def main(name: str, device_type: str, folder: str, *batch: str) -> None:
    device = torch.device("cuda", RANK) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    contenders: dict[str, Callable[..., dict[str, float]]] = {
        "ours": exchange_ours,
        "default": exchange_default,
        "ddp": exchange_ddp,
        "ours_and_ddp": ours_and_ddp,
        "plain_epochs": plain_epochs,
    }
    result = contenders[name](device, Path(folder), *map(int, batch))
    if RANK == 0:
        print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
