"""Decides which runs are repeats of one experiment, and so share a row of the report."""

from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.options import flag_name

RunGroup = list[RunSummary]  # The runs that one row of the table averages.


def same_name_groups(group: RunGroup, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the other lists of runs in `groups` that were given the same --name as `group`."""
    name = group[0].options.name
    return [
        other for other in groups if name and other is not group and other[0].options.name == name
    ]


def row_label(group: RunGroup, among: list[RunGroup] | None = None) -> str:
    """Return a label for the table row of the runs in `group`: their --name, or else their folders.

    `among` holds the runs of all the rows. If another row has the same name, the label is "name
    (folders)".
    """
    name, folders = group[0].options.name, ", ".join(run.folder for run in group)
    return f"{name} ({folders})" if same_name_groups(group, among or []) else name or folders


def by_search(group: RunGroup) -> list[RunGroup]:
    """Split training runs into lists, according to which search found their architecture.

    Runs whose architecture did not come from a search form a single list.
    """
    seeds = dict.fromkeys(run.cell_origin.get("seed") for run in group)
    return [[run for run in group if run.cell_origin.get("seed") == seed] for seed in seeds]


def _cells_differ_in_seed(one: RunSummary, other: RunSummary) -> bool:
    """Return whether two runs got their cells from the same search set-up with different seeds.

    Always return False for runs that were started without --name.
    """
    ignored = dict.fromkeys(("file", "seed", "device_seconds"))
    first, second = (run.cell_origin | ignored for run in (one, other))
    # Giving runs the same --name is how the user asks to average different cells.
    named = bool(one.options.name and one.cell_origin)
    return named and first == second and one.cell_origin["seed"] != other.cell_origin["seed"]


def reason_not_to_average(one: RunSummary, other: RunSummary) -> str | None:
    """Return a phrase that says why two runs' scores must not be averaged, or None if they may be.

    Examples are "they differ in epochs" and "a seed is repeated".
    """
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
    """Split `runs` into lists, one for each row of a report's table.

    Finished runs that differ only in their seed go into the same list.
    """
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
