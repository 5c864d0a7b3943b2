"""A folder for each split: train/ and val/, or names such as seg_train/ and seg_test/."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from hvdarts.loaders.files.listing import subfolders
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.labels.flat_folder import usual_file
from hvdarts.loaders.sets.layouts.base import (
    SPLIT_WORDS,
    Found,
    Place,
    is_wrapper,
    split_of,
    words_of,
)
from hvdarts.loaders.sets.layouts.folders import (
    has_labels,
    is_flat,
    labelled_folder,
    labels_for,
    read_folders,
    unwrapped,
    validation_folder,
)
from hvdarts.utils.errors import UsageError, some

Folders = dict[str, list[Path]]  # Those of each split.


def _plainly_named(place: Place) -> Folders:
    found: Folders = {}
    for split, words in SPLIT_WORDS.items():
        paths = (place.path / spelled for word in words for spelled in (word, word.title()))
        found[split] = list(filter(Path.is_dir, paths))[:1]
    return found


def _rest_of(folder: Path) -> list[str]:
    return [word for word in words_of(folder.name) if not (split_of(word) or word.isdigit())]


def _classes(folder: Path, place: Place) -> list[str]:
    return subfolders(unwrapped(folder, place), place.index)


def _otherwise_named(place: Place) -> Folders | None:
    """A class may be called freight_train, so the names must pair up, or the classes agree."""
    names = subfolders(place.path, place.index)
    found = {s: [place.path / n for n in names if split_of(n) == s] for s in SPLIT_WORDS}
    found["train"] = [folder for folder in found["train"] if has_labels(folder, place)]
    if not found["train"]:
        return None
    first, mostly = found["train"][0], 2 * sum(map(len, found.values())) >= len(names)
    classes = set(_classes(first, place))
    for split in ("val", "test"):
        paired = [f for f in found[split] if _rest_of(f) in ([], _rest_of(first))]
        alike = (f for f in found[split] if mostly and classes & set(_classes(f, place)))
        found[split] = paired or list(alike)
    return found if found["val"] or found["test"] else None


def _train_is_a_class(place: Place, train: Path) -> bool:
    """As in bus/, car/ and train/."""
    others = [name for name in subfolders(place.path, place.index) if name != train.name]
    plain = others and not any(split_of(name) or is_wrapper(name) for name in others)
    return bool(plain) and not has_labels(train, place)


def _read(folders: list[Path], place: Place, split: str) -> Source:
    """Several folders are parts of the split if each has classes of its own."""
    if len(folders) == 1:
        return (validation_folder if split == "val" else labelled_folder)(folders[0], place)
    inner = [
        unwrapped(folder, place) / name for folder in folders for name in _classes(folder, place)
    ]
    parts = {str(path.relative_to(place.path)): path.name for path in inner}
    if len(set(parts.values())) < len(parts):
        raise UsageError(
            f"{place.path} has several folders for one split: {some(f.name for f in folders)}. "
            "Pick with --train-dir and --val-dir, or move their classes into one folder."
        )
    return read_folders(place.path, parts, place)


def find_split_folders(place: Place) -> Found | None:
    folders, layout = _plainly_named(place), "class folders"
    if not place.literal:
        if not folders["train"] and (others := _otherwise_named(place)):
            folders = others | {split: own for split, own in folders.items() if own}
            layout += f", training on {some(f'{f.name}/' for f in folders['train'])}"
        elif folders["train"] and _train_is_a_class(place, folders["train"][0]):
            return None
    train, val, test = folders.values()
    if not train and not val:
        return None
    test = [folder for folder in test if has_labels(folder, place)]
    origin = "val" if val else "test"
    if not val and test:
        val, test = test, []
        layout += f", validating on {some(f'{folder.name}/' for folder in val)}"
    elif val and is_flat(val[0], place) and (labels := labels_for(val[0], place)):
        layout += f", with validation labels from {labels.name}"
    elif val and is_flat(val[0], place) and has_labels(val[0], place):
        layout = "a table of labels in each split's folder"
    return Found(
        layout,
        partial(_read, train, place, "train") if train else None,
        partial(_read, val, place, "val") if val else None,
        test=partial(_read, test, place, "test") if test else None,
        val_origin=origin,
    )


def find_kaggle(place: Place) -> Found | None:
    inner = place.child("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
    if inner is None:
        return None
    labels = place.val_labels or usual_file(place.path, inner, inner.parents[2])
    flat = is_flat(inner / "val", place)
    found = find_split_folders(replace(place, path=inner, val_labels=labels if flat else None))
    return found and replace(found, layout=f"Kaggle's {found.layout}")
