"""Gets the weights of timm models through timm's own loader, from the hub or from a state dict."""

import http
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from hvdarts.models.errors import ModelError
from hvdarts.models.files.storage import DamagedCheckpoint, read_raw_content
from hvdarts.models.files.weights import StateDict
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import build_timm, timm_config, timm_head_names

_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def _load_through_timm(spec: NetworkSpec, state: StateDict, **source: object) -> StateDict | None:
    """Return `state` as timm loads it into the network `spec`, or None if timm rejects it.

    `source` overrides what timm's registry says about the weights.
    """
    overlay = {"state_dict": state, "num_classes": spec.classes, **source}
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about timm's interpolation.
            model = build_timm(spec, pretrained=True, pretrained_cfg_overlay=overlay)
    except ModelError:
        raise
    except Exception:  # Each model family has its own conversion, with its own errors.
        return None
    return dict(model.state_dict())


def resize_timm_weights(
    spec: NetworkSpec, state: StateDict, source_size: tuple[int, ...]
) -> StateDict:
    """Return a timm model's weights with the position embeddings resampled for the size in `spec`.

    `source_size` is the height and width that `state` was made for. Raise a ModelError if timm
    cannot resample this model.
    """
    resized = _load_through_timm(spec, state, input_size=(3, *source_size))
    if resized is None:
        raise ModelError(
            f"These weights of {spec.name} are for {source_size[-1]} px images, and timm cannot "
            f"adapt them to {spec.image_size} px. Pass --image-size {source_size[-1]}."
        )
    return resized


def convert_original_weights(
    spec: NetworkSpec, state: StateDict
) -> tuple[NetworkSpec, StateDict] | None:
    """Convert a timm model's published weights from their authors' layout, as a download would.

    Return the network's spec and its state dict, or None if timm cannot convert `state`.
    """
    spec = replace(spec, classes=timm_config(spec.name).num_classes)
    first = _load_through_timm(spec, state)
    # For some models timm skips missing tensors. Those stay random, and so differ in a second load.
    second = first and _load_through_timm(spec, state)
    if first and second and all(torch.equal(first[key], second[key]) for key in first):
        return spec, first
    return None


def _damaged_cache_file(repository: str) -> Path | None:
    """Return a hub repository's weights file in the local cache, if it is there but damaged."""
    from huggingface_hub import try_to_load_from_cache  # timm depends on this package.

    for name in _HUB_FILES:
        cached = try_to_load_from_cache(repository, name)
        if isinstance(cached, str):
            try:
                read_raw_content(Path(cached))
            except DamagedCheckpoint:
                return Path(cached)
            except ModelError:
                pass
    return None


def _explain_failed_download(error: BaseException, repository: str | None) -> str:
    """Return the cause of a failed download, and the fix."""
    damaged = _damaged_cache_file(repository) if repository else None
    if damaged:
        return (
            f"{damaged} in the hub's cache is cut short or damaged. Delete {damaged.parents[2]}, "
            "and run the command again."
        )
    # The hub's client reports most failures as a lost connection, and chains the real cause.
    while error.__cause__ and getattr(error, "response", None) is None:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == http.HTTPStatus.TOO_MANY_REQUESTS:
        return (
            "the hub keeps answering HTTP 429, too many requests. Try again later, or set HF_TOKEN "
            "to an access token."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    cause = f"the hub answers HTTP {status} ({cause})" if status else cause or type(error).__name__
    return f"{cause}. Fetch them where the hub can be reached, and point HF_HOME at that cache."


def fetch_pretrained_weights(spec: NetworkSpec) -> StateDict:
    """Return a timm model's pretrained weights, from the Hugging Face hub or its local cache.

    The classifier's weights are left out if `spec` has a different number of classes.
    """
    config = timm_config(spec.name)
    if not config.has_weights:
        raise ModelError(
            f"timm has no weights for {spec.name}. Change --arch, or leave out --pretrained."
        )
    try:
        # timm builds the model for the weights' own size if img_size is None.
        state = dict(build_timm(spec, pretrained=True, img_size=None).state_dict())
    except Exception as error:  # The hub's client raises many types of error.
        explanation = _explain_failed_download(error, config.hf_hub_id)
        raise ModelError(
            f"--pretrained cannot get the weights of {spec.name}: {explanation}"
        ) from None
    source_size = tuple(config.input_size[1:])
    if config.fixed_input_size and source_size != (spec.image_size, spec.image_size):
        state = resize_timm_weights(spec, state, source_size)
    if config.num_classes == spec.classes:
        return state
    heads = tuple(f"{head}." for head in timm_head_names(spec.name))
    return {key: value for key, value in state.items() if not key.startswith(heads)}
