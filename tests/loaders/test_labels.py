"""Tests of label files: text encodings, label spellings, and images listed in two splits."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdarts.config.options import DataOptions
from hvdarts.loaders.labels import overlap
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths, _find_splits
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import read_toml
from hvdarts.utils.text import encoded_as, read_text
from tests.loaders.layouts import png, write_file


def write_image(name):
    seed = list(str(name).encode())
    write_file(
        Path("set", name), png(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))
    )


def write_manifest(train, val, encoding="utf-8", header="path,label,split"):
    """Write set/manifest.csv and its images, with one row for each label in `train` and `val`."""
    rows = [(label, "train") for label in train] + [(label, "val") for label in val]
    for i in range(len(rows)):
        write_image(f"img/{i}.png")
    lines = [f'img/{i}.png,"{label}",{split}' for i, (label, split) in enumerate(rows)]
    write_file(Path("set/manifest.csv"), "\r\n".join([header, *lines]).encode(encoding))


def open_data(**flags):
    paths = DataPaths("set", **flags)
    return open_dataset(paths, paths.index())


def detect_layout(lenient=False, **flags):
    paths = DataPaths("set", **flags)
    index = paths.index()
    index.lenient = lenient
    return _find_splits(paths, index)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_tables_are_read_without_an_encoding_flag(encoding):
    write_manifest("猫犬" * 20, "猫犬", encoding)
    assert list(open_data().classes) == ["犬", "猫"]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("shift_jis", ["犬", "鳥"]), ("cp1251", ["кот", "пёс"]), ("cp1252", ["été", "über"])],
)
def test_other_encodings_are_refused_unless_the_flag_names_them(encoding, names):
    write_manifest(names, names, encoding)
    with pytest.raises(UsageError, match=r"manifest.csv, line 2.*UTF-8.*--encoding"):
        open_data()
    assert list(open_data(encoding=encoding).classes) == names


@pytest.mark.parametrize("name", ["utf-9", "base64", "rot13", "idna", "undefined", "", "a\0"])
def test_invalid_encoding_name_is_refused(name):
    write_manifest("ab", "ab")
    with pytest.raises(UsageError, match="is not an encoding of text"):
        open_data(encoding=name)


def test_byte_order_mark_overrides_the_encoding_flag_unless_lenient():
    Path("t").write_bytes("é".encode("utf-8-sig"))
    with encoded_as("cp1252"):
        assert read_text(Path("t"), 99) == "é"
    with encoded_as("cp1252", lenient=True):
        assert read_text(Path("t"), 99) == "ï»¿Ã©"


def test_config_file_must_be_unicode():
    Path("c.toml").write_bytes('data = "é"'.encode("utf-16"))
    assert read_toml(DataOptions, Path("c.toml")) == {"data": "é"}
    Path("c.toml").write_bytes('data = "é"'.encode("cp1252"))
    with pytest.raises(UsageError, match=r"Save it as UTF-8\.$"):
        read_toml(DataOptions, Path("c.toml"))


def test_stray_quote_that_would_swallow_rows_is_refused():
    write_manifest("ab" * 3, "ab")
    write_file(Path("set/manifest.csv"), b'path,label\nimg/0.png,"a\nimg/1.png,b\nimg/2.png,a"\n')
    with pytest.raises(UsageError, match=r"line 4: the label .* spans lines"):
        open_data()


@pytest.mark.parametrize(
    "value",
    [
        "NaN",
        "nan",
        "#N/A",
        "N/A",
        "NA",
        "NULL",
        "None",
        "<NA>",
        "#REF!",
        "#DIV/0!",
        "#NAME?",
        "#NV",
        "#¡VALOR!",
        "Err:502",
        "\\N",
        "?",
        "-",
        "\u2060",
    ],
)
def test_missing_value_label_is_refused_with_its_line(value):
    write_manifest(["cat", "dog", value], ["cat", "dog"])
    with pytest.raises(UsageError, match=r"line 4: the label .* missing value"):
        open_data()
    assert len(detect_layout(lenient=True).train().classes) == 3


@pytest.mark.parametrize("names", ["na none", "+ - ?", "A a", "1.1 1.10", "#1 C#", "1 1,000"])
def test_classes_that_only_resemble_missing_values_or_each_other_are_kept(names):
    write_manifest(names.split(), names.split())
    assert list(open_data().classes) == names.split()


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("cat", "CAT"),
        ("été", "e\u0301te\u0301"),
        ("cat", "ｃａｔ"),
        ("cat", "c\u00adat\u200e"),
        ("red fox", "red \xa0fox"),
        ("cat's", "cat’s"),
        ("3", "3.0"),
        ("3", "3,00"),
        ("3", "03"),
    ],
)
def test_look_alike_labels_are_merged_in_every_split(usual, other):
    write_manifest([usual, usual, other, "0"], [other, "0"])
    dataset = open_data()
    assert list(dataset.classes) == ["0", usual]
    assert (dataset.train.labels.tolist(), dataset.val.labels.tolist()) == ([1, 1, 1, 0], [1, 0])


def test_look_alike_folders_are_merged_unless_lenient():
    for name in ("cat/0", "cat/1", "Cat /2", "dog/3"):
        write_image(f"train/{name}.png")
    merged, stored = detect_layout().train(), detect_layout(lenient=True).train()
    assert (merged.classes, merged.labels.tolist()) == (["cat", "dog"], [0, 0, 0, 1])
    assert stored.classes == ["Cat ", "cat", "dog"]
    with pytest.raises(UsageError, match="--class-folders literal"):
        match_classes(merged, stored.classes, "")


def test_missing_value_label_in_parquet_is_refused():
    Path("set").mkdir()
    table = pa.table({"image": [b""] * 3, "label": ["cat", "dog", "nan"]})
    pq.write_table(table, "set/train-0.parquet")
    with pytest.raises(UsageError, match=r"parquet/2: the label 'nan'"):
        detect_layout().train()


@pytest.mark.parametrize(
    ("header", "refused"),
    [("path,prediction", True), ("path,label,confidence", True), ("path,label,prediction", False)],
)
def test_flat_folder_is_not_scored_against_predictions(header, refused):
    write_image("val/0.png")
    write_file(Path("labels.csv"), f"{header}\n0.png,cat" + ",1" * (header.count(",") - 1))
    if refused:
        with pytest.raises(UsageError, match="predictions"):
            detect_layout(val_labels="labels.csv").val()
    assert detect_layout(refused, val_labels="labels.csv").val().classes == ["cat"]


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize(
    "spelling",
    [
        "img/1.png",
        "./img//1.png",
        "img\\1",
        "x/../img/1.png",
        "{}/set/img/1.png",
        "link/1.png",
        "soft.png",
        "hard.png",
    ],
)
def test_one_file_in_two_splits_is_refused_however_it_is_spelled(split, spelling):
    write_manifest("ab", "ab")
    os.symlink("img", "set/link")
    os.symlink("img/1.png", "set/soft.png")
    os.link("set/img/1.png", "set/hard.png")
    with open("set/manifest.csv", "a") as file:
        file.write(f"\n{spelling.format(os.getcwd())},b,{split}")
    with pytest.raises(UsageError, match=r"line 6: .* is the training image on line 3"):
        open_data()
    assert len(detect_layout(lenient=True).train()) == 2


@pytest.mark.parametrize("max_entries", [0, 100])
@pytest.mark.parametrize(
    ("suffix", "label"), [("txt", " {}"), ("txt", ""), ("csv", ",{}")], ids=["caffe", "bare", "csv"]
)
def test_lists_that_share_a_file_are_refused_when_the_data_is_opened(
    suffix, label, max_entries, monkeypatch
):
    monkeypatch.setattr(overlap, "MAX_STAT_CALLS", max_entries)
    for split, names in {"train": "a/0 b/0", "val": "a/1 b/1", "test": "a/2 b/1"}.items():
        lines = [f"{name}.png{label.format(i)}" for i, name in enumerate(names.split())]
        write_file(Path(f"set/{split}.{suffix}"), "\n".join(lines))
        for name in names.split():
            write_image(f"{name}.png")
    with pytest.raises(UsageError, match=rf"test.{suffix}, line 2.*line 2 of set/val.{suffix}"):
        open_data()
