"""An ONNX export, run by onnxruntime behind the interface of our own networks."""

import torch
from torch import Tensor, nn

from hvdarts.models.files.storage import onnx_session
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec


class OnnxNetwork(Network):
    def __init__(self, spec: NetworkSpec, model: bytes) -> None:
        super().__init__()
        self.spec = spec
        self.session, self.classifier = onnx_session(model), nn.Identity()

    def head_names(self) -> list[str]:
        return ["classifier"]

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        (logits,) = self.session.run(None, {"images": images.cpu().contiguous().numpy()})
        return torch.from_numpy(logits).to(images.device), None
