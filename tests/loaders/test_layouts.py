"""Tests that every supported layout gives the same data set, and that broken ones are refused."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdarts import train
from hvdarts.loaders.files import decode, listing
from hvdarts.loaders.labels.tables import read_labelled_list, read_table
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.layouts import parquet
from hvdarts.loaders.sets.scoring_splits import open_split
from hvdarts.models.provenance import Provenance
from hvdarts.tools import pack
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name
from tests.loaders import layouts
from tests.loaders.layouts import TRAIN, VAL, WNIDS, write_file
from tests.support import TINY, as_args, error_message_of, read_jsonl, train_in_process


def open_data(**paths):
    return open_dataset(DataPaths(**paths), DataPaths(**paths).index())


def decoded_pairs(source):
    """Return a split's decoded images and labels as sorted (bytes, label) pairs."""
    images = (np.asarray(decode.decode(source.read(i), exif=True)) for i in range(len(source)))
    return sorted(zip((image.tobytes() for image in images), source.labels.tolist(), strict=True))


def expected_pairs(images):
    """Return (pixels, label) pairs in the form of `decoded_pairs`, for comparison with it."""
    return sorted((pixels.tobytes(), label) for pixels, label in images)


@pytest.mark.parametrize("writer", layouts.WRITERS)
def test_every_layout_and_its_pack_give_the_same_data_set(writer):
    paths = layouts.write(writer, Path("set"))
    datasets = [open_data(**paths)]
    if paths["data"]:
        labels = ["--val-labels", paths["val_labels"]] if "val_labels" in paths else []
        assert (
            pack.main(as_args(paths["data"], "pack", "--shard-images", 10, "--workers", 1, *labels))
            == 0
        )
        datasets.append(open_data(data="pack"))
    for dataset in datasets:
        numbers = [str(i) for i in range(12)]
        assert list(dataset.classes) == (numbers if writer in layouts.WITHOUT_NAMES else WNIDS)
        assert (decoded_pairs(dataset.train), decoded_pairs(dataset.val)) == (
            expected_pairs(TRAIN),
            expected_pairs(VAL),
        )
        assert dataset.mirror == (writer is not layouts.idx)
        assert dataset.fingerprint == datasets[0].fingerprint


@pytest.mark.slow
def test_every_layout_trains_on_two_ranks(two_ranks):
    commands = []
    for i, writer in enumerate(layouts.WRITERS):
        paths = layouts.write(writer, Path(f"set{i}"))
        flags = [word for key, value in paths.items() if value for word in (flag_name(key), value)]
        commands.append(
            [
                "train",
                *TINY,
                *flags,
                "--layers",
                1,
                "--epochs",
                1,
                "--num-workers",
                1,
                "--save",
                f"run{i}",
            ]
        )
    ends, output = two_ranks(commands)
    assert ends == [None] * len(commands) and "Network: cifar" in output
    for i in range(len(commands)):
        assert [(row["step"], row["val_images"]) for row in read_jsonl(f"run{i}")] == [(3, 14)]


def test_unsplit_folder_holds_out_about_the_val_fraction(photos):
    dataset = open_data(data=str(photos / "train"), val_fraction=0.2)
    assert abs(len(dataset.val) - 0.2 * 63) < 2 * (0.2 * 0.8 * 63) ** 0.5
    names = [[source.name(i) for i in range(len(source))] for source in dataset.splits.values()]
    assert len({*names[0], *names[1]}) == len(names[0]) + len(names[1]) == 63
    moved = DataPaths(str(shutil.copytree(photos / "train", "moved")), val_fraction=0.2)
    run = record_dataset(Provenance(), dataset)
    assert decoded_pairs(open_split("val", moved, moved.index(), run).source) == decoded_pairs(
        dataset.val
    )
    assert len(open_split("val", moved, moved.index()).source) == 63


def test_validation_split_may_lack_classes():
    layouts.folders(Path("set"))
    shutil.rmtree(Path("set/val", WNIDS[0]))
    assert decoded_pairs(open_data(data="set").val) == expected_pairs(
        pair for pair in VAL if pair[1]
    )


def truncate(path, size):
    write_file(Path(path), Path(path).read_bytes()[:size])


