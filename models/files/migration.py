"""Upgrades the checkpoints and exports of earlier releases to today's format, in memory.

Other modules read files through `read_content`, so they see only today's format. When you add a key
to the format, make `upgrade` fill it in for older files.
"""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.errors import ModelError
from hvdarts.models.files.conventions import LEARNT_IMAGENET
from hvdarts.models.files.storage import FORMAT_VERSION, is_hvdarts_file, read_raw_content
from hvdarts.models.provenance import (
    BY_RANK,
    HELD_OUT,
    SPLIT_OPTIONS,
    DataRecord,
    HeldOutImages,
    LegacySplitRecord,
    Provenance,
    SplitRecord,
    UsedImages,
    hash_strings,
)
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import timm_preprocessing

# Releases before 0.4.0 recorded one of hvdarts's own modules, with this hash, among the files
# of a user's --method. Left in, it would look like a change of the user's code.
_MISRECORDED_MODULE = "c58c5da90b71c4e6fb06dbe41311afc8d91b8ddadd12770c8f4bc41fadba30ba"
# How images were resized before each of these settings was stored.
_FIRST_PREPROCESSING = {"interpolation": "bilinear", "crop_mode": "center", "crop_pct": None}


def read_content(path: Path) -> dict[str, Any]:
    """Load a checkpoint or an export as a dict.

    If an earlier hvdarts release wrote the file, the dict is upgraded to the current format.
    """
    content = read_raw_content(path)
    return upgrade(content) if is_hvdarts_file(content) else content


