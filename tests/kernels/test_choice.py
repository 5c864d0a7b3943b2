"""Tests of --kernels: the start-up trial, the resulting choice, and training on fused kernels."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from hvdarts import cli, train
from hvdarts.exchange.world import World
from hvdarts.models.kernels import launching
from hvdarts.runtime.exits import SharedError
from hvdarts.training import cuda_graphs
from hvdarts.training.fusing import child, choice, ranks, trial, tuning
from hvdarts.training.fusing.cache import KernelCache
from hvdarts.training.fusing.choice import GpuModel, KernelChoice, choose_kernels
from hvdarts.training.fusing.trial import KernelTrial, KernelWorkload
from tests.kernels.support import DEVICE, make_spec
from tests.support import TINY, checkpoint, error_message_of, read_jsonl, train_in_process

CELL = "Genotype(normal=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)], reduce=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)])"  # noqa: E501
SMALL = [*TINY, "--arch", CELL, "--layers", 1, "--num-workers", 0, "--report-freq", 1]
WORKLOAD = KernelWorkload(
    spec=make_spec(
        ((((("dil_conv_3x3", 0), ("max_pool_3x3", 1)),)), (2,)), layers=1, image_size=20
    ),
    batch=8,
    precision="fp16",
    drop_path=True,
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it tests Triton's interpreter")


def plant_wrong_kernel(monkeypatch, kernel, operand, height=None):
    """Make a kernel's output 25% too large, at every image height or only at `height`.

    `operand` is the index of that output among the kernel's operands.
    """
    run = launching.KernelLaunch.run

    def wrong(launch, tiles=None):
        run(launch, tiles)
        if launch.kernel.__name__ == kernel and height in (None, launch.operands[0][0].shape[1]):
            launch.operands[operand][0].mul_(1.25)

    monkeypatch.setattr(launching.KernelLaunch, "run", wrong)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Fake a GPU and the trial's timings, and run the trial in this process.

    Returns an object on which a test can change the GPU and the timings, and count the trials.
    """
    machine = SimpleNamespace(gpu=GpuModel("A100", 80), fused=0.010, plain=0.025, trials=0)

    class NoChild(child.InProcessRunner):
        def launch(self):
            machine.trials += 1

    monkeypatch.setattr(choice, "describe_gpu", lambda device: machine.gpu)
    monkeypatch.setattr(
        ranks,
        "ChildProcessRunner",
        lambda workload, device, _: NoChild(workload, device, lambda: None),
    )
    monkeypatch.setattr(KernelTrial, "time", lambda trial: (machine.fused, machine.plain))
    return machine


@pytest.fixture
def skip_check(monkeypatch):
    """Make the trial's correctness check pass without running the kernels."""
    monkeypatch.setattr(KernelTrial, "check", lambda trial, tiles: None)


def choose(requested="auto", workload=WORKLOAD, **keywords):
    return choose_kernels(requested, workload, World(), DEVICE, **keywords)


def test_auto_chooses_the_faster_implementation(as_on_a_gpu, skip_check):
    chosen = choose()
    assert chosen.kernels == "fused" and "10.0 ms fused and 25.0 ms" in chosen.lines[0]
    as_on_a_gpu.fused = 0.03
    assert (choose().kernels, choose("fused").kernels) == ("torch", "fused")


@pytest.mark.parametrize(
    ("before", "faster", "expected"),
    [
        (KernelChoice("fused", "A100"), "torch", "fused"),
        (KernelChoice("torch", "A100"), "fused", "torch"),
        (KernelChoice("fused", "H100"), "torch", "torch"),
        (KernelChoice("torch", "H100"), "fused", "fused"),
        (KernelChoice("fused"), "torch", "torch"),  # From a checkpoint that does not name its GPU.
        (KernelChoice("torch"), "fused", "torch"),  # The user asked for it.
    ],
)
def test_resume_keeps_its_kernels_only_on_the_same_gpu_model(
    as_on_a_gpu, skip_check, before, faster, expected
):
    as_on_a_gpu.fused = 0.01 if faster == "fused" else 0.03
    chosen = choose(previous=before)
    assert (chosen.kernels, chosen.warnings) == (expected, ())


@interpreted
def test_checkpoint_records_the_gpu_on_which_kernels_were_chosen(
    photos, as_on_a_gpu, skip_check, capsys
):
    flags = [*SMALL, "--data", photos, "--save", "run", "--max-steps"]
    as_on_a_gpu.fused = 0.03
    train_in_process(*flags, 1)
    as_on_a_gpu.fused = 0.01
    train_in_process(*flags, 2)
    assert (checkpoint("run")["options"]["kernels"], as_on_a_gpu.trials) == ("torch", 1)
    as_on_a_gpu.gpu = GpuModel("H100", 90)
    train_in_process(*flags, 3)
    stored = checkpoint("run")
    assert (stored["options"]["kernels"], stored["kernels_chosen_on"]) == ("fused", "H100")


