"""Tests that related images, such as a patient's photos or copies of a file, stay in one split."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hvdarts.loaders.files.source import ArrayStore, ImageSource, NameList
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import DataPaths
from hvdarts.loaders.sets.group_hold_out import describe_groups, divide_by_group, hold_out_by_group
from hvdarts.loaders.sets.held_out import hold_out_by_name
from hvdarts.loaders.sets.scoring_splits import open_split
from hvdarts.loaders.sets.stale_packs import describe_staleness
from hvdarts.models.provenance import Provenance
from hvdarts.tools import pack
from hvdarts.utils.errors import UsageError
from tests.support import as_args

CLASSES = ("benign", "malign")


def write_image(path):
    """Write a tiny image whose pixels depend on its path, so that no two are copies."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(str(path).encode())).integers(0, 255, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(path, "PNG")


def write_patients(template, patients=range(20), photos=3):
    """Write each patient's photos, and return a (path, class, patient) row for each photo."""
    rows = []
    for patient in patients:
        for photo in range(photos):
            label = CLASSES[patient % 2]
            rows.append((template.format(label=label, p=patient, i=photo), label, patient))
            write_image(rows[-1][0])
    return rows


def write_table(path, header, lines):
    Path(path).write_text("\n".join([header, *lines]) + "\n")


def open_data(data="d", run=None, **options):
    paths = DataPaths(data, **{"val_fraction": 0.3} | options)
    return open_dataset(paths, paths.index(), run)


def names(source):
    return set(map(source.name, range(len(source))))


def patients_of(source):
    """Return the patients of a split whose files are named like p7-1.png, in any folder."""
    return {Path(name).name.split("-")[0] for name in names(source)}


def assert_whole_patients(dataset, patients=20):
    train, val = patients_of(dataset.train), patients_of(dataset.val)
    assert not train & val and len(train | val) == patients
    assert len(dataset.train.used_classes()) == len(dataset.val.used_classes()) == 2


images_with_relations = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(1, 60)), min_size=2, max_size=40
)


def make_source(images):
    """Return a split from (class, group, content) triples. Group 0 is no group."""
    labels, groups, contents = np.array(images).T
    return ImageSource(
        NameList.from_strings(f"{i}.png" for i in range(len(images))),
        ["a", "b", "c"],
        labels.astype(np.int32),
        ArrayStore(np.zeros(0)),
        hashes=np.column_stack([contents, contents]),
        groups=groups if groups.any() else None,
    )


@given(images_with_relations, st.floats(0.01, 0.99), st.floats(0.01, 0.99), st.floats(0.01, 0.99))
def test_no_group_and_no_copy_is_ever_in_two_splits(images, test_share, val_share, alpha_share):
    rest, test = hold_out_by_group(make_source(images), test_share)
    train, val = hold_out_by_group(rest, val_share, level=1)
    weights, alpha = divide_by_group(train, alpha_share)
    parts = [[images[row] for row in part.rows] for part in (test, val, weights, alpha)]
    assert sum(map(len, parts)) == len(images)
    assert {label for label, _, _ in parts[2]} == {label for label, _, _ in images}
    splits_of_group = Counter(g for part in parts for g in {group for _, group, _ in part} - {0})
    assert set(splits_of_group.values()) <= {1}
    copies = Counter(content for _, _, content in images)
    splits_of_file = Counter(c for part in parts for c in {content for _, _, content in part})
    # Five copies may be a placeholder, such as a "not found" picture.
    assert all(count == 1 or copies[content] >= 5 for content, count in splits_of_file.items())