class Exploit:
    """An object whose unpickling creates the folder "ran", which shows that a pickle ran code."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("writer", "spoil", "message"),
    [
        (layouts.tensorflow_list, lambda: next(Path("set").glob("*.txt")).unlink(), "--val-labels"),
        (
            layouts.tensorflow_list,
            lambda: truncate(next(Path("set").glob("*.txt")), 50),
            "images 1 to 5",
        ),
        (layouts.unpacked_devkit, lambda: Path("set/kit/meta.mat").unlink(), "meta.mat"),
        (
            layouts.official_tars,
            lambda: truncate("set/ILSVRC2012_img_train.tar", 20480),
            "cut short",
        ),
        (
            layouts.webdataset,
            lambda: Path("set/imagenet1k-train-0001.tar").unlink(),
            "2 of the 3 shards",
        ),
        (
            layouts.webdataset,
            lambda: Path("set/imagenet1k-train-0002.tar").unlink(),
            "counts 36 images",
        ),
        (
            layouts.parquet,
            lambda: Path("set/data/train-00001-of-00002.parquet").unlink(),
            "1 of the 2",
        ),
        (layouts.parquet, lambda: truncate("set/data/train-00001-of-00002.parquet", 99), "damaged"),
        (layouts.idx, lambda: truncate("set/MNIST/raw/t10k-labels-idx1-ubyte", 12), "cut short"),
        (
            layouts.cifar10_binary,
            lambda: truncate("set/data_batch_2.bin", 4000),
            "data_batch_2.bin",
        ),
        (layouts.cifar100, lambda: write_file(Path("set/train"), pickle.dumps(Exploit())), "mkdir"),
        (layouts.manifest, lambda: Path("set/img/train,3.Png").unlink(), "line 5"),
        (layouts.caffe, lambda: write_file(Path("set/val.txt"), "\n\na.jpg\n"), "line 3"),
        (layouts.caffe_val_list, lambda: truncate("set/val.txt", 31), "no label for"),
        (layouts.folders, lambda: Path("set/train/empty").mkdir(), "no training images for empty"),
    ],
)
def test_broken_layout_is_refused_with_its_cause(writer, spoil, message):
    paths = layouts.write(writer, Path("set"))
    spoil()
    with pytest.raises(UsageError, match=message):
        open_data(**paths)
    assert os.listdir() == ["set"]


def test_large_parquet_files_are_refused_until_packed(monkeypatch, capsys):
    monkeypatch.setattr(parquet, "MAX_BYTES_IN_MEMORY", 0)
    layouts.parquet(Path("my set"))
    assert "hvdarts pack 'my set' 'my set-pack'" in error_message_of(
        capsys, train.main, *TINY, "--data", "my set"
    )
    assert pack.main(["my set", "my set-pack"]) == 0
    train_in_process(*TINY, "--data", "my set-pack", "--max-steps", 1)


def test_heic_images_without_the_plug_in_are_refused_with_their_count(monkeypatch):
    layouts.folders(Path("set"))
    write_file(Path("set/train", WNIDS[0], "a.HEIC"), "")
    monkeypatch.setattr("hvdarts.loaders.sets.detection.readable_formats", lambda: ("JPEG",))
    with pytest.raises(UsageError, match=r"1 HEIC images.*extra heic.*pillow-heif"):
        open_data(data="set")


def test_listing_cache_lists_only_changed_folders_again(monkeypatch):
    layouts.folders(Path("set"))
    Path("set/train", WNIDS[1], "loop").symlink_to("..")
    for folder, _, _ in os.walk("set"):
        os.utime(folder, (1e9, 1e9))
    assert len(open_data(data="set").train) > 0
    Path("set/train", WNIDS[1], "loop").unlink()
    os.utime(Path("set/train", WNIDS[1]), (2e8, 2e8))
    first, listed, real = open_data(data="set"), [], listing.list_folder
    monkeypatch.setattr(
        listing, "list_folder", lambda folder: listed.append(folder.name) or real(folder)
    )
    assert open_data(data="set").fingerprint == first.fingerprint and listed == []
    write_file(Path("set/train", WNIDS[3], "new.jpg"), "")
    next(Path("set/val", WNIDS[5]).iterdir()).unlink()
    changed = open_data(data="set")
    assert (len(changed.train), len(changed.val), listed) == (37, 13, [WNIDS[3], WNIDS[5]])
    write_file(DataPaths("set").index().path, "damaged")
    assert open_data(data="set").fingerprint == changed.fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/nowhere")
    assert open_data(data="set").fingerprint == changed.fingerprint


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.jpg,cat\nb c.jpg,dog\n",
        "My photos\n\nsep=;\nImage_ID ; Category ; notes\n\na.jpg ; cat ; x\n;;\nb c.jpg;dog\n",
        "a.jpg\tcat\rb c.jpg\tdog",
        '"label", "file"\n"cat", "a.jpg"\n"dog", "b c.jpg"',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tables_are_read_whatever_their_delimiter_title_and_encoding(text, encoding):
    Path("t.csv").write_bytes(text.encode(encoding))
    assert [(e.name, e.label) for e in read_table(Path("t.csv"))] == [
        ("a.jpg", "cat"),
        ("b c.jpg", "dog"),
    ]


@given(
    st.sampled_from(["", "path,label\n", "a.jpg 1\n"]), st.text('a.jpg1,; "\n\r\0\t#é') | st.text()
)
def test_arbitrary_text_gives_entries_or_a_usage_error(start, text):
    Path("t.csv").unlink(missing_ok=True)  # On ext4, rewriting a file waits for the disk.
    Path("t.csv").write_bytes((start + text).encode())
    for read in (read_table, read_labelled_list):
        try:
            assert all(entry.name and entry.label for entry in read(Path("t.csv")) or [])
        except UsageError as error:
            assert "t.csv, line" in str(error)


def test_manifest_finds_files_in_any_unicode_normalisation():
    Path("set").mkdir()
    for width, name in enumerate(("e\u0301.jpg", "\xf1.jpg", "c.jpg"), 8):
        Image.new("RGB", (width, 8)).save(f"set/{name}")
    rows = "\xe9.jpg,cat\0,train\nn\u0303.jpg,dog,train\nc.jpg,\x1b[32mcat\x1b[0m,val\n"
    Path("set/m.csv").write_text("path,label,split\n" + rows)
    paths = DataPaths("set/m.csv")
    dataset = open_dataset(paths, paths.index())
    assert (list(dataset.classes), len(dataset.train)) == (["cat", "dog"], 2)


def test_split_column_is_not_mistaken_for_labels():
    Path("m.csv").write_text("path,split\na.jpg,train\nb.jpg,val\n")
    with pytest.raises(UsageError, match="line 1: no column of labels"):
        read_table(Path("m.csv"))