def test_auto_runs_no_trial_on_gpus_older_than_ampere(as_on_a_gpu, skip_check):
    as_on_a_gpu.gpu = GpuModel("T4", 75)
    chosen = choose()
    assert (chosen.kernels, chosen.warnings, as_on_a_gpu.trials) == ("auto", (), 0)
    assert "Ampere" in chosen.lines[0] and choose("fused").kernels == "fused"


def test_cached_result_skips_the_trial_for_the_same_gpu_and_workload(as_on_a_gpu, skip_check):
    def runs_a_trial(requested="auto", **changes):
        before = as_on_a_gpu.trials
        choose(requested, replace(WORKLOAD, **changes), cache=KernelCache(Path("runs/a")))
        return as_on_a_gpu.trials > before

    assert runs_a_trial("fused") and not runs_a_trial("fused")
    assert runs_a_trial() and not runs_a_trial()  # The first record had no times.
    chosen = choose(cache=KernelCache(Path("runs/b")))
    assert "10.0 ms fused and 25.0 ms in torch's layers (in an earlier trial)" in chosen.lines[0]
    assert runs_a_trial(batch=9) and runs_a_trial(smaller_sizes=(16,))
    assert runs_a_trial(spec=replace(WORKLOAD.spec, init_channels=5))
    as_on_a_gpu.gpu, as_on_a_gpu.fused = GpuModel("L4", 89), 0.03
    assert runs_a_trial() and runs_a_trial()  # A slower result is not cached.


def test_unwritable_cache_gives_one_warning(as_on_a_gpu, skip_check, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", "file/cache")
    chosen = choose(cache=KernelCache(None))
    (warning,) = chosen.warnings
    assert chosen.kernels == "fused" and "file/cache (Not a directory)" in warning


@pytest.mark.parametrize(("kernel", "operand"), [("depthwise_backward", 4), ("pool_forward", 1)])
def test_trial_catches_a_wrong_kernel(as_on_a_gpu, monkeypatch, kernel, operand):
    plant_wrong_kernel(monkeypatch, kernel, operand)
    chosen = choose(cache=KernelCache(Path("runs/a")))
    (warning,) = chosen.warnings
    assert chosen.lines == ("Kernels: torch",) and not Path("runs").exists()
    assert "in cell 0" in warning and "differs from torch's by" in warning


@pytest.mark.slow
def test_trial_catches_a_kernel_that_is_wrong_only_at_an_early_image_size(as_on_a_gpu, monkeypatch):
    plant_wrong_kernel(monkeypatch, "pool_forward", 1, height=12)
    assert (
        "differs from torch's by"
        in choose(workload=replace(WORKLOAD, smaller_sizes=(12,))).warnings[0]
    )


def test_correct_kernels_pass_the_check_after_tuning(as_on_a_gpu, monkeypatch):
    """Tuning records a pass without running it, so the auxiliary head reads unwritten memory."""
    monkeypatch.setattr(trial, "INTERPRETED", False)
    monkeypatch.setattr(tuning.TileTuner, "tune", lambda *_: {})
    new_map = launching.FeatureMap.new

    def dirty(*arguments, **keywords):
        feature_map = new_map(*arguments, **keywords)
        feature_map.pixels.fill_(torch.nan if feature_map.pixels.is_floating_point() else 0)
        return feature_map

    monkeypatch.setattr(launching.FeatureMap, "new", dirty)
    cell = (((("skip_connect", 0), ("max_pool_3x3", 1)),), (2,))
    spec = make_spec(cell, layers=3, init_channels=4, image_size=16, auxiliary=True)
    chosen = choose(workload=KernelWorkload(spec=spec, batch=4, precision="fp32"))
    assert (chosen.kernels, chosen.warnings) == ("fused", ())


def test_untimed_trial_still_replays_a_cuda_graph(as_on_a_gpu, monkeypatch):
    def fault():
        raise RuntimeError("an illegal memory access in a replay")

    monkeypatch.setattr(launching.KernelLaunch, "run", lambda launch: None)
    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "capture", lambda *_: (SimpleNamespace(replay=fault), None))
    assert "in a replay" in choose(previous=KernelChoice("fused", "A100")).warnings[0]


@pytest.mark.parametrize(("cores", "sharing", "compilers"), [(12, 1, 12), (12, 8, 1), (128, 1, 16)])
def test_rank_compiles_on_its_share_of_the_cores(
    as_on_a_gpu, skip_check, monkeypatch, cores, sharing, compilers
):
    process_counts = []
    monkeypatch.setattr(ranks, "usable_cores", lambda: cores)
    monkeypatch.setattr(ranks, "ranks_sharing_cores", lambda world: sharing)
    monkeypatch.setattr(
        KernelTrial, "tune", lambda *arguments: process_counts.append(arguments[-1]) or {}
    )
    assert choose().kernels == "fused" and process_counts == [compilers]


