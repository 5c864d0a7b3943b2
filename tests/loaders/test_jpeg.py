"""Tests that decoding only the top rows of a JPEG gives the same pixels as a full decode."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdarts.loaders.batches.jpeg import frame_size, keep_top_rows


def noise_jpeg(width, height, mode="RGB", **settings):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **settings)
    return file.getvalue()


def pixels_of(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)))


@given(
    width=st.integers(1, 70),
    rows=st.integers(1, 70),
    below=st.integers(18, 70),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    subsampling=st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
    restart=st.integers(0, 3),
)
def test_shortened_jpeg_has_the_same_top_rows(width, rows, below, mode, subsampling, restart):
    settings = {"subsampling": subsampling, "restart_marker_blocks": restart}
    # A thumbnail has a frame header too, and comes first.
    jpeg = noise_jpeg(width, rows + below, mode, comment=noise_jpeg(8, 200), **settings)
    assert frame_size(jpeg) == Image.open(io.BytesIO(jpeg)).size
    short = pixels_of(keep_top_rows(jpeg, rows))
    assert len(short) < rows + below
    assert np.array_equal(short[:rows], pixels_of(jpeg)[:rows])


def test_truncated_and_progressive_jpegs_and_small_savings_are_not_shortened():
    jpeg = noise_jpeg(64, 64)
    assert keep_top_rows(jpeg, 8) and keep_top_rows(jpeg, 60) is None
    assert keep_top_rows(jpeg[:-100], 8) is None
    assert keep_top_rows(noise_jpeg(64, 64, progressive=True), 8) is None


@given(st.binary(max_size=40))
def test_shortening_changes_at_most_the_two_height_bytes(middle):
    broken = b"\xff\xd8\xff" + middle + b"\xff\xd9"
    short = keep_top_rows(broken, 1) or broken
    assert sum(a != b for a, b in zip(short, broken, strict=True)) <= 2