# Keys were also added within a format version, so the version does not tell which are missing.
def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a loaded hvdarts checkpoint or export, converted to the current format.

    Keys that earlier releases did not write are filled in, with defaults or from the other keys.
    """
    network = dict(stored["network"])
    if "operations" in network:
        network["operations"] = {"modules": {}} | network["operations"]
    content: dict[str, Any] = {"kind": "darts" if network["cells"] else "torchvision"} | stored
    content |= {
        "format_version": FORMAT_VERSION,
        "network": network,
        "preprocessing": _FIRST_PREPROCESSING | stored["preprocessing"],
    }
    if "progress" in content:  # A checkpoint, not an export.
        content.setdefault("command", "search" if content["kind"] == "supernet" else "train")
        content.setdefault("run", {"id": "", "folder": ""})
        content.setdefault("kernels_chosen_on", "")
        content.setdefault("exchange", {})
        content["options"] = {"schedule_version": 1} | stored["options"]
        if content["options"].get("freeze_epochs"):
            content["options"].setdefault("freeze_batch_norm", "never")
        tally = {"exchange": {}} | stored["progress"]["tally"]
        content["progress"] = {"measured_bytes": 0} | stored["progress"] | {"tally": tally}
    if "provenance" not in content:
        content["provenance"] = _reconstruct_provenance(content).to_dict()
    method_files = content["provenance"]["method"].items()
    method = {name: sha256 for name, sha256 in method_files if sha256 != _MISRECORDED_MODULE}
    content["provenance"] = content["provenance"] | {"method": method}
    origin = content["provenance"]["cell_origin"]
    if "search" in origin:  # The hashes of the search's inputs, as one text.
        search = origin["search"].replace(f", #{_MISRECORDED_MODULE[:8]}", "")
        content["provenance"] |= {"cell_origin": origin | {"search": search}}
    if stored["format_version"] < 3 and content["kind"] in ("timm", "torchvision"):
        content |= _baseline_corrections(content)
    return content


def _baseline_corrections(content: dict[str, Any]) -> dict[str, Any]:
    """Return corrected entries for the file of a timm or torchvision model from before version 3.

    Those files do not record that weights have learnt ImageNet, and their mult-adds lack attention.
    """
    spec = NetworkSpec.from_content(content)
    provenance = Provenance.from_dict(content["provenance"])
    if _descends_from_published_weights(content, spec, provenance):
        provenance = replace(provenance, trained=provenance.trained | LEARNT_IMAGENET)
    corrections = {"provenance": provenance.to_dict()}
    if "cost" in content:
        with suppress(ModelError):  # A report reads the file even where timm is not installed.
            corrections["cost"] = asdict(measure_cost(build_network(spec)))
    return corrections


def _descends_from_published_weights(
    content: dict[str, Any], spec: NetworkSpec, provenance: Provenance
) -> bool:
    """Return whether a baseline from before version 3 is taken to come from published weights.

    Its file stores only a hash of the weights that it started from. They count as published unless
    something that the run inherited shows that hvdarts trained them.
    """
    is_imagenet_export = provenance.guessed and spec.classes == 1000
    if is_imagenet_export or content.get("options", {}).get("pretrained"):
        return True
    if not provenance.started_from:
        return False
    # A run from scratch resized bilinearly. timm's weights brought their own filter, and each
    # fine-tuning passed its source's filter on.
    if content["preprocessing"]["interpolation"] != "bilinear":
        return True
    with suppress(ModelError):  # Without timm, the network cannot be scored anyway.
        if spec.kind == "timm" and timm_preprocessing(spec.name).interpolation != "bilinear":
            return False
    return not _has_inherited_images(provenance)


def _has_inherited_images(provenance: Provenance) -> bool:
    """Return whether a network has learnt images that its own run did not train on.

    Only an earlier hvdarts run can have recorded those.
    """
    if any(event.startswith("data changed") for event in provenance.history):
        return False  # They may be the run's own earlier images.
    trained = provenance.trained
    # One run records either all its images or a sample, and a legacy record only for a pack.
    return (
        len(trained.contents) > provenance.data.counts.get("train", 0)
        or (len(trained.contents) > 0 and len(trained.sample) > 0)
        or any(not record.packed for record in trained.unmarked)
    )


def upgrade_study_inputs(inputs: dict[str, str]) -> dict[str, str]:
    """Correct the file hashes that an earlier release saved for a comparison of methods.

    That release wrongly hashed one hvdarts module along with the user's --method files. Return the
    saved hashes, `inputs`, without the hash of that module.
    """
    if "method_file" not in inputs:
        return inputs
    method_files = str(inputs["method_file"]).replace(f", #{_MISRECORDED_MODULE[:8]}", "")
    return inputs | {"method_file": method_files}


def _reconstruct_provenance(content: dict[str, Any]) -> Provenance:
    """Work out which data and genotype produced the network in an old checkpoint or export.

    `content` is the loaded file. It is in format version 1, which stored no `Provenance` object.
    """
    spec = NetworkSpec.from_content(content)
    provenance = Provenance(cell=spec.identity, code=spec.code)
    if "data" not in content:  # An export.
        classes = content["classes"]
        if classes == list(map(str, range(1000))):  # Of another program's ImageNet checkpoint.
            return replace(provenance, guessed=("classes", "preprocessing"))
        return replace(
            provenance, trained=UsedImages(unmarked=(LegacySplitRecord(hash_strings(classes)),))
        )
    data, options, is_search = content["data"], content["options"], spec.kind == "supernet"
    splits, counts = _reconstruct_splits(data, options), data["counts"]
    used_subset = splits.classes or options.get("train_fraction", 1) < 1
    record = LegacySplitRecord(
        classes=hash_strings(splits.all_classes or content["classes"]),
        images=counts["train"] + counts["val"],
        fingerprint="" if is_search or used_subset else data["fingerprint"],
        val_fraction=options["val_fraction"] if splits.val_origin in ("", HELD_OUT) else 0.0,
        held=tuple(held.names for held in (splits.test, splits.val) if held),
    )
    provenance = replace(
        provenance,
        data=DataRecord(data["fingerprint"], "", data["summary"], counts),
        splits=splits,
        cell_origin=content.get("cell_origin") or {},
        history=_reconstruct_history(content),
    )
    used = UsedImages(unmarked=(record,))
    return replace(provenance, searched=used) if is_search else replace(provenance, trained=used)


def _reconstruct_splits(data: dict[str, Any], options: dict[str, Any]) -> SplitRecord:
    """Return how the run that saved a version 1 checkpoint split its data into train, val and test.

    `data` is `checkpoint["data"]`, and `options` is `checkpoint["options"]`.
    """
    val, test = (
        None if data.get(key) is None else HeldOutImages(data[key].numpy())
        for key in ("held_out", "held_for_test")
    )
    return SplitRecord(
        reading={name: options[name] for name in SPLIT_OPTIONS if name in options},
        rule=BY_RANK,
        val_origin=data.get("val_origin") or (HELD_OUT if val else ""),
        test_origin=data.get("test_origin", ""),
        val=val,
        test=test,
        classes=data.get("classes"),
        all_classes=data.get("all_classes"),
    )


def _reconstruct_history(content: dict[str, Any]) -> tuple[str, ...]:
    """List the changes made during a run, such as "extended from 100 to 250 epochs".

    `content` is the run's checkpoint in format version 1, which did not store this list.
    """
    events = [f"data changed {change}" for change in content["data"].get("changes", ())]
    planned, epochs = content["first_start"]["flags"].get("epochs"), content["options"]["epochs"]
    if planned not in (None, epochs):
        events.append(f"extended from {planned} to {epochs} epochs")
    return tuple(events)