def test_shares_come_out_as_asked_and_new_groups_move_no_others():
    images = [
        (patient % 2, patient, 10 * patient + i) for patient in range(1, 1001) for i in range(5)
    ]
    held = names(hold_out_by_group(make_source(images), 0.2)[1])
    assert len(held) == pytest.approx(1000, abs=3 * 5 * (1000 * 0.2 * 0.8) ** 0.5)
    fewer = names(hold_out_by_group(make_source(images[:2500]), 0.2)[1])
    assert fewer == {name for name in held if int(name[:-4]) < 2500}
    assert np.bincount(divide_by_group(make_source(images), 0.3)[1].labels).tolist() == [750, 750]


def test_unrelated_images_are_held_out_as_before_groups_existed():
    source = make_source([(i % 3, 0, i + 1) for i in range(90)])
    assert names(hold_out_by_group(source, 0.2)[1]) == names(hold_out_by_name(source, 0.2)[1])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("patient_id,path,label", "P{p},{path},{label}"),
        ("Ward 3 export\n\nFile Name;Class;Subject ID", "{path};{label};{spelled}"),
        ("path\tlabel\tlesion\tPatientID", "{path}\t{label}\t{path}\t{p}"),
        ("path,label,lesion,lesion_id", "{path},{label},mole,L{p}"),
        ("path,label,patient,lesion_id", "{path},{label},NaN,L{p}"),
        ("path,benign,malign,video", "{path},{is_benign},{is_malign},v{p}"),
    ],
)
def test_a_column_with_a_usual_name_groups_the_images(header, row):
    lines = []
    for i, (path, label, p) in enumerate(write_patients("d/images/p{p}-{i}.png")):
        spelled = (f"{p}", f"{p}.0", f" 00{p}")[i % 3]
        one_hot = {"is_benign": 1 - p % 2, "is_malign": p % 2}
        lines.append(row.format(path=path[2:], label=label, p=p, spelled=spelled, **one_hot))
    write_table("d/labels.csv", header, lines)
    dataset = open_data("d/labels.csv")
    assert_whole_patients(dataset)
    counts = len(patients_of(dataset.train)), len(patients_of(dataset.val))
    expected = "Groups: {} for training and {} for validation, by the column".format(*counts)
    assert describe_groups(dataset)[0].startswith(expected)
    ungrouped = open_data("d/labels.csv", group_by="None")
    assert patients_of(ungrouped.train) & patients_of(ungrouped.val)


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("d/{label}/patient_{p}/p{p}-{i}.png", {}),
        ("d/{label}/images/{p}/visit{i}/p{p}-{i}.png", {"class_folders": "outer"}),
        ("d/{label}/p{p}-photo_jpg.rf.{i}a{i}f.jpg", {}),
        ("d/{label}/video{p}_part1/p{p}-{i}.png", {}),
        ("d/{label}/p{p}-{i}.png", {"group_by": r"p(\d+)-"}),
        ("d/who{p}/{label}/p{p}-{i}.png", {"class_folders": "inner", "group_by": "folder"}),
    ],
)
def test_folders_and_file_names_group_the_images_in_a_pack_too(template, options):
    write_patients(template)
    dataset = open_data(**options)
    assert_whole_patients(dataset)
    flags = [text for key, value in options.items() for text in (f"--{key}", value)]
    assert pack.main(as_args("d", "p", "--val-fraction", 0.3, "--workers", 1, *flags)) == 0
    shutil.rmtree("d")
    assert names(open_data("p").val) == names(dataset.val)
    assert_whole_patients(open_data("p", val_from_train=0.4), len(patients_of(dataset.train)))


def test_any_column_can_be_named_also_in_json_lines_parquet_and_beside_class_folders():
    import pyarrow
    import pyarrow.parquet

    rows = write_patients("d/{label}/p{p}-{i}.png")
    write_table("d/metadata.csv", "file_name,Tier Nr.", [f"{Path(r[0]).stem},{r[2]}" for r in rows])
    assert_whole_patients(open_data(group_by="tier_nr"))
    with pytest.raises(
        UsageError, match=r"--group-by animal .*metadata.csv are file_name, Tier Nr"
    ):
        open_data(group_by="animal")
    with pytest.raises(UsageError, match="neither a column nor a regular expression"):
        open_data(group_by="p(")
    objects = [{"path": path, "label": label, "case": p} for path, label, p in rows]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, objects)))
    assert_whole_patients(open_data("rows.jsonl"))
    objects = [{"image": Path(row.pop("path")).read_bytes()} | row for row in objects]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), "rows.parquet")
    dataset = open_data("rows.parquet")
    train, val = ({rows[row][2] for row in part.rows} for part in dataset.splits.values())
    assert val and not train & val


