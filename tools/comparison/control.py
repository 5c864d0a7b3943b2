"""Each row against the random control."""

import statistics
from dataclasses import dataclass

from hvdarts.nas.methods import RANDOM
from hvdarts.tools.comparison.groups import Group, by_search, label
from hvdarts.tools.comparison.intervals import Interval, difference_interval
from hvdarts.tools.comparison.runs import RunSummary

# These say what a network is, not how it was trained.
_OF_THE_NETWORK = {"max_mult_adds", "init_channels", "layers", "auxiliary", "variant"}


def is_tested(group: Group) -> bool:
    return all(run.test for run in group)


def top1_by_search(group: Group, tested: bool) -> list[list[float]]:
    """The test scores, or else the best validations."""

    def top1(run: RunSummary) -> float:
        return run.test.top1 if run.test and tested else run.progress.best_top1 or 0

    return [list(map(top1, runs)) for runs in by_search(group)]


def _repeats(group: Group, tested: bool) -> list[float]:
    """What varies on its own: a search, with its retrainings; or a run of a given network."""
    cells = top1_by_search(group, tested)
    return list(map(statistics.fmean, cells)) if group[0].origin else cells[0]


def _is_result(group: Group) -> bool:
    return all(run.trained and run.finished and run.scores for run in group)


def control_of(group: Group, groups: list[Group]) -> Group | None:
    """On the same images. Of several: that of its space and budget, then of its settings."""
    run = group[0]
    if not _is_result(group) or run.origin.get("recipe") == RANDOM:
        return None
    controls = [
        own
        for own in groups
        if _is_result(own)
        and own[0].origin.get("recipe") == RANDOM
        and not {"data", "pixels"} & set(run.provenance.differences(own[0].provenance))
    ]

    def likeness(control: Group) -> tuple[bool, bool, int]:
        same_scope = control[0].origin.get("scope") == run.origin.get("scope")
        return same_scope, control[0].settings == run.settings, len(control)

    return max(controls, key=likeness, default=None)


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: Interval | None
    words: list[str]  # What a reader must know of it.


def difference(group: Group, groups: list[Group]) -> Difference | None:
    if not (control := control_of(group, groups)):
        return None
    images = {run.test.images for run in group + control if run.test}
    tested = is_tested(group + control) and len(images) == 1
    own, other = _repeats(group, tested), _repeats(control, tested)
    interval, name = difference_interval(own, other), label(control, groups)
    run, drawn = group[0], control[0]
    scopes = {found for found in (run.origin.get("scope"), drawn.origin.get("scope")) if found}
    keys = run.settings.keys() - (_OF_THE_NETWORK if run.cells is None else set())
    few = min(len(own), len(other)) < 2
    covers_zero = interval is not None and interval[0] <= 0 <= interval[1]
    words = {
        f"too few seeds to compare with {name}: an interval needs two of each": few,
        f"no seed scores otherwise than another, so nothing gauges chance against {name}": not (
            few or interval
        ),
        f"{len(own)} and {len(other)} seeds cannot tell it from {name}": covers_zero,
        f"compared with {name} on validation scores": not tested and bool(images),
        f"trained with other settings than {name}": any(
            run.settings[key] != drawn.settings[key] for key in keys
        ),
        f"from other candidates, limits or budget than {name}": len(scopes) > 1,
    }
    mean = statistics.fmean(own) - statistics.fmean(other)
    return Difference(mean, interval, [text for text, applies in words.items() if applies])
