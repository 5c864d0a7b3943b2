"""torchvision's classifiers behind the interface of our own networks."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from .errors import ModelError
from .networks import Network
from .spec import NetworkSpec

# These pool with padding, whose channels_last gradient is wrong on CUDA in torch 2.11.
_NCHW = ("inception_v3", "maxvit_t")


def baseline_names() -> list[str]:
    import torchvision  # Slow to import, and cells do not need it.

    return torchvision.models.list_models(torchvision.models)


class Baseline(Network):
    """Shares the classifier's layers, so that state-dict keys stay torchvision's."""

    draws_at_random = True

    def __init__(self, spec: NetworkSpec) -> None:
        import torchvision

        super().__init__()
        self.spec = spec
        settings: dict[str, Any] = {"num_classes": spec.classes}
        if spec.name in ("googlenet", "inception_v3"):
            settings |= {"aux_logits": False, "init_weights": True}
        elif spec.name.startswith("vit_"):
            settings["image_size"] = spec.image_size
        try:
            model = torchvision.models.get_model(spec.name, **settings)
        except (AssertionError, ValueError) as error:
            raise ModelError(
                f"torchvision cannot build {spec.name} at {spec.image_size} px: {error} "
                "Change --arch or --image-size."
            ) from None
        self._modules, self._parameters = model._modules, model._parameters
        self._buffers = model._buffers
        self._hidden = [model]  # In a list, it is not registered under a prefix.

    def train(self, mode: bool = True) -> Self:
        self._hidden[0].train(mode)
        return super().train(mode)

    def placed(self, device: torch.device) -> Self:
        return self.to(device) if self.spec.name in _NCHW else super().placed(device)

    def head_names(self) -> list[str]:
        layers = [n for n, m in self.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        return layers[-1:]

    def forward(self, images: Tensor, keep: Tensor | None = None) -> tuple[Tensor, None]:
        return self._hidden[0](images.contiguous() if self.spec.name in _NCHW else images), None
