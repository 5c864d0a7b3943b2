"""--kernels: the check at the start, the choice, and a run on the fused path."""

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
from hvdarts.training.fusing.choice import Choice, Gpu, choose_kernels
from hvdarts.training.fusing.trial import KernelTrial, Work
from tests.kernels.cases import DEVICE, spec_of
from tests.support import TINY, checkpoint, refusal, rows, train_here

CELL = "Genotype(normal=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)], reduce=[('dil_conv_3x3', 0), ('max_pool_3x3', 1)])"  # noqa: E501
SMALL = [*TINY, "--arch", CELL, "--layers", 1, "--num-workers", 0, "--report-freq", 1]
WORK = Work(
    spec=spec_of(((((("dil_conv_3x3", 0), ("max_pool_3x3", 1)),)), (2,)), layers=1, image_size=20),
    batch=8,
    precision="fp16",
    drop_path=True,
)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it is for the interpreter")


def plant(monkeypatch, kernel, operand, height=None):
    """That kernel's result comes out a quarter too large."""
    run = launching.KernelLaunch.run

    def wrong(launch, tiles=None):
        run(launch, tiles)
        if launch.kernel.__name__ == kernel and height in (None, launch.operands[0][0].shape[1]):
            launch.operands[operand][0].mul_(1.25)

    monkeypatch.setattr(launching.KernelLaunch, "run", wrong)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """`auto` makes its trial in this process, on this GPU, and measures these times."""
    machine = SimpleNamespace(gpu=Gpu("A100", 80), fused=0.010, plain=0.025, trials=0)

    class NoChild(child.InProcessRunner):
        def launch(self):
            machine.trials += 1

    monkeypatch.setattr(choice, "gpu_of", lambda device: machine.gpu)
    monkeypatch.setattr(
        ranks, "ChildProcessRunner", lambda workload, on, _: NoChild(workload, on, lambda: None)
    )
    monkeypatch.setattr(KernelTrial, "time", lambda trial: (machine.fused, machine.plain))
    return machine


@pytest.fixture
def passing(monkeypatch):
    """The kernels pass their check without being run."""
    monkeypatch.setattr(KernelTrial, "check", lambda trial, tiles: None)


def choose(asked="auto", workload=WORK, **named):
    return choose_kernels(asked, workload, World(), DEVICE, **named)


def test_auto_takes_the_faster_path(as_on_a_gpu, passing):
    found = choose()
    assert found.kernels == "fused" and "10.0 ms fused and 25.0 ms" in found.lines[0]
    as_on_a_gpu.fused = 0.03
    assert (choose().kernels, choose("fused").kernels) == ("torch", "fused")


@pytest.mark.parametrize(
    ("before", "faster", "expected"),
    [
        (Choice("fused", "A100"), "torch", "fused"),
        (Choice("torch", "A100"), "fused", "torch"),
        (Choice("fused", "H100"), "torch", "torch"),
        (Choice("torch", "H100"), "fused", "fused"),
        (Choice("fused"), "torch", "torch"),  # From a checkpoint that does not name its GPU.
        (Choice("torch"), "fused", "torch"),  # The user asked for it.
    ],
)
def test_a_resume_keeps_its_choice_only_on_the_same_gpu_model(
    as_on_a_gpu, passing, before, faster, expected
):
    as_on_a_gpu.fused = 0.01 if faster == "fused" else 0.03
    found = choose(before=before)
    assert (found.kernels, found.warnings) == (expected, ())


@interpreted
def test_a_checkpoint_names_the_gpu_of_its_choice(photos, as_on_a_gpu, passing, capsys):
    flags = [*SMALL, "--data", photos, "--save", "run", "--max-steps"]
    as_on_a_gpu.fused = 0.03
    train_here(*flags, 1)
    as_on_a_gpu.fused = 0.01
    train_here(*flags, 2)
    assert (checkpoint("run")["options"]["kernels"], as_on_a_gpu.trials) == ("torch", 1)
    as_on_a_gpu.gpu = Gpu("H100", 90)
    train_here(*flags, 3)
    stored = checkpoint("run")
    assert (stored["options"]["kernels"], stored["kernels_chosen_on"]) == ("fused", "H100")


def test_auto_makes_no_trial_below_ampere(as_on_a_gpu, passing):
    as_on_a_gpu.gpu = Gpu("T4", 75)
    found = choose()
    assert (found.kernels, found.warnings, as_on_a_gpu.trials) == ("auto", (), 0)
    assert "Ampere" in found.lines[0] and choose("fused").kernels == "fused"


def test_a_recorded_success_skips_the_trial_for_the_same_gpu_and_work(as_on_a_gpu, passing):
    def makes_a_trial(asked="auto", **changes):
        before = as_on_a_gpu.trials
        choose(asked, replace(WORK, **changes), cache=KernelCache(Path("runs/a")))
        return as_on_a_gpu.trials > before

    assert makes_a_trial("fused") and not makes_a_trial("fused")
    assert makes_a_trial() and not makes_a_trial()  # The first record had no times.
    found = choose(cache=KernelCache(Path("runs/b")))
    assert "10.0 ms fused and 25.0 ms in torch's layers (in an earlier trial)" in found.lines[0]
    assert makes_a_trial(batch=9) and makes_a_trial(smaller_sizes=(16,))
    assert makes_a_trial(spec=replace(WORK.spec, init_channels=5))
    as_on_a_gpu.gpu, as_on_a_gpu.fused = Gpu("L4", 89), 0.03
    assert makes_a_trial() and makes_a_trial()  # A loss is not recorded.


