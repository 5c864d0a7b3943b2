"""Tests of matching a data set's classes to the outputs of a trained network."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.data import ImageNetInfo

from hvdarts import infer
from hvdarts.loaders.files.source import FileStore, ImageSource, NameList, source_from_labels
from hvdarts.loaders.labels.classes import are_same_classes, is_imagenet, match_classes
from hvdarts.loaders.labels.output_mapping import match_outputs
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.utils.errors import UsageError
from tests.support import as_args, write_photos


def folders(classes):
    """Return a split with one image in a folder for each of `classes`."""
    classes = [str(name) for name in classes]
    return source_from_labels(
        NameList.from_strings(f"{name}/a.jpg" for name in classes), classes, FileStore(Path())
    )


def test_imagenet_english_names_match_its_wnids():
    info = ImageNetInfo()
    assert info.label_names() == WNIDS
    names = [info.index_to_description(i) for i in range(1000)]
    names[517] = "crane2"
    source = ImageSource(
        NameList.from_strings("ab"), names, np.array([217, 517]), FileStore(Path())
    )
    assert match_classes(source, WNIDS, "").labels.tolist() == [217, 517]
    assert match_classes(folders(["n02102040"]), names, "").labels.tolist() == [217]
    assert match_classes(folders(["English_springer"]), WNIDS, "").labels.tolist() == [217]
    assert is_imagenet(source) and are_same_classes(names, WNIDS)
    with pytest.raises(UsageError, match="crane"):
        match_classes(folders(["crane"]), WNIDS, "")


def test_numbered_folders_need_class_order_where_text_and_number_order_differ():
    source = folders(range(12))
    with pytest.raises(UsageError, match=r"--class-order text.*--class-order number"):
        match_outputs(source, 12, None, None, "c.pt")
    number, text = (match_outputs(source, 12, None, order, "c.pt") for order in ("number", "text"))
    assert number.labels.tolist() == list(range(12))
    assert match_outputs(folders(range(1000)), 1000, None, None, "c.pt").labels[2] == 2
    assert (text.labels.tolist(), text.notes) == ([0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3], ())
    assert match_outputs(folders(range(10)), 10, None, None, "c.pt").notes == ()


def test_imagenet_classes_numbered_from_one_need_class_order():
    with pytest.raises(UsageError, match=r"devkit.*wnid.*from 0"):
        match_outputs(folders(range(1, 1001)), 1000, None, None, "c.pt")
    assert match_outputs(folders(range(1, 1001)), 1000, None, "number", "c.pt").labels[0] == 0


def arrays(count):
    """Return a split like one read from arrays, with one image for each of `count` numbered
    classes.
    """
    names = NameList.from_strings(f"val/{i}" for i in range(count))
    return ImageSource(names, [str(i) for i in range(count)], np.arange(count), FileStore(Path()))


@pytest.mark.parametrize(
    ("source", "classes", "expected"),
    [
        (folders([1, 2]), ["ant", "bee", "cow"], [1, 2]),
        (folders([2, 3]), ["ant", "bee", "cow", "doe"], [2, 3]),
        (folders(["dog", "cat"]), ["0", "1"], [1, 0]),
        (arrays(1000), WNIDS, list(range(1000))),  # As downsampled ImageNet.
    ],
)
def test_ambiguous_matching_by_position_needs_class_order(source, classes, expected):
    listed = classes if classes[0] == "0" else None
    for match in (
        lambda order: match_classes(source, classes, "", order=order),
        lambda order: match_outputs(source, len(classes), listed, order, "c.pt"),
    ):
        with pytest.raises(UsageError, match="--class-order number"):
            match(None)
        assert match("number").labels.tolist() == expected


def test_class_names_in_a_checkpoint_are_used_and_a_mismatch_is_refused():
    matched = match_outputs(folders(["Dog", "cat"]), 2, ["cat", "dog"], None, "c.pt")
    assert matched.labels.tolist() == [1, 0]
    with pytest.raises(UsageError, match=r"ant.*--class-order text"):
        match_outputs(folders(["ant", "cat"]), 2, ["cat", "dog"], None, "c.pt")


def test_imagenet_folders_sorted_by_english_name_are_refused():
    info = ImageNetInfo()
    source = folders(f"{info.index_to_description(i)}, {i}" for i in range(1000))
    with pytest.raises(UsageError, match=r"wnid.*--class-order text"):
        match_outputs(source, 1000, None, None, "c.pt")


def test_two_spellings_of_a_number_are_not_mapped_to_one_output():
    with pytest.raises(UsageError):
        match_classes(folders(["1", "01"]), ["cat", "dog"], "")


def score(biases, classes, *flags, **more):
    """Run infer.py on a network whose logits are always `biases`, and return its JSON result."""
    shape = {"classes": len(biases), "init_channels": 2, "layers": 1, "network": "cifar"}
    state = build_network(
        NetworkSpec(name="", cells=resolve_arch("DARTS").cells, **shape)
    ).state_dict()
    state |= {"classifier.bias": biases, "classifier.weight": 0 * state["classifier.weight"]}
    torch.save({"state_dict": state, **more}, "c.pt")
    if not Path("set").exists():
        write_photos(Path("set"), classes, (1, 1))
    usual = ("--checkpoint", "c.pt", "--arch", "DARTS", "--data", "set", "--output", "s.json")
    assert infer.main(as_args(*usual, "--num-workers", 0, *flags)) == 0
    return json.loads(Path("s.json").read_text())


def test_imagenet_subset_is_scored_over_all_or_only_present_outputs():
    biases, classes = torch.zeros(1000), ["n01440764", "n02102040"]
    biases[217], biases[1] = math.log(3), math.log(999)  # In all, the exponentials sum to 2,000.
    result = score(biases, classes)
    assert (result["top1"], result["outputs"]) == (0, "all")
    assert result["loss"] == pytest.approx((math.log(2000) + math.log(2000 / 3)) / 2)
    result = score(biases, classes, "--outputs", "present")
    assert (result["top1"], result["outputs"]) == (50, "present")
    assert result["loss"] == pytest.approx((math.log(4) + math.log(4 / 3)) / 2)


def test_assumed_preprocessing_is_printed_and_stored_classes_are_used(capsys):
    class_to_idx = {f"c{i}": 99 - i for i in range(100)}
    result = score(torch.arange(100.0), ["c0"], "--std", "1,2,3", class_to_idx=class_to_idx)
    assert result["top1"] == 100
    assert "--mean 0.5071 0.4867 0.4408 --std 1 2 3" in capsys.readouterr().err
