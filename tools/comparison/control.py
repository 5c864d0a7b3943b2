"""Compares each row of a report with the control: the row of randomly sampled cells."""

import statistics
from dataclasses import dataclass

from hvdarts.nas.methods import RANDOM_METHOD
from hvdarts.tools.comparison.groups import Group, by_search, label
from hvdarts.tools.comparison.intervals import Interval, difference_interval
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.option_rules import Trait
from hvdarts.utils.options import options_with


def is_tested(group: Group) -> bool:
    """Return whether every run of a row has a test score."""
    return all(run.test for run in group)


def top1_by_search(group: Group, tested: bool) -> list[list[float]]:
    """Return the top-1 scores of a row's runs, as one list for each search.

    They are test scores if `tested` is true, and otherwise the best validation scores.
    """

    def top1(run: RunSummary) -> float:
        return run.test.top1 if run.test and tested else run.progress.best_top1 or 0

    return [list(map(top1, runs)) for runs in by_search(group)]


def _repeats(group: Group, tested: bool) -> list[float]:
    """Return a row's statistically independent top-1 scores.

    Each search gives one score, the mean over the trainings of its cell. If the network was not
    searched, each run gives one.
    """
    cells = top1_by_search(group, tested)
    return list(map(statistics.fmean, cells)) if group[0].origin else cells[0]


def _is_result(group: Group) -> bool:
    """Return whether all runs of a row are finished trainings with validation scores."""
    return all(run.trained and run.finished and run.scores for run in group)


def control_of(group: Group, groups: list[Group]) -> Group | None:
    """Return the row of random cells to compare `group` with, or None if there is none.

    The control must be trained on the same images. Among several, prefer the same search space and
    budget, then the same training settings, then more runs.
    """
    run = group[0]
    if not _is_result(group) or run.origin.get("recipe") == RANDOM_METHOD:
        return None
    controls = [
        other
        for other in groups
        if _is_result(other)
        and other[0].origin.get("recipe") == RANDOM_METHOD
        and not {"data", "pixels"} & set(run.provenance.differences(other[0].provenance))
    ]

    def similarity(control: Group) -> tuple[bool, bool, int]:
        same_scope = control[0].origin.get("scope") == run.origin.get("scope")
        return same_scope, control[0].settings == run.settings, len(control)

    return max(controls, key=similarity, default=None)


@dataclass(frozen=True)
class Difference:
    """A row's mean top-1 minus that of the random control, with its 95% confidence interval."""

    mean: float
    interval: Interval | None
    words: list[str]  # Notes on what limits the comparison.


def difference(group: Group, groups: list[Group]) -> Difference | None:
    """Return how much better a row scores than the random control, or None if it has no control."""
    control = control_of(group, groups)
    if not control:
        return None
    images = {run.test.images for run in group + control if run.test}
    tested = is_tested(group + control) and len(images) == 1
    scores, control_scores = _repeats(group, tested), _repeats(control, tested)
    interval, name = difference_interval(scores, control_scores), label(control, groups)
    run, control_run = group[0], control[0]
    scopes = {
        scope for scope in (run.origin.get("scope"), control_run.origin.get("scope")) if scope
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
    return Difference(mean, interval, [text for text, applies in caveats.items() if applies])
