"""Tests of decoding, cropping, augmentation and sampling, against torchvision where possible."""

import io
import warnings

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as reference

from hvdarts.loaders.batches import crops
from hvdarts.loaders.batches.augment import HUE, Augmenter, sample_augmentation_plans
from hvdarts.loaders.batches.mixing import mix_batch
from hvdarts.loaders.batches.sampler import EpochSampler, evaluation_rounds
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import DAMAGED_LABEL, BatchMaker, BatchRequest
from hvdarts.loaders.files import decode
from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.utils.rng import Purpose, uniform
from tests.support import SHARED, needs_shared

CPU, JITTER = torch.device("cpu"), (0.4, 0.4, 0.4, 0.2)
RAW = Preprocessing(image_size=32, resize=32, mean=(0, 0, 0), std=(1, 1, 1))


def encode(image, image_format, **settings):
    output = io.BytesIO()
    image.save(output, image_format, **settings)
    return output.getvalue()


def batch_of(payloads, epoch=None, settings=RAW, **augmentation):
    """Return the batch that a worker makes of `payloads`, for training if `epoch` is given."""
    count = len(payloads)
    source = ImageSource(
        NameList.from_strings(["x"] * count), ["a"], np.zeros(count), ArrayStore(payloads)
    )
    return BatchMaker({"x": source}, settings, Augmentation(**augmentation))[
        BatchRequest("x", np.arange(count), epoch)
    ]


def solid_image(mode, colour):
    return Image.new(mode, (40, 40), colour)


def heic(image):
    output = io.BytesIO()
    pillow_heif.from_pillow(image).save(output, quality=95)
    return output.getvalue()


