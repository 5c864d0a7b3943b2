"""Wraps torchvision and timm classifiers in the same interface as the DARTS networks."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import build_timm, timm_head_names, timm_preprocessing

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


def usual_image_size(spec: NetworkSpec) -> int:
    """Return the image size for which a torchvision or timm model was designed."""
    return timm_preprocessing(spec.name).image_size if spec.kind == "timm" else 224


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
        except (AssertionError, RuntimeError, ValueError, TypeError) as error:
            raise ModelError(
                f"{spec.kind} cannot build {spec.name} at {spec.image_size} px ({error}). "
                f"Try --image-size {usual_image_size(spec)}."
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

    @torch.no_grad()
    def size_fault(self, side: int) -> str | None:
        """Return why the network cannot take images of `side` pixels, or None if it can."""
        training, device = self.training, next(self.parameters()).device
        try:
            self.eval()(torch.zeros(1, 3, side, side, device=device))
        except (RuntimeError, AssertionError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            return f"{self.spec.name} cannot take {side} px images ({cause})"
        finally:
            self.train(training)
        return None

    def check_image_size(self) -> None:
        """Raise a ModelError if the network cannot take images of the size in its spec."""
        fault = self.size_fault(self.spec.image_size)
        if fault:
            raise ModelError(f"{fault}. Try --image-size {usual_image_size(self.spec)}.")

    def forward(self, images: Tensor, keep_mask: Tensor | None = None) -> tuple[Tensor, None]:
        return self._wrapped[0](
            images.contiguous() if self.spec.name in _NCHW_ONLY_MODELS else images
        ), None
