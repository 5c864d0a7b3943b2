"""Defines `Provenance`, which records the data, splits, genotype and code that produced a network.

A `Provenance` is passed on from the search to training, and then to exports and evaluation results.
An empty field means "unknown". Do not rename the dataclass fields: they are keys in saved files.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np

ImageHashes = np.ndarray  # One 64-bit hash for each image, of its name or of its content.
NO_HASHES: ImageHashes = np.zeros(0, np.int64)
HELD_OUT = "held out of train"  # The origin of a split that was taken from the training images.
BY_RANK, BY_NAME, BY_GROUP = 1, 2, 3  # Rules for choosing held-out images. New runs use BY_GROUP.
NO_GROUPS = "none"  # The value of --group-by that treats all images as unrelated.
IMAGENET = "ImageNet"  # A public data set that pretrained weights have learnt.
# The options that determine how the data set is read and split.
SPLIT_OPTIONS = (
    *("val_fraction", "val_from_train", "classes", "train_fraction"),
    *("class_folders", "class_order", "encoding", "group_by"),
)


def hash_strings(texts: Sequence[str]) -> str:
    """Return a short hash of a list of strings. Reordering the strings does not change the hash."""
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class DataRecord:
    """Identifies the data set that a run used, by hashes of its files and by its image counts."""

    fingerprint: str = ""  # A hash of the classes, file names and labels.
    content: str = ""  # A hash of up to 16 KB of each image.
    summary: str = ""
    counts: dict[str, int] = field(default_factory=dict)  # Of "classes", "train" and "val".
    shrunk: str = ""  # How a pack shrank the training images, or "no".
    whole_content: str = ""  # A hash of all the bytes of the same images.

    def has_other_bytes_than(self, other: "DataRecord") -> bool:
        """Return whether both records hashed whole images, and those hashes differ."""
        both_known = self.whole_content and other.whole_content
        return bool(both_known) and self.whole_content != other.whole_content


@dataclass(frozen=True, eq=False)
class HeldOutImages:
    """Identifies the images that were taken out of the training set for validation or testing.

    Each image is identified by a hash of its file name and, optionally, a hash of its content.
    """

    names: ImageHashes
    contents: ImageHashes | None = None


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """Records how a run divided its data set into training, validation and test images."""

    reading: dict[str, Any] = field(default_factory=dict)  # The values of the SPLIT_OPTIONS.
    rule: int = BY_GROUP
    val_origin: str = ""  # Where the validation images came from: "val", "test" or HELD_OUT.
    test_origin: str = ""  # The same for the test images, if there are any.
    val: HeldOutImages | None = None
    test: HeldOutImages | None = None
    # The content hashes of the validation images, which chose the best epoch.
    chose: ImageHashes = field(default_factory=NO_HASHES.copy)
    classes: list[str] | None = None  # The classes that --classes selected, if it was given.
    all_classes: list[str] | None = None  # The classes that it selected from.

    @property
    def group_by(self) -> str | None:
        """The --group-by with which the run divided its data. The earlier rules knew no groups."""
        return self.reading.get("group_by") if self.rule == BY_GROUP else NO_GROUPS


@dataclass(frozen=True, eq=False)
class LegacySplitRecord:
    """Roughly identifies the training data of a run from an older hvdarts release.

    hvdarts normally compares image hashes to detect evaluation on training images. Older runs saved
    no usable hashes, so hvdarts compares their class names and image counts instead.
    """

    classes: str  # A hash of the class names.
    images: int = 0  # How many images it read, or 0 if that is unknown.
    fingerprint: str = ""  # The data set's fingerprint, only if the run read all of the data.
    val_fraction: float = 0.0  # Set only if it may have held images out BY_RANK.
    # Name hashes of each held-out split, in the order of splitting.
    held: tuple[ImageHashes, ...] = ()
    packed: bool = False  # The accompanying hashes are of a pack's copies, and match only there.


@dataclass(frozen=True, eq=False)
class UsedImages:
    """A set of hashes of the images that a network was trained or searched on.

    hvdarts uses it to detect evaluation on those same images. `a | b` is the union of two sets.
    """

    contents: ImageHashes = field(default_factory=NO_HASHES.copy)
    # For data too large to hash in full.
    sample: ImageHashes = field(default_factory=NO_HASHES.copy)
    unmarked: tuple[LegacySplitRecord, ...] = ()
    public_sets: tuple[str, ...] = ()  # Data sets known only by name, such as IMAGENET.

    def __or__(self, other: "UsedImages") -> "UsedImages":
        hashes = np.union1d(self.contents, other.contents), np.union1d(self.sample, other.sample)
        unique_records = {repr(record): record for record in self.unmarked + other.unmarked}
        public_sets = tuple(sorted({*self.public_sets, *other.public_sets}))
        return UsedImages(*hashes, tuple(unique_records.values()), public_sets)

    def for_pack(self, pack: str | None) -> "UsedImages":
        """Return a copy for checking whether a packed data set contains any of these images.

        `pack` is the hash that identifies the data set (the output of `hvdarts pack`). The copy
        omits any `LegacySplitRecord` of that data set.
        """
        # Within one pack, the image hashes give the exact overlap, so no rough record is needed.
        others = (
            record for record in self.unmarked if not (record.packed and record.fingerprint == pack)
        )
        return replace(self, unmarked=tuple(others))


@dataclass(frozen=True, eq=False)
class Provenance:
    """Records the data, splits, genotype and code that produced a network.

    It also lists changes made during the run, such as resuming with more epochs.
    """

    data: DataRecord = DataRecord()
    splits: SplitRecord = SplitRecord()
    # Used by this run, and by the runs that it was fine-tuned from.
    trained: UsedImages = UsedImages()
    searched: UsedImages = UsedImages()  # Used by the search that found the cell.
    cell: str = ""  # The cell's name and the hash of its wiring.
    # The "file" that the cell was read from, and details of its search such as recipe and seed.
    cell_origin: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each --operations file.
    method: dict[str, str] = field(default_factory=dict)  # The same for a user-defined --method.
    started_from: str = ""  # A hash of the weights that fine-tuning started from.
    guessed: tuple[str, ...] = ()  # Which of "classes" and "preprocessing" had to be assumed.
    history: tuple[str, ...] = ()  # Changes made during the run, such as new data or more epochs.
    doubts: tuple[str, ...] = ()  # Search warnings: reasons not to trust the cell as a result.

    @property
    def used_images(self) -> UsedImages:
        """The hashes of all images used to train this network or to search for its genotype."""
        return self.trained | self.searched

    def facts(self) -> dict[str, str]:
        """Return short identifiers of a run's data, architecture and code, as a dict of strings.

        An example entry is "data": "#3fa2c91b07de". Two runs count as the same experiment only if
        their entries agree. Unknown values are left out.
        """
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
        """Return the names of the properties, such as "data" or "arch", in which two runs differ.

        A property that is unknown for either run is ignored.
        """
        other_facts = other.facts()
        names = [key for key, text in self.facts().items() if other_facts.get(key, text) != text]
        if "pixels" not in names and self.data.has_other_bytes_than(other.data):
            names.append("pixels")
        return names

    def warnings(self) -> list[str]:
        """Return the warnings to print with a network's evaluation results.

        For example, a warning may say that the training data changed during the run.
        """
        return [*(f"this cell may be unreliable: {doubt}" for doubt in self.doubts), *self.history]

    def with_events(self, *events: str) -> Self:
        """Return a copy with `events` appended to `history`, skipping any that are already there.

        Each event describes a change during the run, such as "extended from 100 to 250 epochs".
        """
        return replace(self, history=tuple(dict.fromkeys((*self.history, *events))))

    def to_dict(self) -> dict[str, Any]:
        """Return this object as a JSON-compatible dict, which `from_dict` reads back."""
        return _encode(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Provenance":
        return _decode(values)


# The tag under which each class is stored in files. A tag must never change, even if its class is
# renamed.
_TYPE_TAGS: dict[type, str] = {
    DataRecord: "Data",
    HeldOutImages: "Held",
    SplitRecord: "Splits",
    LegacySplitRecord: "Unmarked",
    UsedImages: "Seen",
    Provenance: "Provenance",
}
_TYPES = {tag: cls for cls, tag in _TYPE_TAGS.items()}


def _encode(value: Any) -> Any:
    """Convert a dataclass, NumPy array or tuple to a JSON-compatible dict, recursively.

    The dict's "type" key says what it was converted from. Any other value is returned unchanged.
    """
    if is_dataclass(value):
        encoded = {entry.name: _encode(getattr(value, entry.name)) for entry in fields(value)}
        return {"type": _TYPE_TAGS[type(value)]} | encoded
    if isinstance(value, np.ndarray):
        return {"type": "Marks", "base64": base64.b64encode(value.astype("<i8").tobytes()).decode()}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": list(map(_encode, value))}
    return value


def _decode(value: Any) -> Any:
    """Undo `_encode`: rebuild a dataclass, array or tuple from a dict with a "type" key.

    Any other value is returned unchanged.
    """
    tag = value.get("type") if isinstance(value, dict) else None
    if tag == "Marks":
        return np.frombuffer(base64.b64decode(value["base64"]), "<i8")
    if tag == "tuple":
        return tuple(map(_decode, value["items"]))
    if tag in _TYPES:
        return _TYPES[tag](**{key: _decode(item) for key, item in value.items() if key != "type"})
    return value
