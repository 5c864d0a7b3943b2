"""What a reader must know beside the numbers."""

from collections.abc import Iterable

from hvdarts.models.provenance import HELD_OUT
from hvdarts.tools.comparison.control import difference
from hvdarts.tools.comparison.groups import Group, by_search, kept_apart, label, namesakes
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.options import flag_name, shown

_CODE = {"operations", "method_file", "weights"}
SPLITS = {
    "val": "the data's validation split",
    "test": "the data's test split",
    HELD_OUT: "images held out of the training split",
    "": "validation images whose split was not recorded",
}


def _once(texts: Iterable[str | None]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text]


def val_origin(run: RunSummary) -> str:
    return HELD_OUT if run.searched else run.provenance.splits.val_origin


def _other_data(run: RunSummary, groups: list[Group]) -> list[str]:
    """Rows that were not trained and scored on the same images are not rivals."""
    known, peers = run.provenance, [own.provenance for own, *_ in groups if own.trained]
    differing = {key for peer in peers for key in known.differences(peer)} if run.trained else set()
    mark = known.facts().get("data" if "data" in differing else "pixels", "")[:7]
    notes = {
        f"the rows differ in their data: {known.data.summary} {mark}": differing
        & {"data", "pixels"},
        f"trained on a pack shrunk {known.data.shrunk}": "shrunk" in differing
        and known.data.shrunk != "no",
    }
    return [note for note, applies in notes.items() if applies]


def _known(group: Group) -> list[str]:
    """In a row of several searches, a doubt says which cells it is about."""
    firsts = [own[0] for own in by_search(group)]
    if len(firsts) == 1:
        return _once(remark for run in group for remark in run.provenance.remarks())
    seeds: dict[str, list[str]] = {}
    for run in firsts:
        for doubt in run.provenance.doubts:
            seeds.setdefault(doubt, []).append(str(run.origin["seed"]))
    return [
        f"at seed{'s' * (len(own) > 1)} {', '.join(own)} the cell is doubtful: {doubt}"
        for doubt, own in seeds.items()
    ] + _once(event for run in group for event in run.provenance.history)


def cautions(group: Group, groups: list[Group]) -> list[str]:
    """Without these, a row could be taken for what it is not."""
    run, notes = group[0], []
    if not run.finished:
        notes.append(f"unfinished: {run.progress.epoch} of {run.options.epochs} epochs")
    if not run.trained:
        notes.append("a search, not a trained network" if run.searched else "drawn, not trained")
    elif len(cells := {own.cell_name for own in group}) > 1:
        seeds = ", ".join(map(str, sorted({own.origin["seed"] for own in group if own.origin})))
        notes.append(
            f"the mean of {len(group)} runs of {len(cells)} different cells, from the recipe "
            f"{run.origin['recipe']} with seeds {seeds}"
        )
    pairs = ((one, other) for own in namesakes(group, groups) for other in own for one in group)
    if reasons := _once(kept_apart(*pair) for pair in pairs):
        notes.append(f"not averaged with other runs of this name ({'; '.join(reasons)})")
    tests = [own.test for own in group if own.test]
    if 0 < len(tests) < len(group):
        notes.append(f"only {len(tests)} of {len(group)} runs have a test score")
    if len(sizes := _once(f"{test.images:,}" for test in tests)) > 1:
        notes.append(f"tested on different numbers of images ({' and '.join(sizes)})")
    against = found.words if (found := difference(group, groups)) else []
    return [*notes, *_other_data(run, groups), *against, *_known(group)]


def remarks(group: Group, groups: list[Group]) -> list[str]:
    """How the row differs from others of its kind, and from the paper."""
    run, kind = group[0], (group[0].options.command, group[0].searched)
    peers = [own for own, *_ in groups if (own.options.command, own.searched) == kind]
    code = {key for peer in peers for key in run.provenance.differences(peer.provenance)} & _CODE
    varying = (
        f"{flag_name(key)[2:]}={shown(value)}"
        for key, value in run.settings.items()
        if key != "recipe" and any(other.settings[key] != value for other in peers)
    )
    facts = (f"{key}={run.provenance.facts()[key]}" for key in sorted(code))
    notes = [", ".join([*varying, *facts])]
    if all(own.paper_top1 for own in group):
        if run.departures:
            notes.append(f"unlike the paper: {', '.join(run.departures)}")
        if run.paper_top1 and not run.paper_top1[1]:
            notes.append("the paper's figure is unconfirmed")
    return _once(notes)


def _splits(run: RunSummary, scores: list[str]) -> Iterable[str]:
    if run.trained and (which := " and ".join(w for w in ("Best", "Last") if w in scores)):
        yield f"{which}: scored on {SPLITS.get(val_origin(run))}, which also chose the best epoch"
    if run.test and "Test" in scores:
        chose = "also chose it" if run.test.chose_epoch else "had no part in choosing it"
        yield f"Test: the best checkpoint, scored on {SPLITS.get(run.test.origin)}, which {chose}"
    if run.searched and "Supernet" in scores:
        yield (
            "Supernet: the last score on the training images that judged the architecture. It "
            "does not say what the cell scores once it is trained"
        )


def legend(groups: list[Group], scores: list[str]) -> list[str]:
    """Which split each of `scores` is from. Where rows differ in that, they are named."""
    rows: dict[str, list[str]] = {}
    for group in groups:
        for line in _once(line for run in group for line in _splits(run, scores)):
            rows.setdefault(line, []).append(label(group, groups))
    topics = [line.partition(":")[0] for line in rows]
    return [
        line + f" ({'; '.join(labels)})" * (topics.count(topic) > 1) + "."
        for topic, (line, labels) in zip(topics, rows.items(), strict=True)
    ]
