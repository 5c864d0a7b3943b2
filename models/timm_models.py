"""Looks up and builds timm classifiers. Pretrained weights are downloaded only on request."""

import difflib
import math
import re
from typing import Any

from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.spec import NetworkSpec

TIMM_PREFIX = "timm/"


def _import_timm() -> Any:
    try:
        import timm  # Slow to import, and an optional dependency.
    except ImportError:
        raise ModelError(
            f"{TIMM_PREFIX}NAME needs the package timm, which is not installed. Add the extra timm "
            "with: pip install timm"
        ) from None
    return timm


def timm_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for a model name of the form "timm/NAME", without downloading.

    Raise a ModelError unless NAME is in timm's registry. Hub repositories and local folders are
    refused, because `name` may come from an untrusted checkpoint.
    """
    timm, model_name = _import_timm(), name.removeprefix(TIMM_PREFIX)
    if not (re.fullmatch(r"[\w.-]+", model_name) and timm.is_model(model_name)):
        close = difflib.get_close_matches(model_name.partition(".")[0][:80], timm.list_models())
        hint = (
            f" Did you mean {' or '.join(TIMM_PREFIX + similar for similar in close)}?"
            if close
            else ""
        )
        raise ModelError(f"--arch {name[:200]} is not a model of timm {timm.__version__}.{hint}")
    try:
        return timm.models.get_pretrained_cfg(model_name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged_names = timm.list_pretrained(f"{model_name.partition('.')[0]}.*")
        raise ModelError(
            f"--arch {name} has an unknown tag. timm has: {', '.join(tagged_names)}."
        ) from None


def build_timm(spec: NetworkSpec, pretrained: bool = False) -> nn.Module:
    size = {"img_size": spec.image_size} if timm_config(spec.name).fixed_input_size else {}
    model_name = spec.name.removeprefix(TIMM_PREFIX)
    return _import_timm().create_model(
        model_name, pretrained=pretrained, num_classes=spec.classes, **size
    )


def timm_head_names(name: str) -> list[str]:
    """Return the names of a timm model's classifier layers, with the main classifier last."""
    heads = timm_config(name).classifier
    return [heads] if isinstance(heads, str) else list(heads or ())[::-1]


def timm_preprocessing(name: str) -> Preprocessing:
    """Return the preprocessing that a timm model's pretrained weights expect."""
    config = timm_config(name)
    size = config.input_size[-1]
    return Preprocessing(
        image_size=size,
        resize=math.floor(size / config.crop_pct),
        mean=tuple(map(float, config.mean)),
        std=tuple(map(float, config.std)),
        interpolation=config.interpolation,
    )


def fetch_pretrained_weights(spec: NetworkSpec) -> dict[str, Tensor]:
    """Return a timm model's pretrained weights, from the Hugging Face hub or its local cache.

    The classifier's weights are left out if `spec` has a different number of classes.
    """
    config = timm_config(spec.name)
    if not config.has_weights:
        raise ModelError(
            f"timm has no weights for {spec.name}. Change --arch, or leave out --pretrained."
        )
    try:
        state = build_timm(spec, pretrained=True).state_dict()
    except Exception as error:  # The hub's client raises many types of error.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"--pretrained cannot get the weights of {spec.name} ({type(error).__name__}: "
            f"{cause}). Fetch them where the hub can be reached, and point HF_HOME at that cache."
        ) from None
    if config.num_classes == spec.classes:
        return dict(state)
    heads = tuple(f"{head}." for head in timm_head_names(spec.name))
    return {key: value for key, value in state.items() if not key.startswith(heads)}
