"""Labels a folder or archive of validation images that has no class folders, from a label file.

The file may be ImageNet's devkit, Kaggle's solution, Tiny-ImageNet's annotations, a table or a
list.
"""

import io
import re
from pathlib import Path, PurePosixPath

import numpy as np

from hvdarts.loaders.files.archives import content_of, files_in, open_tar
from hvdarts.loaders.files.listing import is_image, split_block
from hvdarts.loaders.files.source import Names, Source, Store, is_number, labelled
from hvdarts.loaders.labels.spellings import look_of, merge_alike, name_key
from hvdarts.loaders.labels.tables import (
    Entry,
    bad_line,
    is_predictions,
    numbered_lines,
    predictions_note,
    predictions_refused,
    read_list,
    read_table,
    require_classes,
    sign_of_predictions,
)
from hvdarts.utils.errors import UsageError

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
USUAL_FILES = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "ILSVRC2012_devkit_t12.tar.gz",
    "ILSVRC2012_devkit_t12",
    "val.txt",
    "val.csv",
    GROUND_TRUTH,
    "meta/val.txt",
    "val_map.txt",
)
_WNID = re.compile(r"n\d{8}")
_BOXED = re.compile(r"(\S+)\s+(\S+)(\s+\d[\d.eE+]*){4}")
_MOST_DEVKIT_BYTES = 1 << 26


