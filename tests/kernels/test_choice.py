"""--kernels: the check at the start, the choice, and a run on the fused path."""

import importlib.util
import os
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

import train
from exchange.world import World
from models.kernels import launching
from tests.kernels.cases import DEVICE, spec_of
from tests.support import TINY, checkpoint, refusal, rows, train_here
from training.fusing import choice
from training.fusing.choice import Work, choose_kernels

CELL = "Genotype(normal=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)], reduce=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)])"  # noqa: E501
SMALL = [*TINY, "--arch", CELL, "--layers", 1, "--num-workers", 0, "--report-freq", 1]
WORK = Work(
    spec=spec_of(((((("dil_conv_3x3", 0), ("max_pool_3x3", 1)),)), (2,)), layers=1, image_size=20),
    batch=8,
    precision="fp16",
    drop_path=True,
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it is for the interpreter")


def plant(monkeypatch, kernel, operand):
    """That kernel's result comes out a quarter too large."""
    run = launching.Launch.run

    def wrong(launch, tiles=None):
        run(launch, tiles)
        if launch.kernel.__name__ == kernel:
            launch.operands[operand][0].mul_(1.25)

    monkeypatch.setattr(launching.Launch, "run", wrong)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`auto` makes its trial here, and finds these times."""
    times = SimpleNamespace(fused=0.010, plain=0.025)
    monkeypatch.setattr(choice, "on_a_gpu", lambda device: True)

    def seconds(trial, forward):
        return times.fused if forward is trial.fused else times.plain

    monkeypatch.setattr(choice._Trial, "seconds", seconds)
    return times


def test_auto_takes_the_faster_path_and_a_resume_keeps_it(as_on_a_gpu):
    found = choose_kernels("auto", "auto", WORK, World(), DEVICE)
    assert found.kernels == "fused" and "10.0 ms fused and 25.0 ms" in found.lines[0]
    as_on_a_gpu.fused, unchecked = 0.03, Work(**vars(WORK) | {"check": False})
    for before, then in (("auto", "torch"), ("fused", "fused"), ("torch", "torch")):
        found = choose_kernels("auto", before, unchecked, World(), DEVICE)
        assert (found.kernels, found.warnings) == (then, ())


@pytest.mark.parametrize(("kernel", "operand"), [("depthwise_backward", 4), ("pool_forward", 1)])
def test_a_planted_wrong_kernel_is_caught(as_on_a_gpu, monkeypatch, kernel, operand):
    plant(monkeypatch, kernel, operand)
    found = choose_kernels("auto", "auto", WORK, World(), DEVICE)
    (warning,) = found.warnings
    assert (
        found.lines == ("Kernels: torch",) and "in cell 0" in warning and "off torch's" in warning
    )


@interpreted
def test_auto_goes_on_with_one_warning_and_fused_refuses(photos, as_on_a_gpu, monkeypatch, capsys):
    flags, find = [*SMALL, "--data", photos, "--max-steps", 1], importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "triton" and find(n, *a))
    train_here(*flags, "--save", "run")
    assert capsys.readouterr().err.count("Triton is not installed") == 1
    for more, cause in (
        ([], "Triton is not installed"),
        (["--arch", "resnet18"], "resnet18 has none"),
        (["--compile"], "--compile works on torch's layers"),
    ):
        assert cause in refusal(capsys, train.main, *flags, "--kernels", "fused", *more)
    monkeypatch.setattr(choice, "INTERPRETED", False)
    monkeypatch.setattr(choice, "on_a_gpu", lambda device: False)
    assert "TRITON_INTERPRET=1" in refusal(capsys, train.main, *flags, "--kernels", "fused")
    assert not os.path.exists("runs")


def losses(folder):
    return [row["loss"] for row in rows(folder, "steps.jsonl")]


@interpreted
def test_two_ranks_train_save_and_resume_with_the_losses_of_torch(two_ranks, photos):
    flags = ["train", *SMALL, "--data", photos, "--epochs", 2, "--global-batch-size", 32]
    flags += ["--batch-size", 8, "--drop-path-prob", 0.8]
    fused = [*flags, "--kernels", "fused", "--save", "fused"]
    commands = [[*flags, "--kernels", "torch", "--save", "plain"], [*fused, "--max-steps", 1]]
    commands += [[*fused, "--no-self-test", "--max-steps", 3], [*flags, "--save", "fused"]]
    ends, output = two_ranks(commands)
    assert ends == [None] * 4 and "Kernels: fused, checked" in output
    assert losses("fused") == pytest.approx(losses("plain"), abs=1e-4) and len(losses("plain")) == 4
    found, expected = (checkpoint(name)["state_dict"] for name in ("fused", "plain"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "--precision fp16 --freeze-epochs 1",
        "--grad-checkpointing --start-size 0.5 --image-size 64 --ema",
        "--exchange local --codec qsgd",
        "--exchange overlap",
        "--exchange pull --codec topk",
    ],
)
def test_other_ways_to_train_take_the_same_steps(photos, more):
    flags = [*SMALL, "--data", photos, "--epochs", 2, "--global-batch-size", 32, *more.split()]
    for kernels in ("fused", "torch"):
        train_here(*flags, "--kernels", kernels, "--save", kernels)
    assert losses("fused") == pytest.approx(losses("torch"), abs=5e-3) and losses("torch")


@pytest.mark.gpu
def test_the_gpu_proves_the_fused_path_and_learns_on_it(photos, capsys):
    flags = [word for word in SMALL if word != "--no-cuda"]
    flags += ["--data", photos, "--save", "run", "--epochs", 12, "--color-jitter", 0.2, 0.2, 0.2, 0]
    train_here(*flags, "--kernels", "fused", "--max-steps", 8)
    train_here(*flags)
    output = capsys.readouterr()
    assert output.out.count("Kernels: fused, checked") == 2 and "without" not in output.err
    assert checkpoint("run")["best_acc_top1"] > 80
