"""A network as a torch.export program, and as ONNX."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.folding import fold
from hvdarts.models.networks import Network


class LogitsOnly(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)[0]


def program_of(network: Network) -> torch.export.ExportedProgram:
    """With BatchNorm folded, for any batch size."""
    size = network.spec.image_size
    module = LogitsOnly(fold(network).to(memory_format=torch.contiguous_format)).eval()  # type: ignore[call-overload]
    shapes = {"images": {0: torch.export.Dim.DYNAMIC}}
    return torch.export.export(module, (torch.zeros(2, 3, size, size),), dynamic_shapes=shapes)


def require_onnx(purpose: str) -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs the package {error.name}, which is not installed. Add the extra "
            "onnx with: pip install onnx onnxruntime onnxscript"
        ) from None


def as_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
        )
