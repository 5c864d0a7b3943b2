"""Compares each search method's accuracy with that of randomly sampled cells, for reports."""

import statistics
from dataclasses import dataclass

from hvdarts.nas.methods import RANDOM_METHOD
from hvdarts.tools.comparison.groups import RunGroup, by_search, row_label
from hvdarts.tools.comparison.intervals import Interval, difference_interval
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.option_rules import Trait
from hvdarts.utils.options import options_with


def is_tested(group: RunGroup) -> bool:
    """Return whether every run in `group` has a score on the test split."""
    return all(run.test for run in group)


def top1_by_search(group: RunGroup, tested: bool) -> list[list[float]]:
    """Return the top-1 scores of the trainings in `group`, as one list per searched architecture.

    Use test scores if `tested` is true, and otherwise each training's best validation score.
    """

    def top1(run: RunSummary) -> float:
        return run.test.top1 if run.test and tested else run.progress.best_top1 or 0

    return [list(map(top1, runs)) for runs in by_search(group)]


def _independent_scores(group: RunGroup, tested: bool) -> list[float]:
    """Return statistically independent top-1 scores of the runs in `group`, for a t-test.

    Repeated trainings of one search's result are not independent, so their scores are averaged.
    """
    cells = top1_by_search(group, tested)
    # If the architecture did not come from a search, each run gives its own score.
    return list(map(statistics.fmean, cells)) if group[0].cell_origin else cells[0]


def _is_finished_training(group: RunGroup) -> bool:
    """Return whether every run in `group` is a finished training with validation scores."""
    return all(run.trained and run.is_finished and run.scores for run in group)


def find_control(group: RunGroup, groups: list[RunGroup]) -> RunGroup | None:
    """Find the random-search baseline for the runs in `group`, among the lists of runs in `groups`.

    A baseline's runs trained randomly sampled cells on the same images as `group`. Return the
    baseline with the most similar settings, or None if there is no baseline.
    """
    run = group[0]
    if not _is_finished_training(group) or run.cell_origin.get("recipe") == RANDOM_METHOD:
        return None
    controls = [
        other
        for other in groups
        if _is_finished_training(other)
        and other[0].cell_origin.get("recipe") == RANDOM_METHOD
        and not {"data", "pixels"} & set(run.provenance.differences(other[0].provenance))
    ]

    # Prefer the same search space and size budget, then the same training settings, then more runs.
    def similarity(control: RunGroup) -> tuple[bool, bool, int]:
        same_scope = control[0].cell_origin.get("scope") == run.cell_origin.get("scope")
        return same_scope, control[0].settings == run.settings, len(control)

    return max(controls, key=similarity, default=None)


@dataclass(frozen=True)
class ControlDifference:
    """A search method's mean top-1 minus that of random cells, with a 95% confidence interval."""

    mean: float
    interval: Interval | None
    caveats: list[str]  # Notes on what limits the comparison.


def difference_from_control(group: RunGroup, groups: list[RunGroup]) -> ControlDifference | None:
    """Return the mean top-1 of the runs in `group` minus that of a random-search baseline.

    The baseline is taken from `groups`, the runs of all table rows. Return None if no row trained
    randomly sampled cells on the same images.
    """
    control = find_control(group, groups)
    if not control:
        return None
    images = {run.test.images for run in group + control if run.test}
    tested = is_tested(group + control) and len(images) == 1
    scores = _independent_scores(group, tested)
    control_scores = _independent_scores(control, tested)
    interval, name = difference_interval(scores, control_scores), row_label(control, groups)
    run, control_run = group[0], control[0]
    scopes = {
        scope
        for scope in (run.cell_origin.get("scope"), control_run.cell_origin.get("scope"))
        if scope
    }
    keys = set(run.settings)
    if run.cells is None:  # A baseline such as resnet50 ignores the options that shape cells.
        keys -= options_with(type(run.options), Trait.CELL_NETWORKS_ONLY)
    too_few = min(len(scores), len(control_scores)) < 2
    covers_zero = interval is not None and interval[0] <= 0 <= interval[1]
    caveats = {
        f"too few seeds to compare with {name}: an interval needs two of each": too_few,
        f"no interval against {name}, since all seeds have the same score": not (
            too_few or interval
        ),
        f"{len(scores)} and {len(control_scores)} seeds cannot tell it from {name}": covers_zero,
        f"compared with {name} on validation scores": not tested and bool(images),
        f"trained with other settings than {name}": any(
            run.settings[key] != control_run.settings[key] for key in keys
        ),
        f"from other candidates, limits or budget than {name}": len(scopes) > 1,
    }
    mean = statistics.fmean(scores) - statistics.fmean(control_scores)
    return ControlDifference(mean, interval, [text for text, applies in caveats.items() if applies])