def test_a_cache_that_cannot_be_written_gives_one_warning(as_on_a_gpu, passing, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", "file/cache")
    found = choose(cache=KernelCache(None))
    (warning,) = found.warnings
    assert found.kernels == "fused" and "file/cache (Not a directory)" in warning


@pytest.mark.parametrize(("kernel", "operand"), [("depthwise_backward", 4), ("pool_forward", 1)])
def test_a_planted_wrong_kernel_is_caught(as_on_a_gpu, monkeypatch, kernel, operand):
    plant(monkeypatch, kernel, operand)
    found = choose(cache=KernelCache(Path("runs/a")))
    (warning,) = found.warnings
    assert found.lines == ("Kernels: torch",) and not Path("runs").exists()
    assert "in cell 0" in warning and "off torch's" in warning


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_at_an_early_image_size_is_caught(as_on_a_gpu, monkeypatch):
    plant(monkeypatch, "pool_forward", 1, height=12)
    assert "off torch's" in choose(workload=replace(WORK, smaller_sizes=(12,))).warnings[0]


def test_right_kernels_pass_their_check_after_tuning(as_on_a_gpu, monkeypatch):
    """Tuning records a pass without running it, so the auxiliary head reads unwritten memory."""
    monkeypatch.setattr(trial, "INTERPRETED", False)
    monkeypatch.setattr(tuning.TileTuner, "tune", lambda *_: {})
    new_map = launching.FeatureMap.new

    def dirty(*arguments, **named):
        found = new_map(*arguments, **named)
        found.pixels.fill_(torch.nan if found.pixels.is_floating_point() else 0)
        return found

    monkeypatch.setattr(launching.FeatureMap, "new", dirty)
    cell = (((("skip_connect", 0), ("max_pool_3x3", 1)),), (2,))
    spec = spec_of(cell, layers=3, init_channels=4, image_size=16, auxiliary=True)
    found = choose(workload=Work(spec=spec, batch=4, precision="fp32"))
    assert (found.kernels, found.warnings) == ("fused", ())


def test_a_trial_that_is_not_timed_still_replays_a_cuda_graph(as_on_a_gpu, monkeypatch):
    def fault():
        raise RuntimeError("an illegal memory access in a replay")

    monkeypatch.setattr(launching.KernelLaunch, "run", lambda launch: None)
    monkeypatch.setattr(cuda_graphs, "available", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "capture", lambda *_: (SimpleNamespace(replay=fault), None))
    assert "in a replay" in choose(before=Choice("fused", "A100")).warnings[0]


@pytest.mark.parametrize(("cores", "sharing", "compilers"), [(12, 1, 12), (12, 8, 1), (128, 1, 16)])
def test_a_rank_compiles_on_its_share_of_the_cores(
    as_on_a_gpu, passing, monkeypatch, cores, sharing, compilers
):
    asked = []
    monkeypatch.setattr(ranks, "usable_cores", lambda: cores)
    monkeypatch.setattr(ranks, "ranks_sharing_cores", lambda world: sharing)
    monkeypatch.setattr(KernelTrial, "tune", lambda *arguments: asked.append(arguments[-1]) or {})
    assert choose().kernels == "fused" and asked == [compilers]


def test_in_exclusive_mode_auto_explains_and_fused_needs_no_child(
    as_on_a_gpu, passing, monkeypatch
):
    def busy(device):
        raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")

    real = KernelTrial.open_device
    monkeypatch.setattr(torch.cuda, "set_device", busy)
    monkeypatch.setattr(
        KernelTrial, "open_device", lambda _: real(KernelTrial(WORK, torch.device("cuda"), 0))
    )
    (warning,) = choose().warnings
    assert "busy or unavailable" in warning and "exclusive mode, --kernels fused" in warning
    assert choose("fused").kernels == "fused"


def test_fused_does_not_move_its_trial_into_the_job_when_the_child_cannot_start(
    as_on_a_gpu, passing, monkeypatch
):
    def crash(trial):
        raise ImportError("no torch in the child")

    monkeypatch.setattr(KernelTrial, "open_device", crash)
    with pytest.raises(SharedError, match="no torch in the child"):
        choose("fused")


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
    as_on_a_gpu.gpu = None
    assert "TRITON_INTERPRET=1" in refusal(capsys, train.main, *flags, "--kernels", "fused")
    assert not os.path.exists("runs")


@interpreted
def test_check_tries_kernels_that_were_asked_for_even_without_the_self_test(monkeypatch, capsys):
    monkeypatch.setattr(choice, "INTERPRETED", False)
    flags = ["check", "--kernels", "fused", "--no-self-test"]
    assert "TRITON_INTERPRET=1" in refusal(capsys, cli.main, *flags)


def losses(folder):
    return [row["loss"] for row in rows(folder, "steps.jsonl")]


@interpreted
def test_two_ranks_train_save_and_resume_with_the_losses_of_torch(two_ranks, photos):
    flags = ["train", *SMALL, "--data", photos, "--epochs", 2, "--global-batch-size", 32]
    flags += ["--batch-size", 8, "--drop-path-prob", 0.8]
    fused = [*flags, "--kernels", "fused", "--save", "fused"]
    commands = [[*flags, "--kernels", "torch", "--save", "plain"], [*fused, "--max-steps", 1]]
    commands += [[*fused, "--max-steps", 3], [*flags, "--save", "fused"]]
    ends, output = two_ranks(commands)
    assert ends == [None] * 4 and output.count("Kernels: fused, checked") == 2
    assert output.count("(in an earlier trial)") == output.count("Trying the fused kernels") == 1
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
