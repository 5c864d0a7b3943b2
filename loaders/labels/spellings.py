"""Cleans up label text: detects missing values such as NaN, and merges labels that look alike."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdarts.loaders.files.source import ImageSource, sort_classes
from hvdarts.utils.errors import UsageError, join_first

# The first line is case-sensitive, because "none" and "na" are plausible class names.
_MISSING = re.compile(
    r"NA|None|NaT|\\N|[-+]?(nan|NaN|NAN|inf|Inf)|-?Infinity"
    r"|(?i:null|\(null\)|\(blank\)|undefined|<na>|n/a|n\.a\.|-?1\.#\w+|Err:\d+"
    # The errors of spreadsheets, in any language.
    r"|#(n/?[advb]|н/д|n/a n/a|saknas|brak|yok|getting_data|##+|[¡¿]?[^\W\d][\w/. ]*[!?]))"
)
_BLANKS = ("-", "--", "–", "—", "?", "??", "???", ".")
_INTEGER = re.compile(r"\+?0*([0-9]+)([.,]00?)?")
_PLAIN_PUNCTUATION = str.maketrans("‘’ʼ“”‐‑–−", "'''\"\"----")
_FILLERS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")


def normalise_name(name: str) -> str:
    """Return a name in a canonical Unicode form (NFC), so that equal-looking names compare equal.

    Bytes that the locale could not decode are decoded as UTF-8 first.
    """
    if name.isascii():
        return name
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text)


def _visible_text(label: str) -> str:
    """Return a label without invisible characters, and with its whitespace collapsed."""
    shown = (c for c in label if c.isspace() or unicodedata.category(c) not in ("Cc", "Cf"))
    return " ".join(_FILLERS.sub("", "".join(shown)).split())


def _plain_text(label: str) -> str:
    """Return `label` without invisible characters, and with typographic variants made plain.

    For example, full-width letters, curly quotes and en dashes become their ASCII forms.
    """
    return _visible_text(
        unicodedata.normalize("NFKC", _visible_text(normalise_name(label)))
    ).translate(_PLAIN_PUNCTUATION)


def appearance_key(label: str) -> str:
    """Return a key that is equal for look-alike labels, such as "Cat" and "cat", or "3" and "03".

    A single letter keeps its case, since "A" and "a" are different classes in handwriting data.
    """
    plain = _plain_text(label)
    integer = _INTEGER.fullmatch(plain)
    if integer:
        return integer[1]
    return plain.lower() if len(plain) > 1 else plain


def find_missing_values(labels: Collection[str]) -> set[str]:
    """Return the labels that stand for a missing value or a spreadsheet error, such as NaN.

    A label such as "-" or "?" also counts as missing. The exception is data whose labels include
    other symbols, such as "+", since the symbols are then real classes.
    """
    plain = {label: _plain_text(label) for label in labels}
    missing = {label for label, text in plain.items() if not text or _MISSING.fullmatch(text)}
    symbols = {label for label, text in plain.items() if text and not any(map(str.isalnum, text))}
    return missing | (symbols if all(plain[symbol] in _BLANKS for symbol in symbols) else set())


def missing_value_message(label: str) -> str:
    """Return the error message for a label that stands for a missing value."""
    return (
        f"the label {label!r} stands for a missing value or an error. Give the image its class, "
        "or remove it; if that is a class, rename it."
    )


def clean_text_labels(source: ImageSource, path: Path, lenient: bool) -> ImageSource:
    """Return `source` with look-alike labels, such as "Cat" and "cat", merged into one class.

    Raises a UsageError if an image's label is a missing value such as "NaN". If `lenient` is true,
    nothing is checked or merged.
    """
    missing = set() if lenient else find_missing_values(source.classes)
    if missing:
        row = np.isin(source.labels, [source.classes.index(name) for name in missing]).argmax()
        label = source.classes[source.labels[row]]
        # Binary files such as parquet have no lines, so the error names the image.
        raise UsageError(f"{path}, image {source.name(int(row))}: {missing_value_message(label)}")
    return merge_look_alikes(source, lenient)


def _group_look_alikes(classes: Sequence[str]) -> dict[str, list[str]]:
    """Group the class names that look alike, such as "Cat" and "cat", under a common key."""
    groups = defaultdict(list)
    for name in classes:
        # ImageNet has both the dog "Cardigan" and the garment "cardigan".
        keep_exact = name == "Cardigan" and len(classes) >= 1000
        groups[name if keep_exact else appearance_key(name)].append(name)
    return groups


def respell_classes(source: ImageSource, classes: Sequence[str]) -> ImageSource:
    """Return `source` with its class names spelt as in `classes`, such as "cat" for "Cat".

    A name is changed only if exactly one of `classes` looks like it.
    """
    exact, alike = set(classes), _group_look_alikes(classes)
    candidates = (
        [name] if name in exact else alike[appearance_key(name)] for name in source.classes
    )
    pairs = zip(source.classes, candidates, strict=True)
    return replace(
        source, classes=[names[0] if len(names) == 1 else original for original, names in pairs]
    )


def merge_look_alikes(source: ImageSource, lenient: bool) -> ImageSource:
    """Return `source` with look-alike classes, such as "Cat" and "cat", merged into one.

    The merged class takes the commonest spelling, and a note tells the user. With `lenient`,
    `source` is returned unchanged.
    """
    if lenient:
        return source
    counts = np.bincount(source.labels, minlength=len(source.classes))
    images = dict(zip(source.classes, counts.tolist(), strict=True))
    groups = [
        # Prefer a spelling without invisible characters.
        sorted(group, key=lambda name: (name != _visible_text(name), -images[name]))
        for group in _group_look_alikes(source.classes).values()
        if len(group) > 1
    ]
    if not groups:
        return source
    chosen = {name: group[0] for group in groups for name in group}
    classes = [chosen.get(name, name) for name in source.classes]
    listed = join_first(" and ".join(map(repr, group)) for group in groups)
    merged = replace(source, classes=classes, has_merged_labels=True).relabel(sort_classes(classes))
    return merged.with_notes(f"Labels that look alike are one class: {listed}.")


def has_merge_conflict(source: ImageSource, classes: Sequence[str]) -> bool:
    """Return whether `source` has merged look-alike labels while `classes` still has look-alikes.

    For example, `source` read "Cat" and "cat" as one class, but `classes` contains both spellings.
    """
    return source.has_merged_labels and len(_group_look_alikes(classes)) < len(classes)
