"""Opens the training, validation or test images on which a trained network is to be scored.

The data is split as it was when the network was trained. Images that the network learnt from are
removed from the validation and test splits.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import SPLIT_NAMES, Dataset, ImageSource
from hvdarts.loaders.labels.classes import are_all_numbers, match_classes
from hvdarts.loaders.sets.datasets import reproduce_splits, split_changed_data, split_dataset
from hvdarts.loaders.sets.detection import (
    DataPaths,
    open_layout,
    read_training_split,
    require_decoders,
)
from hvdarts.loaders.sets.groups import shares_group
from hvdarts.loaders.sets.hashing import identify_images, is_among, with_hashes
from hvdarts.loaders.sets.held_out import find_held_out, split_by_mask
from hvdarts.loaders.sets.layouts.base import DetectedLayout
from hvdarts.loaders.sets.leakage import (
    MAX_LEAKED_SHARE,
    LeakageError,
    is_imagenet_size,
    remove_leaked,
)
from hvdarts.loaders.sets.legacy_splits import legacy_safe_pack_validation, require_not_legacy_data
from hvdarts.loaders.sets.subsets import select_classes
from hvdarts.models.errors import WarningText
from hvdarts.models.provenance import BY_RANK, HELD_OUT, Provenance
from hvdarts.utils.errors import UsageError, first_line


@dataclass(frozen=True)
class ScoringSplit:
    """The images on which to evaluate a trained network.

    Its flags say how the images relate to training, such as whether they selected the best epoch.
    """

    source: ImageSource
    data_changed: bool = (
        False  # The images are from the run's data, which has changed since the run.
    )
    held_out: bool = False  # hvdarts held the images out of the training split.
    chose_epoch: bool = False  # They are the validation images, which selected the best epoch.

    @cached_property
    def identity(self) -> str:
        """A hash of the images' contents and class names. It is empty for a training split."""
        return "" if self.source.hashes is None else identify_images(self.source)


def _with_change_warning(source: ImageSource, paths: DataPaths, consequence: str) -> ScoringSplit:
    """Wrap the images in a `ScoringSplit`, with a warning that the data changed after training.

    `consequence` is the warning's last sentence, which says how the score is affected.
    """
    return ScoringSplit(
        source.with_notes(WarningText(f"{paths} has changed since the run. {consequence}")),
        True,
        True,
    )


def _open_training(paths: DataPaths, index: ListingIndex, run: Provenance) -> ScoringSplit:
    """Return the training split of the data at `paths`, for evaluating a trained network on it.

    `run` holds what the training run saved about its data. If possible, the run's split is
    reproduced, so that the images are the ones that the network trained on.
    """
    if not run.data.fingerprint:
        with open_layout(paths, index) as detected:
            all_images = None if paths.is_subset else read_training_split(detected, paths)
        return ScoringSplit(all_images or split_dataset(paths, index).train)
    dataset = reproduce_splits(run, paths, index)
    if dataset:
        return ScoringSplit(dataset.train)
    train = split_changed_data(run, paths, index).train
    return _with_change_warning(train, paths, "The run trained on other images.")


def _find_run_held_out(
    detected: DetectedLayout, paths: DataPaths, index: ListingIndex, run: Provenance
) -> ScoringSplit | None:
    """Return the images that a training run held out for validation, or None if they are missing.

    `run` holds what the run saved about its data. The images are looked for in the data at `paths`.
    """
    dataset = reproduce_splits(run, paths, index)
    if dataset:
        return ScoringSplit(dataset.val, held_out=dataset.val_origin == HELD_OUT)
    from_train = detected.val is None or paths.val_from_train
    if run.splits.val and (from_train or detected.val_origin == HELD_OUT):
        with suppress(UsageError):  # Other data need have no training images.
            if from_train:
                source = read_training_split(detected, paths)
            else:
                assert detected.val is not None
                source = detected.val()
            could_be_same_data = (
                run.splits.val.contents is not None or 2 * len(source) > run.data.counts["train"]
            )
            restored = find_held_out(source, run.splits.val, index)
            if restored and (could_be_same_data or not from_train):
                consequence = (
                    f"Only the {len(restored[1]):,} images that the run held out are scored."
                )
                return _with_change_warning(restored[1], paths, consequence)
    return None


