"""The end of a finished run: its best checkpoint is scored on the test split, as infer.py would."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from hvdarts.config.options import DataOptions, MachineOptions, Resolved
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import AfterRound
from hvdarts.inference.options import InferOptions
from hvdarts.inference.scoring import measure, open_scored
from hvdarts.inference.session import Session
from hvdarts.inference.trained import Trained
from hvdarts.models.files.loading import Stored
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import FINAL_SCORE, read_final_score
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.rotation import BEST, LATEST, Recovered
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.together import from_rank_0
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import write_result
from hvdarts.utils.options import group


def _unscored_best(folder: Path, experiment: Experiment) -> tuple[Trained, dict[str, int]] | None:
    """With its epoch and step. None if test.json already has its score."""
    if not (folder / BEST).exists():
        raise UsageError(f"No checkpoint holds the best score, so {folder} has no {BEST}.")
    saved, latest = (Recovered.of(folder / name).checkpoint for name in (BEST, LATEST))
    if saved is None or latest is None or not saved.is_best_of(latest):
        raise UsageError(f"{folder / BEST} is not this run's. Put the run's own back.")
    progress, earlier = saved.progress, read_final_score(folder)
    if earlier and earlier.step == progress.step:
        return None
    (folder / FINAL_SCORE).unlink(missing_ok=True)
    stored = Stored(experiment.network, saved.state.state_dict, {}, experiment.provenance)
    trained = Trained(stored, experiment.classes, experiment.preprocessing, experiment)
    return trained, {"epoch": progress.epoch + bool(progress.cursor), "step": progress.step}


def _options_for(run: Resolved, checkpoint: Path) -> InferOptions:
    own = asdict(group(DataOptions, run)) | asdict(group(MachineOptions, run))
    options = InferOptions(**own, checkpoint=str(checkpoint), split="test")
    return replace(options, classes=None)  # The checkpoint has them, and their file may be gone.


def score_test_split(
    experiment: Experiment,
    folder: RunFolder,
    machine: Machine,
    world: World,
    watchdog: Watchdog,
    after_round: AfterRound,
) -> bool:
    """A collective. False if `after_round` asked to stop. The split's faults only warn."""
    if not (origin := experiment.provenance.splits.test_origin):
        return True
    try:
        if not (best := from_rank_0(world, lambda: _unscored_best(folder.path, experiment))):
            return True
        if any(world.gather(after_round(0, 1))):
            return False
        watchdog.expect("opening the test split", slow=True)
        options = _options_for(experiment.options, folder.path / BEST)
        session = Session(options, best[0], world, machine, watchdog, folder.log)
        test = open_scored(session)
        if (scored := measure(session, test, after_round)) is None:
            return False
        found, result = scored

        def write() -> None:
            folder.require_lock(to_write=True)
            about = {"origin": origin, **best[1], "chose_epoch": test.chose_epoch}
            write_result(folder.path / FINAL_SCORE, json.dumps(result | about, indent=2) + "\n")
            folder.log.say(f"Test score of the best checkpoint (epoch {about['epoch']}): {found}")
            if test.chose_epoch:
                folder.log.warn("The test images are the validation images, which chose the epoch.")

        from_rank_0(world, write)
    except SharedError as error:
        folder.log.warn(f"The test split was not scored; the same command tries again. {error}")
    return True
