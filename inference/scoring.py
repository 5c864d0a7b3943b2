"""Scoring a checkpoint on labelled data."""

import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.evaluation import Evaluator, doubt_about
from inference.session import Session
from loaders.batches import DAMAGED
from loaders.classes import match_classes
from loaders.datasets import DataPaths, open_validation, other_readings
from loaders.index import Index
from loaders.outputs import describe_outputs, match_outputs
from loaders.source import Dataset, Source
from runfolder.damage import DamageLedger
from runtime.exits import SharedError
from runtime.shared_data import data_paths, open_everywhere, require_same
from runtime.together import from_rank_0, on_every_rank
from utils.errors import UsageError
from utils.files import write_result

MOST_PAIRS = 10


def _open(session: Session) -> tuple[Source, bool]:
    """Also says whether this is the data of the run, since changed."""
    options, trained = session.options, session.trained
    paths = data_paths(options)
    paths = replace(paths, val_fraction=trained.stored_option("val_fraction", paths.val_fraction))
    trained_on = trained.experiment.data.trained_on if trained.experiment else None
    paths = replace(paths, class_order=trained.stored_option("class_order", None))

    def matched(paths: DataPaths, index: Index) -> tuple[Source, bool]:
        (source, changed), name = open_validation(paths, index, trained_on), str(options.checkpoint)
        if trained.stored.described:
            return match_classes(source, trained.classes, f"{name} does not know"), changed
        listed = trained.stored.listed_classes
        return match_outputs(
            source, len(trained.classes), listed, options.class_order, name
        ), changed

    def read(paths: DataPaths, index: Index) -> tuple[Source, bool]:
        try:
            return matched(paths, index)
        except UsageError:
            # The run's classes may come from another reading of the folders.
            own = replace(paths, class_folders=trained.stored_option("class_folders", "outer"))
            for other in [own, *other_readings(paths)[:1]] * trained.stored.described:
                with suppress(UsageError):
                    return matched(other, index)
            raise

    source, changed = open_everywhere(session.world, paths, read)
    fingerprint = Dataset("", source, source).fingerprint
    require_same(session.world, paths, fingerprint, f"{len(source):,} images")
    return source, changed


def _keep_outputs(network: torch.nn.Module, source: Source, device: torch.device) -> None:
    """The outputs of classes that the data lacks never win, and add nothing to the loss."""
    counts = np.bincount(source.labels, minlength=len(source.classes))
    absent = torch.from_numpy(counts == 0).to(device)
    network.register_forward_hook(lambda _, __, out: (out[0].masked_fill(absent, -1e30), out[1]))


def _by_class(pairs: Counter[tuple[int, int]], labels: list[str]) -> dict[str, Any]:
    totals: Counter[int] = Counter()
    for (truth, _), count in pairs.items():
        totals[truth] += count
    wrong = sorted((-count, pair) for pair, count in pairs.items() if pair[0] != pair[1])
    return {
        "per_class": [
            {"label": labels[i], "top1": 100 * pairs[i, i] / total, "images": total}
            for i, total in sorted(totals.items())
        ],
        "confused": [
            {"label": labels[truth], "taken_for": labels[guess], "images": -count}
            for count, (truth, guess) in wrong[:MOST_PAIRS]
        ],
    }


def score(session: Session) -> None:
    options, world, log = session.options, session.world, session.log
    source, changed = _open(session)
    with on_every_rank(world):
        network, loader = (session.network(False), session.loader(source, patient=True))
    log.notes([*source.notes, *describe_outputs(source, options.outputs == "present")])
    if options.outputs == "present":
        _keep_outputs(network, source, session.machine.device)
    ledger = DamageLedger({"val": source}, options.max_damaged, log)
    pairs: Counter[tuple[int, int]] = Counter()

    def after_round(done: int, total: int) -> bool:
        session.watchdog.expect("scoring")
        log.progress("scoring", done, total, f"batch {done:,} of {total:,}")
        return False

    def observe(logits: Tensor, labels: Tensor) -> None:
        if options.per_class:
            guesses = zip(labels.tolist(), logits.argmax(1).tolist(), strict=True)
            pairs.update(pair for pair in guesses if pair[0] != DAMAGED)

    evaluator = Evaluator(world, loader, session.augmenter, ledger, session.batch_size)
    found = evaluator.score(network, after_round, observe)
    loader.close()
    log.close_bar()
    if found is None:
        raise SharedError(ledger.halt(world))
    outputs = len(source.used_classes() if options.outputs == "present" else source.classes)
    if doubt := doubt_about(found.top1, found.loss, found.images, outputs):
        log.warn(doubt)
    result: dict[str, Any] = asdict(found)
    result["loss"] = found.loss if math.isfinite(found.loss) else None
    if len(source.used_classes()) < len(source.classes):
        result["outputs"] = options.outputs
    if changed:
        result["data_changed"] = True
    if source.notes:
        result["notes"] = list(source.notes)
    if options.per_class:
        names = session.trained.labels if session.trained.stored.described else source.classes
        result |= _by_class(sum(world.gather(pairs), Counter()), list(names))
        for row in result["per_class"]:
            log.say(f"{row['top1']:6.2f}% of {row['images']:,}  {row['label']}")
        for row in result["confused"]:
            log.say(f"{row['images']:,} × {row['label']} taken for {row['taken_for']}")
    log.say(f"{options.checkpoint}: {found}")
    if output := options.output:
        from_rank_0(world, lambda: write_result(Path(output), json.dumps(result, indent=2) + "\n"))