def _devkit_wnids(meta: bytes, ids: list[tuple[int, str]], path: Path) -> list[str]:
    """Translate the class numbers of ImageNet's devkit into WordNet ids, using the devkit's
    meta.mat.

    The devkit's numbers are not in the order of the class folders. `ids` holds (line number, text)
    pairs.
    """
    from scipy import io as scipy_io  # Slow to import.

    try:
        synsets = np.atleast_1d(scipy_io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"])
        wnids = {int(row[0]): str(row[1]) for row in synsets if int(row["num_children"]) == 0}
    except Exception:  # SciPy raises many kinds of error on a damaged file.
        raise UsageError(f"The meta.mat of {path} is damaged. Fetch the devkit again.") from None
    for line, text in ids:
        if not is_number(text) or int(text) not in wnids:
            raise bad_line(
                path, line, f"{text[:40]!r} is not a class in meta.mat. Fetch the devkit again."
            )
    return [wnids[int(text)] for _, text in ids]


def _from_devkit_archive(path: Path) -> list[str]:
    """Return the WordNet id of each validation image, from the tar file of ImageNet's devkit."""
    with open_tar(path, "r:*") as tar:
        contents = {
            name: content_of(tar, member, _MOST_DEVKIT_BYTES)
            for member in files_in(tar)
            if (name := PurePosixPath(member.name).name) in ("meta.mat", GROUND_TRUTH)
        }
    if len(contents) < 2:
        raise UsageError(
            f"{path} lacks meta.mat or {GROUND_TRUTH}. Use the devkit for tasks 1 and 2."
        )
    ids = list(enumerate(contents[GROUND_TRUTH].decode(errors="replace").split(), 1))
    return _devkit_wnids(contents["meta.mat"], ids, path)


def _read_labels(path: Path) -> list[str] | list[Entry]:
    """Read a file of validation labels in any supported format.

    Returns plain labels if the file has one per line in image order, or entries if it names each
    image.
    """
    if path.is_dir():
        path = path / "data" / GROUND_TRUTH
    if path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return _from_devkit_archive(path)
    lines = numbered_lines(path)
    if not lines:
        raise UsageError(f"{path} is empty. Give a file of labels with --val-labels.")
    first = lines[0][1]
    if is_number(first):
        if not (path.parent / "meta.mat").exists():
            raise UsageError(
                f"{path} holds bare numbers. The devkit's are not in the order of the class "
                "folders, so put its meta.mat beside this file, or give the whole devkit."
            )
        return _devkit_wnids((path.parent / "meta.mat").read_bytes(), lines, path)
    if _WNID.fullmatch(first):
        for line, text in lines:
            if not _WNID.fullmatch(text):
                raise bad_line(path, line, f"{text[:60]!r} is not a class id like n01440764.")
        return [text for _, text in lines]
    boxes = [(line, _BOXED.fullmatch(text.replace('"', ""))) for line, text in lines]
    if boxes[0][1] and is_image(boxes[0][1][1]):  # Tiny-ImageNet: a name, a class and a box.
        broken = [line for line, match in boxes if not match]
        if broken:
            raise bad_line(path, broken[0], "expected an image, a class and four numbers.")
        return [Entry(line, match[1], match[2]) for line, match in boxes if match]
    table = read_table(path)
    return read_list(path) if table is None else table


def _key(name: str) -> str:
    """Return an image's file name without its folder and extension, for matching it to a label."""
    last = name_key(name.rpartition("/")[2])
    return last.rpartition(".")[0] if is_image(last) else last


def _by_name(names: list[str], entries: list[Entry], path: Path) -> list[str]:
    """Return the label of each image in `names`, from the entry that has the same file name."""
    labels: dict[str, str] = {}
    for entry in entries:
        # Kaggle gives a class and a box for each object; the first class is the label.
        label = entry.label[:9] if re.match(r"n\d{8}\s", entry.label) else entry.label
        first = labels.setdefault(_key(entry.name), label)
        if first != label and look_of(first) != look_of(label):
            raise bad_line(path, entry.line, f"{entry.name} already has another label. Keep one.")
    missing = [name for name in names if _key(name) not in labels]
    if missing:
        raise UsageError(
            f"{path} has no label for {missing[0]} ({len(missing):,} images lack one). "
            "Give the file that belongs to these images with --val-labels."
        )
    return [labels[_key(name)] for name in names]


def _by_line(names: list[str], labels: list[str], path: Path) -> list[str]:
    """Return the label of each image in `names`: line N labels the image whose name ends in N."""
    matches = (re.search(r"(\d{1,9})$", _key(name)) for name in names)
    numbers = [int(match[1]) if match else 0 for match in matches]
    if len(set(numbers)) < len(numbers) or not all(1 <= n <= len(labels) for n in numbers):
        raise UsageError(
            f"{path} labels images 1 to {len(labels):,} by line, but the {len(names):,} image "
            "names do not end in those numbers. Give --val-labels a file that names each image."
        )
    return [labels[number - 1] for number in numbers]


def label_flat(
    names: Names, store: Store, location: Path, path: Path | None, lenient: bool
) -> Source:
    """Build a validation split from images without class folders, and the label file at `path`.

    `location` is the images' folder or archive, for messages. `lenient` skips the checks of the
    labels.
    """
    if not len(names):
        raise UsageError(f"{location} holds no images. Add the validation images.")
    if path is None:
        raise UsageError(
            f"{location} has images but no class folders, and no file of labels was found. Pass "
            "--val-labels with the devkit, LOC_val_solution.csv or a list of names and labels."
        )
    image_names, parsed = split_block(names.block), _read_labels(path)
    entries = [entry for entry in parsed if isinstance(entry, Entry)]
    lines = [label for label in parsed if isinstance(label, str)]
    if entries and not lenient:
        require_classes(path, entries)
        if sign_of_predictions(path):
            raise predictions_refused(path)
    labels = _by_line(image_names, lines, path) if lines else _by_name(image_names, entries, path)
    source = merge_alike(labelled(names, labels, store), lenient)
    return source.noting(*predictions_note(path)) if entries else source


def usual_file(*folders: Path) -> Path | None:
    """Return the first file of validation labels with a well-known name in `folders`, or None."""
    paths = (folder / name for name in USUAL_FILES for folder in folders)
    return next((path for path in paths if path.exists() and not is_predictions(path)), None)
