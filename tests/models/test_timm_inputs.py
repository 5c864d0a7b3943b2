"""A timm model gets the pixels and the weights that timm itself would give it. No downloads."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from hvdarts import infer
from hvdarts.inference.trained_model import read_trained_model
from hvdarts.models import ModelError, load_network
from hvdarts.models.baselines import Baseline
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.timm_models import timm_config, timm_preprocessing
from hvdarts.tools import export, pack
from tests.support import ROOT, as_args, checkpoint, error_message_of, train_in_process

timm = pytest.importorskip("timm")
RESNET, VIT = "test_resnet.r160_in1k", "test_vit.r160_in1k"
LOADING = ["--num-workers", 0, "--no-cuda"]
ONE_STEP = ["--global-batch-size", 4, "--max-steps", 1, *LOADING]
ONE_STEP += ["--no-linear-probe", "--freeze-epochs", 1]  # The network then runs as it was loaded.
# Width and height. A decoder that shrank large JPEGs as it read them would fail on the last.
SHAPES = {"ant/wide.jpg": (131, 50), "ant/tall.jpg": (23, 70), "bee/large.jpg": (1500, 1001)}


@pytest.fixture(scope="module")
def oblong(tmp_path_factory):
    """Return a data set whose validation photos have the `SHAPES`."""
    root, rng = tmp_path_factory.mktemp("oblong"), np.random.default_rng(0)
    files = {f"train/{name}/{i}.jpg": (60, 40) for name in ("ant", "bee") for i in range(2)}
    for name, shape in (files | {f"val/{name}": shape for name, shape in SHAPES.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (30, 30, 3), np.uint8)).resize(shape).save(root / name)
    return root


@pytest.fixture
def publish(monkeypatch):
    """Return a function that changes a model's entry in timm's registry, and saves its weights."""

    def change(name, **changes):
        entries, file = timm.models._registry._model_pretrained_cfgs, f"{name}.safetensors"
        monkeypatch.setitem(entries, name, replace(entries[name], file=file, **changes))
        save_file(timm.create_model(name).state_dict(), file)
        return file

    return change


@pytest.fixture
def inputs(monkeypatch):
    """Return a list that receives each photo that a baseline is evaluated on."""
    photos, forward = [], Baseline.forward

    def record(self, images, keep_mask=None):
        if not self.training and images.any():  # Blank images only test and count the network.
            photos.extend(images.clone())
        return forward(self, images, keep_mask)

    monkeypatch.setattr(Baseline, "forward", record)
    return photos


def timms_tensors(name, root, use_test_size=False, **arguments):
    """Return the validation photos, in the order of their names, after timm's own transform."""
    config = timm.models.get_pretrained_cfg(name).to_dict()
    settings = timm.data.resolve_data_config(arguments, config, use_test_size=use_test_size)
    transform = timm.data.create_transform(**settings)
    return [transform(Image.open(root / "val" / photo)) for photo in sorted(SHAPES)]


def assert_received(inputs, expected):
    torch.testing.assert_close(inputs, expected)
    inputs.clear()


def as_the_manual_says(export_file, photo):
    """Preprocess a photo with the lines of the manual's ONNX example."""
    page = (ROOT / "docs/after-the-run.md").read_text()
    code = re.search(r"(?ms)^settings = metadata.*?(?=^batch = )", page)[0]
    with safe_open(export_file, "pt") as file:
        names = {"metadata": json.loads(file.metadata()["hvdarts"]), "Image": Image, "np": np}
    Path("example.py").write_text(code.replace('"rose.jpg"', repr(str(photo))))
    pixels = runpy.run_path("example.py", names)["pixels"]
    return torch.from_numpy(pixels).permute(2, 0, 1).float()


@pytest.mark.parametrize(
    ("mode", "crop_pct"),
    [
        ("squash", 0.904),
        pytest.param("border", 0.9, marks=pytest.mark.slow),
        pytest.param("center", 0.95, marks=pytest.mark.slow),
        pytest.param("border", 1.0, marks=pytest.mark.slow),
        pytest.param("center", 1.15, marks=pytest.mark.slow),  # VOLO's crop exceeds the image.
    ],
)
def test_every_command_prepares_photos_as_timm_does(oblong, publish, inputs, mode, crop_pct):
    file = publish(RESNET, crop_mode=mode, crop_pct=crop_pct, input_size=(3, 40, 40))
    expected, arch = timms_tensors(RESNET, oblong), ["--arch", f"timm/{RESNET}"]
    assert pack.main(as_args(oblong, "pack", "--long-side", 32, "--workers", 1)) == 0

    train_in_process(*ONE_STEP, *arch, "--pretrained", "--data", oblong, "--save", "run")
    assert_received(inputs, expected)
    train_in_process(*ONE_STEP, *arch, "--init-from", file, "--data", "pack", "--save", "local")
    assert_received(inputs, expected)

    stored, photos = "run/checkpoint.pth.tar", [oblong / "val" / name for name in sorted(SHAPES)]
    for target in (["--data", oblong], ["--data", "pack"], photos):
        assert infer.main(as_args(*LOADING, "--checkpoint", stored, *target)) == 0
        assert_received(inputs, expected)

    assert export.main([stored, "--output", "m.safetensors", "--image-size", "64"]) == 0
    at_64 = timms_tensors(RESNET, oblong, img_size=64)
    assert_received([*map(load_network(stored).preprocess, photos)], expected)
    assert_received([*map(load_network("m.safetensors").preprocess, photos)], at_64)
    assert_received([as_the_manual_says("m.safetensors", photo) for photo in photos], at_64)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
