"""Starting a new run from a checkpoint's weights."""

import hashlib
from dataclasses import replace

from safetensors.torch import save
from torch import Tensor

from config.request import Layer
from inference.trained import Trained
from loaders.labels.classes import same_classes
from models.files.loading import Stored
from models.genotype.arch import Arch
from models.networks import Network
from models.provenance import Provenance
from training.start.foreign import network_layer
from utils.errors import UsageError


def inherited_options(trained: Trained) -> Layer:
    """The checkpoint's network and preprocessing, which flags may override."""
    spec, settings = trained.stored.spec, trained.preprocessing
    return network_layer(spec) | {
        "arch": Arch(spec.name, spec.cells).text(),
        "network": spec.network,
        "image_size": settings.image_size,
        "mean": settings.mean,
        "std": settings.std,
    }


def descended(own: Provenance, source: Stored) -> Provenance:
    """What the source has seen, and what is known of its cell, holds for the new run too."""
    then, state = source.provenance, {k: v.contiguous().clone() for k, v in source.state.items()}
    return replace(
        own,
        trained=own.trained | then.trained,
        searched=own.searched | then.searched,
        cell_origin=own.cell_origin or then.cell_origin,
        doubts=tuple(dict.fromkeys(own.doubts + then.doubts)),
        started_from=hashlib.sha256(save(state)).hexdigest(),
    )


def kept_weights(
    trained: Trained, network: Network, classes: list[str], path: str
) -> tuple[dict[str, Tensor], str]:
    """The tensors to start from, and a line that says which they are."""
    own, state = network.state_dict(), trained.stored.state
    heads = tuple(f"{name}." for name in network.head_names())
    named = trained.stored.described
    unnamed_imagenet = not named and len(trained.classes) == len(classes) == 1000
    keeps_head = unnamed_imagenet or (named and same_classes(trained.classes, classes))
    kept = {
        key: value
        for key, value in state.items()
        if key in own
        and own[key].shape == value.shape
        and (keeps_head or not key.startswith(heads))
    }
    optional = (*heads, "auxiliary_head.")
    for key in own.keys() - kept.keys():
        if not (key.startswith(optional) or key.endswith("num_batches_tracked")):
            raise UsageError(
                f"--init-from {path} has no weights for this network's {key}. Leave out the flags "
                "that change its shape (--init-channels, --layers, --network, --variant)."
            )
    head = (
        "its classifier too"
        if keeps_head
        else f"the classifier is new, for {len(classes):,} classes"
    )
    fresh_auxiliary = network.spec.auxiliary and not trained.stored.spec.auxiliary
    return kept, (
        f"Starting from {path}: kept {len(kept):,} of its {len(state):,} tensors; {head}"
        + "; the auxiliary head is new" * fresh_auxiliary
    )
