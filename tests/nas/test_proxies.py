"""Tests of the zero-cost proxies, against a plain network that shares no layer with ours."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hvdarts import search, train
from hvdarts.benchmarks.plain import PlainCell, PlainFactorizedReduce
from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.methods import proxies
from hvdarts.nas.methods.proxies import naswot, synflow
from hvdarts.tools import describe
from tests.nas.test_search import SMALL, search_here
from tests.support import error_message_of

CELLS = resolve_arch("DARTS_V2").cells
SIZES = {"network": "cifar", "init_channels": 4, "layers": 3, "classes": 3, "image_size": 8}


class Plain(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, 1, 1, bias=False), nn.BatchNorm2d(12))
        self.cells = nn.ModuleList(
            [
                PlainCell(CELLS.normal, (12, 12), 4, False, False),
                PlainCell(CELLS.reduce, (12, 16), 8, True, False),
                PlainCell(CELLS.reduce, (16, 32), 16, True, True),
            ]
        )
        self.classifier = nn.Linear(64, 3)
        for parameter, source in zip(self.parameters(), ours.parameters(), strict=True):
            parameter.data.copy_(source)

    def forward(self, images):
        older = newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer)
        return self.classifier(newer.mean((2, 3)))


@pytest.fixture
def networks():
    torch.manual_seed(0)
    ours = build_network(NetworkSpec(name="", cells=CELLS, **SIZES))
    return ours, Plain(ours)


def test_synflow_matches_a_plain_implementation(networks):
    ours, plain = networks[0], networks[1].double()
    for layer in plain.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = lambda x: x
    for parameter in plain.parameters():
        parameter.data.abs_()
    plain(torch.ones(1, 3, 8, 8, dtype=torch.float64)).sum().backward()
    expected = sum((w * w.grad).sum().item() for w in plain.parameters() if w.ndim > 1)
    assert synflow(ours, torch.randn(5, 3, 8, 8)) == pytest.approx(expected, rel=1e-9)


def test_naswot_matches_a_plain_implementation(networks):
    (ours, plain), images, codes = networks, torch.randn(6, 3, 8, 8), []
    for layer in plain.modules():
        if isinstance(layer, nn.ReLU | PlainFactorizedReduce):  # Halve begins with a ReLU.
            layer.register_forward_pre_hook(
                lambda _, x: codes.append((x[0] > 0).flatten(1).numpy())
            )
    plain(images)
    code = np.concatenate(codes, 1)
    agree = (code[:, None] == code[None]).sum(2)
    assert naswot(ours, images) == pytest.approx(np.linalg.slogdet(agree)[1], abs=1e-3)


def test_proxy_batch_replaces_images_whose_pixels_repeat(monkeypatch):
    Path("data/train/ant").mkdir(parents=True)
    Path("data/train/bee").mkdir()
    for i in range(24):  # Six pictures, each saved twice in each of two formats.
        picture = Image.new("RGB", (8, 8), (40 * (i % 6), 0, 0))
        picture.save(f"data/train/{'ant' if i % 2 else 'bee'}/{i}.{'png' if i < 12 else 'bmp'}")
    paths = DataPaths("data", training_only=True)
    source = open_dataset(paths, paths.index(), task_splitter=lambda dataset: dataset).train
    for size, expected in ((5, 5), (128, 6)):
        monkeypatch.setattr(proxies, "PROXY_BATCH_SIZE", size)
        images, _ = proxies.sample_proxy_batch(source, Preprocessing(image_size=8, resize=8), 0)
        assert len(images) == len(images.unique(dim=0)) == expected


def test_proxy_search_keeps_the_best_of_its_random_cells(photos, capsys):
    flags = [*SMALL, "--data", photos, "--seed", 3]
    scores = []
    for samples in (1, 2, 6):
        search_here(*flags, "--recipe", "params", "--samples", samples, "--save", f"of{samples}")
        scores.append(json.loads(Path(f"of{samples}/genotype.json").read_text())["score"])
    search_here(*flags, "--recipe", "random", "--save", "first")
    assert resolve_arch("first").cells == resolve_arch("of1").cells
    assert scores == sorted(scores) and scores[0] < scores[2]
    capsys.readouterr()
    sizes = ["--init-channels", "4", "--layers", "3", "--image-size", "28", "--classes", "3"]
    assert describe.main(["of6", *sizes, "--proxies", "--data", str(photos)]) == 0
    assert f"params {scores[2]:.0f}" in capsys.readouterr().out
    assert "another run or cell" in error_message_of(
        capsys, search.main, *flags, "--recipe", "params", "--save", "of6"
    )


def test_a_copied_file_does_not_change_naswots_score(photos):
    shutil.copytree(photos, "copied")
    photo = min(Path("copied/train/bee").iterdir())
    shutil.copy(photo, photo.with_stem(f"{photo.stem} copy"))
    for data, run in ((photos, "clean"), ("copied", "run")):
        search_here(*SMALL, "--data", data, "--recipe", "naswot", "--samples", 1, "--save", run)
    clean, run = (json.loads(Path(run, "genotype.json").read_text()) for run in ("clean", "run"))
    assert run["score"] == clean["score"] > 0


def test_cell_chosen_before_copies_were_grouped_is_kept_by_the_same_command(photos):
    shutil.copytree(photos, "copied")
    shutil.copy(min(Path("copied/train/bee").iterdir()), "copied/train/bee/copy.jpg")
    flags = [*SMALL, "--data", "copied", "--recipe", "params", "--samples", 1, "--save", "run"]
    search_here(*flags, "--group-by", "none")
    stored = Path("run/genotype.json").read_text()
    search_here(*flags)
    assert Path("run/genotype.json").read_text() == stored


def test_cell_of_naswots_first_version_is_kept_by_the_same_command(photos, capsys):
    flags = [*SMALL, "--data", photos, "--recipe", "naswot", "--samples", 1, "--save", "run"]
    search_here(*flags, "--recipe-version", 1)
    files = [Path("run", name) for name in ("genotype.json", "config.toml")]
    stored = [file.read_text("utf-8") for file in files]
    search_here(*flags)
    assert [file.read_text("utf-8") for file in files] == stored and "0.485" in stored[1]
    message = error_message_of(capsys, search.main, *flags, "--recipe-version", 2)
    assert "--recipe-version (1 there, 2 here)" in message


@pytest.mark.slow
def test_cell_chosen_under_earlier_defaults_is_kept_by_the_same_command():
    for number in range(8):
        path = Path("tiny", "train", f"class{number % 2}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (30 * number, 0, 0)).save(path)
    flags = ["--data", "tiny", "--recipe", "params", "--samples", 1, "--global-batch-size", 8]
    flags += ["--layers", 3, "--init-channels", 2, "--nodes", 1, "--save", "run"]
    search_here(*flags, "--image-size", 28)
    stored = Path("run/genotype.json").read_text()
    search_here(*flags)
    assert Path("run/genotype.json").read_text() == stored


def test_training_refuses_to_validate_on_images_that_naswot_scored(photos, capsys):
    search_here(*SMALL, "--data", photos, "--recipe", "naswot", "--samples", 2, "--save", "run")
    flags = [*SMALL, "--data", photos, "--arch", "run", "--val-from-train", 0.5]
    assert "guided its search" in error_message_of(capsys, train.main, *flags)
