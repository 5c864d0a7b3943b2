"""Tests that the folders, tables and archives of public data sets are interpreted correctly."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

from hvdarts.loaders.files import decode
from hvdarts.loaders.files.source import FileStore
from hvdarts.loaders.sets.datasets import SplitPlan, open_dataset, split_dataset
from hvdarts.loaders.sets.detection import DataPaths, _find_splits
from hvdarts.loaders.sets.scoring_splits import open_split
from hvdarts.models.provenance import BY_RANK, DataRecord, Provenance, SplitRecord
from hvdarts.utils.errors import UsageError
from hvdarts.utils.parallel import forked_map
from tests.loaders.layouts import png, tar_of, write_file

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3), np.uint8)
RNG = np.random.default_rng(1)


def random_png():
    """Return a new random PNG. Images must differ, since copies in two splits are refused."""
    return png(RNG.integers(0, 256, (8, 8, 3), np.uint8))


def write_tree(folders, files=()):
    """Write two images into each of the space-separated `folders` of set/, and then `files`."""
    for folder in folders.split():
        for name in ("0.jpg", "1.jpg"):
            write_file(Path("set", folder, name), random_png())
    for name, text in dict(files).items():
        write_file(Path("set", name), text)


def pets(*folders):
    """Return a space-separated list with cat/ and dog/ inside each of `folders`."""
    return " ".join(f"{folder}/{name}" for folder in folders for name in ("cat", "dog"))


def first_release(fingerprint):
    """Return the provenance of a run from the first release, which recorded only a fingerprint."""
    return Provenance(DataRecord(fingerprint), SplitRecord(rule=BY_RANK))


def open_data(data="set", trained_on=None, **flags):
    paths = DataPaths(data, **flags)
    return open_dataset(paths, paths.index(), trained_on and first_release(trained_on))


def read_literally():
    """Open set/ as the first release did, with every folder a class and no checks."""
    paths = DataPaths("set", class_folders="literal")
    index = paths.index()
    index.lenient = True
    return split_dataset(paths, index, SplitPlan(BY_RANK))


def classes_of(source):
    return [source.classes[label] for label in source.labels]


def classes_and_sizes(dataset):
    return " ".join(dataset.classes), len(dataset.train), len(dataset.val)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (pets("set_train", "set_val"), ("cat dog", 4, 4)),
        (pets("TRAIN", "TEST"), ("cat dog", 4, 4)),
        (pets("trainset", "TestingData"), ("cat dog", 4, 4)),
        (pets("train/train", "val/val"), ("cat dog", 4, 4)),
        (pets("train/images", "val/images"), ("cat dog", 4, 4)),
        (
            pets("seg_train/seg_train", "seg_test/seg_test") + " seg_pred/seg_pred",
            ("cat dog", 4, 4),
        ),
        (pets("asl_train/asl_train") + " asl_test/asl_test", ("cat dog", 2, 2)),
        ("train.X1/cat train.X2/dog val.X/cat", ("cat dog", 4, 2)),
        ("cat/train cat/val dog/train", ("cat dog", 4, 2)),
        (
            "a/attic a/arena/hockey a/arena/rodeo b/barn",
            ("arena/hockey arena/rodeo attic barn", 4, 4),
        ),
        ("train/a/attic train/b/barn val/barn", ("attic barn", 4, 2)),
        (pets("part1", "part_2"), ("cat dog", 6, 2)),
        (pets("images", "segmentations"), ("cat dog", 2, 2)),
        ("bus car train", ("bus car train", 3, 3)),
        ("freight_train/a cat/b dog/c", ("cat dog freight_train", 3, 3)),
        ("mask no_mask", ("mask no_mask", 2, 2)),
    ],
)
def test_split_wrapper_and_grouping_folders_are_not_taken_for_classes(folders, expected):
    write_tree(folders)
    # One folder in each class is one group, which cannot be divided.
    dataset = open_data(group_by="none" if "freight" in folders else None)
    if dataset.held_out:
        assert classes_and_sizes(dataset)[0] == expected[0]
        assert len(dataset.train) + len(dataset.val) == sum(expected[1:])
    else:
        assert classes_and_sizes(dataset) == expected
    for source in dataset.splits.values():
        assert all(f"{name}/" in source.name(i) for i, name in enumerate(classes_of(source)))


def test_ambiguous_nested_folders_need_class_folders():
    write_tree(pets("photo", "sketch"))
    with pytest.raises(UsageError, match=r"outer \(photo\), inner \(cat\) or both \(photo/cat\)"):
        open_data()
    for level, classes in {
        "outer": "photo sketch",
        "inner": "cat dog",
        "both": "photo/cat photo/dog sketch/cat sketch/dog",
    }.items():
        dataset = open_data(class_folders=level)
        assert (classes_and_sizes(dataset)[0], dataset.notes) == (classes, [])


@pytest.mark.parametrize(
    ("folders", "rows", "message"),
    [
        ("train_images test_images", "", "sound like splits"),
        ("images masks", "", "sound like splits"),
        ("cat dog nan", "", "label was missing"),
        ("a b", "a/0.jpg,x a/1.jpg,y", "line 3.*--class-folders none"),
        ("a b c", "a/0.jpg,x b/0.jpg,x c/0.jpg,y", "line 3.*--class-folders none"),
        ("a b", "a/0.jpg,b b/0.jpg,a", "line 2.*--class-folders none"),
        ("a b", "a/0.jpg,x a/1.jpg,", "line 3.*missing"),
    ],
)
def test_suspicious_class_folders_are_refused_until_confirmed(folders, rows, message):
    write_tree(
        folders, {"metadata.csv": "\n".join(["file_name,label", *rows.split()])} if rows else {}
    )
    with pytest.raises(UsageError, match=f"{message}.*--class-folders outer"):
        open_data()
    assert list(open_data(class_folders="outer").classes) == sorted(folders.split())


@pytest.mark.parametrize("column", ["label\na/0.jpg,x\nb/0.jpg,y", "text\na/0.jpg,x\na/1.jpg,y"])
def test_table_that_does_not_contradict_the_folders_is_ignored(column):
    write_tree("a b", {"metadata.csv": f"file_name,{column}"})
    assert list(open_data().classes) == ["a", "b"]


@pytest.mark.parametrize("folders", [pets("set_train", "set_val"), "a/attic a/aviary b/barn"])
def test_stored_run_keeps_its_interpretation_of_the_folders(folders):
    write_tree(folders)
    stored = read_literally()
    assert list(stored.classes) == sorted(os.listdir("set"))
    assert open_data(trained_on=stored.fingerprint).fingerprint == stored.fingerprint
    assert (
        open_data(trained_on="other data").fingerprint
        == open_data().fingerprint
        != stored.fingerprint
    )


def test_stored_run_is_scored_on_its_held_out_images_despite_splits_in_the_table():
    rows = [
        f"{s}/{i}.jpg,{name}" for s in ("train", "val") for i, name in enumerate(("cat", "dog"))
    ]
    write_tree("train val", {"labels.csv": "\n".join(["path,label", *rows])})
    assert [open_data().val.name(i) for i in (0, 1)] == ["val/0.jpg", "val/1.jpg"]
    stored, paths = read_literally(), DataPaths("set")
    scored = open_split("val", paths, paths.index(), first_release(stored.fingerprint)).source
    assert scored.rows.tolist() == stored.val.rows.tolist()


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "images/cat/0.jpg\nimages/dog/0.jpg", "val.txt": "images\\dog\\1.jpg"},
        {"meta/train.txt": "cat/0\ndog/0\n", "meta/test.txt": "dog/1\n"},
        {"TrainImages.txt": "cat/0.jpg\ndog/0.jpg", "TestImages.txt": "dog/1.jpg"},
        {
            "images.txt": "1 cat/0.jpg\n2 dog/1.jpg\n3 dog/0.jpg",
            "train_test_split.txt": "1 1\n2 0\n3 1",
            "parts/parts.txt": "1 beak",
        },
    ],
)
def test_lists_without_labels_define_the_splits(files):
    write_tree(pets("images"), files)
    dataset = open_data()
    assert classes_and_sizes(dataset) == ("cat dog", 2, 1)
    assert (dataset.val.name(0), classes_of(dataset.val)) == ("images/dog/1.jpg", ["dog"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\n0.jpg,y\n1.jpg,x\n"),
        ("metadata.jsonl", '{"file_name": "0.jpg", "label": "y"}\n{"label": "x", "file": "1.jpg"}'),
        ("_classes.csv", "filename, w, x, y\n0.jpg, 0, 0, 1\n1.jpg, 0, 1, 0\n"),
        ("_classes.csv", "filename, x, y\n0.jpg, 0, 1\n1.jpg, 1, 0\n"),
    ],
)
def test_table_in_each_split_folder_gives_the_labels(name, text):
    write_tree(
        "train valid test", {f"{split}/{name}": text for split in ("train", "valid", "test")}
    )
    test = _find_splits(DataPaths("set"), DataPaths("set").index()).test()
    for source in (*open_data().splits.values(), test):
        assert (source.name(0), classes_of(source)) == ("0.jpg", ["y", "x"])
    assert test.store.root.name == "test"


@pytest.mark.parametrize(
    ("folders", "files", "message"),
    [
        ("train", {"train/_classes.csv": "filename,a,b\n0.jpg,1,0\n1.jpg,1,1"}, "line 3.*one 1"),
        ("train", {"train/metadata.jsonl": "[1]"}, "line 1"),
        ("images", {"train.txt": "images/0.jpg"}, "line 1.*no class folder"),
        (pets("train_a", "train_b", "val"), {}, "several folders for one split"),
        ("", {"photos.tar.gz": ""}, "photos.tar.gz, unpack"),
        ("", {"a.npz": "PK"}, "a.npz is damaged"),
    ],
)
def test_unreadable_layout_is_refused_with_its_cause(folders, files, message):
    write_tree(folders, files)
    with pytest.raises(UsageError, match=message):
        open_data()


def test_labels_merge_only_if_equal_after_unicode_normalisation():
    labels = ["\xe9t\xe9", "e\u0301te\u0301", "猫", "犬"]
    rows = [f"{'ab'[i // 2]}/{i % 2}.jpg,{label}" for i, label in enumerate(labels)]
    write_tree("a b", {"labels.csv": "\n".join(["path,label", *rows])})
    assert list(open_data().classes) == ["\xe9t\xe9", "犬", "猫"]


def test_predictions_are_trained_on_only_when_named_and_never_scored_on():
    rows = "".join(f"set/{name}/{i}.jpg,{name},0.9,\n" for name in ("cat", "dog") for i in (0, 1))
    write_tree(
        "cat dog", {"labels.csv": f"path,label,probability,error\n{rows}gone.jpg,,,empty file\n"}
    )
    assert "not read as labels" in open_data().notes[0]
    with pytest.raises(UsageError, match=r"predictions.*--val-dir"):
        open_data("set/labels.csv")
    for name in ("cat", "dog"):
        write_file(Path("true", name, "0.jpg"), png(PIXELS[1]))
    named = open_data("set/labels.csv", val_dir="true")
    assert classes_and_sizes(named) == ("cat dog", 4, 2) and "predictions" in named.notes[0]


def test_named_pipe_is_reported_and_never_blocks():
    write_tree("cat dog")
    os.mkfifo("set/cat/x.png")
    assert (
        classes_and_sizes(open_data()) == ("cat dog", 2, 2)
        and "set/cat/x.png" in open_data().notes[0]
    )
    os.symlink("set/cat/x.png", "link.png")
    with pytest.raises(ValueError, match="not a regular file"):
        FileStore(Path()).read(0, "link.png")


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ("a.jpg a.cls=3 b.jpg b.cls=5 a.jpg a.cls=7", "3 5 7"),
        ("a.cls=3 a.jpg a.cls=5 a.jpg", "3 5"),
        ("v1.0/a.rgb.jpg v1.0/a.cls=3 b.jpg b.mask.png b.cls=5", "3 5"),
        ("a.1.jpg a.1.cls=3 a.2.jpg a.2.cls=5", "3 5"),
        ("a.jpg b.jpg b.cls=5 a.cls=3", "3 5"),
        ('a.jpg a.json={"label":2} b.jpg b.json={"label":0}', "2 0"),
        ('a.jpg a.json={"label":"dog"} b.jpg b.json={"label":"cat"}', "dog cat"),
    ],
)
def test_webdataset_images_get_the_label_of_their_sample(members, expected):
    parts = (member.partition("=") for member in members.split())
    write_file(
        Path("set/val-0.tar"),
        tar_of((name, text.encode() or random_png()) for name, _, text in parts),
    )
    paths = DataPaths("set")
    assert classes_of(open_split("val", paths, paths.index()).source) == expected.split()


def test_parquet_labels_may_be_text():
    Path("set").mkdir()
    for split, labels in (("train", ["dog", "cat", None]), ("valid", ["dog"])):
        table = pa.table({"image": [random_png() for _ in labels], "label": labels})
        pq.write_table(table, f"set/{split}-0.parquet")
    dataset = open_data()
    assert (dataset.train.labels.tolist(), dataset.val.labels.tolist()) == ([1, 0], [1])
    assert "1 of the 3 rows" in dataset.notes[0]


def test_zip_file_is_read_in_place_by_forked_workers():
    with zipfile.ZipFile("set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for folder, pixels in zip(pets("pets/train", "pets/val").split(), PIXELS, strict=True):
            archive.writestr(f"{folder}/0.png", png(pixels))
        archive.writestr("__MACOSX/pets/train/cat/._0.png", "")
    dataset = open_data("set.zip")
    assert classes_and_sizes(dataset) == ("cat dog", 2, 2)
    assert list(forked_map(dataset.val.read, [0, 1], 2)) == [png(PIXELS[2]), png(PIXELS[3])]


LABELS, SPLITS = np.array([1, 2, 0, 1]), {"train": PIXELS, "test": 255 - PIXELS}
PLANES = {split: pixels.transpose(0, 3, 1, 2) for split, pixels in SPLITS.items()}


def medmnist():
    labels = dict.fromkeys(("train_labels", "val_labels"), LABELS[:, None])
    np.savez("set/a.npz", train_images=SPLITS["train"], val_images=SPLITS["test"], **labels)


def keras():
    images = {f"x_{split}": planes for split, planes in PLANES.items()}
    np.savez("set/a.npz", **images, y_train=LABELS, y_test=np.eye(3)[LABELS])


def svhn():
    for split, pixels in SPLITS.items():
        arrays = {"X": np.stack(list(pixels), axis=-1), "y": [[1], [2], [10], [1]]}
        scipy.io.savemat(f"set/{split}_32x32.mat", arrays)


def stl():
    for split, planes in PLANES.items():
        write_file(
            Path(f"set/{split}_X.bin"), b"".join(p.tobytes("F") for image in planes for p in image)
        )
        write_file(Path(f"set/{split}_y.bin"), bytes([2, 3, 1, 2]))


def downsampled():
    for name, planes in zip(("train_data_batch_1", "val_data"), PLANES.values(), strict=True):
        content = {"data": planes.reshape(4, -1), "labels": [2, 3, 1, 2]}
        write_file(Path("set", name), pickle.dumps(content))


@pytest.mark.parametrize("write", [medmnist, keras, svhn, stl, downsampled])
def test_array_formats_keep_their_axes_and_labels(write):
    Path("set").mkdir()
    write()
    dataset = open_data()
    for source, pixels in zip(dataset.splits.values(), SPLITS.values(), strict=True):
        assert source.labels.tolist() == [1, 2, 0, 1]
        images = [np.asarray(decode.decode(source.read(i), exif=False)) for i in range(4)]
        np.testing.assert_array_equal(images, pixels)
    assert dataset.mirror == (write is not svhn)
