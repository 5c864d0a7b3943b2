"""Reading a list of classes: the data's own names, or ImageNet's as wnids or in words."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from hvdarts.loaders.labels.classes import as_wnids
from hvdarts.loaders.labels.spellings import look_of, name_key
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.models.files.class_names import imagenet_names
from hvdarts.utils.errors import UsageError, some, suggestion

_WNID = re.compile(r"(?<![a-z\d])n\d{8}(?!\d)")
_CELLS = re.compile(r"[,;\t]")
_AROUND = " \t,;|\"'“”‘’[]{}"  # What spreadsheets, JSON and Python put around a name.
_HEADER = re.compile(r"((class(es)?|label|name|wnid|synset|id|index|word)s? ?)+")


def _loose(name: str) -> str:
    return " ".join(re.split(r"[\s_,-]+", name_key(name).strip(_AROUND).casefold()))


def _is_header(line: str) -> bool:
    return any(_HEADER.fullmatch(_loose(cell)) for cell in _CELLS.split(line))


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return dict(groups)


class _Lookup:
    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.exact = classes, set(classes)
        self.alike = _grouped((look_of(name), name) for name in classes)
        self.loose = _grouped((_loose(name), name) for name in classes)

    @cached_property
    def by_wnid(self) -> dict[str, str]:
        own = {ids[0]: name for name in self.classes if (ids := _WNID.findall(name))}
        return own or dict(zip(as_wnids(self.classes) or (), self.classes, strict=False))

    @cached_property
    def wnids_by_words(self) -> dict[str, list[str]]:
        names = imagenet_names() if self.by_wnid else []
        pairs = [(_loose(name), wnid) for name, wnid in zip(names, WNIDS, strict=False)]
        # Most lists call both the bird and the machine a crane.
        return _grouped(pairs + [("crane", wnid) for name, wnid in pairs if name == "crane bird"])

    def meanings(self, entry: str) -> list[list[str]]:
        """For each class that `entry` lists, those of the data that it may mean."""
        if entry in self.exact:
            return [[entry]]
        if names := self.loose.get(_loose(entry)) or self.alike.get(look_of(entry)):
            return [names]
        if wnids := _WNID.findall(entry.lower()):
            return [self._of([wnid]) for wnid in wnids]
        words = self.wnids_by_words
        first = _loose(entry.strip(_AROUND).partition(",")[0])  # Of "tench, Tinca tinca".
        return [self._of(words.get(_loose(entry)) or words.get(first, []))]

    def _of(self, wnids: list[str]) -> list[str]:
        return [self.by_wnid[wnid] for wnid in wnids if wnid in self.by_wnid]


def _entries(path: Path) -> list[tuple[int, str]]:
    """One class is no subset, so a lone line is a list in itself."""
    lines = [(number, text) for number, text in numbered_lines(path) if text.strip(_AROUND)]
    if len(lines) != 1 or _WNID.search(lines[0][1]):
        return lines
    cells = _CELLS.split(lines[0][1])
    return [(lines[0][0], cell.strip()) for cell in cells if cell.strip(_AROUND)]


def listed_classes(path: Path, classes: Sequence[str]) -> set[str]:
    lookup, listed = _Lookup(classes), set()
    for place, (line, entry) in enumerate(_entries(path)):
        for names in lookup.meanings(entry):
            where = f"--classes {path}, line {line}: {entry[:80]!r}"
            if len(names) > 1:
                raise UsageError(f"{where} may be {' or '.join(names)}. Write the one you mean.")
            if not (names or (place == 0 and _is_header(entry))):
                raise UsageError(
                    f"{where} is not among the data's classes ({some(classes, 3)})."
                    + (suggestion(entry, classes) or " List one class on each line, and no more.")
                )
            listed.update(names)
    return listed
