"""Wraps torchvision and timm classifiers in the same interface as the DARTS networks."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import build_timm, timm_head_names

# These models stay in NCHW layout. They use padded pooling, whose channels_last gradient is wrong
# on CUDA in torch 2.11.
_NCHW_ONLY_MODELS = ("inception_v3", "maxvit_t")


def torchvision_model_names() -> list[str]:
    """Return the names of torchvision's classification models."""
    import torchvision  # Slow to import, and DARTS networks do not need it.

    return torchvision.models.list_models(torchvision.models)


def _from_torchvision(spec: NetworkSpec) -> nn.Module:
    import torchvision

    arguments: dict[str, Any] = {"num_classes": spec.classes}
    if spec.name in ("googlenet", "inception_v3"):
        arguments |= {"aux_logits": False, "init_weights": True}
    elif spec.name.startswith("vit_"):
        arguments["image_size"] = spec.image_size
    return torchvision.models.get_model(spec.name, **arguments)


class Baseline(Network):
    """A torchvision or timm classifier, wrapped as an hvdarts `Network`.

    The wrapper adopts the classifier's layers as its own children. Its state-dict keys therefore
    get no prefix, and match those of torchvision or timm.
    """

    is_stochastic = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        try:
            model = build_timm(spec) if spec.kind == "timm" else _from_torchvision(spec)
        except ModelError:
            raise
        except (AssertionError, ValueError, TypeError) as error:
            raise ModelError(
                f"{spec.kind} cannot build {spec.name} at {spec.image_size} px: {error} "
                "Change --arch or --image-size."
            ) from None
        self._modules, self._parameters = model._modules, model._parameters
        self._buffers = model._buffers
        self._non_persistent_buffers_set = model._non_persistent_buffers_set
        self._wrapped = [model]  # The list keeps torch from registering it as a submodule.

    def train(self, mode: bool = True) -> Self:
        self._wrapped[0].train(mode)
        return super().train(mode)

    def to_device(self, device: torch.device) -> Self:
        return self.to(device) if self.spec.name in _NCHW_ONLY_MODELS else super().to_device(device)

    def head_names(self) -> list[str]:
        if self.spec.kind == "timm":
            return timm_head_names(self.spec.name)
        layers = [
            name for name, layer in self.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
        ]
        return layers[-1:]

    def forward(self, images: Tensor, keep_mask: Tensor | None = None) -> tuple[Tensor, None]:
        return self._wrapped[0](
            images.contiguous() if self.spec.name in _NCHW_ONLY_MODELS else images
        ), None
