"""Reads the file given to --classes, which lists the classes to train on.

An entry may be one of the data's class names or, for ImageNet, a WordNet id (wnid) or English name.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from hvdarts.loaders.labels.classes import as_wnids
from hvdarts.loaders.labels.spellings import appearance_key, normalise_name
from hvdarts.loaders.labels.tables import numbered_lines
from hvdarts.loaders.labels.wnids import WNIDS
from hvdarts.models.files.class_names import imagenet_names
from hvdarts.utils.errors import UsageError, join_first, suggestion

_WNID = re.compile(r"(?<![a-z\d])n\d{8}(?!\d)")
_SEPARATORS = re.compile(r"[,;\t]")
_SURROUNDING_CHARS = " \t,;|\"'“”‘’[]{}"  # What spreadsheets, JSON and Python put around a name.
_HEADER = re.compile(r"((class(es)?|label|name|wnid|synset|id|index|word)s? ?)+")


def _normalise(name: str) -> str:
    """Return a class name in lower case and unquoted, with "_", "-" and "," turned into spaces."""
    return " ".join(
        re.split(r"[\s_,-]+", normalise_name(name).strip(_SURROUNDING_CHARS).casefold())
    )


def _is_header(line: str) -> bool:
    """Return whether a line of a class list looks like a table header, such as "wnid,name"."""
    return any(_HEADER.fullmatch(_normalise(cell)) for cell in _SEPARATORS.split(line))


def _group_by_key(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (key, name) pairs into a dict from each key to its names."""
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return dict(groups)


class _ClassLookup:
    """Finds which of the data set's classes each line of a user's --classes file refers to."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.exact = classes, set(classes)
        self.by_appearance = _group_by_key((appearance_key(name), name) for name in classes)
        self.by_normalised_name = _group_by_key((_normalise(name), name) for name in classes)

    @cached_property
    def by_wnid(self) -> dict[str, str]:
        """Return a map from WordNet id to class name, or {} if the classes have no such ids."""
        named_by_id = {ids[0]: name for name in self.classes if (ids := _WNID.findall(name))}
        return named_by_id or dict(zip(as_wnids(self.classes) or (), self.classes, strict=False))

    @cached_property
    def wnids_by_english_name(self) -> dict[str, list[str]]:
        """Return a map from each normalised English ImageNet class name to its WordNet ids."""
        names = imagenet_names() if self.by_wnid else []
        pairs = [(_normalise(name), wnid) for name, wnid in zip(names, WNIDS, strict=False)]
        # Most lists call both the bird and the machine a crane.
        return _group_by_key(
            pairs + [("crane", wnid) for name, wnid in pairs if name == "crane bird"]
        )

    def candidates(self, entry: str) -> list[list[str]]:
        """Find the data set's classes that match `entry`, one line of a --classes file.

        Returns a list of matches for each name on the line. For example, "Cat" may give [["cat"]],
        and an unknown name gives [[]].
        """
        if entry in self.exact:
            return [[entry]]
        names = self.by_normalised_name.get(_normalise(entry)) or self.by_appearance.get(
            appearance_key(entry)
        )
        if names:
            return [names]
        wnids = _WNID.findall(entry.lower())
        if wnids:
            return [self._classes_of_wnids([wnid]) for wnid in wnids]
        words = self.wnids_by_english_name
        # "tench" of "tench, Tinca tinca".
        first = _normalise(entry.strip(_SURROUNDING_CHARS).partition(",")[0])
        return [self._classes_of_wnids(words.get(_normalise(entry)) or words.get(first, []))]

    def _classes_of_wnids(self, wnids: list[str]) -> list[str]:
        return [self.by_wnid[wnid] for wnid in wnids if wnid in self.by_wnid]


def _read_entries(path: Path) -> list[tuple[int, str]]:
    """Return the class names written in a --classes file, each with its line number.

    The file normally has one name on each line. If it has only one line, that line is split at
    commas, semicolons and tabs.
    """
    lines = [
        (number, text) for number, text in numbered_lines(path) if text.strip(_SURROUNDING_CHARS)
    ]
    if len(lines) != 1 or _WNID.search(lines[0][1]):
        return lines
    cells = _SEPARATORS.split(lines[0][1])  # One class alone is never a valid subset.
    return [(lines[0][0], cell.strip()) for cell in cells if cell.strip(_SURROUNDING_CHARS)]


def read_class_list(path: Path, classes: Sequence[str]) -> set[str]:
    """Read a text file of class names, and return the matching members of `classes`.

    Raises a UsageError if a name in the file matches no class, or more than one.
    """
    lookup, listed = _ClassLookup(classes), set()
    for position, (line, entry) in enumerate(_read_entries(path)):
        for names in lookup.candidates(entry):
            where = f"--classes {path}, line {line}: {entry[:80]!r}"
            if len(names) > 1:
                raise UsageError(f"{where} may be {' or '.join(names)}. Write the one you mean.")
            if not (names or (position == 0 and _is_header(entry))):
                raise UsageError(
                    f"{where} is not among the data's classes ({join_first(classes, 3)})."
                    + (suggestion(entry, classes) or " List one class on each line, and no more.")
                )
            listed.update(names)
    return listed
