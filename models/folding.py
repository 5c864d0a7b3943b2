"""Makes an inference-only copy of a network, with BatchNorm folded into the convolutions."""

import copy
import re
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hvdarts.models.networks import Network
from hvdarts.models.ops.operations import FactorizedReduce
from hvdarts.models.ops.user_operation import user_defined_modules


def _slice_batch_norm(norm: nn.BatchNorm2d, channels: slice) -> nn.BatchNorm2d:
    """Return a new BatchNorm layer that holds a slice of the channels of `norm`."""
    sliced = nn.BatchNorm2d(len(norm.weight[channels]), eps=norm.eps).to(norm.weight).eval()
    sliced.load_state_dict({k: v[channels] if v.ndim else v for k, v in norm.state_dict().items()})
    return sliced


def _fold_children(module: nn.Module) -> None:
    """Fold each BatchNorm among the children of `module` into the preceding convolution.

    `module` is changed in place: each folded BatchNorm is replaced by `nn.Identity`.
    """
    if isinstance(module, FactorizedReduce):
        half = module.conv_1.out_channels
        module.conv_1 = fuse_conv_bn_eval(module.conv_1, _slice_batch_norm(module.bn, slice(half)))
        module.conv_2 = fuse_conv_bn_eval(
            module.conv_2, _slice_batch_norm(module.bn, slice(half, None))
        )
        module.add_module("bn", nn.Identity())
        return
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        # Outside a Sequential only names such as conv1 and bn1 show that the norm follows the conv.
        follows = isinstance(module, nn.Sequential) or re.sub("^conv", "bn", conv_name) == norm_name
        if follows and isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            module.add_module(conv_name, fuse_conv_bn_eval(conv, norm))
            module.add_module(norm_name, nn.Identity())


def without_auxiliary_head(network: Network) -> Network:
    """Return a copy of a network that has no auxiliary head and is in evaluation mode."""
    # A user-defined layer may hold a non-leaf tensor, as weight_norm does, which deepcopy rejects.
    attributes = (
        value for layer in user_defined_modules(network) for value in vars(layer).values()
    )
    memo = {
        id(tensor): tensor.detach().clone()
        for tensor in attributes
        if isinstance(tensor, Tensor) and not tensor.is_leaf
    }
    copied = copy.deepcopy(network, memo).eval()
    if copied.spec.auxiliary:
        copied.auxiliary_head, copied.spec = None, replace(copied.spec, auxiliary=False)  # type: ignore[assignment]
    return copied


@torch.no_grad()
def fold_batch_norm(network: Network) -> Network:
    """Return an inference-only copy of a network, with BatchNorm folded into the convolutions.

    The copy has frozen weights and no auxiliary head. BatchNorm layers in timm models and in
    user-defined operations are not folded.
    """
    folded = without_auxiliary_head(network)
    # In these modules only `forward` knows the order of the layers, and timm's norm layers may also
    # apply an activation.
    skipped = set(folded.modules()) if folded.spec.kind == "timm" else user_defined_modules(folded)
    for module in [module for module in folded.modules() if module not in skipped]:
        _fold_children(module)
    return folded.requires_grad_(False)
