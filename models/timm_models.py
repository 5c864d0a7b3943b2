"""Looks up and builds timm classifiers, with timm's own names and preprocessing settings."""

import difflib
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from torch import nn

from hvdarts.models.errors import ModelError
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.spec import NetworkSpec

TIMM_PREFIX = "timm/"


def import_timm() -> Any:
    try:
        import timm  # Slow to import, and an optional dependency.
    except ImportError:
        raise ModelError(
            f"{TIMM_PREFIX}NAME needs the package timm, which is not installed. Add the extra timm "
            "with: pip install timm"
        ) from None
    return timm


def is_timm_model(text: str) -> bool:
    """Return whether timm is installed, and has a model called `text`, with or without a tag."""
    return bool(
        re.fullmatch(r"[\w.-]+", text) and find_spec("timm") and import_timm().is_model(text)
    )


def registry_name(name: str) -> str:
    """Return the name that timm's registry has today for "timm/NAME", where NAME may be older.

    Raise a ModelError unless NAME is in the registry. Hub repositories and local folders are
    refused, because `name` may come from an untrusted checkpoint.
    """
    timm, model_name = import_timm(), name.removeprefix(TIMM_PREFIX)
    architecture, tag = timm.models.split_model_name_tag(model_name)
    if not is_timm_model(model_name):
        close = difflib.get_close_matches(architecture[:80], timm.list_models())
        similar = " or ".join(TIMM_PREFIX + other for other in close)
        hint = f" Did you mean {similar}?" if close else ""
        raise ModelError(f"--arch {name[:200]} is not a model of timm {timm.__version__}.{hint}")
    current = timm.models.get_deprecated_models().get(architecture) or architecture
    return f"{current.partition('.')[0]}.{tag}" if tag else current


def timm_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for the classifier "timm/NAME", without downloading."""
    timm, model_name = import_timm(), registry_name(name)
    try:
        config = timm.models.get_pretrained_cfg(model_name)
    except RuntimeError:
        tagged_names = timm.list_pretrained(f"{model_name.partition('.')[0]}.*")
        raise ModelError(
            f"--arch {name} has an unknown tag. timm has: {', '.join(tagged_names)}."
        ) from None
    if not (config and config.classifier):
        raise ModelError(f"timm gives {name} no classifier layer. Choose another --arch.")
    return config


def build_timm(spec: NetworkSpec, **arguments: Any) -> nn.Module:
    """Build the timm model that `spec` describes. `arguments` go to `timm.create_model`."""
    size = {"img_size": spec.image_size} if timm_config(spec.name).fixed_input_size else {}
    return import_timm().create_model(
        registry_name(spec.name), num_classes=spec.classes, **size | arguments
    )


def timm_head_names(name: str) -> list[str]:
    """Return the names of a timm model's classifier layers, with the main classifier last."""
    heads = timm_config(name).classifier
    return [heads] if isinstance(heads, str) else list(heads)[::-1]


def timm_preprocessing(name: str, for_testing: bool = False) -> Preprocessing:
    """Return the preprocessing with which timm validates a model while it trains it.

    With `for_testing`, return the one with which timm scores the finished model. For some models
    that has a larger size (`test_input_size`) or another crop (`test_crop_pct`).
    """
    config = import_timm().data.resolve_data_config(
        pretrained_cfg=timm_config(name).to_dict(), use_test_size=for_testing
    )
    settings = Preprocessing(
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        interpolation=config["interpolation"],
        crop_mode=config["crop_mode"],
        crop_pct=float(config["crop_pct"]),
    )
    return settings.with_image_size(config["input_size"][-1], small=False)


def with_scoring_size(settings: Preprocessing, name: str, image_size: int) -> Preprocessing:
    """Return timm's preprocessing `settings` for the model `name`, changed to another size.

    timm states a crop fraction for a model's training size and another for its test size. At any
    other size, `settings` keeps its own.
    """
    stated = (timm_preprocessing(name), timm_preprocessing(name, for_testing=True))
    crop_pct = next((s.crop_pct for s in stated if s.image_size == image_size), settings.crop_pct)
    return replace(settings, crop_pct=crop_pct).with_image_size(image_size, small=False)