def _open_validation(paths: DataPaths, index: ListingIndex, run: Provenance) -> ScoringSplit:
    """Return the validation images on which to evaluate a trained network.

    The first choice is the images that were held out when the network was trained, as recorded in
    `run`. The second is the data's own validation split. The last resort is all images at `paths`.
    """
    splits = run.splits
    if paths.val_from_train and not run.data.fingerprint:
        return ScoringSplit(split_dataset(paths, index).val, held_out=True)
    with open_layout(paths, index) as detected:
        # If the origin is unknown, a run that split BY_RANK may have held images out.
        origin_unknown = splits.rule == BY_RANK and not splits.val_origin
        may_have_held_out = splits.val_origin == HELD_OUT or origin_unknown
        can_hold_out = detected.train and (paths.val_from_train or not paths.val_dir)
        if may_have_held_out and can_hold_out:
            scored = _find_run_held_out(detected, paths, index, run)
            if scored:
                return scored
        if detected.val is None:
            source = read_training_split(detected, paths)
            if len(source) != run.data.counts.get("val"):
                require_not_legacy_data(source, run.used_images, str(paths))
            return ScoringSplit(source)
        source, is_held_out = detected.val(), detected.val_origin == HELD_OUT
        if detected.pack and detected.train and is_held_out:
            pack = Dataset("", detected.train(), source, val_origin=HELD_OUT, pack=detected.pack)
            source = legacy_safe_pack_validation(pack, run.used_images, str(paths))
    if paths.val_from_train:
        source = source.with_notes(
            f"The run validated on held-out training images, which {paths} lacks. Its validation "
            "split is scored instead."
        )
    return ScoringSplit(source, held_out=is_held_out)


def _find_test_images(
    detected: DetectedLayout, paths: DataPaths, index: ListingIndex, run: Provenance
) -> ScoringSplit:
    """Return the test images on which to evaluate a trained network, or raise a UsageError.

    If the training run described by `run` set images aside for testing, those are returned.
    Otherwise the data's own test split is.
    """
    held = run.splits.test
    if held:
        source = detected.val() if detected.val else read_training_split(detected, paths)
        restored = find_held_out(source, held, index)
        if restored:
            if len(restored[1]) < len(held.names):
                return _with_change_warning(
                    restored[1], paths, "Some of the run's test images are missing."
                )
            return ScoringSplit(restored[1], held_out=True)
    elif paths.val_from_train:
        if detected.val:
            return ScoringSplit(detected.val())
        if not run.data.fingerprint:
            return ScoringSplit(split_dataset(replace(paths, val_from_train=None), index).val)
    elif detected.test:
        return ScoringSplit(detected.test())
    elif detected.val and detected.val_origin == "test":
        note = (
            f"The test split of {paths} is also its validation split, which is used to select "
            "the best epoch."
        )
        return ScoringSplit(detected.val().with_notes(note))
    problem = (
        "lacks the run's test images" if paths.val_from_train else "has no labelled test split"
    )
    raise UsageError(
        f"{paths} {problem}. To score a folder of labelled images, pass it as --val-dir."
    )


def open_test(
    paths: DataPaths, index: ListingIndex, run: Provenance = Provenance()
) -> ScoringSplit:
    """Return the test split. Raise a UsageError if it is missing, unlabelled or damaged."""
    try:
        with open_layout(paths, index) as detected:
            test = _find_test_images(detected, paths, index, run)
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


def _restrict_to_run_classes(
    source: ImageSource, split: str, paths: DataPaths, run: Provenance
) -> ImageSource:
    """Return only those images of `source` whose classes the training run chose with --classes.

    `run` holds the chosen classes. If the run did not use that flag, `source` is returned as it is.
    """
    classes, all_classes = run.splits.classes, run.splits.all_classes
    if not (classes and all_classes):
        return source
    # Numeric labels index all the data's classes, unless there are exactly as many as the run has.
    numbered = are_all_numbers(source.classes) and not are_all_numbers(all_classes)
    if list(source.classes) == classes or (numbered and len(source.classes) == len(classes)):
        return source
    source = match_classes(source, all_classes, "the run's data lacked", SPLIT_NAMES[split])
    kept = select_classes(source, classes)
    if not len(kept):
        raise UsageError(f"{paths} has no images of the run's classes. Give data that has some.")
    return kept


def _learnt_images(
    source: ImageSource, paths: DataPaths, index: ListingIndex, run: Provenance
) -> ImageSource | None:
    """Return the images at `paths` that the network has learnt from, or None if none are needed.

    They are needed if the run recorded only a sample of its images' hashes, or to find the images
    of `source` that are in the same groups.
    """
    counts = run.data.counts
    if counts and len(run.trained.sample):
        if is_imagenet_size(counts["classes"], counts["train"]):
            return None
        dataset = reproduce_splits(run, paths, index)
        if dataset:
            return dataset.train
    if source.groups is None or not len(run.used_images.contents):
        return None
    with suppress(UsageError), open_layout(paths, index) as detected:
        train = with_hashes(read_training_split(detected, paths), "train", index)
        return train.select(np.flatnonzero(is_among(train, run.used_images.contents)))
    return None  # Other data need have no training images.


def _without_validation_images(
    test: ImageSource, paths: DataPaths, index: ListingIndex, run: Provenance
) -> ImageSource:
    """Return the test images without the run's validation images, and without their groups."""
    description, validated = f"test images of {paths}", is_among(test, run.splits.chose)
    related = np.zeros(len(test), bool)
    if test.groups is not None and len(run.splits.chose):
        with suppress(UsageError):  # Other data need have no validation images.
            val = with_hashes(_open_validation(paths, index, run).source, "val", index)
            val = val.select(np.flatnonzero(is_among(val, run.splits.chose)))
            related = shares_group(test, val) & ~validated
    if related.sum() > max(MAX_LEAKED_SHARE * len(test), 1):
        raise LeakageError(
            f"{related.sum():,} of the {len(test):,} {description} are in the same groups as "
            f"validation images, by {test.grouped_by}. Keep each group in one split (see hvdarts "
            "check). If the images of a group are not related, pass --group-by none to a new "
            "run, or to infer.py."
        )
    validated |= related
    if not validated.any():
        return test
    left_out = WarningText(
        f"{validated.sum():,} of the {description} are left out, as they are validation images "
        "that were used to select the best epoch, or are in their groups."
    )
    return split_by_mask(test, validated)[0].with_notes(left_out)


def _check_leakage(
    scored: ScoringSplit, split: str, paths: DataPaths, index: ListingIndex, run: Provenance
) -> ScoringSplit:
    """Return the validation or test split `scored` without images that the network learnt from.

    Raises a UsageError if there are many such images. A test split also loses any images that were
    used for validation during training, unless it is essentially the validation set itself.
    """
    description, val_hashes = f"{SPLIT_NAMES[split]} images of {paths}", run.splits.chose
    source = with_hashes(scored.source, split, index)
    train = _learnt_images(source, paths, index, run)
    source = remove_leaked(source, run.used_images, train, index, scored.held_out, description)
    is_val_split = 2 * is_among(source, val_hashes).sum() > min(len(val_hashes), len(source))
    if split == "val" and is_val_split:
        same_size = len(source) == run.data.counts["val"]
        is_identical = same_size and np.isin(val_hashes, np.asarray(source.hashes)).all()
        if not (is_identical or scored.data_changed):
            return _with_change_warning(
                source, paths, "The run validated on a different set of images."
            )
    elif split == "test" and not is_val_split:
        source = _without_validation_images(source, paths, index, run)
    # A split that mostly is the run's validation set keeps those images, and is flagged instead.
    return replace(scored, source=source, chose_epoch=bool(is_val_split))


def open_split(
    split: str, paths: DataPaths, index: ListingIndex, run: Provenance = Provenance()
) -> ScoringSplit:
    """Return the "train", "val" or "test" images on which to score a trained network.

    `run` describes the data that the network was trained on. If it includes image hashes, any image
    that the network learnt from is removed from a validation or test split.
    """
    paths = replace(paths, group_by=paths.group_by or run.splits.group_by, for_scoring=True)
    scored = {"train": _open_training, "val": _open_validation, "test": open_test}[split](
        paths, index, run
    )
    scored = replace(scored, source=_restrict_to_run_classes(scored.source, split, paths, run))
    require_decoders(scored.source, paths)
    if split == "train":
        return replace(scored, source=replace(scored.source, hashes=None))
    return _check_leakage(scored, split, paths, index, run)
