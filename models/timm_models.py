"""timm's classifiers: their names, their layers and, only on request, their weights."""

import difflib
import math
import re
from typing import Any

from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.photos import Preprocessing
from hvdarts.models.spec import NetworkSpec

PREFIX = "timm/"


def _timm() -> Any:
    try:
        import timm  # Slow to import, and an extra.
    except ImportError:
        raise ModelError(
            f"{PREFIX}NAME needs the package timm, which is not installed. Add the extra timm "
            "with: pip install timm"
        ) from None
    return timm


def about(name: str) -> Any:
    """What timm knows of a model, with no download. A name can never point to a hub or a folder."""
    timm, own = _timm(), name.removeprefix(PREFIX)
    if not (re.fullmatch(r"[\w.-]+", own) and timm.is_model(own)):
        close = difflib.get_close_matches(own.partition(".")[0][:80], timm.list_models())
        hint = f" Did you mean {' or '.join(PREFIX + found for found in close)}?" if close else ""
        raise ModelError(f"--arch {name[:200]} is no model of timm {timm.__version__}.{hint}")
    try:
        return timm.models.get_pretrained_cfg(own) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = timm.list_pretrained(f"{own.partition('.')[0]}.*")
        raise ModelError(
            f"--arch {name} has an unknown tag. timm has: {', '.join(known)}."
        ) from None


def build_timm(spec: NetworkSpec, pretrained: bool = False) -> nn.Module:
    size = {"img_size": spec.image_size} if about(spec.name).fixed_input_size else {}
    own = spec.name.removeprefix(PREFIX)
    return _timm().create_model(own, pretrained=pretrained, num_classes=spec.classes, **size)


def timm_heads(name: str) -> list[str]:
    heads = about(name).classifier
    return [heads] if isinstance(heads, str) else list(heads or ())[::-1]


def timm_preprocessing(name: str) -> Preprocessing:
    """That of its pretrained weights."""
    known = about(name)
    size = known.input_size[-1]
    return Preprocessing(
        image_size=size,
        resize=math.floor(size / known.crop_pct),
        mean=tuple(map(float, known.mean)),
        std=tuple(map(float, known.std)),
        interpolation=known.interpolation,
    )


def fetch_weights(spec: NetworkSpec) -> dict[str, Tensor]:
    """From timm's hub or its cache. The classifier's are left out if its size is another."""
    if not (known := about(spec.name)).has_weights:
        raise ModelError(
            f"timm has no weights for {spec.name}. Change --arch, or leave out --pretrained."
        )
    try:
        state = build_timm(spec, pretrained=True).state_dict()
    except Exception as error:  # The hub's client raises many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"--pretrained cannot get the weights of {spec.name} ({type(error).__name__}: "
            f"{cause}). Fetch them where the hub can be reached, and point HF_HOME at that cache."
        ) from None
    heads = tuple(f"{head}." for head in timm_heads(spec.name) if known.num_classes != spec.classes)
    return {key: value for key, value in state.items() if not key.startswith(heads)}
