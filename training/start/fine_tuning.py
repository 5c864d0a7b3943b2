"""Starting a new run from existing weights, with --init-from or --pretrained."""

import hashlib
from dataclasses import replace

from safetensors.torch import save
from torch import Tensor

from hvdarts.config.request import Overrides
from hvdarts.inference.trained_model import TrainedModel
from hvdarts.loaders.labels.classes import are_same_classes
from hvdarts.models.files.loading import StoredNetwork
from hvdarts.models.genotype.arch import ResolvedArch
from hvdarts.models.networks import Network
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.training.start.external_run import network_overrides
from hvdarts.utils.errors import UsageError


def inherited_options(spec: NetworkSpec, settings: Preprocessing) -> Overrides:
    """Return the options that a fine-tuning run copies from its pretrained model.

    They give the architecture, the image size and the normalisation. Command-line flags override
    them.
    """
    return network_overrides(spec) | {
        "arch": ResolvedArch(spec.name, spec.cells).text(),
        "network": spec.network,
        "image_size": settings.image_size,
        "mean": settings.mean,
        "std": settings.std,
    }


def with_source_crop(experiment: Experiment, source: Preprocessing) -> Experiment:
    """Return the run settings `experiment` with a pretrained model's way of resizing images.

    `source` is the pretrained model's preprocessing. Nothing changes unless the network is from
    timm or torchvision.
    """
    current, is_cifar = experiment.preprocessing, experiment.network.network == "cifar"
    if not experiment.network.is_baseline:
        return experiment
    # No option holds the resize settings, so `inherited_options` cannot pass them on.
    resized = source.with_image_size(current.image_size, is_cifar)
    settings = replace(resized, mean=current.mean, std=current.std, exif=current.exif)
    return replace(experiment, preprocessing=settings)


def weights_hash(state: dict[str, Tensor]) -> str:
    """Return the SHA-256 hash of a state dict, to record which weights a run started from."""
    return hashlib.sha256(save({k: v.contiguous().clone() for k, v in state.items()})).hexdigest()


def inherit_provenance(provenance: Provenance, source: StoredNetwork) -> Provenance:
    """Add the history of the pretrained network `source` to a fine-tuning run's `provenance`.

    A Provenance records where a network came from, such as the images that it was trained on.
    Returns an updated copy.
    """
    inherited = source.provenance
    return replace(
        provenance,
        trained=provenance.trained | inherited.trained,
        searched=provenance.searched | inherited.searched,
        cell_origin=provenance.cell_origin or inherited.cell_origin,
        doubts=tuple(dict.fromkeys(provenance.doubts + inherited.doubts)),
        started_from=weights_hash(source.state),
    )


def classifier_rows(trained: TrainedModel, classes: list[str]) -> list[int] | None:
    """Return the output of `trained` for each of `classes`, or None if its classes are others."""
    stored = trained.stored
    known = trained.classes if stored.has_class_names else stored.listed_classes
    if known is None:  # 1,000 unnamed classes are ImageNet's.
        return list(range(1000)) if len(trained.classes) == len(classes) == 1000 else None
    if are_same_classes(known, classes):
        return list(range(len(classes)))
    rows = {name: row for row, name in enumerate(known)}
    return [rows[name] for name in classes] if rows.keys() == set(classes) else None


def select_initial_weights(
    trained: TrainedModel, network: Network, classes: list[str], path: str
) -> tuple[dict[str, Tensor], str]:
    """Return the pretrained tensors to load into `network` for fine-tuning, and a note to print.

    The classifier's tensors are included only if `trained` has the same classes as `classes`, in
    any order. The auxiliary head may be missing from `trained`. Raises a UsageError if any other
    tensor of `network` is missing from `trained`, or has another shape there.
    """
    target, rows = network.state_dict(), classifier_rows(trained, classes)
    state = trained.stored.with_image_size(network.spec.image_size).state
    heads = network.head_prefixes()
    kept = {
        key: value[rows] if key.startswith(heads) else value
        for key, value in state.items()
        if key in target
        and target[key].shape == value.shape
        and (rows or not key.startswith(heads))
    }
    optional = (*heads, "auxiliary_head.")
    for key in target.keys() - kept.keys():
        if not (key.startswith(optional) or key.endswith("num_batches_tracked")):
            raise UsageError(
                f"--init-from {path} has no weights for this network's {key}. Leave out the flags "
                "that change its shape (--init-channels, --layers, --network, --variant)."
            )
    head = "its classifier too" if rows else f"the classifier is new, for {len(classes):,} classes"
    note = f"Starting from {path}: kept {len(kept):,} of its {len(state):,} tensors; {head}"
    if network.spec.auxiliary and not trained.stored.spec.auxiliary:
        note += "; the auxiliary head is new"
    return kept, note
