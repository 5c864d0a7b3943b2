"""Writes the warnings, notes and legend that accompany the table in a report that compares runs."""

import textwrap
from collections.abc import Iterable
from typing import get_args

from hvdarts.models.budget import budget_excesses
from hvdarts.models.provenance import HELD_OUT
from hvdarts.nas.results import COLLAPSED
from hvdarts.tools.comparison.control import difference_from_control
from hvdarts.tools.comparison.groups import (
    ReportRow,
    by_search,
    reason_not_to_average,
    row_label,
    same_name_rows,
)
from hvdarts.tools.comparison.peers import peers_of
from hvdarts.tools.comparison.results import NoScoreKind
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.errors import join_first
from hvdarts.utils.options import flag_name, format_value

_CODE = {"operations", "method_file", "weights"}
MAX_REASON_LENGTH = 240  # A run's folder has its whole error message.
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


def _no_score_notes(row: ReportRow) -> list[str]:
    """Return notes such as "1 of 3 seeds failed: Out of memory (runs/b)"."""
    total, notes = len(row.scores) + len(row.without_score), []
    for kind in get_args(NoScoreKind):
        folders: dict[str, list[str]] = {}  # By reason.
        for folder, result in row.without_score.items():
            if result.kind == kind:
                reason = textwrap.shorten(result.reason, MAX_REASON_LENGTH, placeholder=" …")
                folders.setdefault(reason.removesuffix("."), []).append(folder)
        if total == 1:
            notes += [f"{kind}: {reason}" for reason in folders]
        elif folders:
            reasons = (f"{reason} ({join_first(names)})" for reason, names in folders.items())
            count = sum(map(len, folders.values()))
            notes.append(f"{count} of {total} seeds {kind}: {', '.join(reasons)}")
    return notes


def _grouping_notes(row: ReportRow, rows: list[ReportRow]) -> list[str]:
    """Return notes on what a row averages, and why other runs of its name are not part of it."""
    run, notes = row.shown[0], []
    cells = {member.cells for member in row.shown}
    if run.kind != "training" and not row.benchmark:
        notes.append("a search, not a trained network" if run.is_search else "drawn, not trained")
    elif run.kind == "training" and len(cells) > 1 and row.scores:
        seeds = sorted({member.cell_origin["seed"] for member in row.shown})
        notes.append(
            f"the mean of {len(row.scores)} runs of {len(cells)} different cells, found by "
            f"{run.cell_origin['recipe']} with seeds {', '.join(map(str, seeds))}"
        )
    others = [member for other in same_name_rows(row, rows) for member in other.shown]
    reasons = _unique(reason_not_to_average(one, other) for other in others for one in row.shown)
    if reasons:
        notes.append(f"not averaged with other runs of this name ({'; '.join(reasons)})")
    return notes


def _test_notes(row: ReportRow, rows: list[ReportRow]) -> list[str]:
    """Return warnings about a row's test scores, such as that other rows have other test images."""
    tests = [scores.test for scores in row.scores if scores.test]
    if not tests:
        has_split = row.is_scored_training and row.shown[0].provenance.splits.test_origin
        return ["its test split was not scored"] if has_split else []
    if not row.test_set:
        return [f"only {len(tests)} of {len(row.scores)} runs have a test score"]
    test_sets = {other.test_set for other in rows if other.test_set}
    compared = sum(len(other.scores) for other in rows if other.test_set)
    differ = "differ" if all(images.identity for images in test_sets) else "may differ"
    notes = {
        f"the rows {differ} in their test images or labels: {row.test_set}": len(test_sets) > 1,
        "an earlier release did not record its test images, so repeat the training command to "
        "score it again": compared > 1 and not row.test_set.identity,
        "the test images also chose the best epoch, so the test score is optimistic": any(
            test.chose_epoch for test in tests
        ),
        "some of its test images were missing": any(test.data_changed for test in tests),
        f"{tests[0].damaged:,} damaged test image(s) left out": tests[0].damaged > 0,
    }
    return [text for text, applies in notes.items() if applies]


def _data_notes(row: ReportRow, rows: list[ReportRow]) -> list[str]:
    """Return warnings if `row` was trained or validated on other images than others in `rows`."""
    run, provenance = row.shown[0], row.shown[0].provenance
    peers = peers_of(row, rows)
    differing = {key for peer in peers.by_inputs for key in provenance.differences(peer.provenance)}
    short_hash = provenance.facts().get("data" if "data" in differing else "pixels", "")[:7]
    notes = []
    if differing & {"data", "pixels"}:
        notes.append(f"the rows differ in their data: {provenance.data.summary} {short_hash}")
    elif row.validation_set and not peers.share_validation_images:
        notes.append(f"the rows may differ in their validation images: {row.validation_set}")
    if "shrunk" in differing and provenance.data.shrunk != "no":
        verb = "searched" if run.is_search else "trained"
        notes.append(f"{verb} on a pack shrunk {provenance.data.shrunk}")
    damaged = row.scores[0].last.get("val_damaged") if row.scores else 0
    return [*notes, f"{damaged:,} damaged validation image(s) left out"] if damaged else notes


