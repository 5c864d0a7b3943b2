"""Labels as they are written: which stand for no class, and which for the same one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import Source, order_classes
from hvdarts.utils.errors import UsageError, some

# Letter case counts where another spelling is a usual class: none, or the syllable na.
_MISSING = re.compile(
    r"NA|None|NaT|\\N|[-+]?(nan|NaN|NAN|inf|Inf)|-?Infinity"
    r"|(?i:null|\(null\)|\(blank\)|undefined|<na>|n/a|n\.a\.|-?1\.#\w+|Err:\d+"
    # The errors of spreadsheets, in any language.
    r"|#(n/?[advb]|н/д|n/a n/a|saknas|brak|yok|getting_data|##+|[¡¿]?[^\W\d][\w/. ]*[!?]))"
)
_MERGED = "Labels that look alike are one class"
_BLANKS = ("-", "--", "–", "—", "?", "??", "???", ".")
_WHOLE = re.compile(r"\+?0*([0-9]+)([.,]00?)?")
_AS_TYPED = str.maketrans("‘’ʼ“”‐‑–−", "'''\"\"----")
_FILLERS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")


def name_key(name: str) -> str:
    """The same however a name's accents are composed, and whatever the locale made of them."""
    if name.isascii():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text)


def _visible(label: str) -> str:
    shown = (c for c in label if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    return " ".join(_FILLERS.sub("", "".join(shown)).split())


def _plain(label: str) -> str:
    return _visible(unicodedata.normalize("NFKC", _visible(name_key(label)))).translate(_AS_TYPED)


def look_of(label: str) -> str:
    """The same for labels that look alike. A lone letter keeps its case, as in handwriting."""
    if whole := _WHOLE.fullmatch(plain := _plain(label)):
        return whole[1]
    return plain.lower() if len(plain) > 1 else plain


def missing_among(labels: Collection[str]) -> set[str]:
    """What programs write for a missing value or an error. Among signs, a dash is a class."""
    plain = {label: _plain(label) for label in labels}
    missing = {label for label, text in plain.items() if not text or _MISSING.fullmatch(text)}
    signs = {label for label, text in plain.items() if text and not any(map(str.isalnum, text))}
    return missing | (signs if all(plain[sign] in _BLANKS for sign in signs) else set())


def not_a_class(label: str) -> str:
    return (
        f"the label {label!r} stands for a missing value or an error. Give the image its class, "
        "or remove it; if that is a class, rename it."
    )


def written_labels(source: Source, path: Path, lenient: bool) -> Source:
    """Checked and merged, for labels in words that stand in a file with no lines."""
    if not lenient and (missing := missing_among(source.classes)):
        row = np.isin(source.labels, [source.classes.index(name) for name in missing]).argmax()
        label = source.classes[source.labels[row]]
        raise UsageError(f"{path}, image {source.name(int(row))}: {not_a_class(label)}")
    return merge_alike(source, lenient)


def _alike(classes: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in classes:
        dog = name == "Cardigan" and len(classes) >= 1000  # ImageNet has the jacket too.
        groups[name if dog else look_of(name)].append(name)
    return groups


def spelled_as(source: Source, classes: Sequence[str]) -> Source:
    """With the spelling of `classes` for each of its own that looks like just one of them."""
    exact, alike = set(classes), _alike(classes)
    found = ([name] if name in exact else alike[look_of(name)] for name in source.classes)
    pairs = zip(source.classes, found, strict=True)
    return replace(source, classes=[names[0] if len(names) == 1 else own for own, names in pairs])


def merge_alike(source: Source, lenient: bool) -> Source:
    """Classes that look alike become one, under the commonest spelling with nothing unseen."""
    if lenient:
        return source
    counts = np.bincount(source.labels, minlength=len(source.classes))
    images = dict(zip(source.classes, counts.tolist(), strict=True))
    groups = [
        sorted(group, key=lambda name: (name != _visible(name), -images[name]))
        for group in _alike(source.classes).values()
        if len(group) > 1
    ]
    if not groups:
        return source
    chosen = {name: group[0] for group in groups for name in group}
    classes = [chosen.get(name, name) for name in source.classes]
    listed = some(" and ".join(map(repr, group)) for group in groups)
    merged = replace(source, classes=classes).relabel(order_classes(classes))
    return merged.noting(f"{_MERGED}: {listed}.")


def lost_in_merging(source: Source, classes: Sequence[str]) -> bool:
    """`classes` tell apart labels that may be one class in `source`."""
    merged = any(note.startswith(_MERGED) for note in source.notes)
    return merged and len(_alike(classes)) < len(classes)