def test_exclusive_gpu_makes_auto_warn_and_fused_run_its_trial_in_process(
    as_on_a_gpu, skip_check, monkeypatch
):
    def busy(device):
        raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")

    real = KernelTrial.open_device
    monkeypatch.setattr(torch.cuda, "set_device", busy)
    monkeypatch.setattr(
        KernelTrial, "open_device", lambda _: real(KernelTrial(WORKLOAD, torch.device("cuda"), 0))
    )
    (warning,) = choose().warnings
    assert "busy or unavailable" in warning and "exclusive mode, --kernels fused" in warning
    assert choose("fused").kernels == "fused"


def test_fused_fails_if_the_trial_process_crashes_at_its_start(
    as_on_a_gpu, skip_check, monkeypatch
):
    def crash(trial):
        raise ImportError("no torch in the child")

    monkeypatch.setattr(KernelTrial, "open_device", crash)
    with pytest.raises(SharedError, match="no torch in the child"):
        choose("fused")


@interpreted
def test_unusable_kernels_make_auto_warn_once_and_fused_fail(
    photos, as_on_a_gpu, monkeypatch, capsys
):
    flags, find = [*SMALL, "--data", photos, "--max-steps", 1], importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "triton" and find(n, *a))
    train_in_process(*flags, "--save", "run")
    assert capsys.readouterr().err.count("Triton is not installed") == 1
    for extra_flags, cause in (
        ([], "Triton is not installed"),
        (["--compile"], "--compile works on torch's layers"),
    ):
        assert cause in error_message_of(
            capsys, train.main, *flags, "--kernels", "fused", *extra_flags
        )
    baseline = ["--arch", "resnet18", "--image-size", 32, "--data", photos, "--no-cuda"]
    assert "resnet18 has no cells" in error_message_of(
        capsys, train.main, *baseline, "--global-batch-size", 12, "--kernels", "fused"
    )
    monkeypatch.setattr(choice, "INTERPRETED", False)
    as_on_a_gpu.gpu = None
    assert "TRITON_INTERPRET=1" in error_message_of(
        capsys, train.main, *flags, "--kernels", "fused"
    )
    assert not os.path.exists("runs")


@interpreted
def test_check_command_tries_fused_kernels_even_with_no_self_test(monkeypatch, capsys):
    monkeypatch.setattr(choice, "INTERPRETED", False)
    flags = ["check", "--kernels", "fused", "--no-self-test"]
    assert "TRITON_INTERPRET=1" in error_message_of(capsys, cli.main, *flags)


def losses(folder):
    return [row["loss"] for row in read_jsonl(folder, "steps.jsonl")]


@interpreted
@pytest.mark.slow
def test_two_ranks_train_and_resume_on_fused_kernels_with_torchs_losses(two_ranks, photos):
    flags = ["train", *SMALL, "--data", photos, "--epochs", 2, "--global-batch-size", 32]
    flags += ["--batch-size", 8, "--drop-path-prob", 0.8]
    fused = [*flags, "--kernels", "fused", "--save", "fused"]
    commands = [[*flags, "--kernels", "torch", "--save", "plain"], [*fused, "--max-steps", 1]]
    commands += [[*fused, "--max-steps", 3], [*flags, "--save", "fused"]]
    ends, output = two_ranks(commands)
    assert ends == [None] * 4 and output.count("Kernels: fused, checked") == 2
    assert output.count("(in an earlier trial)") == output.count("Trying the fused kernels") == 1
    assert losses("fused") == pytest.approx(losses("plain"), abs=1e-4) and len(losses("plain")) == 4
    actual, expected = (checkpoint(name)["state_dict"] for name in ("fused", "plain"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    "extra_flags",
    [
        "--precision fp16 --freeze-epochs 1",
        "--grad-checkpointing --start-size 0.5 --image-size 64 --ema",
        "--exchange local --codec qsgd",
        "--exchange overlap",
        "--exchange pull --codec topk",
    ],
)
def test_fused_losses_match_torchs_with_other_training_options(photos, extra_flags):
    flags = [
        *SMALL,
        "--data",
        photos,
        "--epochs",
        2,
        "--global-batch-size",
        32,
        *extra_flags.split(),
    ]
    for kernels in ("fused", "torch"):
        train_in_process(*flags, "--kernels", kernels, "--save", kernels)
    assert losses("fused") == pytest.approx(losses("torch"), abs=5e-3) and losses("torch")


@pytest.mark.gpu
def test_fused_kernels_pass_their_trial_and_learn_on_a_gpu(photos, capsys):
    flags = [word for word in SMALL if word != "--no-cuda"]
    flags += ["--data", photos, "--save", "run", "--epochs", 12, "--color-jitter", 0.2, 0.2, 0.2, 0]
    train_in_process(*flags, "--kernels", "fused", "--max-steps", 8)
    train_in_process(*flags)
    output = capsys.readouterr()
    assert output.out.count("Kernels: fused, checked") == 2 and "without" not in output.err
    assert checkpoint("run")["best_acc_top1"] > 80