def test_preprocessing_equals_timms_transform(oblong, monkeypatch, mode, crop_pct):
    entries = timm.models._registry._model_pretrained_cfgs
    changes = {"crop_mode": mode, "crop_pct": crop_pct, "interpolation": "bicubic"}
    monkeypatch.setitem(entries, RESNET, replace(entries[RESNET], **changes))
    settings = timm_preprocessing(f"timm/{RESNET}").with_image_size(53, small=False)
    photos = [settings(oblong / "val" / name) for name in sorted(SHAPES)]
    assert_received(photos, timms_tensors(RESNET, oblong, img_size=53))


def test_the_resize_at_another_size_is_rounded_once():
    settings = timm_preprocessing("timm/deit_tiny_patch16_224")  # It crops 0.9 of the side.
    assert (settings.resize, settings.with_image_size(64, small=False).resize) == (248, 71)


@pytest.mark.slow
def test_timms_file_is_scored_at_the_test_size_and_fine_tuned_at_the_training_size(oblong, publish):
    sizes = {"input_size": (3, 40, 40), "test_input_size": (3, 56, 56)}
    file, arch = publish(RESNET, **sizes, crop_pct=0.8, test_crop_pct=1.0), f"timm/{RESNET}"
    photos = [oblong / "val" / name for name in sorted(SHAPES)]
    for_training, for_testing = (timms_tensors(RESNET, oblong, test) for test in (False, True))

    def prepared(path, size):
        trained = read_trained_model(path, arch, image_size=size).with_image_settings(size, None)
        return [*map(trained.preprocessing, photos)]

    assert_received(prepared(file, None), for_testing)
    assert_received(prepared(file, 40), for_training)
    train_in_process(
        *ONE_STEP, "--arch", arch, "--init-from", file, "--data", oblong, "--save", "r"
    )
    assert_received(prepared("r/checkpoint.pth.tar", None), for_training)
    assert_received(prepared("r/checkpoint.pth.tar", 56), for_testing)


def test_a_vit_at_another_size_has_timms_resampled_position_embedding(oblong, publish):
    file, arch = publish(VIT), f"timm/{VIT}"
    at_48 = timm.create_model(VIT, pretrained=True, img_size=48)
    flags = [*ONE_STEP, "--data", oblong, "--arch", arch, "--image-size", 48]
    train_in_process(*flags, "--pretrained", "--save", "hub")  # Only the classifier is trained.
    train_in_process(*flags, "--init-from", file, "--save", "local")
    for run in ("hub", "local"):
        assert torch.equal(checkpoint(run)["state_dict"]["pos_embed"], at_48.pos_embed)

    stored, at_80 = "hub/checkpoint.pth.tar", ["--image-size", 80]
    assert infer.main(as_args(*LOADING, "--checkpoint", stored, "--data", oblong, *at_80)) == 0
    assert export.main(as_args(stored, "--output", "m.safetensors", *at_80)) == 0
    expected = timm.layers.resample_abs_pos_embed(at_48.pos_embed, new_size=(5, 5))
    assert torch.equal(load_network("m.safetensors").pos_embed, expected)

    # Another program's file, which was built for 48 px and does not say so.
    save_file(at_48.state_dict(), "48.safetensors")
    with pytest.raises(ModelError, match="pass --image-size"):
        load_network("48.safetensors", arch)
    state = read_trained_model("48.safetensors", arch, image_size=48).stored.state
    assert torch.equal(state["pos_embed"], at_48.pos_embed)


def test_a_size_that_timm_cannot_adapt_to_is_refused(publish):
    trained = read_trained_model(publish(VIT), f"timm/{VIT}")
    with pytest.raises(ModelError, match="--image-size 160"):
        trained.with_image_settings(8, None)  # Less than one patch.


@pytest.mark.slow
def test_weights_without_a_classifier_can_only_be_fine_tuned(oblong, capsys):
    state, arch = timm.create_model(RESNET, num_classes=0).state_dict(), f"timm/{RESNET}"
    save_file(state, "backbone.safetensors")
    flags = ["--arch", arch, "--data", oblong, "--image-size", 32]
    train_in_process(*ONE_STEP, *flags, "--init-from", "backbone.safetensors", "--save", "run")
    assert torch.equal(checkpoint("run")["state_dict"]["conv1.0.weight"], state["conv1.0.weight"])
    message = error_message_of(capsys, infer.main, "--checkpoint", "backbone.safetensors", *flags)
    assert "without a classifier layer" in message


def test_a_file_in_its_authors_layout_is_converted_as_a_download_is():
    state = timm.create_model(VIT).state_dict()
    save_file({f"visual.trunk.{key}": value for key, value in state.items()}, "clip.safetensors")
    loaded = load_network("clip.safetensors", f"timm/{VIT}")
    torch.testing.assert_close(loaded.state_dict(), state)
    with pytest.raises(ModelError, match="does not fit --arch timm/dla46_c"):
        load_network("clip.safetensors", "timm/dla46_c")  # timm loads a DLA without complaint.


def test_the_names_on_timms_pages_are_taken_or_translated():
    name = "resnet18.a1_in1k"
    for text in (name, f"hf-hub:timm/{name}", f"hf_hub:timm/{name}", f"TIMM/{name}"):
        assert resolve_arch(text).name == f"timm/{name}"
    older = timm_config(resolve_arch("timm/tf_efficientnet_b0_ns").name)
    assert older.hf_hub_id == "timm/tf_efficientnet_b0.ns_jft_in1k"
    for text, advice in (
        ("deit_tiny_patch16_224", "Write timm/deit_tiny_patch16_224"),
        ("local-dir:Kept", "--init-from Kept/model.safetensors"),
        ("hf-hub:someone/model", "Download that repository"),
    ):
        with pytest.raises(ModelError, match=advice):
            resolve_arch(text)
