"""Tests of the checks that guard GPU training, with their failures simulated on a CPU."""

from types import SimpleNamespace

import pytest
import torch

from hvdarts import train
from hvdarts.models import cell
from hvdarts.models.build import spec_with_every_operation
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.kernels import channels_last as layout
from hvdarts.models.ops import operations
from hvdarts.models.spec import NetworkSpec
from hvdarts.runtime import machine
from hvdarts.runtime.checks import check_distinct_gpus, check_operations
from hvdarts.tools import check
from hvdarts.training import cuda_graphs
from hvdarts.utils.errors import UsageError
from tests.support import (
    TINY,
    as_args,
    assert_same_run,
    checkpoint,
    error_message_of,
    train_in_process,
)

ANY_DEVICE = [word for word in TINY if word != "--no-cuda"]
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a working GPU")


@pytest.fixture
def replays(monkeypatch):
    """Replace CUDA graphs by fakes that run the captured function again, and count their use.

    Setting `fault` on the returned object makes the fakes fail or give wrong results.
    """
    graphs = SimpleNamespace(count=0, captures=0, fault=None)

    def capture(work, sibling):
        graphs.captures += 1
        output = work()
        if graphs.fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing\nand so on")

        def replay():
            graphs.count += 1
            first_wrong = 2 if graphs.captures == 1 else 1
            for _ in range({None: 1, "idle": 0, "twice": 2, "first": first_wrong}[graphs.fault]):
                output.copy_(work())

        return SimpleNamespace(replay=replay), output

    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "capture", capture)
    return graphs


def test_a_cuda_graph_that_fails_or_differs_is_dropped_without_changing_the_run(
    photos, replays, capsys
):
    flags = [*TINY, "--data", photos, "--epochs", 2, "--batch-size", 6, "--num-workers", 0]
    train_in_process(*flags, "--save", "eager", "--no-cuda-graphs")
    assert replays.captures == 0
    causes = {
        "capture": "not permitted when stream",
        "idle": "loss is",
        "twice": "gradient is 100%",
    }
    for replays.fault, cause in causes.items():
        replays.captures = 0
        train_in_process(*flags, "--save", replays.fault)
        message = capsys.readouterr().err
        assert message.count("without CUDA graphs") == 1 and cause in message
        assert replays.captures == (1 if replays.fault == "capture" else 2)
        assert_same_run(replays.fault, "eager")


def test_a_graph_that_differs_only_once_is_captured_again_and_used(photos, replays, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 1, "--num-workers", 0]
    flags += ["--global-batch-size", 21, "--batch-size", 21]
    train_in_process(*flags, "--save", "clean")
    captures, count = replays.captures, replays.count
    replays.fault, replays.captures, replays.count = "first", 0, 0
    train_in_process(*flags, "--save", "run")
    assert "without" not in capsys.readouterr().err
    assert (replays.captures, replays.count) == (captures + 1, count + 2)  # A check replays twice.
    assert_same_run("run", "clean")


def test_cuda_graphs_match_eager_with_short_batches_growing_images_and_dropout(
    photos, replays, capsys
):
    flags = ["--arch", "squeezenet1_1", "--data", photos, "--epochs", 2, "--image-size", 64]
    flags += ["--start-size", 0.5, "--global-batch-size", 30, "--batch-size", 15, "--cutmix"]
    flags += ["--peak-lr", 1e-3, "--num-workers", 0, "--no-cuda"]
    train_in_process(*flags, "--save", "eager", "--no-cuda-graphs")
    train_in_process(*flags, "--save", "run")
    assert_same_run("run", "eager")
    # Each epoch has two micro-batch sizes, each checked with two replays, and five micro-batches.
    # Validation has one graph, checked with two replays, and one batch in each epoch.
    assert (replays.captures, replays.count) == (4 + 1, 2 * (4 + 5) + 2 + 2)
    assert "without" not in capsys.readouterr().err


def test_a_resumed_run_keeps_its_choice_of_graphs(photos):
    flags = [*TINY, "--data", photos, "--save", "run", "--num-workers", 0, "--max-steps"]
    choices = []
    for step, choice in enumerate([[], ["--no-cuda-graphs"], [], ["--cuda-graphs"]], 1):
        train_in_process(*flags, step, *choice)
        choices.append(checkpoint("run")["options"]["cuda_graphs"])
    assert choices == [True, False, False, True]