def test_copies_of_a_file_are_held_out_together():
    for path, _, p in write_patients("d/{label}/p{p}-0.png", photos=1):
        for copy in range(1, 4):
            shutil.copy(path, Path(path).with_name(f"p{p}-{copy}.png"))
    dataset = open_data()
    assert_whole_patients(dataset)
    assert len(dataset.train) + len(dataset.val) == 80
    with pytest.raises(UsageError, match=r"has copies .* without --group-by none"):
        open_data(group_by="none")


def test_a_class_with_one_group_is_refused_unless_it_is_left_out():
    write_patients("d/{label}/patient{p}/p{p}-{i}.png")
    write_patients("d/rare/patient{p}/p{p}-{i}.png", [50])
    with pytest.raises(UsageError, match=r"too few groups to divide: rare\..*--group-by none"):
        open_data()
    Path("common.txt").write_text("benign\nmalign\n")
    assert_whole_patients(open_data(classes="common.txt"))
    assert len(open_data(group_by="none").classes) == 3


def test_a_group_in_two_of_the_users_splits_is_a_leak():
    template = "d/%s/{label}/patient{p}/%s{p}-{i}.png"
    write_patients(template % ("train", "p"))
    write_patients(template % ("val", "p"), range(20, 40))
    write_patients(template % ("test", "p"), range(40, 60))
    for split, patient in (("val", 0), ("test", 1), ("test", 21)):
        write_patients(template % (split, "stray"), [patient], photos=1)
    dataset = open_data(val_fraction=0.1)
    assert len(dataset.val) == 60 and "stray0-0.png" in dataset.notes[-1]
    run, paths = record_dataset(Provenance(), dataset), DataPaths("d")
    assert len(open_data(run=run, val_fraction=0.1).val) == 60
    for split in ("val", "test"):
        scored = open_split(split, paths, paths.index(), run)
        assert len(scored.source) == 60 and not scored.data_changed
    write_patients(template % ("val", "stray"), range(10), photos=1)
    with pytest.raises(UsageError, match=r"10 of the 70 .* same groups .*--group-by none"):
        open_data(val_fraction=0.1)
    with pytest.raises(UsageError, match="same groups"):
        open_split("val", paths, paths.index(), run)
    assert len(open_split("val", replace(paths, group_by="none"), paths.index(), run).source) == 70


def test_a_stored_run_keeps_its_split():
    write_patients("d/{label}/patient{p}/p{p}-{i}.png")
    ungrouped = open_data(group_by="none")
    run = record_dataset(Provenance(), ungrouped)
    reading = {key: value for key, value in run.splits.reading.items() if key != "group_by"}
    before_groups = replace(run, splits=replace(run.splits, reading=reading, rule=2))
    for group_by in (None, "none"):
        assert names(open_data(run=before_groups, group_by=group_by).val) == names(ungrouped.val)
    with pytest.raises(UsageError, match="with --group-by none, and keeps that split"):
        open_data(run=before_groups, group_by="folder")

    grouped = open_data()
    write_patients("d/{label}/patient{p}/p{p}-later{i}.png")
    changed = open_data(run=record_dataset(Provenance(), grouped))
    assert_whole_patients(changed)
    assert patients_of(changed.val) == patients_of(grouped.val)
    assert len(changed.val) == 2 * len(grouped.val)


