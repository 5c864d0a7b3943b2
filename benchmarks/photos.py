"""Image sets for the benchmarks, at ImageNet's usual size and weight."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from hvdarts.loaders.files.decode import decode
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.finding import DataPaths

SIZE, BYTES = (500, 375), 110_000


def _encoded(image: Image.Image, quality: int) -> bytes:
    output = io.BytesIO()
    image.save(output, "JPEG", quality=quality)
    return output.getvalue()


def like_imagenet(image: Image.Image) -> bytes:
    image = image.resize(SIZE, Image.Resampling.LANCZOS)
    best = _encoded(image, 100)
    for quality in range(99, 50, -1):
        raw = _encoded(image, quality)
        if abs(len(raw) - BYTES) > abs(len(best) - BYTES):
            break
        best = raw
    return best


def _drawn(seed: int) -> Image.Image:
    noise = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    return Image.fromarray(noise)


def write_photos(data: str | None, folder: Path, distinct: int, total: int) -> float:
    """Class folders of `total` files that repeat `distinct` images. Returns their mean bytes."""
    if data is None:
        images = map(_drawn, range(distinct))
    else:
        source = open_dataset(DataPaths(data), DataPaths(data).index()).train
        images = map(lambda i: decode(source.read(i), exif=True), source.spread(distinct))  # noqa: C417
    files = list(map(like_imagenet, images))
    for label in range(4):
        for split in ("train", "val"):
            (folder / split / f"class{label}").mkdir(parents=True)
        (folder / "val" / f"class{label}" / "0.jpg").write_bytes(
            like_imagenet(_drawn(distinct + label))  # A run refuses copies of its training images.
        )
    paths = [folder / "train" / f"class{i % 4}" / f"{i}.jpg" for i in range(total)]
    for i, path in enumerate(paths):
        if i < len(files):
            path.write_bytes(files[i])
        else:
            os.link(paths[i % len(files)], path)
    return sum(map(len, files)) / len(files)