@pytest.mark.parametrize(
    ("precision", "device"),
    [
        ("bf16", "cpu"),  # The precision with the largest rounding errors.
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in ("fp32", "fp16")),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("fp32", "bf16", "fp16")),
    ],
)
def test_rounding_does_not_trip_the_self_test(precision, device):
    baseline = NetworkSpec(kind="torchvision", name="mobilenet_v3_small", classes=3, image_size=32)
    for spec in (spec_with_every_operation(), baseline):
        assert "agree with float64" in check_operations(spec, torch.device(device), precision)


def test_a_wrong_gradient_stops_the_self_test(photos, monkeypatch, capsys):
    def shifted_backward(x, stride):
        """As if backward ignored the padding."""
        if x.dtype == torch.float64:
            return layout.average_pool(x, stride)
        wrong = layout.average_pool(x.roll((1, 1), (2, 3)), stride)
        return wrong + (layout.average_pool(x, stride) - wrong).detach()

    monkeypatch.setattr(operations, "average_pool", shifted_backward)
    flags = [*TINY, "--data", photos, "--arch", "PDARTS", "--max-steps", 1, "--save", "run"]
    for main, command in ((train.main, [*flags, "--self-test"]), (check.main, ["--no-cuda"])):
        message = error_message_of(capsys, main, *command)
        assert "avg_pool2d" in message and "input's gradient" in message
        assert torch.__version__ in message and "--no-self-test" in message
    train_in_process(*flags, "--no-self-test")


def test_a_fault_between_the_layers_stops_the_self_test(monkeypatch):
    joined = cell.concatenate
    monkeypatch.setattr(
        cell, "concatenate", lambda parts: joined(parts[:: -1 if parts[0].itemsize == 4 else 1])
    )
    spec = NetworkSpec(name="", cells=resolve_arch("DARTS_V2").cells, init_channels=4, layers=3)
    with pytest.raises(UsageError, match="in a whole pass, its gradient"):
        check_operations(spec, torch.device("cpu"), "fp32")


@no_gpu
@pytest.mark.parametrize(
    ("variables", "files", "outcome"),
    [
        ({"SLURM_JOB_GPUS": "0"}, [], "error"),
        ({"SLURM_GPUS_ON_NODE": "8"}, [], "error"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, ["/dev/nvidia0"], "error"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, [], "warning"),
        ({}, ["/dev/nvidia0"], "warning"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["/dev/nvidia0"], None),
        ({"CUDA_VISIBLE_DEVICES": "-1", "SLURM_GPUS_ON_NODE": "0"}, [], None),
    ],
)
def test_unusable_gpus_give_an_error_or_a_warning_depending_on_the_environment(
    photos, variables, files, outcome, monkeypatch, capsys
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "gpu_device_files", lambda: files)
    flags = [*ANY_DEVICE, "--data", photos, "--max-steps", 1, "--num-workers", 0]
    assert train.main(as_args(*flags)) == (2 if outcome == "error" else 0)
    lines = [line for line in capsys.readouterr().err.splitlines() if "pass --no-cuda" in line]
    assert [line.partition(":")[0] for line in lines] == ([outcome] if outcome else [])
    assert check.main(["--no-self-test"]) == {"error": 2, "warning": 1, None: 0}[outcome]
    assert check.main(["--no-self-test", "--no-cuda"]) == 0


def test_gpu_recipe_and_useless_predivide_factor_warn_on_a_cpu(photos, capsys):
    fp16 = ["--fp16-allreduce", "--gradient-predivide-factor", 2]
    train_in_process(*TINY, "--data", photos, "--max-steps", 1, "--recipe", "msr-darts", *fp16)
    message = capsys.readouterr().err
    assert "msr-darts is meant for GPUs" in message and "factor does nothing" in message
    assert "--cuda-graphs" not in message


def test_two_ranks_on_one_gpu_are_refused():
    check_distinct_gpus(["a", "b"])
    with pytest.raises(UsageError, match="Ranks 1 and 3 are both on GPU b"):
        check_distinct_gpus(["a", "b", "c", "b"])
