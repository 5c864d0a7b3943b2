"""Runs exported networks without importing hvdarts. Usage: standalone.py FOLDER... JPEG"""

import importlib.util
import json
import sys

import numpy as np
import onnxruntime
import torch
from PIL import Image

assert importlib.util.find_spec("models") is None
sys.modules["hvdarts"] = None  # The environment has it; an import of it now fails.
*folders, jpeg = sys.argv[1:]
for folder in folders:
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    extra = {"hvdarts": ""}
    program = torch.export.load(f"{folder}/model.pt2", extra_files=extra).module()
    for images, logits in torch.load(f"{folder}/expected.pt"):
        assert (
            np.abs(session.run(None, {"images": images.numpy()})[0] - logits.numpy()).max() < 1e-4
        )
        assert (program(images) - logits).abs().max() < 1e-4
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["hvdarts"])
    assert metadata == json.loads(extra["hvdarts"])

    settings, image = metadata["preprocessing"], Image.open(jpeg).convert("RGB")
    size = settings["image_size"]
    image = image.resize(
        [int(settings["resize"] * side / min(image.size)) for side in image.size], Image.BILINEAR
    )
    left, top = (round((side - size) / 2) for side in image.size)
    pixels = (
        np.asarray(image.crop((left, top, left + size, top + size))) / 255 - settings["mean"]
    ) / settings["std"]
    logits = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})[0][0]
    print(f"{metadata['labels'][logits.argmax()]} {1 / np.exp(logits - logits.max()).sum():.1%}")
