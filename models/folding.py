"""A copy of a network for inference only: BatchNorm folded away, and no auxiliary head."""

import copy
import re
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hvdarts.models.networks import Network
from hvdarts.models.ops.operations import FactorizedReduce
from hvdarts.models.ops.user_operation import own_modules


def _channels(norm: nn.BatchNorm2d, part: slice) -> nn.BatchNorm2d:
    piece = nn.BatchNorm2d(len(norm.weight[part]), eps=norm.eps).to(norm.weight).eval()
    piece.load_state_dict({k: v[part] if v.ndim else v for k, v in norm.state_dict().items()})
    return piece


def _fold_children(module: nn.Module) -> None:
    if isinstance(module, FactorizedReduce):
        half = module.conv_1.out_channels
        module.conv_1 = fuse_conv_bn_eval(module.conv_1, _channels(module.bn, slice(half)))
        module.conv_2 = fuse_conv_bn_eval(module.conv_2, _channels(module.bn, slice(half, None)))
        module.add_module("bn", nn.Identity())
        return
    for (first, conv), (second, norm) in pairwise(list(module.named_children())):
        # Outside a Sequential only the names, conv1 and bn1, say that one follows the other.
        follows = isinstance(module, nn.Sequential) or re.sub("^conv", "bn", first) == second
        if follows and isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            module.add_module(first, fuse_conv_bn_eval(conv, norm))
            module.add_module(second, nn.Identity())


def without_auxiliary_head(network: Network) -> Network:
    # A user's layer may keep a computed tensor, as weight_norm does, and deepcopy refuses those.
    kept = (value for layer in own_modules(network) for value in vars(layer).values())
    computed = {id(x): x.detach().clone() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
    bare = copy.deepcopy(network, computed).eval()
    if bare.spec.auxiliary:
        bare.auxiliary_head, bare.spec = None, replace(bare.spec, auxiliary=False)  # type: ignore[assignment]
    return bare


@torch.no_grad()
def fold(network: Network) -> Network:
    folded = without_auxiliary_head(network)
    # Only their own `forward` knows which layer follows which, and timm's norms may do more.
    own = set(folded.modules()) if folded.spec.kind == "timm" else own_modules(folded)
    for module in [module for module in folded.modules() if module not in own]:
        _fold_children(module)
    return folded.requires_grad_(False)
