"""Decides which runs are repeats of one experiment, and so share a row of the report."""

from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.options import flag_name

RunGroup = list[RunSummary]  # The runs that one row of the table averages.


def same_name_groups(group: RunGroup, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the other groups of runs that were started with the same --name as `group`."""
    name = group[0].options.name
    return [
        other for other in groups if name and other is not group and other[0].options.name == name
    ]


def row_label(group: RunGroup, among: list[RunGroup] | None = None) -> str:
    """Return the label of a table row: its runs' --name, or else their folders.

    If another row in `among` has the same name, the folders follow the name in brackets.
    """
    name, folders = group[0].options.name, ", ".join(run.folder for run in group)
    return f"{name} ({folders})" if same_name_groups(group, among or []) else name or folders


def by_search(group: RunGroup) -> list[RunGroup]:
    """Split `group` into lists of runs whose cell came from the same architecture search.

    Runs whose network did not come from a search form a single list.
    """
    seeds = dict.fromkeys(run.cell_origin.get("seed") for run in group)
    return [[run for run in group if run.cell_origin.get("seed") == seed] for seed in seeds]


def _cells_differ_in_seed(one: RunSummary, other: RunSummary) -> bool:
    """Return whether two runs train cells from searches that differ only in their seed.

    The result is False for runs without a --name, since a shared name is how the user asks to
    average different cells.
    """
    ignored = dict.fromkeys(("file", "seed", "device_seconds"))
    first, second = (run.cell_origin | ignored for run in (one, other))
    named = bool(one.options.name and one.cell_origin)
    return named and first == second and one.cell_origin["seed"] != other.cell_origin["seed"]


def reason_not_to_average(one: RunSummary, other: RunSummary) -> str | None:
    """Return the reason why two runs must not be averaged in one row, or None if they may be."""
    if (one.options.command, one.is_search) != (other.options.command, other.is_search):
        return "they are not the same kind of run"
    differing = [key for key, value in one.settings.items() if other.settings[key] != value]
    differing += one.provenance.differences(other.provenance)
    seeded_cells = _cells_differ_in_seed(one, other)
    if seeded_cells:
        differing = [key for key in differing if key != "arch"]
    if differing:
        return f"they differ in {', '.join(flag_name(key)[2:] for key in differing)}"
    if not (one.is_finished and other.is_finished):
        return "one is unfinished"
    if one.options.seed == other.options.seed and not seeded_cells:
        return "a seed is repeated"
    return None


def group_seeds(runs: list[RunSummary]) -> list[RunGroup]:
    """Group runs into rows, so that finished runs which differ only in their seed share a row."""
    groups: list[RunGroup] = []
    for run in runs:
        for group in groups:
            same_name = (group[0].options.name or "") == (run.options.name or "")
            if same_name and not any(reason_not_to_average(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups
