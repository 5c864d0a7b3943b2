"""Scoring a checkpoint on labelled data."""

import json
import math
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound, Evaluator, Score
from hvdarts.inference.options import InferOptions
from hvdarts.inference.predictions import PredictionRecorder, Predictions
from hvdarts.inference.review import review_page, write_review_table
from hvdarts.inference.session import InferenceContext, output_files
from hvdarts.inference.trained_model import TrainedModel
from hvdarts.loaders.files.index import ListingIndex
from hvdarts.loaders.files.source import SPLIT_NAMES, Dataset, ImageSource
from hvdarts.loaders.labels.classes import match_classes
from hvdarts.loaders.labels.output_mapping import describe_outputs, match_outputs
from hvdarts.loaders.sets.detection import DataPaths, alternative_read_options
from hvdarts.loaders.sets.scoring_splits import ScoringSplit, open_split
from hvdarts.loaders.sets.stale_packs import require_current_pack
from hvdarts.loaders.sets.subsets import choose_classes, select_classes
from hvdarts.models.provenance import BY_RANK
from hvdarts.runfolder.damage import DamagedImageTracker
from hvdarts.runfolder.output_file import OutputFile
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
from hvdarts.runtime.shared_data import data_paths, open_on_all_ranks, require_same_data
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name, format_value


def _paths_as_in_training(options: InferOptions, trained: TrainedModel) -> DataPaths:
    """Return the data set's paths, with the train/validation split settings from the checkpoint.

    Scoring then sees the same split as training did. Raises a SharedError if a flag such as
    --val-fraction contradicts the stored settings.
    """
    paths, stored = data_paths(options), trained.stored.provenance.splits.reading
    for name in ("val_fraction", "train_fraction", "val_from_train"):
        given = getattr(paths, name)
        if given not in (stored.get(name, given), getattr(DataPaths, name)):
            raise SharedError(
                f"{flag_name(name)} was {format_value(stored[name])} in the run of "
                f"{options.checkpoint}, and the data must be split the same way. Leave the "
                "flag out."
            )
    names = ("val_fraction", "classes", "train_fraction", "val_from_train")
    kept = {name: stored.get(name, getattr(paths, name)) for name in names}
    return replace(paths, **kept, class_order=stored.get("class_order"))


def open_split_to_score(options: InferOptions, trained: TrainedModel, world: World) -> ScoringSplit:
    """Open the data split that --split names, and return its images and labels.

    The labels are renumbered to match the order of the network's outputs. All ranks must call this.
    """
    paths, provenance = _paths_as_in_training(options, trained), trained.stored.provenance

    def labelled(source: ImageSource) -> ImageSource:
        if options.classes is not None:
            source = select_classes(source, choose_classes(options.classes, source))
            if not len(source):
                raise UsageError(f"--classes {options.classes} leaves no images. Choose others.")
        name, order = str(options.checkpoint), options.class_order
        if trained.stored.has_class_names:
            owner, split = f"{name} does not know", SPLIT_NAMES[options.split]
            return match_classes(source, trained.classes, owner, split, order or paths.class_order)
        listed = trained.stored.listed_classes
        return match_outputs(source, len(trained.classes), listed, order, name)

    def matched(paths: DataPaths, index: ListingIndex) -> ScoringSplit:
        scored = open_split(options.split, paths, index, provenance)
        return replace(scored, source=labelled(scored.source))

    def read(paths: DataPaths, index: ListingIndex) -> ScoringSplit:
        try:
            return matched(paths, index)
        except UsageError:
            if not trained.stored.has_class_names:
                raise
            # The run may have read its classes with other settings, so try those too.
            run_settings: dict[str, Any] = {
                name: provenance.splits.reading.get(name) for name in ("class_folders", "encoding")
            }
            alternatives = [replace(paths, **run_settings)]
            if provenance.splits.rule == BY_RANK:
                alternatives += alternative_read_options(paths)
            for other in alternatives:
                with suppress(UsageError):
                    return matched(other, index)
            raise

    scored = open_on_all_ranks(world, paths, read)
    source = scored.source
    require_same_data(world, paths, Dataset("", source, source), f"{len(source):,} images")
    return scored


def _mask_absent_classes(
    network: torch.nn.Module, source: ImageSource, device: torch.device
) -> None:
    """Mask the network's logits for the classes that have no image in `source`.

    Those classes are then never predicted, and add nothing to the loss.
    """
    counts = np.bincount(source.labels, minlength=len(source.classes))
    absent = torch.from_numpy(counts == 0).to(device)
    network.register_forward_hook(lambda _, __, out: (out[0].masked_fill(absent, -1e30), out[1]))


