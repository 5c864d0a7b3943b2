"""Tests of loading and resuming checkpoints from earlier releases and from other programs."""

import json
import math
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hvdarts import infer, train
from hvdarts.config.request import read_request
from hvdarts.exchange.base import ControlFlags
from hvdarts.exchange.optimizer import LrSetting
from hvdarts.exchange.world import World
from hvdarts.inference.loss import SmoothedCrossEntropy
from hvdarts.models import ModelError, load_network
from hvdarts.models.build import build_network
from hvdarts.models.files.migration import read_content, upgrade
from hvdarts.models.files.storage import read_raw_content
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training.optimizer import distributed_optimizer
from hvdarts.training.start.prepare import prepare_launch
from hvdarts.training.start.task_setup import TaskSetup
from hvdarts.training.weights import WeightState
from hvdarts.utils.options import extract_options
from tests.loaders.test_layouts import Exploit
from tests.models import golden
from tests.support import (
    FIXTURES,
    as_args,
    assert_each_epoch_once,
    checkpoint,
    error_message_of,
    folder_contents,
    needs_shared,
    read_jsonl,
    train_in_process,
    write_photos,
)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.rglob("*.pth.tar")), ids=lambda path: str(path.relative_to(FIXTURES))
)
def test_upgraded_checkpoint_has_every_key_that_is_written_today(path):
    upgraded = read_content(path)
    today = Checkpoint.from_content(upgraded).to_content()
    assert today.keys() - upgraded.keys() <= {"cell_origin"}  # Written only for users' scripts.
    for key in ("network", "preprocessing", "progress", "run", "provenance"):
        assert upgraded[key].keys() == today[key].keys()


def test_upgrade_adds_the_modules_of_an_operations_file_and_leaves_its_input_alone():
    stored = read_raw_content(FIXTURES / "format-1/model.safetensors")
    operations = {"name": "ops.py", "sha256": "abc", "names": ["mine"]}
    stored["network"]["operations"] = dict(operations)
    assert upgrade(stored)["network"]["operations"] == operations | {"modules": {}}
    assert stored["network"]["operations"] == operations and "provenance" not in stored


@pytest.fixture
def float64():
    """Make float64 the default dtype, in which the golden results were computed.

    In float32, rounding moves the logits after one step by up to 0.06.
    """
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@needs_shared
@pytest.mark.parametrize(
    "name", [name for name, facts in golden.FILES.items() if "eval_logits_after_step" in facts]
)
def test_golden_runs_resume_with_their_momentum(name, float64):
    path = Path("checkpoint-1.pth.tar")
    path.write_bytes(golden.path_of(name).read_bytes())
    data = write_photos(Path("data"), "abcdefghij", (1, 1))
    flags = {
        "recipe": "darts",
        "global_batch_size": 4,
        "peak_lr": 0.1,
        "precision": "fp32",
        "cuda": False,
    }
    flags |= {"data": str(data), "resume": str(path), "arch": golden.arch_of(name)}
    start, *_ = prepare_launch(read_request(flags), TaskSetup(), World(), Watchdog(60, 60))
    saved, experiment = start.checkpoint, start.experiment
    assert saved.progress.epoch == 1 and saved.progress.best_top1 in (12.5, None)
    network = build_network(experiment.network).to_device(torch.device("cpu"))
    optimizer = distributed_optimizer(network, experiment.options, World())
    WeightState(network, optimizer).load_state_dict(saved.state)

    images = golden.input_for(name).double()
    loss = extract_options(SmoothedCrossEntropy, experiment.options)
    optimizer.begin_step()
    optimizer.backward(loss.without_mixing(network(images), golden.TARGETS) / 4)
    optimizer.step(LrSetting(0.1), ControlFlags())
    golden.assert_logits(network.eval()(images)[0], name, "eval_logits_after_step", 1e-5)


@pytest.fixture
def network():
    cells = resolve_arch("PDARTS").cells
    return build_network(
        NetworkSpec(name="", cells=cells, classes=3, init_channels=4, layers=4)
    ).eval()


