"""Stores an exported network's weights in fp16, while it still computes in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from hvdarts.models.baselines import Baseline


def to_half_if_safe(tensor: Tensor) -> Tensor:
    """Return a weight matrix or filter in fp16, and any other tensor unchanged.

    Biases and BatchNorm statistics take little space, and a small variance would not survive fp16.
    A weight that is too large for fp16 also stays as it is.
    """
    if tensor.dtype != torch.float32 or tensor.ndim < 2:
        return tensor
    half = tensor.half()
    return half if half.isfinite().all() else tensor


class _ToFloat(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def halve_module_weights(network: nn.Module) -> None:
    """Make `network` hold its weights in fp16, and convert them to fp32 whenever it uses them."""
    # A baseline shares its top-level weights, such as a ViT's class token, with the model that it
    # wraps. That model would lose them, so they stay in fp32.
    for layer in [layer for layer in network.modules() if not isinstance(layer, Baseline)]:
        for name, weight in list(layer.named_parameters(recurse=False)):
            weight.data = to_half_if_safe(weight.data)
            if weight.dtype == torch.float16:
                register_parametrization(layer, name, _ToFloat(), unsafe=True)


def halve_onnx_weights(graph: Any) -> None:
    """Store an ONNX graph's weights in fp16, each with a node that casts it back to fp32.

    onnxruntime evaluates those nodes once, when it loads the model.
    """
    from onnx import TensorProto, helper, numpy_helper

    for weight in graph.initializer:
        if weight.data_type != TensorProto.FLOAT:
            continue
        half, name = to_half_if_safe(torch.tensor(numpy_helper.to_array(weight))), weight.name
        if half.dtype == torch.float16:
            weight.CopyFrom(numpy_helper.from_array(half.numpy(), f"{name}.fp16"))
            cast = helper.make_node("Cast", [weight.name], [name], to=TensorProto.FLOAT)
            graph.node.insert(0, cast)
