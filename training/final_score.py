"""Scoring a finished run's best checkpoint on the test split, in the same way as infer.py."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor

from hvdarts.config.options import DataOptions, MachineOptions, ResolvedOptions
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound
from hvdarts.inference.options import InferOptions
from hvdarts.inference.scoring import open_split_to_score, score_split
from hvdarts.inference.session import InferenceContext
from hvdarts.inference.trained_model import TrainedModel
from hvdarts.loaders.sets.leakage import LeakageError
from hvdarts.models.files.loading import StoredNetwork
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import FINAL_SCORE_FILE, read_final_score
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.rotation import BEST, LATEST, RecoveredCheckpoint
from hvdarts.runtime import job_report
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.rank_errors import run_on_rank_0
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import write_result
from hvdarts.utils.options import extract_options


def _trained_model(experiment: Experiment, weights: dict[str, Tensor]) -> TrainedModel:
    stored = StoredNetwork(experiment.network, weights, {}, experiment.provenance)
    return TrainedModel(stored, experiment.classes, experiment.preprocessing, experiment)


def _load_best(folder: Path, experiment: Experiment) -> tuple[TrainedModel, dict[str, int], str]:
    """Return the model in the run's best checkpoint, its epoch and step, and its test images.

    The last value is the identity of the images on which test.json scores that checkpoint, or "" if
    that is unknown. If test.json holds the score of another checkpoint, it is deleted.
    """
    if not (folder / BEST).exists():
        raise UsageError(f"No checkpoint holds the best score, so {folder} has no {BEST}.")
    saved, latest = (RecoveredCheckpoint.read(folder / name).checkpoint for name in (BEST, LATEST))
    if saved is None or latest is None or not saved.is_best_of(latest):
        raise UsageError(
            f"{folder / BEST} is not this run's best checkpoint. Restore the original file."
        )
    progress, score = saved.progress, read_final_score(folder)
    if not (score and score.step == progress.step):
        score = None
        (folder / FINAL_SCORE_FILE).unlink(missing_ok=True)
    position = {"epoch": progress.epoch + bool(progress.cursor), "step": progress.step}
    trained = _trained_model(experiment, saved.state.state_dict)
    return trained, position, score.image_set if score else ""


def _infer_options(run: ResolvedOptions, checkpoint: Path) -> InferOptions:
    """Return the infer.py options that score `checkpoint` on the test split.

    The data and machine options are copied from `run`, the options of the training run.
    """
    inherited = asdict(extract_options(DataOptions, run)) | asdict(
        extract_options(MachineOptions, run)
    )
    options = InferOptions(**inherited, checkpoint=str(checkpoint), split="test")
    # The checkpoint stores the class names, and the --classes file may no longer exist.
    return replace(options, classes=None)


def current_test_identity(experiment: Experiment) -> str:
    """Return the identity of the test images and labels on which a run would be scored now.

    The run's test.json is up to date if its "image_set" equals this. Only one process takes part.
    """
    options = _infer_options(experiment.options, Path(experiment.run.folder, BEST))
    return open_split_to_score(options, _trained_model(experiment, {}), World()).identity


def score_test_split(
    experiment: Experiment,
    folder: RunFolder,
    machine: Machine,
    world: World,
    watchdog: Watchdog,
    after_round: AfterRound,
) -> bool:
    """Score the run's best checkpoint on the test split, and write the result to test.json.

    Does nothing if the data set has no test split, or if test.json already holds the score on the
    same images and labels. If scoring fails, it warns instead of failing the finished run.
    `after_round` is called after each batch, and can stop the scoring early. Returns False after
    such a stop, and otherwise True. All ranks must call this.
    """
    origin = experiment.provenance.splits.test_origin
    if not origin:
        return True
    try:
        trained, position, scored_on = run_on_rank_0(
            world, lambda: _load_best(folder.path, experiment)
        )
        if not scored_on and any(world.gather(after_round(0, 1))):
            return False
        watchdog.expect("opening the test split", slow=True)
        options = _infer_options(experiment.options, folder.path / BEST)
        test_split = open_split_to_score(options, trained, world)
        if scored_on:
            if world.broadcast(test_split.identity == scored_on):
                return True
            folder.log.info("The test images or labels have changed, so they are scored again.")
        session = InferenceContext(options, trained, world, machine, watchdog, folder.log)
        scored = score_split(session, test_split, after_round)
        if scored is None:
            return False
        score, result = scored.score, scored.details

        def write() -> None:
            folder.require_lock(to_write=True)
            metadata = {"origin": origin, **position, "chose_epoch": test_split.chose_epoch}
            write_result(
                folder.path / FINAL_SCORE_FILE, json.dumps(result | metadata, indent=2) + "\n"
            )
            best = f"epoch {position['epoch']}" if position["step"] else "the linear probe"
            folder.log.info(f"Test score of the best checkpoint ({best}): {score}")
            if test_split.chose_epoch:
                folder.log.warn(
                    "The test images are the validation images, which chose the epoch, so the test "
                    "score is optimistic."
                )

        run_on_rank_0(world, write)
    except SharedError as error:
        folder.log.warn(f"The test split was not scored; the same command tries again. {error}")
        job_report.record_scoring_error(str(error))
        if world.is_main and isinstance(error.__cause__, LeakageError):
            (folder.path / FINAL_SCORE_FILE).unlink(missing_ok=True)  # No table may show it again.
    return True
