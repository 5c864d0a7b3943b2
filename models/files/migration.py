"""The provenance of a stored file. One of format 1 gets what its fields give."""

from dataclasses import replace
from typing import Any

from hvdarts.models.provenance import (
    BY_RANK,
    HELD_OUT,
    READING,
    Data,
    Held,
    Provenance,
    Seen,
    Splits,
    Unmarked,
    digest_of,
)
from hvdarts.models.spec import NetworkSpec


def _splits(data: dict[str, Any], options: dict[str, Any]) -> Splits:
    val, test = (
        None if data.get(key) is None else Held(data[key].numpy())
        for key in ("held_out", "held_for_test")
    )
    return Splits(
        reading={name: options[name] for name in READING if name in options},
        rule=BY_RANK,
        val_origin=data.get("val_origin") or HELD_OUT * bool(val),
        test_origin=data.get("test_origin", ""),
        val=val,
        test=test,
        classes=data.get("classes"),
        all_classes=data.get("all_classes"),
    )


def _history(content: dict[str, Any]) -> tuple[str, ...]:
    changes = [f"data changed {change}" for change in content["data"].get("changes", ())]
    first, now = content["first_start"]["flags"].get("epochs"), content["options"]["epochs"]
    return (*changes, *[f"extended from {first} to {now} epochs"] * (first not in (None, now)))


def command_of(content: dict[str, Any]) -> str:
    """The one that wrote a checkpoint."""
    return content.get("command", "search" if content.get("kind") == "supernet" else "train")


def provenance_of(content: dict[str, Any]) -> Provenance:
    """`content` is that of one of our checkpoints or exports."""
    if "provenance" in content:
        return Provenance.from_dict(content["provenance"])
    spec = NetworkSpec.from_content(content)
    known = Provenance(cell=spec.identity, code=spec.code)
    if "data" not in content:  # An export.
        classes = content["classes"]
        if classes == list(map(str, range(1000))):  # Of another program's ImageNet checkpoint.
            return replace(known, guessed=("classes", "preprocessing"))
        return replace(known, trained=Seen(unmarked=(Unmarked(digest_of(classes)),)))
    data, options, searched = content["data"], content["options"], spec.kind == "supernet"
    splits, counts = _splits(data, options), data["counts"]
    narrowed = splits.classes or options.get("train_fraction", 1) < 1
    outline = Unmarked(
        classes=digest_of(splits.all_classes or content["classes"]),
        images=counts["train"] + counts["val"],
        fingerprint="" if searched or narrowed else data["fingerprint"],
        val_fraction=options["val_fraction"] * (splits.val_origin in ("", HELD_OUT)),
        held=tuple(held.names for held in (splits.test, splits.val) if held),
    )
    return replace(
        known,
        data=Data(data["fingerprint"], "", data["summary"], counts),
        splits=splits,
        cell_origin=content.get("cell_origin") or {},
        history=_history(content),
        **{"searched" if searched else "trained": Seen(unmarked=(outline,))},  # type: ignore[arg-type]
    )
