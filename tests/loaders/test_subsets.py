"""Tests of subsets, class lists, class balancing and automatic augmentation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from hvdarts.loaders.batches.sampler import EpochSampler
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.loaders.batches.worker import BatchMaker, BatchRequest
from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.loaders.labels.class_lists import read_class_list
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.loaders.sets.subsets import choose_classes, select_fraction
from hvdarts.models.files.class_names import imagenet_names
from hvdarts.utils.errors import UsageError
from hvdarts.utils.rng import Purpose, derive_seed

COUNTS = st.lists(st.integers(0, 30), min_size=2, max_size=7).filter(lambda sizes: sum(sizes) >= 8)


def source_of(counts):
    labels = np.repeat(np.arange(len(counts)), counts).astype(np.int32)
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), 32, 32, 3), np.uint8)
    names = NameList.from_strings(f"{i}.png" for i in range(len(labels)))
    return ImageSource(names, [f"c{i}" for i in range(len(counts))], labels, ArrayStore(pixels))


@settings(max_examples=40)
@given(COUNTS, st.floats(0.01, 1), st.floats(0.01, 1))
def test_subsets_are_stratified_and_smaller_ones_nest_in_larger(counts, one, other):
    source, low = source_of(counts), min(one, other)
    few, more = select_fraction(source, low), select_fraction(source, max(one, other))
    expected = [max(1, round(low * count)) if count else 0 for count in counts]
    assert np.bincount(few.labels, minlength=len(counts)).tolist() == expected
    assert set(few.rows) <= set(more.rows)
    before = set()
    for count in range(2, np.count_nonzero(counts) + 1):
        chosen = choose_classes(str(count), source)
        assert len(chosen) == count and chosen == sorted(chosen) and before < set(chosen)
        assert all(counts[int(name[1:])] for name in chosen)
        before = set(chosen)


@settings(max_examples=40)
@given(COUNTS, st.integers(0, 99), st.integers(1, 2), st.integers(0, 5))
def test_balanced_epoch_evens_out_classes_and_is_the_same_at_any_rank_count(
    counts, seed, workers, done
):
    labels = source_of(counts).labels
    images = len(labels)

    def samples(batch, workers=1, worker=0, cursor=0):
        sampler = EpochSampler(
            images=images,
            global_batch=batch,
            max_micro_batch=3,
            workers=workers,
            worker=worker,
            seed=seed,
            balance=labels,
        )
        return [np.concatenate(step.micro_batches) for step in sampler.steps(3, cursor)]

    (order,) = samples(images)
    assert len(set(order)) == images, "each repeat must have a distinct sample index"
    uses = np.bincount(order % images, minlength=images)
    uses_by_class = [uses[labels == label] for label in np.flatnonzero(counts)]
    assert np.ptp([class_uses.sum() for class_uses in uses_by_class]) <= 1
    assert all(np.ptp(class_uses) <= 1 for class_uses in uses_by_class)
    cursor = min(4 * done, images // 4 * 4 - 4)
    shares = [samples(4, workers, worker, cursor)[0] for worker in range(workers)]
    assert sorted(np.concatenate(shares)) == sorted(order[cursor : cursor + 4])


def test_balancing_reaches_all_of_a_large_class_over_the_epochs():
    labels = source_of([20, 2]).labels
    sampler = EpochSampler(images=22, global_batch=22, max_micro_batch=22, balance=labels)
    seen = np.concatenate([next(sampler.steps(epoch)).micro_batches[0] % 22 for epoch in range(15)])
    assert set(seen) == set(range(22))


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("rand", transforms.RandAugment()),
        ("trivial", transforms.TrivialAugmentWide()),
        ("imagenet", transforms.AutoAugment(transforms.AutoAugmentPolicy.IMAGENET)),
        ("cifar10", transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)),
    ],
)
def test_auto_augment_matches_torchvision_and_depends_only_on_the_sample(name, transform):
    source, samples = source_of([2, 2]), np.array([3, 1, 5, 9, 13, 17, 21, 25])
    augmentation = Augmentation(seed=7, pad=0, flip=False, auto=name)
    maker = BatchMaker({"x": source}, Preprocessing(image_size=32, resize=32), augmentation)
    state = torch.get_rng_state()
    batch = maker[BatchRequest("x", samples, epoch=2)]
    assert torch.equal(state, torch.get_rng_state())
    for image, sample in zip(batch.images, samples, strict=True):
        torch.manual_seed(derive_seed(7, Purpose.AUTO_AUGMENT, 2, int(sample)))
        assert np.array_equal(image, transform(Image.fromarray(source.read(sample % 4))))
    assert batch.labels.tolist() == [1] + [0] * 7
    assert len(batch.images[1:].unique(dim=0)) > 3, "repeats of one image differ"
    assert np.array_equal(maker[BatchRequest("x", np.arange(4))].images, source.store.pixels)


@pytest.mark.parametrize(
    "text",
    [
        "n01443537\nn01440764\nn04008634\n",
        "\ufeffn01440764 n01443537 n04008634",
        "n01440764 tench, Tinca tinca\r\nn01443537: goldfish\r\n\r\nn04008634\tprojectile, missile",
        "wnid;Remarks\nn01440764;tench\nn01443537;goldfish\nn04008634;projectile\n;\n",
        json.dumps({"n01440764": "tench", "n01443537": "goldfish", "n04008634": "x"}, indent=1),
        "tench, Tinca tinca\nGoldfish\nprojectile, missile\n",
        "['tench', 'goldfish', 'projectile']",
    ],
)
def test_imagenet_class_lists_are_read_in_common_formats(text):
    Path("list").write_text(text, encoding="utf-8")
    assert read_class_list(Path("list"), WNIDS) == {"n01440764", "n01443537", "n04008634"}
    assert read_class_list(Path("list"), imagenet_names()) == {"tench", "goldfish", "projectile"}


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("tench\ncrane", WNIDS, "line 2: 'crane' may be n03126707 or n02012849"),
        ("n01440764\nn99999999", WNIDS, "line 2: 'n99999999' is not among"),
        ("0\n1", WNIDS, "line 1: '0' is not among"),
        ("n01440764\nn01443537", ["0", "1"], "line 1"),
        ("daisy\ntulip", ["daisy", "tulips"], "Did you mean tulips"),
        ("a, b\nc", ["a", "b", "c"], "one class on each line"),
    ],
)
def test_ambiguous_or_unknown_class_list_entry_is_refused(text, classes, message):
    Path("list").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_class_list(Path("list"), classes)
