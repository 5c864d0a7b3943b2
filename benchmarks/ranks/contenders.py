"""The contenders that run under a launcher. Rank 0 prints what it measured as JSON."""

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
    """The steps take turns in short bursts; the first of each burst only lines the ranks up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for burst in range(1 + TINY_STEPS // 5):
        for name, step in steps.items():
            for i in range(6):
                started = time.perf_counter()
                step()
                times[name] += [time.perf_counter() - started] * bool(burst and i)
    return {name: statistics.median(values) for name, values in times.items()}


def tiny_task(world: World, device: torch.device) -> Any:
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
    device: torch.device, wrap: Callable[[Any, Any], tuple[Any, Any]], last: bool
) -> Callable[[], Any]:
    """Our network and kernels, with its gradients in separate tensors."""
    from hvdarts.models.build import build_network

    network = build_network(tiny_task(World(), device).network.spec).to(device)
    images, labels = ours.random_batch(TINY_BATCH, TINY_SIZE, device)
    if last:  # Horovod refuses channels_last weights.
        network, images = (
            network.placed(device),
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
    tasks = {"with": tiny_task(join_world(), device), "without": tiny_task(World(), device)}
    return median_seconds({name: ours.stepper(own, TINY_BATCH) for name, own in tasks.items()})


def exchange_default(device: torch.device, _: Path) -> dict[str, float]:
    wraps = {"with": with_horovod, "without": lambda *both: both}
    return median_seconds(
        {name: tiny_plain_step(device, wrap, last=False) for name, wrap in wraps.items()}
    )


def exchange_ddp(device: torch.device, work: Path) -> dict[str, float]:
    backend, meeting = "nccl" if device.type == "cuda" else "gloo", f"file://{work}/ddp"
    torch.distributed.init_process_group(backend, meeting, rank=RANK, world_size=RANKS)
    found = median_seconds({"with": tiny_plain_step(device, with_ddp, last=True)})
    torch.distributed.destroy_process_group()
    return found


def ours_and_ddp(device: torch.device, _: Path) -> dict[str, float]:
    """Under torchrun both can live in one process, and so take turns."""
    task = tiny_task(join_world(), device)
    group = torch.distributed.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    ddp = tiny_plain_step(device, partial(with_ddp, group=group), last=True)
    return median_seconds({"ours": ours.stepper(task, TINY_BATCH), "ddp": ddp})


def plain_epochs(device: torch.device, data: Path, batch: int) -> dict[str, float]:
    """Two epochs from JPEGs to updated weights. The second is timed."""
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


def main(name: str, kind: str, folder: str, *batch: str) -> None:
    device = torch.device("cuda", RANK) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    contenders: dict[str, Callable[..., dict[str, float]]] = {
        "ours": exchange_ours,
        "default": exchange_default,
        "ddp": exchange_ddp,
        "ours_and_ddp": ours_and_ddp,
        "plain_epochs": plain_epochs,
    }
    found = contenders[name](device, Path(folder), *map(int, batch))
    if RANK == 0:
        print("RESULT", json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
