"""Tests of fine-tuning: the linear probe, frozen layers, and resuming in each phase."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import nn

from hvdarts import infer
from hvdarts.models import load_network
from hvdarts.tools import report
from hvdarts.training import linear_probe
from tests.support import (
    as_args,
    assert_same_run,
    checkpoint,
    read_jsonl,
    run,
    train_in_process,
    write_photos,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return photos of other classes than the `trained` network's, with a test split."""
    folder = write_photos(tmp_path_factory.mktemp("other"), "xyz", (9, 6))
    for image in folder.glob("val/*/0[345].jpg"):
        (folder / "test" / image.parent.name).mkdir(parents=True, exist_ok=True)
        image.rename(folder / "test" / image.parent.name / image.name)
    for image in folder.glob("*/*/*.jpg"):  # Otherwise they would be copies of `photos`.
        Image.open(image).rotate(180).save(image)
    return folder


@pytest.fixture
def flags(trained, data):
    sizes = ["--global-batch-size", 9, "--val-batch-size", 4, "--epochs", 2]
    return ["--init-from", trained, "--data", data, *sizes, "--num-workers", 0, "--no-cuda"]


def scipy_logits(features, labels, classes):
    """Fit the probe's objective with SciPy, and return the logits of the training images."""
    variance = features.var(0)
    x = (features - features.mean(0)) / np.sqrt((variance + variance.mean()) / 2)
    x, targets = np.c_[np.ones(len(x)), x], 0.9 * np.eye(classes)[labels] + 0.1 / classes

    def loss(vector):
        weight = vector.reshape(-1, classes)
        penalty = 0.25 * features.shape[1] / 2 * (weight[1:] ** 2).sum()
        return penalty - (targets * log_softmax(x @ weight, 1)).sum()

    return x @ minimize(loss, np.zeros(x.shape[1] * classes)).x.reshape(-1, classes)


def test_probe_equals_scipys_fit_and_is_a_candidate_for_the_best(flags, trained, data, capsys):
    train_in_process(*flags, "--save", "run")
    assert "Test score of the best checkpoint (the linear probe)" in capsys.readouterr().out
    (probe,) = read_jsonl("run", "evaluations.jsonl")
    assert (probe["epoch"], probe["step"], probe["val_top1"]) == (0, 0, 100)
    assert "train_loss" not in probe and len(read_jsonl("run")) == 2
    assert json.loads(Path("run/test.json").read_text())["step"] == 0

    best, source = load_network("run/model_best.pth.tar"), load_network(trained).state_dict()
    last = checkpoint("run")["state_dict"]
    for key, value in best.state_dict().items():
        assert "classifier" in key or value.equal(source[key]), key
        assert "running_" not in key or last[key].equal(source[key]), key
    assert not last["stem0.0.weight"].equal(source["stem0.0.weight"])
    paths, inputs = sorted(data.glob("train/*/*")), []
    best.classifier.register_forward_pre_hook(lambda _, x: inputs.append(x[0].detach()))
    logits = best(torch.stack([best.preprocess(Image.open(path)) for path in paths]))[0].detach()
    expected = scipy_logits(inputs[0].double().numpy(), np.arange(27) // 9, 3)
    np.testing.assert_allclose(logits.log_softmax(1), log_softmax(expected, 1), atol=5e-3)

    assert report.main(["run", "--output", "report.html"]) == 0
    assert infer.main(as_args("--checkpoint", "run/model_best.pth.tar", "--data", data)) == 0


def test_a_classifier_that_is_kept_gets_no_probe(trained, photos):
    train_in_process("--init-from", trained, "--data", photos, "--max-steps", 1, "--save", "run")
    assert [row["step"] for row in read_jsonl("run", "evaluations.jsonl")] == [1]


def test_probe_of_a_large_set_reads_a_bounded_sample(flags, monkeypatch):
    sizes, real = [], linear_probe.LogisticRegression.__init__

    def record(self, layer, features, *rest):
        sizes.append(features.numel())
        real(self, layer, features, *rest)

    monkeypatch.setattr(linear_probe.LogisticRegression, "__init__", record)
    monkeypatch.setattr(linear_probe, "MAX_FEATURE_VALUES", 10 * (64 + 768))
    train_in_process(*flags, "--max-steps", 1, "--save", "run")
    assert sizes == [10 * 64]


@pytest.mark.parametrize("layer", [nn.Conv2d(6, 3, 1), nn.Linear(6, 3, bias=False)], ids=type)
def test_fit_in_chunks_suits_any_linear_layer(layer, monkeypatch):
    monkeypatch.setattr(linear_probe, "MAX_LOGITS", 21)
    labels = torch.arange(30) % 3
    features = torch.cat([torch.eye(3)[labels], torch.zeros(30, 3)], dim=1)
    regression = linear_probe.LogisticRegression(layer, features, labels, 0)
    regression.iterate()
    regression.write_to_layer()
    inputs = features[..., None, None] if isinstance(layer, nn.Conv2d) else features
    assert layer(inputs).flatten(1).argmax(1).equal(labels)


def test_frozen_body_keeps_its_weights_and_statistics_and_has_no_backward_pass(flags, trained):
    graphs = []
    hook = nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: (
            graphs.append(out.requires_grad)
            if isinstance(layer, nn.BatchNorm2d) and len(out) == 9
            else None
        )
    )
    frozen = ["--freeze-epochs", 1, "--freeze-batch-norm", "with-body", "--no-linear-probe"]
    with hook:
        train_in_process(*flags, *frozen, "--max-steps", 3, "--save", "run")
    assert graphs and not any(graphs)
    source, state = checkpoint(trained.parent)["state_dict"], checkpoint("run")["state_dict"]
    assert all(value.equal(source[key]) for key, value in state.items() if "classifier" not in key)
    train_in_process(*flags, *frozen, "--save", "run")
    state = checkpoint("run")["state_dict"]
    assert not any(
        state[key].equal(source[key]) for key in ("stem0.0.weight", "stem0.1.running_var")
    )