@pytest.mark.parametrize("labels", [CLASSES, ("0", "1")])
def test_a_manifests_folders_are_groups_whatever_its_labels_are(labels):
    rows = write_patients("d/{label}/patient_{p}/p{p}-{i}.png")
    lines = [f"{path[2:]},{labels[p % 2]}" for path, _, p in rows]
    lines[0] = f"{rows[0][0][2:]},{labels[1]}"  # A corrected label.
    write_table("d/labels.csv", "path,label", lines)
    assert_whole_patients(open_data())


def test_a_stray_folder_leaves_the_other_images_their_groups():
    write_patients("d/{label}/p{p}-photo_jpg.rf.{i}a{i}f.jpg")
    write_image("d/benign/new/p20-0.png")
    assert_whole_patients(open_data(), 21)


@pytest.mark.parametrize(
    ("template", "header", "cell"),
    [
        ("d/{label}/p{p}-{i}.png", "file_name,patient_id", "{path.parent.name}/{path.name}"),
        ("d/images/{label}/p{p}-{i}.png", "file_name,patient_id", "raw/{path.name}"),
        ("d/{label}/p{p}-{i}.png", "isic_id,patient_id", "{path.stem}"),
    ],
)
def test_a_table_beside_class_folders_gives_the_groups(template, header, cell):
    rows = write_patients(template)
    lines = [f"{cell.format(path=Path(path))},P{p}" for path, _, p in rows]
    write_table("d/metadata.csv", header, lines)
    assert_whole_patients(open_data())
    write_table("d/metadata.csv", header, ["other,P1"])
    with pytest.raises(UsageError, match=r"rows name none of the images.*--group-by none"):
        open_data()


def test_a_shared_patient_is_found_in_any_layout_of_splits():
    rows = write_patients("d/{label}/train/p{p}-{i}.png") + write_patients(
        "d/{label}/val/v{p}-{i}.png"
    )
    write_table("d/metadata.csv", "file_name,patient", [f"{path[2:]},{p}" for path, _, p in rows])
    rows = write_patients("e/train/{label}/p{p}-{i}.png")
    write_table("e/metadata.csv", "file_name,patient", [f"{path[2:]},{p}" for path, _, p in rows])
    lines = [f"{path[6:]},{label},{p}" for path, label, p in write_patients("e/val/v{p}-{i}.png")]
    write_table("labels.csv", "file_name,label,patient", lines)
    for data, labels in (("d", None), ("e", "labels.csv")):
        with pytest.raises(UsageError, match=r"60 of the 60 .* same groups"):
            open_data(data, val_fraction=0.1, val_labels=labels)


def test_test_images_of_validation_patients_are_refused_and_other_data_needs_no_groups():
    write_patients("d/train/{label}/p{p}-{i}.png")
    write_patients("d/val/{label}/p{p}-{i}.png", range(20, 30))
    write_patients("d/test/{label}/p{p}-later{i}.png", range(22, 32))
    run = record_dataset(Provenance(), open_data(val_fraction=0.1, group_by=r"p(\d+)-"))
    with pytest.raises(UsageError, match=r"24 of the 30 test images .* as validation images"):
        open_split("test", DataPaths("d"), DataPaths("d").index(), run)
    write_patients("other/{label}/{p}_{i}.png")
    assert len(open_split("val", DataPaths("other"), DataPaths("other").index(), run).source) == 60


def test_a_pack_that_lacks_its_sources_groups_is_out_of_date():
    rows = write_patients("d/{label}/p{p}-{i}.png")
    assert pack.main(as_args("d", "p", "--workers", 1)) == 0
    write_table("d/metadata.csv", "file_name,patient", [f"{path[2:]},{p}" for path, _, p in rows])
    val = open_data("p", val_fraction=0.1).val
    assert "groups" in describe_staleness(DataPaths("p"), val)
    assert describe_staleness(DataPaths("p", group_by="none"), val) is None
