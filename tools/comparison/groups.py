"""Which runs share a row."""

from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.options import flag_name

Group = list[RunSummary]


def namesakes(group: Group, groups: list[Group]) -> list[Group]:
    name = group[0].options.name
    return [own for own in groups if name and own is not group and own[0].options.name == name]


def label(group: Group, among: list[Group] | None = None) -> str:
    """With its folders, if its name does not tell it from those that it is `among`."""
    name, folders = group[0].options.name, ", ".join(run.folder for run in group)
    return f"{name} ({folders})" if namesakes(group, among or []) else name or folders


def by_search(group: Group) -> list[Group]:
    """The runs of each search's cell. Those of a given network are all one."""
    seeds = dict.fromkeys(run.origin.get("seed") for run in group)
    return [[run for run in group if run.origin.get("seed") == seed] for seed in seeds]


def _cells_differ_in_seed(one: RunSummary, other: RunSummary) -> bool:
    """Whether one way of searching or drawing gave both. A name must say that they belong."""
    own = dict.fromkeys(("file", "seed", "device_seconds"))
    first, second = (run.origin | own for run in (one, other))
    named = bool(one.options.name and one.origin)
    return named and first == second and one.origin["seed"] != other.origin["seed"]


def kept_apart(one: RunSummary, other: RunSummary) -> str | None:
    """Why two runs of one name may not be averaged. Each of these would bend the mean."""
    if (one.options.command, one.searched) != (other.options.command, other.searched):
        return "they are not the same kind of run"
    differing = [key for key, value in one.settings.items() if other.settings[key] != value]
    differing += one.provenance.differences(other.provenance)
    seeded_cells = _cells_differ_in_seed(one, other)
    if differing := [key for key in differing if not (key == "arch" and seeded_cells)]:
        return f"they differ in {', '.join(flag_name(key)[2:] for key in differing)}"
    if not (one.finished and other.finished):
        return "one is unfinished"
    if one.options.seed == other.options.seed and not seeded_cells:
        return "a seed is repeated"
    return None


def group_seeds(runs: list[RunSummary]) -> list[Group]:
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            same_name = (group[0].options.name or "") == (run.options.name or "")
            if same_name and not any(kept_apart(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups
