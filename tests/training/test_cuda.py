"""Tests of the CUDA code paths: on meta and fake tensors, and on a real GPU where there is one."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hvdarts import infer
from hvdarts.config.options import MachineOptions
from hvdarts.exchange.flat import ALIGNMENT, FlatNetwork
from hvdarts.exchange.optimizer import LrSetting, OptimizerSettings
from hvdarts.exchange.sync import AllReduce
from hvdarts.exchange.world import World
from hvdarts.inference.loss import SmoothedCrossEntropy, batch_metrics
from hvdarts.loaders.batches.augment import Augmenter, sample_augmentation_plans
from hvdarts.loaders.batches.mixing import mix_batch
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.kernels.channels_last import _AveragePool
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime.checks import check_nccl
from hvdarts.runtime.machine import exact_fp32, gpu_index, share_cores
from hvdarts.training.cuda_graphs import CudaGraphs, capture
from hvdarts.utils.errors import UsageError
from tests.support import (
    ROOT,
    TINY,
    TRAIN,
    as_args,
    checkpoint,
    launch_command,
    read_jsonl,
    run,
    train_in_process,
)

SPEC = NetworkSpec(
    name="",
    cells=resolve_arch("DARTS_V2").cells,
    classes=3,
    init_channels=4,
    layers=3,
    auxiliary=True,
)
AUGMENTATION = Augmentation(jitter=(0.4, 0.4, 0.4, 0.2), cutout=8)
ON_GPU = [word for word in TINY if word != "--no-cuda"] + ["--kernels", "torch"]


def test_training_step_stays_on_the_meta_device():
    device = torch.device("meta")
    network = build_network(SPEC).to_device(device)
    exchange = AllReduce(World(), FlatNetwork(network), OptimizerSettings(grad_clip=5))
    images = torch.empty(2, 32, 32, 3, dtype=torch.uint8, device=device)
    labels = torch.empty(2, dtype=torch.int64, device=device)
    inputs = torch.empty(2, 32, 32, 3).to(device)
    augmenter = Augmenter(Preprocessing(), device, AUGMENTATION)
    augmenter.jitter_batch(
        images, sample_augmentation_plans(AUGMENTATION, 0, np.arange(2), 32), inputs
    )
    inputs, share = mix_batch(inputs.permute(0, 3, 1, 2), 0.2, 0, seed=0)
    outputs = network(inputs, torch.empty(network.edges, 2, device=device))
    loss = SmoothedCrossEntropy(0.1, 0.4, mixup=0.2)(outputs, labels, share)
    exchange.begin_step()
    exchange.backward(loss)
    assert batch_metrics(loss, outputs[0], labels).device == device
    exchange.optimizer.step(
        LrSetting(0.1), exchange.optimizer.compute_gradient_norm(LrSetting(0.1))
    )
    assert all(
        state["momentum_buffer"].is_meta for state in exchange.optimizer.inner.state.values()
    )


@pytest.mark.skipif(
    not (torch.cuda.is_available() or (torch.version.cuda and torch.__version__ >= "2.14")),
    reason="without a driver, fake CUDA tensors need a recent CUDA build of torch",
)
def test_augmentation_forward_loss_and_update_stay_on_fake_cuda():
    device = torch.device("cuda")
    plans = sample_augmentation_plans(AUGMENTATION, 0, np.arange(2), 32)
    with FakeTensorMode(), torch.no_grad():
        with device:
            network = build_network(SPEC)
            images = torch.empty(2, 32, 32, 3, dtype=torch.uint8)
            labels = torch.empty(2, dtype=torch.int64)
            keep = torch.empty(network.edges, 2)
        inputs = Augmenter(Preprocessing(), device, AUGMENTATION)(images, plans)
        torch.set_autocast_enabled("cuda", True)
        try:
            outputs = network(inputs, keep)
        finally:
            torch.set_autocast_enabled("cuda", False)
        metrics = batch_metrics(
            SmoothedCrossEntropy(0.1, 0.4).without_mixing(outputs, labels), outputs[0], labels
        )
    assert (outputs[0].dtype, metrics.device.type) == (torch.float16, "cuda")


@pytest.mark.parametrize("method", [[], ["--exchange", "pull", "--codec", "topk"]], ids=" ".join)
def test_run_resumes_across_cpu_and_gpu_buffer_alignments(photos, method, monkeypatch):
    flags = [*TINY, "--data", photos, "--epochs", 1, "--num-workers", 0, "--ema", 0.5, *method]
    flags += ["--init-channels", 3, "--no-decay-norms", "--peak-lr", 1e-4]
    if method:
        flags += ["--topk-ratio", 1]
    train_in_process(*flags, "--save", "plain")
    train_in_process(*flags, "--save", "mixed", "--max-steps", 2)
    with monkeypatch.context() as patch:
        patch.setitem(ALIGNMENT, "cpu", ALIGNMENT["cuda"])
        network = build_network(replace(SPEC, init_channels=3))
        FlatNetwork(network)
        assert not any(t.data_ptr() % 16 for t in network.state_dict().values() if t.ndim)
        train_in_process(*flags, "--save", "mixed", "--max-steps", 4)
    train_in_process(*flags, "--save", "mixed")
    for key in ("state_dict", "training_state_dict", "average_statistics"):
        torch.testing.assert_close(checkpoint("mixed")[key], checkpoint("plain")[key])


@pytest.mark.parametrize("stride", [1, 2])
def test_gpu_average_pool_passes_gradcheck(stride):
    x = torch.randn(2, 3, 5, 4).double().contiguous(memory_format=torch.channels_last)
    assert torch.autograd.gradcheck(_AveragePool.apply, (x.requires_grad_(), stride))


def make_world(**attributes):
    """Return a fake `World` with the given attributes, such as `size` and `local_rank`."""
    return type("Ranks", (World,), attributes)()


def test_each_local_rank_uses_a_different_gpu():
    ranks = make_world(size=16, local_size=8, local_rank=5)
    assert gpu_index(MachineOptions(gpu=1), ranks, gpus=8) == 5
    assert gpu_index(MachineOptions(gpu=1), World(), gpus=8) == 1
    assert gpu_index(MachineOptions(cuda=False), ranks, gpus=8) is None
    with pytest.raises(UsageError, match="8 ranks run on this machine, but it shows 4"):
        gpu_index(MachineOptions(), ranks, gpus=4)


def test_several_gpus_need_nccl_unless_the_user_overrides():
    with pytest.raises(UsageError, match=r"install_horovod\.py --nccl"):
        check_nccl(make_world(size=2), torch.device("cuda"), allow_no_nccl=False)
    check_nccl(make_world(size=2), torch.device("cuda"), allow_no_nccl=True)


def test_cores_are_shared_among_local_ranks():
    assert share_cores(MachineOptions(), cores=96, ranks=8, gpu=True) == (1, 11)
    assert share_cores(MachineOptions(), cores=16, ranks=2, gpu=False) == (8, 2)
    assert share_cores(MachineOptions(workers=32), cores=2, ranks=8, gpu=False) == (1, 4)


@pytest.mark.gpu
def test_gpu_augmentation_matches_the_cpu():
    images = torch.randint(256, (32, 24, 24, 3), dtype=torch.uint8)
    plans = sample_augmentation_plans(AUGMENTATION, 0, np.arange(32), 24)
    cpu, gpu = (
        Augmenter(Preprocessing(), torch.device(name), AUGMENTATION)(images.to(name), plans)
        for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu.cpu(), cpu, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
def test_gpu_run_learns_and_resumes_and_infer_repeats_its_score(photos, precision, capsys):
    flags = [*ON_GPU, "--data", photos, "--save", "run", "--epochs", 12, "--precision", precision]
    flags += ["--num-workers", 2, "--color-jitter", 0.2, 0.2, 0.2, 0.02]
    flags += ["--auxiliary", "--ema", 0.5]
    train_in_process(*flags, "--max-steps", 8)
    train_in_process(*flags)
    assert "without" not in capsys.readouterr().err
    assert checkpoint("run")["best_acc_top1"] > 80
    assert infer.main(as_args("--checkpoint", "run/checkpoint.pth.tar", "--data", photos)) == 0
    last = read_jsonl("run")[-1]
    assert (
        f"top-1 {last['val_top1']:.2f}%, top-5 100.00%, loss {last['val_loss']:.4f}"
        in capsys.readouterr().out
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    [
        [],
        ["--grad-checkpointing"],
        pytest.param(["--compile"], marks=pytest.mark.slow),
        ["--no-cuda"],
    ],
    ids=" ".join,
)
def test_training_variants_and_the_cpu_match_eager_gpu_training(photos, variant, capsys):
    flags = [*ON_GPU, "--data", photos, "--epochs", 2, "--precision", "fp32", "--peak-lr", 1e-4]
    flags += ["--image-size", 96, "--batch-size", 6, "--cutmix", "--num-workers", 2]
    flags += ["--arch", "PDARTS"]
    if "--compile" in variant:
        flags += ["--drop-path-prob", 0]  # Leaves one shape to compile.
    with exact_fp32():
        train_in_process(*flags, "--save", "eager", "--no-cuda-graphs")
        train_in_process(*flags, "--save", "other", *variant)
    assert "without" not in capsys.readouterr().err
    eager, other = checkpoint("eager"), checkpoint("other")
    torch.testing.assert_close(other["state_dict"], eager["state_dict"], atol=2e-3, rtol=2e-3)
    a, b = (
        torch.cat([s["momentum_buffer"].flatten() for s in c["optimizer"]["state"].values()])
        for c in (eager, other)
    )
    assert (a - b).norm() < 0.1 * a.norm()


@pytest.mark.gpu
def test_probe_frozen_epoch_and_muon_keep_their_cuda_graphs(photos, capsys):
    flags = ["--linear-probe", "--freeze-epochs", 1, "--optimizer", "muon", "--epochs", 3]
    train_in_process(*ON_GPU, "--data", photos, *flags, "--save", "run")
    assert "without" not in capsys.readouterr().err
    assert checkpoint("run")["best_acc_top1"] > 80 and len(read_jsonl("run")) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "noise"])
def test_each_operations_gpu_gradient_matches_the_cpu(name, stride):
    operation = OPERATIONS[name].for_edge(stride, False).build(6, stride, True).double()
    images = torch.randn(3, 6, 9, 8).double()
    weights, gradients = torch.randn_like(operation(images)), []
    for device, layout in (("cpu", torch.contiguous_format), ("cuda", torch.channels_last)):
        x = images.to(device, memory_format=layout, copy=True).requires_grad_()
        loss = (operation.to(device, memory_format=layout)(x) * weights.to(device)).sum()
        gradients.append(torch.autograd.grad(loss, [x, *operation.parameters()]))
    torch.testing.assert_close(*gradients, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["resnet18", "mobilenet_v3_small"])
def test_baseline_networks_train_the_same_with_and_without_cuda_graphs(photos, arch, capsys):
    flags = ["--arch", arch, "--data", photos, "--image-size", 64, "--max-steps", 4]
    flags += ["--global-batch-size", 12, "--peak-lr", 1e-4, "--num-workers", 2]
    with exact_fp32():
        train_in_process(*flags, "--precision", "fp32", "--save", "eager", "--no-cuda-graphs")
        train_in_process(*flags, "--precision", "fp32", "--save", "graph", "--cuda-graphs")
    assert "without" not in capsys.readouterr().err
    torch.testing.assert_close(
        checkpoint("graph")["state_dict"], checkpoint("eager")["state_dict"], atol=2e-3, rtol=2e-3
    )


@pytest.mark.gpu
def test_failed_capture_frees_its_gpu_memory():
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError):
        capture(lambda: torch.ones(1 << 26, device="cuda").sum().item(), None)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - held < 1 << 26


@pytest.mark.gpu
def test_failed_graph_capture_falls_back_to_eager_with_a_warning():
    warnings, flat = [], FlatNetwork(torch.nn.BatchNorm1d(2).cuda())
    graphs = CudaGraphs(World(), [flat], True, warnings.append)
    examples = [lambda seed: [torch.ones(2, device="cuda")]]
    (run,) = graphs.wrap([lambda x: x * x.sum().item()], examples)
    assert len(warnings) == 1 and "capture failed" in warnings[0]
    assert run(torch.full((2,), 2.0, device="cuda")).tolist() == [8, 8]
    held, side = torch.cuda.memory_reserved(), torch.cuda.Stream()
    for _ in range(50):  # As the loader does with each batch.
        torch.randn(1 << 23, device="cuda").record_stream(side)
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() - held < 1 << 28


@pytest.mark.gpu
def test_horovod_trains_on_gpus(photos):
    pytest.importorskip("horovod.torch")
    ranks = min(torch.cuda.device_count(), 2)
    assert "all checks ran" in run(
        launch_command(ranks, ROOT / "tests/ranks/gradients.py", "--cuda")
    )
    flags = ["--data", photos, "--save", "run", "--epochs", 2, "--fp16-allreduce"]
    run(launch_command(ranks, TRAIN, *ON_GPU, *flags, "--allow-no-nccl"))
    assert "Horovod" in Path("run/log.txt").read_text()
    assert len(read_jsonl("run")) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "method",
    [
        "--measure-exchange --straggler 0:2",
        "--exchange pull --codec powersgd --power-rank 1",
        "--exchange local --codec qsgd --combiner faba --tolerate 0",
        "--exchange overlap --codec topk --topk-ratio 0.3",
        "--codec change --change-threshold 0.1 --combiner median --tolerate 0",
    ],
)
def test_exchange_methods_learn_and_resume_on_a_gpu(photos, method):
    flags = [*ON_GPU, "--data", photos, "--save", "run", "--epochs", 12, "--precision", "fp16"]
    flags += ["--color-jitter", 0, "--num-workers", 2, *method.split()]
    train_in_process(*flags, "--max-steps", 8)
    train_in_process(*flags)
    assert checkpoint("run")["best_acc_top1"] > 60
    assert read_jsonl("run")[-1]["exchange"]["compute_s"] > 0
