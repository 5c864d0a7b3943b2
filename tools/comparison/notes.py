"""Writes the warnings, notes and legend that accompany the table in a report that compares runs."""

from collections.abc import Iterable

from hvdarts.models.provenance import HELD_OUT
from hvdarts.tools.comparison.control import difference_from_control
from hvdarts.tools.comparison.groups import (
    RunGroup,
    by_search,
    reason_not_to_average,
    row_label,
    same_name_groups,
)
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.options import flag_name, format_value

_CODE = {"operations", "method_file", "weights"}
SPLITS = {
    "val": "the data's validation split",
    "test": "the data's test split",
    HELD_OUT: "images held out of the training split",
    "": "validation images whose split was not recorded",
}


def _unique(texts: Iterable[str | None]) -> list[str]:
    """Return the non-empty strings of `texts` without duplicates, in order of first appearance."""
    return [text for text in dict.fromkeys(texts) if text]


def val_origin(run: RunSummary) -> str:
    """Return where a run's validation images came from: "val", "test" or `HELD_OUT`.

    `HELD_OUT` means that they were taken from the training split. Return "" if the run did not
    record their origin.
    """
    return HELD_OUT if run.is_search else run.provenance.splits.val_origin


def _data_notes(run: RunSummary, groups: list[RunGroup]) -> list[str]:
    """Return report notes that warn if `run` trained on other images than the runs in `groups`."""
    provenance, peers = run.provenance, [first.provenance for first, *_ in groups if first.trained]
    differing = (
        {key for peer in peers for key in provenance.differences(peer)} if run.trained else set()
    )
    short_hash = provenance.facts().get("data" if "data" in differing else "pixels", "")[:7]
    notes = []
    if differing & {"data", "pixels"}:
        notes.append(f"the rows differ in their data: {provenance.data.summary} {short_hash}")
    if "shrunk" in differing and provenance.data.shrunk != "no":
        notes.append(f"trained on a pack shrunk {provenance.data.shrunk}")
    return notes


def _provenance_notes(group: RunGroup) -> list[str]:
    """Return the warnings and event messages stored in the checkpoints of the runs in `group`."""
    one_per_search = [runs[0] for runs in by_search(group)]
    if len(one_per_search) == 1:
        return _unique(remark for run in group for remark in run.provenance.warnings())
    # The cells came from several searches, so each warning names the searches that it concerns.
    seeds: dict[str, list[str]] = {}
    for run in one_per_search:
        for warning in run.provenance.doubts:
            seeds.setdefault(warning, []).append(str(run.cell_origin["seed"]))
    return [
        f"with search {'seeds' if len(affected) > 1 else 'seed'} {', '.join(affected)}: {warning}"
        for warning, affected in seeds.items()
    ] + _unique(event for run in group for event in run.provenance.history)


def row_warnings(group: RunGroup, groups: list[RunGroup]) -> list[str]:
    """Return warnings, such as "unfinished", about the table row that shows the runs in `group`.

    `groups` holds the runs of all the rows, for warnings that compare rows.
    """
    run, notes = group[0], []
    if not run.is_finished:
        notes.append(f"unfinished: {run.progress.epoch} of {run.options.epochs} epochs")
    cells = {member.cell_name for member in group}
    if not run.trained:
        notes.append("a search, not a trained network" if run.is_search else "drawn, not trained")
    elif len(cells) > 1:
        seeds = sorted({member.cell_origin["seed"] for member in group if member.cell_origin})
        notes.append(
            f"the mean of {len(group)} runs of {len(cells)} different cells, from the recipe "
            f"{run.cell_origin['recipe']} with seeds {', '.join(map(str, seeds))}"
        )
    others = [other for row in same_name_groups(group, groups) for other in row]
    reasons = _unique(reason_not_to_average(member, other) for other in others for member in group)
    if reasons:
        notes.append(f"not averaged with other runs of this name ({'; '.join(reasons)})")
    tests = [member.test for member in group if member.test]
    if 0 < len(tests) < len(group):
        notes.append(f"only {len(tests)} of {len(group)} runs have a test score")
    sizes = _unique(f"{test.images:,}" for test in tests)
    if len(sizes) > 1:
        notes.append(f"tested on different numbers of images ({' and '.join(sizes)})")
    gap = difference_from_control(group, groups)
    return [
        *notes,
        *_data_notes(run, groups),
        *(gap.caveats if gap else []),
        *_provenance_notes(group),
    ]


def setting_notes(group: RunGroup, groups: list[RunGroup]) -> list[str]:
    """Return notes on the settings that set one row of a report apart, such as "epochs=50".

    `group` holds that row's runs, and `groups` holds the runs of every row. If the row reproduces a
    paper, the notes also list its differences from the paper.
    """
    run, run_type = group[0], (group[0].options.command, group[0].is_search)
    peers = [
        member for member, *_ in groups if (member.options.command, member.is_search) == run_type
    ]
    code = {key for peer in peers for key in run.provenance.differences(peer.provenance)} & _CODE
    varying = (
        f"{flag_name(key)[2:]}={format_value(value)}"
        for key, value in run.settings.items()
        if key != "recipe" and any(other.settings[key] != value for other in peers)
    )
    facts = (f"{key}={run.provenance.facts()[key]}" for key in sorted(code))
    notes = [", ".join([*varying, *facts])]
    if all(member.paper_top1 for member in group):
        if run.departures:
            notes.append(f"unlike the paper: {', '.join(run.departures)}")
        if run.paper_top1 and not run.paper_top1[1]:
            notes.append("the paper's figure is unconfirmed")
    return _unique(notes)


def _score_sources(run: RunSummary, sources: list[str]) -> Iterable[tuple[str, str]]:
    """Yield (score name, explanation) pairs that say which images `run` was scored on.

    `sources` lists the score names to explain, such as "Best" and "Test".
    """
    validated = " and ".join(source for source in ("Best", "Last") if source in sources)
    if run.trained and validated:
        yield validated, f"scored on {SPLITS.get(val_origin(run))}, which also chose the best epoch"
    if run.test and "Test" in sources:
        chose = "also chose it" if run.test.chose_epoch else "had no part in choosing it"
        yield "Test", f"the best checkpoint, scored on {SPLITS.get(run.test.origin)}, which {chose}"
    if run.is_search and "Supernet" in sources:
        text = (
            "the last score on the training images that were held out for the architecture. It "
            "does not say what the cell scores once it is trained"
        )
        yield "Supernet", text


def legend(groups: list[RunGroup], sources: list[str]) -> list[str]:
    """Return a report's legend: lines that say which images each kind of score was measured on.

    `groups` holds the runs of each table row. `sources` lists the kinds of score shown, such as
    "Best" and "Test". If rows were scored on different splits, each line names the rows that it
    describes.
    """
    rows: dict[tuple[str, str], list[str]] = {}
    for group in groups:
        for entry in dict.fromkeys(
            entry for run in group for entry in _score_sources(run, sources)
        ):
            rows.setdefault(entry, []).append(row_label(group, groups))
    names = [name for name, _ in rows]
    return [
        f"{name}: {text} ({'; '.join(labels)})." if names.count(name) > 1 else f"{name}: {text}."
        for (name, text), labels in rows.items()
    ]
