"""All that a network's numbers depend on, beside its options.

It travels whole from a search to a run, a fine-tune, an export and a score. An empty value is
unknown, and differs from nothing. `migration.py` gives older files theirs.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np

Marks = np.ndarray  # A 64-bit number for each image: of its name, or of its content.
NO_MARKS: Marks = np.zeros(0, np.int64)
HELD_OUT = "held out of train"  # The origin of images that are neither "val" nor "test".
BY_RANK, BY_NAME = 1, 2  # The rules by which images are held out. New runs take the second.
# The options that say how the data is read and divided.
READING = (
    *("val_fraction", "val_from_train", "classes", "train_fraction"),
    *("class_folders", "class_order", "encoding"),
)


def digest_of(texts: Sequence[str]) -> str:
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Data:
    fingerprint: str = ""  # Of the classes, file names and labels.
    content: str = ""  # Of the images themselves.
    summary: str = ""
    counts: dict[str, int] = field(default_factory=dict)  # Of "classes", "train" and "val".
    shrunk: str = ""  # How a pack has changed the training images: "no", if none has.


@dataclass(frozen=True, eq=False)
class Held:
    """Images that were held out of the training split."""

    names: Marks
    contents: Marks | None = None


@dataclass(frozen=True, eq=False)
class Splits:
    reading: dict[str, Any] = field(default_factory=dict)  # Those of READING.
    rule: int = BY_NAME
    val_origin: str = ""  # What the validation images are in the data: "val", "test" or HELD_OUT.
    test_origin: str = ""  # The same for the test images, if there are any.
    val: Held | None = None
    test: Held | None = None
    chose: Marks = field(default_factory=NO_MARKS.copy)  # The validation images' contents.
    classes: list[str] | None = None  # Those that --classes chose,
    all_classes: list[str] | None = None  # and those that it chose from.


@dataclass(frozen=True, eq=False)
class Unmarked:
    """A run, search or pack from before contents were marked. It is known by its outline."""

    classes: str  # Their `digest_of`.
    images: int = 0  # That it read, if that is known.
    fingerprint: str = ""  # Only of a run that read all of its data.
    val_fraction: float = 0.0  # Only if it may have held images out BY_RANK.
    held: tuple[Marks, ...] = ()  # The names that it held out, and then out of the rest.
    packed: bool = False  # The marks beside it are of a pack's own copies, and hold only there.


@dataclass(frozen=True, eq=False)
class Seen:
    """Images that have trained a network or guided a search, and so may never score it."""

    contents: Marks = field(default_factory=NO_MARKS.copy)
    sample: Marks = field(default_factory=NO_MARKS.copy)  # Of sets too large to read at a start.
    unmarked: tuple[Unmarked, ...] = ()

    def __or__(self, other: "Seen") -> "Seen":
        marks = np.union1d(self.contents, other.contents), np.union1d(self.sample, other.sample)
        outlines = {repr(own): own for own in self.unmarked + other.unmarked}
        return Seen(*marks, tuple(outlines.values()))

    def within(self, pack: str | None) -> "Seen":
        """For use on the unmarked pack with this fingerprint."""
        others = (own for own in self.unmarked if not (own.packed and own.fingerprint == pack))
        return replace(self, unmarked=tuple(others))


@dataclass(frozen=True, eq=False)
class Provenance:
    data: Data = Data()
    splits: Splits = Splits()
    trained: Seen = Seen()  # By this run, and those that it was fine-tuned from.
    searched: Seen = Seen()  # By the search of its cell.
    cell: str = ""  # The name and the wiring's digest.
    cell_origin: dict[str, Any] = field(default_factory=dict)  # The "file", and facts of a search.
    code: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each --operations file.
    method: dict[str, str] = field(default_factory=dict)  # The same for a --method of one's own.
    started_from: str = ""  # A digest of the weights that were fine-tuned.
    guessed: tuple[str, ...] = ()  # Of "classes" and "preprocessing": those that nobody stated.
    history: tuple[str, ...] = ()  # What made the run differ from one that was planned so.
    doubts: tuple[str, ...] = ()  # Why the cell is no search's result.

    @property
    def seen(self) -> Seen:
        return self.trained | self.searched

    def facts(self) -> dict[str, str]:
        """What two experiments must share to be one, as short texts. None is unknown."""
        data = self.data
        code, method = (
            ", ".join(f"#{sha[:8]}" for sha in files.values()) for files in (self.code, self.method)
        )
        facts = {
            "data": data.fingerprint and f"#{data.fingerprint[:12]}",
            "pixels": data.content and f"#{data.content[:12]}",
            "shrunk": data.shrunk,
            "arch": self.cell,
            "operations": code or "built-in",
            "method_file": method or "none",
            "weights": f"#{self.started_from[:8]}" if self.started_from else "",
            "history": "; ".join(self.history) or "as planned",
        }
        return {key: text for key, text in facts.items() if text}

    def differences(self, other: "Provenance") -> list[str]:
        """The `facts` that both know, and in which they differ."""
        theirs = other.facts()
        return [key for key, text in self.facts().items() if theirs.get(key, text) != text]

    def remarks(self) -> list[str]:
        """What whoever uses its numbers must be told."""
        return [*(f"this cell is doubtful: {doubt}" for doubt in self.doubts), *self.history]

    def after(self, *events: str) -> Self:
        return replace(self, history=tuple(dict.fromkeys((*self.history, *events))))

    def to_dict(self) -> dict[str, Any]:
        """As JSON can hold it."""
        return _plain(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Provenance":
        return _typed(values)


# The tag under which each class is stored in files. A tag must never change, even if its class is
# renamed.
_TYPE_TAGS: dict[type, str] = {
    Data: "Data",
    Held: "Held",
    Splits: "Splits",
    Unmarked: "Unmarked",
    Seen: "Seen",
    Provenance: "Provenance",
}
_TYPES = {tag: cls for cls, tag in _TYPE_TAGS.items()}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        own = {part.name: _plain(getattr(value, part.name)) for part in fields(value)}
        return {"type": _TYPE_TAGS[type(value)]} | own
    if isinstance(value, np.ndarray):
        return {"type": "Marks", "base64": base64.b64encode(value.astype("<i8").tobytes()).decode()}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": list(map(_plain, value))}
    return value


def _typed(value: Any) -> Any:
    kind = value.get("type") if isinstance(value, dict) else None
    if kind == "Marks":
        return np.frombuffer(base64.b64decode(value["base64"]), "<i8")
    if kind == "tuple":
        return tuple(map(_typed, value["items"]))
    if kind in _TYPES:
        return _TYPES[kind](**{key: _typed(own) for key, own in value.items() if key != "type"})
    return value