ORANGE = (200, 100, 50)
UNUSUAL_FILES = {
    "png": (encode(solid_image("RGB", ORANGE), "PNG"), ORANGE),
    "avif": (encode(solid_image("RGB", ORANGE), "AVIF", quality=100), ORANGE),
    "webp": (encode(solid_image("RGB", ORANGE), "WEBP", lossless=True), ORANGE),
    "cmyk": (encode(solid_image("CMYK", (55, 155, 205, 0)), "JPEG"), ORANGE),
    "grey": (encode(solid_image("L", 77), "JPEG"), (77,) * 3),
    "progressive": (encode(solid_image("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "16-bit": (encode(Image.fromarray(np.full((40, 40), 25700, np.uint16)), "PNG"), (100,) * 3),
    "rgba": (encode(solid_image("RGBA", (255, 0, 0, 128)), "PNG"), (255, 127, 127)),
    "hidden colour": (
        encode(solid_image("RGB", ORANGE).quantize(), "PNG", transparency=0),
        (255,) * 3,
    ),
    "corrupt exif": (
        encode(solid_image("RGB", ORANGE), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"),
        ORANGE,
    ),
    "heic": (heic(solid_image("RGB", ORANGE)), ORANGE),
    "sliver": (encode(Image.new("RGB", (9000, 1), ORANGE), "PNG"), ORANGE),
}


@pytest.mark.parametrize("epoch", [None, 0])
@pytest.mark.parametrize("name", UNUSUAL_FILES)
def test_unusual_image_formats_decode_to_the_right_colour(name, epoch):
    raw, colour = UNUSUAL_FILES[name]
    with warnings.catch_warnings(record=True) as caught:
        decode.readable_formats.cache_clear()
        batch = batch_of([raw], epoch)
    assert not batch.damaged and not caught
    assert (batch.images.int() - torch.tensor(colour)).abs().max() <= 3


@pytest.mark.parametrize("epoch", [None, *range(5)])
def test_damaged_files_are_reported_and_replaced_in_the_batch(epoch, monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", 10_000)
    good = encode(Image.effect_noise((90, 90), 50).convert("RGB"), "JPEG")
    batch = batch_of(
        [good[:-300], good, b"", b"text", encode(Image.new("L", (200, 200)), "PNG")], epoch
    )
    assert batch.labels.tolist() == [DAMAGED_LABEL, 0, DAMAGED_LABEL, DAMAGED_LABEL, DAMAGED_LABEL]
    for i, reason in ((0, "truncated"), (2, "empty"), (3, "not an image"), (4, "limit")):
        assert reason in batch.damaged[i] and batch.images[i].equal(batch.images[1])


@needs_shared
@pytest.mark.parametrize("epoch", [None, 0])
def test_all_eight_exif_orientations_come_out_upright(epoch):
    def picture(tag, exif):
        raw = (SHARED / f"data/exif/Landscape_{tag}.jpg").read_bytes()
        return batch_of([raw], epoch, Preprocessing(exif=exif), crop_scale=0.7).images.float()

    for tag in range(2, 9):
        assert (picture(tag, True) - picture(1, True)).abs().mean() < 4
        assert (picture(tag, False) - picture(1, True)).abs().mean() > 20


def test_invalid_exif_orientation_0_does_not_rotate_the_image():
    tags = Image.Exif()
    tags[decode.ORIENTATION_TAG] = 0
    assert decode.decode(encode(Image.new("RGB", (8, 4)), "JPEG", exif=tags), exif=True).size == (
        8,
        4,
    )


@given(st.integers(30, 300), st.integers(30, 300))
def test_evaluation_crops_match_torchvision(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    expected = reference.center_crop(reference.resize(Image.fromarray(pixels), 73), 64)
    assert (crops.centre_crop(pixels, Preprocessing(image_size=64, resize=73)) == expected).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("seed", range(8))
def test_training_crops_match_torchvision_for_the_same_box(seed, image_format):
    noise = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    raw = encode(Image.fromarray(noise).resize((200, 150)), image_format)
    randoms = uniform((seed,), np.arange(1), crops.RANDOMS_PER_IMAGE)[0].tolist()
    left, top, right, bottom = crops.random_box(200, 150, 0.08, randoms)
    expected = reference.resized_crop(
        Image.open(io.BytesIO(raw)), top, left, bottom - top, right - left, 2 * [96]
    )
    actual = crops.random_crop(raw, RAW, Augmentation(), 96, randoms)
    assert (
        np.abs((actual[:, ::-1] if randoms[0] < 0.5 else actual).astype(int) - expected).max() <= 1
    )


@pytest.mark.parametrize("size", [(500, 375), (300, 20)])
def test_crop_box_distribution_matches_torchvision(size):
    torch.manual_seed(0)
    image, count = Image.new("L", size), 2000
    theirs = np.array(
        [
            transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
            for _ in range(count)
        ]
    )
    boxes = [
        crops.random_box(*size, 0.08, row)
        for row in uniform((0,), np.arange(count), crops.RANDOMS_PER_IMAGE)
    ]
    ours = np.array([(top, left, bottom - top, right - left) for left, top, right, bottom in boxes])
    assert ks_2samp(ours, theirs).pvalue.min() > 0.005


def test_colour_jitter_matches_torchvision_in_all_24_orders():
    torch.manual_seed(0)
    count, settings = 200, Augmentation(jitter=JITTER)
    images = torch.randint(256, (count, 6, 6, 3), dtype=torch.uint8)
    images[:, 0] = images[:, 0, :, :1]  # Grey has no hue.
    plans = sample_augmentation_plans(settings, 0, np.arange(count), 6)
    actual = Augmenter(RAW, CPU, settings)(images, plans)
    changes = (
        reference.adjust_brightness,
        reference.adjust_contrast,
        reference.adjust_saturation,
        reference.adjust_hue,
    )
    orders = set()
    for i, randoms in enumerate(uniform((0, Purpose.COLOUR, 0), np.arange(count), 10)):
        x = images[i].permute(2, 0, 1) / 255
        factors = [*(0.6 + 0.8 * randoms[4:7]), 0.4 * randoms[7] - 0.2]
        for change in randoms[:4].argsort():
            x = changes[change](x, factors[change])
        orders.add(tuple(randoms[:4].argsort()))
        torch.testing.assert_close(actual[i], x, atol=1e-4, rtol=0)
    assert len(orders) == 24 and len(set(plans[:, HUE])) == count
    batched = torch.empty(images.shape)
    Augmenter(RAW, CPU, settings).jitter_batch(images, plans, batched)
    torch.testing.assert_close(batched.permute(0, 3, 1, 2), actual, atol=1e-5, rtol=0)


def test_colour_jitter_distribution_matches_torchvision():
    torch.manual_seed(0)
    count, settings = 1500, Augmentation(jitter=JITTER)
    image = torch.tensor([[[200, 90, 30], [20, 60, 140]]], dtype=torch.uint8)
    plans = sample_augmentation_plans(settings, 0, np.arange(count), 1)
    ours = Augmenter(RAW, CPU, settings)(image.expand(count, 1, 2, 3), plans)
    theirs = torch.stack(
        [transforms.ColorJitter(*JITTER)(image.permute(2, 0, 1) / 255) for _ in range(count)]
    )
    assert ks_2samp(*(x.flatten(1).round(decimals=3) for x in (ours, theirs))).pvalue.min() > 0.002


def test_padded_crop_shifts_the_image_and_cutout_zeroes_a_square():
    white = [np.full((32, 32, 3), 255, np.uint8)] * 400
    lit = batch_of(white, 0, pad=4).images[..., 0].bool()
    assert (
        set(lit.any(1).sum(1).tolist()) == set(lit.any(2).sum(1).tolist()) == {28, 29, 30, 31, 32}
    )
    batch = batch_of(white, 0, pad=0, cutout=16)
    actual = Augmenter(RAW, CPU, Augmentation(cutout=16))(batch.images, batch.plans)
    for image, (y, x) in zip(actual, batch.plans[:, -2:].astype(int).tolist(), strict=True):
        expected = torch.ones(3, 32, 32)
        expected[:, max(y - 8, 0) : y + 8, max(x - 8, 0) : x + 8] = 0
        torch.testing.assert_close(image, expected)


@given(st.sampled_from([(0.4, 0), (0, 1), (0.4, 1)]), st.integers(0, 999))
def test_mixup_and_cutmix_label_weight_equals_the_pixel_share(alphas, seed):
    images, share = mix_batch(
        torch.stack([torch.ones(3, 9, 9), torch.zeros(3, 9, 9)]), *alphas, seed
    )
    assert images.mean((1, 2, 3)).tolist() == pytest.approx([share, 1 - share], abs=1e-6)


@given(
    st.integers(0, 99),
    st.integers(10, 40),
    st.integers(0, 200),
    st.integers(2, 9),
    st.lists(st.integers(1, 5), min_size=60, max_size=60),
)
def test_epoch_uses_each_sample_once_when_the_rank_count_changes(
    seed, batch, extra, max_micro_batch, rank_counts
):
    images, cursor, seen = batch + extra, 0, []
    for workers in rank_counts:
        samplers = [
            EpochSampler(
                images=images,
                global_batch=batch,
                max_micro_batch=max_micro_batch,
                workers=workers,
                worker=i,
                seed=seed,
            )
            for i in range(workers)
        ]
        steps = [next(sampler.steps(3, cursor), None) for sampler in samplers]
        if steps[0] is None:
            assert steps == [None] * workers and images - cursor < 2 * workers
            break
        micro_batches = [indices for step in steps for indices in step.micro_batches]
        assert all(2 <= len(indices) <= max(max_micro_batch, 3) for indices in micro_batches)
        assert sum(map(len, micro_batches)) == steps[0].global_size == min(batch, images - cursor)
        seen += np.concatenate(micro_batches).tolist()
        cursor += steps[0].global_size
    assert len(set(seen)) == len(seen) == cursor and set(seen) <= set(range(images))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 9))
def test_validation_batches_are_the_same_at_any_rank_count(images, batch, ranks):
    rounds = zip(
        *(evaluation_rounds(images, batch, rank, ranks) for rank in range(ranks)), strict=True
    )
    batches = [indices.tolist() for one_round in rounds for indices in one_round if len(indices)]
    assert batches == [list(range(i, min(i + batch, images))) for i in range(0, images, batch)]


def test_random_numbers_depend_only_on_the_keys_and_the_item():
    randoms = uniform((1, 2), np.arange(200_000), 3)
    assert (uniform((1, 2), np.array([70, 3]), 3) == randoms[[70, 3]]).all()
    other = uniform((1, 3), np.arange(200_000), 3)
    assert np.abs(np.corrcoef(np.hstack([randoms, other]).T) - np.eye(6)).max() < 0.01
    assert ks_2samp(randoms.ravel(), np.linspace(0, 1, 5000)).pvalue > 0.01