class ScoredSplit(NamedTuple):
    """The result of scoring one split."""

    score: Score
    details: dict[str, Any]  # The content of a JSON file.
    predictions: Predictions | None  # Only on rank 0, and only for --per-class or a review.


def score_split(
    session: InferenceContext, scored: ScoringSplit, after_round: AfterRound
) -> ScoredSplit | None:
    """Compute the trained network's accuracy and loss on the data split `scored`.

    `after_round` is called after each batch. If it returns True, scoring stops early and the result
    is None. All ranks must call this.
    """
    options, world, log, source = session.options, session.world, session.log, scored.source
    with synchronised_errors(world):
        network = session.make_network(False)
        loader = session.make_loader(source, wait_for_storage=True)
    log.notes([*source.notes, *describe_outputs(source, options.outputs == "present")])
    if options.outputs == "present":
        _mask_absent_classes(network, source, session.machine.device)
    ledger = DamagedImageTracker({options.split: source}, options.max_damaged, log)
    recorder = PredictionRecorder() if options.per_class or options.writes_review else None

    def after_batch(done: int, total: int) -> bool:
        session.watchdog.expect("scoring")
        log.progress("scoring", done, total, f"batch {done:,} of {total:,}")
        return after_round(done, total)

    evaluator = Evaluator(
        world, loader, session.augmenter, ledger, session.batch_size, options.split
    )
    with closing(loader):
        split_score = evaluator.score(network, after_batch, recorder.add if recorder else None)
    log.close_bar()
    if split_score is None:
        data_error = ledger.stop_reason(world)
        if data_error:
            raise SharedError(data_error)
        return None
    outputs = len(source.used_classes() if options.outputs == "present" else source.classes)
    warning = split_score.warning(outputs)
    if warning:
        log.warn(warning)
    result: dict[str, Any] = asdict(split_score) | {"split": options.split}
    result["loss"] = split_score.loss if math.isfinite(split_score.loss) else None
    if scored.identity:
        result["image_set"] = scored.identity
    if len(source.used_classes()) < len(source.classes):
        result["outputs"] = options.outputs
    if scored.data_changed:
        result["data_changed"] = True
    notes = [*session.trained.notes, *source.notes]
    if notes:
        result["notes"] = notes
    predictions = None
    if recorder:
        names = session.trained.labels if session.trained.stored.has_class_names else source.classes
        predictions = recorder.collect(world, source.labels, list(names))
    if predictions and options.per_class:
        result |= predictions.per_class_report()
        for row in result["per_class"]:
            log.info(f"{row['top1']:6.2f}% of {row['images']:,}  {row['label']}")
        for row in result["confused"]:
            log.info(f"{row['images']:,} × {row['label']} taken for {row['taken_for']}")
    if (
        split_score.balanced_top1 is not None
        and abs(split_score.balanced_top1 - split_score.top1) >= 0.005
    ):
        log.info(f"Balanced top-1, where each class counts alike: {split_score.balanced_top1:.2f}%")
    return ScoredSplit(split_score, result, predictions)


def _write_output(
    session: InferenceContext, output: OutputFile, scored: ScoredSplit, source: ImageSource
) -> None:
    """Write the score as JSON, or a review as HTML or CSV, as the suffix of --output says."""
    options, suffix = session.options, output.path.suffix.lower()
    if not (scored.predictions and options.writes_review):
        output.write(json.dumps(scored.details, indent=2) + "\n")
    elif suffix == ".csv":
        with output.open() as file:
            write_review_table(file, scored.predictions, source)
    else:
        title = f"{options.checkpoint} on the {SPLIT_NAMES[options.split]} split"
        exif, is_training = session.trained.preprocessing.exif, options.split == "train"
        page = review_page(title, scored.score, scored.predictions, source, exif, is_training)
        output.write(page)


def score_checkpoint(session: InferenceContext) -> None:
    """Compute and print the accuracy and loss of --checkpoint on the data split named by --split.

    With --output, the result is also written to that file.
    """
    options, world = session.options, session.world
    split = open_split_to_score(options, session.trained, world)
    group_by = options.group_by or session.trained.stored.provenance.splits.group_by
    paths = replace(data_paths(options), group_by=group_by)
    check = partial(require_current_pack, paths, options.accept_changed_data, split.source)
    split = replace(split, source=split.source.with_notes(*run_on_rank_0(world, check)))
    scored = score_split(session, split, lambda done, total: False)
    assert scored, "nothing asks it to stop"
    of_split = f" of the {SPLIT_NAMES[options.split]} split" if options.split != "val" else ""
    session.log.info(f"{options.checkpoint}: {scored.score}{of_split}")
    output = output_files(options).get("--output")
    if output:
        session.watchdog.expect("writing --output", slow=True)
        run_on_rank_0(world, lambda: _write_output(session, output, scored, split.source))
