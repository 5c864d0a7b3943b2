"""Exports a network with torch.export, and converts the result to ONNX."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.errors import ModelError
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.half_precision import halve_module_weights
from hvdarts.models.networks import Network


class LogitsOnly(nn.Module):
    """Wraps a network so that it returns only its logits, not the (logits, auxiliary) pair."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)[0]


def export_program(network: Network, fp16: bool = False) -> torch.export.ExportedProgram:
    """Return a network as a torch.export program that accepts any batch size.

    BatchNorm layers are first folded into the convolutions, in a copy of the network. With `fp16`,
    the program stores its weights in fp16.
    """
    size = network.spec.image_size
    module = LogitsOnly(fold_batch_norm(network).to(memory_format=torch.contiguous_format)).eval()  # type: ignore[call-overload]
    if fp16:
        halve_module_weights(module)
    shapes = {"images": {0: torch.export.Dim.DYNAMIC}}
    return torch.export.export(module, (torch.zeros(2, 3, size, size),), dynamic_shapes=shapes)


def require_onnx(purpose: str) -> None:
    """Raise a ModelError unless onnx, onnxruntime and onnxscript are all installed.

    `purpose` names the task that needs them, such as "Measuring latency", for the error message.
    """
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs the package {error.name}, which is not installed. Add the extra "
            "onnx with: pip install onnx onnxruntime onnxscript"
        ) from None


def to_onnx(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> Any:
    """Convert a torch.export program to an ONNX program with the given input and output names."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False
        )