def test_bare_state_dict_needs_a_matching_arch(network):
    save_file(network.state_dict(), "w.safetensors")
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(
        load_network("w.safetensors", arch="pdarts")(images), network(images)
    )
    with pytest.raises(ModelError, match=r"name it with --arch.*fit its tensors: PDARTS\."):
        load_network("w.safetensors")
    with pytest.raises(ModelError, match=r"does not fit --arch DARTS_V2: it lacks.*PDARTS"):
        load_network("w.safetensors", arch="darts")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_would_run_code_is_refused(zipped):
    torch.save(
        {"state_dict": {}, "extra": Exploit()}, "c.pt", _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(ModelError, match="could run code"):
        load_network("c.pt", arch="DARTS")
    assert os.listdir() == ["c.pt"]


def test_msr_darts_run_resumes_in_a_new_folder_with_the_suggested_flags(network, capsys):
    # The learning rate by MSR-DARTS's formula, for one worker.
    lr = 0.1 * (1 + math.cos(math.pi * (287 - 10 + 1) / (290 - 10))) / 2
    optimizer = torch.optim.SGD(network.parameters(), lr, 0.9)
    Path("old").mkdir()
    old = {
        "epoch": 288,
        "model_state_dict": network.state_dict(),
        "best_acc_top1": np.float64(99.5),
    }
    torch.save(old | {"optimizer_state_dict": optimizer.state_dict()}, "old/checkpoint.pth.tar")
    Path("old/test_acc_1.txt").write_text("".join(f"{n / 4}\n" for n in range(288)))
    before, data = folder_contents("old"), write_photos(Path("data"), counts=(43, 2))
    flags = ["--data", data, "--resume", "--resume_dir", "old", "--image-size", 32, "--no-cuda"]

    assert "--arch" in error_message_of(capsys, train.main, *flags)
    flags += ["--arch", "PDARTS"]
    assert "would be overwritten" in error_message_of(capsys, train.main, *flags, "--save", "old")
    fitting = shlex.split(
        error_message_of(capsys, train.main, *flags, "--epochs", 290).split("This fits: ")[1]
    )
    assert "--epochs 290 --warmup-epochs 10 --global-batch-size 128 --peak-lr 0.1" in " ".join(
        fitting
    )
    train_in_process(*flags, *fitting, "--max-steps", 577)
    train_in_process(*flags, *fitting)
    (folder,) = Path("runs").iterdir()
    assert f"Resuming from {folder}" in capsys.readouterr().out and folder_contents("old") == before
    assert [row["epoch"] for row in read_jsonl(folder)] == list(range(1, 291))
    assert read_jsonl(folder)[40]["val_top1"] == 10 and checkpoint(folder)["best_acc_top1"] >= 99.5
    assert_each_epoch_once(folder, 290)

    scoring = [
        "--checkpoint",
        "old/checkpoint.pth.tar",
        "--arch",
        "PDARTS",
        "--data",
        data,
        "--no-cuda",
    ]
    assert infer.main(as_args(*scoring, "--output", "s.json")) == 0
    assert json.loads(Path("s.json").read_text())["images"] == 6


def test_files_of_format_3_score_as_they_did_and_resume():
    shutil.copytree(FIXTURES / "format-3", ".", dirs_exist_ok=True)
    data = ["--data", FIXTURES / "format-2/pack", "--num-workers", 0, "--no-cuda"]
    for number, file in enumerate(("run/checkpoint.pth.tar", "model.safetensors")):
        assert infer.main(as_args("--checkpoint", file, *data, "--output", f"{number}.json")) == 0
        loss = json.loads(Path(f"{number}.json").read_text())["loss"]
        assert loss == pytest.approx(0.7053, abs=1e-4)  # As the run printed it.
    train_in_process(*data, "--resume", "run/checkpoint.pth.tar", "--save", "next")
    assert checkpoint("next")["epoch"] == 2
