"""Starting a new run from a checkpoint's weights."""

import hashlib
import re
from dataclasses import replace

from safetensors.torch import save
from torch import Tensor

from hvdarts.config.request import Layer
from hvdarts.inference.trained import Trained
from hvdarts.loaders.files.source import Source
from hvdarts.loaders.labels.classes import same_classes
from hvdarts.models.files.loading import Stored
from hvdarts.models.genotype.arch import Arch
from hvdarts.models.networks import Network
from hvdarts.models.photos import Preprocessing
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.training.start.foreign import network_layer
from hvdarts.utils.errors import UsageError, some

_IMAGENET_TRAIN = re.compile(r"(^|/)n\d{8}_\d+\.\w+$")


def inherited_options(spec: NetworkSpec, settings: Preprocessing) -> Layer:
    """The source's network and preprocessing, which flags may override."""
    return network_layer(spec) | {
        "arch": Arch(spec.name, spec.cells).text(),
        "network": spec.network,
        "image_size": settings.image_size,
        "mean": settings.mean,
        "std": settings.std,
    }


def with_its_crop(experiment: Experiment, source: Preprocessing) -> Experiment:
    """No option holds the source's share of the crop, or its way to resize."""
    own, small = experiment.preprocessing, experiment.network.network == "cifar"
    if not experiment.network.is_baseline:
        return experiment
    resize = source.at_size(own.image_size, small).resize
    settings = replace(own, resize=resize, interpolation=source.interpolation)
    return replace(experiment, preprocessing=settings)


def weights_digest(state: dict[str, Tensor]) -> str:
    return hashlib.sha256(save({k: v.contiguous().clone() for k, v in state.items()})).hexdigest()


def require_not_from_imagenet(val: Source) -> None:
    """Public weights have all but surely trained on ImageNet, whose files' names tell."""
    if found := [name for name in map(val.name, val.spread(256)) if _IMAGENET_TRAIN.search(name)]:
        raise UsageError(
            f"The validation images include ImageNet's training images ({some(found, 2)}), which "
            "--pretrained weights have learnt, so their score would be false. Validate on "
            "ImageNet's own validation images, or leave out --pretrained."
        )


def descended(own: Provenance, source: Stored) -> Provenance:
    """What the source has seen, and what is known of its cell, holds for the new run too."""
    then = source.provenance
    return replace(
        own,
        trained=own.trained | then.trained,
        searched=own.searched | then.searched,
        cell_origin=own.cell_origin or then.cell_origin,
        doubts=tuple(dict.fromkeys(own.doubts + then.doubts)),
        started_from=weights_digest(source.state),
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