def _budget_notes(run: RunSummary) -> list[str]:
    if not run.trained:
        return []
    return budget_excesses(run.cell_origin, run.trained.network, run.trained.cost)


def _search_warnings(run: RunSummary) -> list[str]:
    """Return the warnings that a run has stored about its cell, in words that suit a paper."""
    collapsed = "the cell collapsed to mostly parameter-free operations"
    return [collapsed if text == COLLAPSED else text for text in run.warnings]


def _cell_notes(row: ReportRow) -> list[str]:
    """Return the warnings about the cells of all the runs in `row`, such as a collapsed search."""
    runs, is_training = row.shown, row.shown[0].kind == "training"
    if len(by_search(runs) if is_training else runs) == 1:
        warnings = (
            f"this cell may be unreliable: {text}" for r in runs for text in _search_warnings(r)
        )
        return _unique([*warnings, *(text for run in runs for text in _budget_notes(run))])
    # The cells came from several searches, so each warning names the searches that it concerns.
    seeds: dict[str, set[int]] = {}
    for run in runs:
        for warning in (*_search_warnings(run), *_budget_notes(run)):
            seed = run.cell_origin["seed"] if is_training else run.options.seed
            seeds.setdefault(warning, set()).add(seed)
    return [
        f"with search {'seeds' if len(affected) > 1 else 'seed'} "
        f"{', '.join(map(str, sorted(affected)))}: {warning}"
        for warning, affected in seeds.items()
    ]


def _paper_notes(row: ReportRow) -> list[str]:
    """Return how a row that reproduces a paper differs from that paper."""
    run, notes = row.shown[0], []
    if run.paper_top1 and all(member.paper_top1 for member in row.shown):
        if run.departures:
            notes.append(f"unlike the paper: {', '.join(run.departures)}")
        if not run.paper_top1[1]:
            notes.append("the paper's figure is unconfirmed")
    return notes


def row_warnings(row: ReportRow, rows: list[ReportRow]) -> list[str]:
    """Return the warnings about one of a table's `rows`. Every form of the table shows them all."""
    if not row.runs:
        return [*_no_score_notes(row), *difference_from_control(row, rows).caveats]
    return [
        *_no_score_notes(row),
        *_grouping_notes(row, rows),
        *_test_notes(row, rows),
        *_data_notes(row, rows),
        *difference_from_control(row, rows).caveats,
        *_cell_notes(row),
        *_unique(event for run in row.shown for event in run.provenance.history),
        *_paper_notes(row),
    ]


def setting_notes(row: ReportRow, rows: list[ReportRow]) -> list[str]:
    """Return a note on the settings that set one of a table's `rows` apart, such as "epochs=50"."""
    if not row.runs:
        return []
    run, peers = row.shown[0], peers_of(row, rows)
    keys = peers.varying_options - {"recipe", "set"}
    method_settings = (
        f"{name}={value}"
        for name, value in run.method_settings.items()
        if name in peers.varying_method_settings
    )
    varying = (
        f"{flag_name(key)[2:]}={format_value(value)}"
        for key, value in run.settings.items()
        if key in keys
    )
    recorded = [peer.provenance for peer in peers.by_inputs if peer.experiment and run.experiment]
    code = {key for peer in recorded for key in run.provenance.differences(peer)} & _CODE
    facts = (f"{key}={run.provenance.facts()[key]}" for key in sorted(code))
    return _unique([", ".join([*method_settings, *varying, *facts])])


def _score_sources(run: RunSummary, sources: list[str]) -> Iterable[tuple[str, str]]:
    """Yield (score name, explanation) pairs that say which images `run` was scored on.

    `sources` lists the score names to explain, such as "Best" and "Test".
    """
    if not run.scores:
        return
    validated = " and ".join(source for source in ("Best", "Last") if source in sources)
    if run.trained and validated:
        yield validated, f"scored on {SPLITS.get(val_origin(run))}, which also chose the best epoch"
    test = run.scores.test
    if test and "Test" in sources:
        chose = "also chose it" if test.chose_epoch else "had no part in choosing it"
        yield "Test", f"the best checkpoint, scored on {SPLITS.get(test.origin)}, which {chose}"
    if run.is_search and "Supernet" in sources:
        text = (
            "the last score on the training images that were held out for the architecture. It "
            "does not say what the cell scores once it is trained"
        )
        yield "Supernet", text


def legend(rows: list[ReportRow], sources: list[str]) -> list[str]:
    """Return a report's legend: lines that say which images each kind of score was measured on.

    `sources` lists the kinds of score shown, such as "Best" and "Test". If rows were scored on
    different splits, each line names the rows that it describes.
    """
    labels: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        entries = (entry for run in row.runs for entry in _score_sources(run, sources))
        for entry in dict.fromkeys(entries):
            labels.setdefault(entry, []).append(row_label(row, rows))
    names = [name for name, _ in labels]
    return [
        f"{name}: {text} ({'; '.join(named)})." if names.count(name) > 1 else f"{name}: {text}."
        for (name, text), named in labels.items()
    ]
