"""Runs an ONNX export through the same interface as the PyTorch networks."""

import torch
from torch import Tensor, nn

from hvdarts.models.files.storage import onnx_session
from hvdarts.models.networks import Network
from hvdarts.models.spec import NetworkSpec


class OnnxNetwork(Network):
    """An ONNX export wrapped as a `Network`. onnxruntime runs it on the CPU."""

    def __init__(self, spec: NetworkSpec, model: bytes) -> None:
        super().__init__()
        self.spec = spec
        self.session, self.classifier = onnx_session(model), nn.Identity()

    def head_names(self) -> list[str]:
        return ["classifier"]

    def forward(self, images: Tensor) -> tuple[Tensor, None]:
        (logits,) = self.session.run(None, {"images": images.cpu().contiguous().numpy()})
        return torch.from_numpy(logits).to(images.device), None
