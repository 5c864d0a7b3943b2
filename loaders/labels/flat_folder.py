"""Labels validation images from a separate label file, when they are not in class folders.

The file may be ImageNet's devkit, Kaggle's LOC_val_solution.csv, Tiny-ImageNet's
val_annotations.txt, or any table or list of image names and labels.
"""

import io
import re
from pathlib import Path, PurePosixPath

import numpy as np

from hvdarts.loaders.files.archives import iter_tar_files, open_tar, read_member
from hvdarts.loaders.files.listing import decode_names, is_image
from hvdarts.loaders.files.source import (
    ImageSource,
    ImageStore,
    NameList,
    is_number,
    source_from_labels,
)
from hvdarts.loaders.labels.spellings import appearance_key, merge_look_alikes, normalise_name
from hvdarts.loaders.labels.tables import (
    LabelEntry,
    is_predictions,
    line_error,
    numbered_lines,
    prediction_heading,
    predictions_error,
    predictions_note,
    read_labelled_list,
    read_table,
    require_valid_labels,
)
from hvdarts.utils.errors import UsageError

GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
KNOWN_LABEL_FILES = (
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
_BOX_ANNOTATION = re.compile(r"(\S+)\s+(\S+)(\s+\d[\d.eE+]*){4}")
_MAX_DEVKIT_BYTES = 1 << 26


def _devkit_wnids(meta: bytes, ids: list[tuple[int, str]], path: Path) -> list[str]:
    """Translate the class numbers of ImageNet's devkit into WordNet ids.

    `meta` is the content of the devkit's meta.mat, which defines the mapping. `ids` holds a (line
    number, class number) pair for each image.
    """
    from scipy import io as scipy_io  # Slow to import.

    # The devkit's numbers are not in the order of the class folders.
    try:
        synsets = np.atleast_1d(scipy_io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"])
        wnids = {int(row[0]): str(row[1]) for row in synsets if int(row["num_children"]) == 0}
    except Exception:  # SciPy raises many kinds of error on a damaged file.
        raise UsageError(f"The meta.mat of {path} is damaged. Fetch the devkit again.") from None
    for line, text in ids:
        if not is_number(text) or int(text) not in wnids:
            raise line_error(
                path, line, f"{text[:40]!r} is not a class in meta.mat. Fetch the devkit again."
            )
    return [wnids[int(text)] for _, text in ids]


def _read_devkit_archive(path: Path) -> list[str]:
    """Return the WordNet id of each validation image, from the tar file of ImageNet's devkit."""
    with open_tar(path, "r:*") as tar:
        contents = {
            name: read_member(tar, member, _MAX_DEVKIT_BYTES)
            for member in iter_tar_files(tar)
            if (name := PurePosixPath(member.name).name) in ("meta.mat", GROUND_TRUTH)
        }
    if len(contents) < 2:
        raise UsageError(
            f"{path} lacks meta.mat or {GROUND_TRUTH}. Use the devkit for tasks 1 and 2."
        )
    ids = list(enumerate(contents[GROUND_TRUTH].decode(errors="replace").split(), 1))
    return _devkit_wnids(contents["meta.mat"], ids, path)


def _read_labels(path: Path) -> list[str] | list[LabelEntry]:
    """Read a file of validation labels in any supported format.

    If the file names each image, a list of `LabelEntry` is returned. If it has only a label on each
    line, the labels are returned as strings, in order.
    """
    if path.is_dir():
        path = path / "data" / GROUND_TRUTH
    if path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return _read_devkit_archive(path)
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
                raise line_error(path, line, f"{text[:60]!r} is not a class id like n01440764.")
        return [text for _, text in lines]
    boxes = [(line, _BOX_ANNOTATION.fullmatch(text.replace('"', ""))) for line, text in lines]
    if boxes[0][1] and is_image(boxes[0][1][1]):  # Tiny-ImageNet: a name, a class and a box.
        broken = [line for line, match in boxes if not match]
        if broken:
            raise line_error(path, broken[0], "expected an image, a class and four numbers.")
        return [LabelEntry(line, match[1], match[2]) for line, match in boxes if match]
    table = read_table(path)
    return read_labelled_list(path) if table is None else table


def _image_key(name: str) -> str:
    """Return an image's file name without its folder and extension, for matching it to a label."""
    last = normalise_name(name.rpartition("/")[2])
    return last.rpartition(".")[0] if is_image(last) else last


def _labels_by_name(names: list[str], entries: list[LabelEntry], path: Path) -> list[str]:
    """Return the label of each image in `names`, looked up by file name in `entries`.

    `entries` are the rows of the label file at `path`.
    """
    labels: dict[str, str] = {}
    for entry in entries:
        # Kaggle gives a class and a box for each object; the first class is the label.
        label = entry.label[:9] if re.match(r"n\d{8}\s", entry.label) else entry.label
        first = labels.setdefault(_image_key(entry.name), label)
        if first != label and appearance_key(first) != appearance_key(label):
            raise line_error(path, entry.line, f"{entry.name} already has another label. Keep one.")
    missing = [name for name in names if _image_key(name) not in labels]
    if missing:
        raise UsageError(
            f"{path} has no label for {missing[0]} ({len(missing):,} images lack one). "
            "Give the file that belongs to these images with --val-labels."
        )
    return [labels[_image_key(name)] for name in names]


def _labels_by_line(names: list[str], labels: list[str], path: Path) -> list[str]:
    """Return the label of each image in `names`, chosen by the number that ends its file name.

    `labels` are the lines of the label file at `path`. For example, val_0007.jpg gets line 7.
    """
    matches = (re.search(r"(\d{1,9})$", _image_key(name)) for name in names)
    numbers = [int(match[1]) if match else 0 for match in matches]
    if len(set(numbers)) < len(numbers) or not all(1 <= n <= len(labels) for n in numbers):
        raise UsageError(
            f"{path} labels images 1 to {len(labels):,} by line, but the {len(names):,} image "
            "names do not end in those numbers. Give --val-labels a file that names each image."
        )
    return [labels[number - 1] for number in numbers]


def label_flat_images(
    names: NameList, store: ImageStore, location: Path, path: Path | None, lenient: bool
) -> ImageSource:
    """Build a validation split whose labels come from the file at `path`, not from class folders.

    `location` is the images' folder or archive, for error messages. Unless `lenient` is true,
    labels such as "NaN" are refused, and spellings such as "Cat" and "cat" become one class.
    """
    if not len(names):
        raise UsageError(f"{location} holds no images. Add the validation images.")
    if path is None:
        raise UsageError(
            f"{location} has images but no class folders, and no file of labels was found. Pass "
            "--val-labels with the devkit, LOC_val_solution.csv or a list of names and labels."
        )
    image_names, parsed = decode_names(names.block), _read_labels(path)
    entries = [entry for entry in parsed if isinstance(entry, LabelEntry)]
    lines = [label for label in parsed if isinstance(label, str)]
    if entries and not lenient:
        require_valid_labels(path, entries)
        if prediction_heading(path):
            raise predictions_error(path)
    labels = (
        _labels_by_line(image_names, lines, path)
        if lines
        else _labels_by_name(image_names, entries, path)
    )
    source = merge_look_alikes(source_from_labels(names, labels, store), lenient)
    return source.with_notes(*predictions_note(path)) if entries else source


def find_label_file(*folders: Path) -> Path | None:
    """Search `folders` for a well-known file of validation labels, such as val_annotations.txt.

    Returns the path of the first match, or None.
    """
    paths = (folder / name for name in KNOWN_LABEL_FILES for folder in folders)
    return next((path for path in paths if path.exists() and not is_predictions(path)), None)
