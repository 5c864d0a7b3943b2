"""Writes image folders for the benchmarks. The JPEGs match ImageNet's resolution and file size."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from hvdarts.loaders.files.decode import decode
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths

SIZE, BYTES = (500, 375), 110_000


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    output = io.BytesIO()
    image.save(output, "JPEG", quality=quality)
    return output.getvalue()


def encode_like_imagenet(image: Image.Image) -> bytes:
    """Resize an image to 500×375, and encode it as a JPEG of as near 110 kB as possible."""
    image = image.resize(SIZE, Image.Resampling.LANCZOS)
    best = _encode_jpeg(image, 100)
    for quality in range(99, 50, -1):
        raw = _encode_jpeg(image, quality)
        if abs(len(raw) - BYTES) > abs(len(best) - BYTES):
            break
        best = raw
    return best


def _noise_image(seed: int) -> Image.Image:
    noise = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    return Image.fromarray(noise)


def write_photos(data: str | None, folder: Path, distinct: int, total: int) -> float:
    """Write class folders of `total` training JPEGs, and return the files' mean size in bytes.

    Only `distinct` images are different; the rest are repeats. The images come from the data set at
    `data`, or are noise if `data` is None.
    """
    if data is None:
        images = map(_noise_image, range(distinct))
    else:
        source = open_dataset(DataPaths(data), DataPaths(data).index()).train
        images = map(lambda i: decode(source.read(i), exif=True), source.spaced_indices(distinct))  # noqa: C417
    files = list(map(encode_like_imagenet, images))
    for label in range(4):
        for split in ("train", "val"):
            (folder / split / f"class{label}").mkdir(parents=True)
        # Validation images must be new, since a run refuses copies of its training images.
        val_image = encode_like_imagenet(_noise_image(distinct + label))
        (folder / "val" / f"class{label}" / "0.jpg").write_bytes(val_image)
    paths = [folder / "train" / f"class{i % 4}" / f"{i}.jpg" for i in range(total)]
    for i, path in enumerate(paths):
        if i < len(files):
            path.write_bytes(files[i])
        else:
            os.link(paths[i % len(files)], path)
    return sum(map(len, files)) / len(files)
