"""Tests of labelling images in Python with `load_network`, `preprocess` and `classes`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from hvdarts import infer
from hvdarts.config.recipes import read_recipe
from hvdarts.models import ModelError, load_network
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.tools import export
from tests.support import as_args


@pytest.fixture
def unusual_images():
    """Write a rotated, a grey, a transparent and a 16-bit image, and return their file names."""
    pixels, exif = np.random.default_rng(0).integers(0, 256, (40, 56, 4), np.uint8), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels[..., :3]).save("turned.jpg", exif=exif)
    Image.fromarray(pixels[..., 0]).save("grey.png")
    Image.fromarray(pixels).save("clear.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save("deep.png")
    return ["turned.jpg", "grey.png", "clear.png", "deep.png"]


def save_bare_state_dict(**shape):
    """Save a bare state dict, as another program would, and return its file name."""
    cells = resolve_arch("DARTS_V2").cells
    spec = NetworkSpec(name="", cells=cells, init_channels=2, layers=3, **shape)
    torch.save(build_network(spec).state_dict(), "old.pt")
    return "old.pt"


def test_load_network_labels_images_as_infer_does(trained, unusual_images):
    assert export.main(as_args(trained, "--output", "x.safetensors")) == 0
    for file in (trained, "x.safetensors", save_bare_state_dict(network="cifar", classes=10)):
        flags = ["--checkpoint", file, "--arch", "DARTS_V2", "--output", "labels.jsonl"]
        assert infer.main(as_args(*flags, *unusual_images)) == 0
        network = load_network(file, "DARTS_V2")
        for photo, line in zip(
            unusual_images, Path("labels.jsonl").read_text().splitlines(), strict=True
        ):
            logits, _ = network(network.preprocess(photo)[None])
            top, best = json.loads(line)["top"][:3], logits[0].softmax(0).topk(3)
            assert [network.classes[i] for i in best.indices] == [t["label"] for t in top]
            assert best.values.tolist() == pytest.approx([t["probability"] for t in top], abs=1e-4)
    assert load_network(trained).classes == ["ant", "bee", "cow"]


def test_foreign_checkpoints_get_the_conventional_preprocessing(unusual_images):
    def usual(image, resize, size, mean, std):
        steps = [transforms.Resize(resize), transforms.CenterCrop(size), transforms.ToTensor()]
        return transforms.Normalize(mean, std)(transforms.Compose(steps)(image))

    network, photo = load_network(save_bare_state_dict(), "DARTS_V2"), Image.open("turned.jpg")
    expected = usual(photo, 256, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(network.preprocess(photo), expected)
    assert network.classes[:2] == ["tench", "goldfish"]
    network = load_network(save_bare_state_dict(network="cifar", classes=10), "DARTS_V2")
    recipe = read_recipe("cifar10")
    expected = usual(ImageOps.exif_transpose(photo), 32, 32, recipe["mean"], recipe["std"])
    torch.testing.assert_close(network.preprocess("turned.jpg"), expected)
    assert torch.equal(network.preprocess("deep.png"), network.preprocess("grey.png"))
    with pytest.raises(ModelError, match=r"Cannot read old\.pt"):
        network.preprocess("old.pt")
