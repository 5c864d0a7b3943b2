"""Single-process benchmarks of hvdarts and plain PyTorch: training step, inference and memory."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdarts.benchmarks import ours, plain
from hvdarts.models.cost import measure_cost
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.runtime.machine import exact_fp32


def plain_network(arch: str, device: torch.device) -> plain.PlainNetwork:
    cells = resolve_arch(arch).cells
    assert cells is not None
    torch.backends.cudnn.benchmark = True
    return plain.PlainNetwork(cells).to(device)


def plain_step(arch: str, batch: int, device: torch.device) -> Callable[[], float]:
    """Return a function that runs one plain PyTorch training step and returns the batch size."""
    network = plain_network(arch, device)
    optimizer, inputs = plain.make_optimizer(network), ours.random_batch(batch, 224, device)

    def step() -> float:
        plain.step(network, optimizer, *inputs)
        return batch

    return step


def our_step(arch: str, batch: int, device: torch.device, **flags: Any) -> Callable[[], float]:
    """Return a function that runs one hvdarts training step and returns the batch size."""
    return ours.make_step(ours.make_task(arch, batch, cuda=device.type == "cuda", **flags), batch)


def matmul_limit(arch: str, device: torch.device) -> Callable[[], float]:
    """Return a function to time, which gives an upper bound on the fp32 training speed of `arch`.

    The function multiplies two large matrices. It returns how many images could be trained on with
    the same number of multiply-adds.
    """
    network = ours.make_task(arch, 2, cuda=False).network
    mult_adds = 3 * measure_cost(network).mult_adds  # Backward counts twice.
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device)
    return lambda: (matrix @ matrix)[0, 0].item() * 0 + side**3 / mult_adds


def bytes_saved_for_backward(forward: Callable[[], Any], network: torch.nn.Module) -> int:
    """Call `forward`; return the bytes that autograd saves, not counting `network`'s weights."""
    weight_storages = {
        tensor.untyped_storage().data_ptr() for tensor in network.state_dict().values()
    }
    saved: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_storages:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    return sum(saved.values())


def saved_megabytes(arch: str, batch: int = 4) -> dict[str, list[float]]:
    """Return the MB per image that autograd saves in fp32, in hvdarts and in plain PyTorch."""
    cpu = torch.device("cpu")
    images, labels = ours.random_batch(batch, 224, cpu)
    baseline, task = plain_network(arch, cpu), ours.make_task(arch, batch, cuda=False)
    channels_last = images.contiguous(memory_format=torch.channels_last)
    baseline_bytes = bytes_saved_for_backward(
        lambda: plain.loss_of(baseline, images, labels), baseline
    )
    our_bytes = bytes_saved_for_backward(
        lambda: task.loss.without_mixing(task.network(channels_last), labels), task.network
    )
    return {
        "saved_mb/plain": [baseline_bytes / batch / 1e6],
        "saved_mb/ours": [our_bytes / batch / 1e6],
    }


def plain_inference(arch: str, batch: int, device: torch.device) -> Callable[[], float]:
    """Return a function that classifies one batch with a plain PyTorch DARTS network."""
    network, images = plain_network(arch, device).eval(), ours.random_batch(batch, 224, device)[0]
    return torch.no_grad()(lambda: len(network(images)[0].cpu()))


def our_inference(arch: str, batch: int, device: torch.device) -> Callable[[], float]:
    """Return a function that classifies one batch with hvdarts's network, BatchNorm folded in."""
    task = ours.make_task(arch, batch, cuda=device.type == "cuda", kernels="torch")
    network = fold_batch_norm(task.network).to_device(device)
    images = ours.random_batch(batch, 224, device)[0].contiguous(memory_format=torch.channels_last)
    return exact_fp32()(torch.no_grad()(lambda: len(network(images)[0].cpu())))


def onnx_inference(arch: str, batch: int) -> Callable[[], float]:
    """Return a function that classifies one batch with our exported network in ONNX Runtime."""
    from hvdarts.tools.export import onnx_session, write_onnx

    network = ours.make_task(arch, batch, cuda=False).network
    images = ours.random_batch(batch, 224, torch.device("cpu"))[0].numpy()
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(network, "{}", Path(folder, "model.onnx"), fp16=False)
        session = onnx_session(Path(folder, "model.onnx").read_bytes())
    return lambda: len(session.run(None, {"images": images})[0])