@pytest.mark.slow
def test_probe_is_the_same_on_two_ranks_which_resume_exactly(two_ranks, flags):
    commands = [
        ["train", *flags, "--save", "unbroken"],
        ["stop-at", 2, "train", *flags, "--save", "run"],
    ]
    commands.append(["train", *flags, "--save", "run"])
    commands.append(["train", *flags, "--exchange", "local", "--local-steps", 2, "--save", "local"])
    commands.append(["train", *flags, "--exchange", "server", "--save", "server"])
    assert two_ranks(commands)[0] == [None] * 5
    assert_same_run("run", "unbroken")
    train_in_process(*flags, "--save", "one")
    expected = checkpoint("one", "model_best.pth.tar")["state_dict"]["classifier.weight"]
    for name in ("unbroken", "local", "server"):
        assert checkpoint(name, "model_best.pth.tar")["state_dict"]["classifier.weight"].equal(
            expected
        )
        last = checkpoint(name)["state_dict"]["classifier.weight"]
        torch.testing.assert_close(last, expected, rtol=0, atol=2e-3)  # Six steps of 2e-4 or less.


# Runs train.py, and kills it at the given call of `StopRequests.reason`.
KILLED_AT_POLL = """
import itertools, os, sys
from hvdarts import train
from hvdarts.runtime.stopping import StopRequests
polls = itertools.count(1)
StopRequests.reason = lambda _: os.kill(os.getpid(), 9) if next(polls) == int(sys.argv[1]) else None
train.main(sys.argv[2:])
"""
# The run polls after each of 7 batches of features, 20 rounds of the fit, 3 validation batches and
# the validation, and then after each step.
PHASES = {"features": 3, "fit": 15, "validation": 29, "frozen epoch": 34, "whole network": 41}


@pytest.mark.slow
def test_fine_tune_killed_in_each_phase_resumes_to_the_same_bits(flags):
    flags += ["--freeze-epochs", 1, "--checkpoint-steps", 1]
    train_in_process(*flags, "--save", "unbroken")
    steps = {}
    for phase, poll in PHASES.items():
        shutil.rmtree("run", ignore_errors=True)
        command = [sys.executable, "-c", KILLED_AT_POLL, poll, *flags, "--save", "run"]
        run(command, expect=-signal.SIGKILL)
        steps[phase] = (
            checkpoint("run")["progress"]["step"]
            if Path("run/checkpoint.pth.tar").exists()
            else None
        )
        train_in_process(*flags, "--save", "run")
        assert_same_run("run", "unbroken")
    assert [steps[phase] for phase in ("features", "fit", "validation")] == [None] * 3
    assert steps["frozen epoch"] < 3 <= steps["whole network"]
