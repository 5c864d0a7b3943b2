"""Which images a network is scored on: a split as its run had it, and none that it has seen."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import SPLIT_NAMES, Dataset, Source
from hvdarts.loaders.labels.classes import are_indices, match_classes
from hvdarts.loaders.sets.datasets import divide, divide_again, divide_as
from hvdarts.loaders.sets.finding import DataPaths, reading, require_decoders, training_images
from hvdarts.loaders.sets.held_out import hold_out, hold_out_again, parts
from hvdarts.loaders.sets.layouts.base import Found
from hvdarts.loaders.sets.marks import marked
from hvdarts.loaders.sets.subsets import of_classes
from hvdarts.loaders.sets.unseen import as_packed_before, require_other_data, without_seen
from hvdarts.models.errors import Caution
from hvdarts.models.provenance import BY_RANK, HELD_OUT, Provenance
from hvdarts.utils.errors import UsageError, first_line


@dataclass(frozen=True)
class Scored:
    source: Source
    changed: bool = False  # It is the run's own data, which has changed since.
    held_out: bool = False  # We chose the images.
    chose_epoch: bool = False  # Of test images: they are the run's validation images too.


def _changed(source: Source, paths: DataPaths, what: str) -> Scored:
    return Scored(source.noting(Caution(f"{paths} has changed since the run. {what}")), True, True)


def _training(paths: DataPaths, index: Index, run: Provenance) -> Scored:
    if not run.data.fingerprint:
        with reading(paths, index) as found:
            whole = None if paths.narrowed else training_images(found, paths)
        return Scored(whole or divide(paths, index).train)
    if dataset := divide_as(run, paths, index):
        return Scored(dataset.train)
    return _changed(divide_again(run, paths, index).train, paths, "It trained on other images.")


def _held_out(found: Found, paths: DataPaths, index: Index, run: Provenance) -> Scored | None:
    """The images that the run held out of its training split, if this data has them."""
    if dataset := divide_as(run, paths, index):
        return Scored(dataset.val, held_out=dataset.val_origin == HELD_OUT)
    drawn_here = found.val is None or paths.val_from_train
    if run.splits.val and (drawn_here or found.val_origin == HELD_OUT):
        with suppress(UsageError):  # Other data need have no training images.
            source = training_images(found, paths) if drawn_here else found.val()  # type: ignore[misc]
            alike = (
                run.splits.val.contents is not None or 2 * len(source) > run.data.counts["train"]
            )
            again = hold_out_again(source, run.splits.val, index)
            if again and (alike or not drawn_here):
                scored = f"Only the {len(again[1]):,} images that the run held out are scored."
                return _changed(again[1], paths, scored)
    return None


def _validation(paths: DataPaths, index: Index, run: Provenance) -> Scored:
    splits = run.splits
    if paths.val_from_train and not run.data.fingerprint:
        return Scored(divide(paths, index).val, held_out=True)
    with reading(paths, index) as found:
        # The first release did not record whether it had held images out.
        drew = splits.val_origin == HELD_OUT or (splits.rule == BY_RANK and not splits.val_origin)
        own_split = found.train and (paths.val_from_train or not paths.val_dir)
        if drew and own_split and (own := _held_out(found, paths, index, run)):
            return own
        if found.val is None:
            source = training_images(found, paths)
            if len(source) != run.data.counts.get("val"):
                require_other_data(source, run.seen, str(paths))
            return Scored(source)
        source, held = found.val(), found.val_origin == HELD_OUT
        if found.pack and found.train and held:
            pack = Dataset("", found.train(), source, val_origin=HELD_OUT, pack=found.pack)
            source = as_packed_before(pack, run.seen, str(paths))
    note = f"The run validated on held-out training images, which {paths} lacks; these are others."
    return Scored(source.noting(*[note] * bool(paths.val_from_train)), held_out=held)


def _test_images(found: Found, paths: DataPaths, index: Index, run: Provenance) -> Scored:
    if held := run.splits.test:
        source = found.val() if found.val else training_images(found, paths)
        if again := hold_out_again(source, held, index):
            if len(again[1]) < len(held.names):
                return _changed(again[1], paths, "It lacks some of the run's test images.")
            return Scored(again[1], held_out=True)
    elif paths.val_from_train:
        if found.val:
            return Scored(found.val())
        if not run.data.fingerprint:
            return Scored(hold_out(training_images(found, paths), paths.val_fraction)[1])
    elif found.test:
        return Scored(found.test())
    elif found.val and found.val_origin == "test":
        note = f"The test split of {paths} is its validation set too, on which an epoch is chosen."
        return Scored(found.val().noting(note))
    lack = "lacks the run's test images" if paths.val_from_train else "has no labelled test split"
    raise UsageError(f"{paths} {lack}. To score a folder of labelled images, pass it as --val-dir.")


def open_test(paths: DataPaths, index: Index, run: Provenance = Provenance()) -> Scored:
    """Whatever is wrong with the split is a UsageError."""
    try:
        with reading(paths, index) as found:
            test = _test_images(found, paths, index, run)
    except UsageError:
        raise
    except Exception as error:  # Libraries raise many kinds of error on bad bytes.
        raise UsageError(
            f"The test split of {paths} is damaged ({first_line(error)}). Fetch it again."
        ) from None
    if len(test.source.used_classes()) < 2:  # As in test/unknown/, or a list with every label 0.
        raise UsageError(
            f"The test split of {paths} has fewer than 2 classes, so it counts as unlabelled. If "
            "its labels are true, pass it to infer.py as --val-dir."
        )
    require_decoders(test.source, paths)
    return test


def _of_its_classes(source: Source, split: str, paths: DataPaths, run: Provenance) -> Source:
    classes, whole = run.splits.classes, run.splits.all_classes
    if not (classes and whole):
        return source
    # Numbers count the classes of the whole data, unless there are just as many as the run has.
    numbered = are_indices(source.classes) and not are_indices(whole)
    if list(source.classes) == classes or (numbered and len(source.classes) == len(classes)):
        return source
    source = match_classes(source, whole, "the run's data lacked", SPLIT_NAMES[split])
    if not len(kept := of_classes(source, classes)):
        raise UsageError(f"{paths} has no images of the run's classes. Give data that has some.")
    return kept


def _unseen(scored: Scored, split: str, paths: DataPaths, index: Index, run: Provenance) -> Scored:
    where, chose = f"{SPLIT_NAMES[split]} images of {paths}", run.splits.chose
    source = marked(scored.source, split, index, whole=True)
    source = without_seen(source, run.seen, scored.held_out, where)
    validated = np.isin(source.marks, chose)  # type: ignore[arg-type]
    same = 2 * validated.sum() > min(len(chose), len(source))
    if split == "val":
        whole = len(source) == run.data.counts["val"] and np.isin(chose, source.marks).all()  # type: ignore[arg-type]
        if same and not (whole or scored.changed):
            return _changed(source, paths, "These are not just the images that it validated on.")
    elif validated.any() and not same:
        left_out = Caution(f"{validated.sum():,} of the {where} chose the epoch, and are left out.")
        source = parts(source, validated)[0].noting(left_out)
    return replace(scored, source=source, chose_epoch=bool(same))


def open_split(
    split: str, paths: DataPaths, index: Index, run: Provenance = Provenance()
) -> Scored:
    scored = {"train": _training, "val": _validation, "test": open_test}[split](paths, index, run)
    scored = replace(scored, source=_of_its_classes(scored.source, split, paths, run))
    require_decoders(scored.source, paths)
    has_marks = len(run.splits.chose) or len(run.seen.contents) or len(run.seen.sample)
    return _unseen(scored, split, paths, index, run) if has_marks and split != "train" else scored
