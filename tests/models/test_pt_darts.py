"""Tests of pt.darts checkpoints, and of user-defined operations that return a wrong dtype."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hvdarts.models.errors import ModelError
from hvdarts.models.files.loading import load_network
from hvdarts.models.ops.user_operation import wrap_user_operation

CELL = [[("sep_conv_3x3", 0), ("max_pool_3x3", 1)], [("skip_connect", 0), ("dil_conv_3x3", 2)]]


def reference_pt_darts(x):
    """Return the logits of a random pt.darts network for `x`, and its state dict under pt.darts's
    keys.
    """
    state = {}

    def conv(x, name, outputs, size=1, groups=1, **settings):
        weight = torch.randn(outputs, x.shape[1] // groups, size, size) / 3
        return F.conv2d(x, state.setdefault(f"{name}.weight", weight), groups=groups, **settings)

    def norm(x, name):
        values = torch.rand(4, x.shape[1]) + 0.5
        for key, value in zip(
            ("running_mean", "running_var", "weight", "bias"), values, strict=True
        ):
            state[f"{name}.{key}"] = value.clone()
        return F.batch_norm(x, *values)

    def block(x, name, stride, dilation_rate):
        n = x.shape[1]
        x = conv(
            x.relu(),
            f"{name}.net.1",
            n,
            3,
            n,
            stride=stride,
            padding=dilation_rate,
            dilation=dilation_rate,
        )
        return norm(conv(x, f"{name}.net.2", n), f"{name}.net.3")

    def preprocess(x, name, width, halve):
        if not halve:
            return norm(conv(x.relu(), f"{name}.net.1", width), f"{name}.net.2")
        parts = enumerate((x.relu(), x.relu()[:, :, 1:, 1:]), 1)
        halves = [conv(part, f"{name}.conv{i}", width // 2, stride=2) for i, part in parts]
        return norm(torch.cat(halves, 1), f"{name}.bn")

    def edge(op, x, name, stride):
        if op == "sep_conv_3x3":
            return block(block(x, f"{name}.net.0", stride, 1), f"{name}.net.1", 1, 1)
        if op == "max_pool_3x3":
            return norm(F.max_pool2d(x, 3, stride, 1), f"{name}.bn")
        if op == "dil_conv_3x3":
            return block(x, name, stride, 2)
        return preprocess(x, name, x.shape[1], True) if stride == 2 else x

    older = newer = norm(conv(x, "stem.0", 12, 3, padding=1), "stem.1")
    for i, width in enumerate((4, 8, 16)):
        at = f"cells.{i}"
        nodes = [preprocess(older, f"{at}.preproc0", width, i == 2)]
        nodes += [preprocess(newer, f"{at}.preproc1", width, False)]
        for n, edges in enumerate(CELL):
            first, second = (
                edge(op, nodes[source], f"{at}.dag.{n}.{k}.0", 1 + (i > 0 and source < 2))
                for k, (op, source) in enumerate(edges)
            )
            nodes.append(first + second)
        older, newer = newer, torch.cat(nodes[2:], 1)
    state |= {"linear.weight": torch.randn(5, 32), "linear.bias": torch.randn(5)}
    logits = F.linear(newer.mean((2, 3)), state["linear.weight"], state["linear.bias"])
    hidden = norm(conv(newer, "aux_head.net.2", 128), "aux_head.net.3")
    norm(conv(hidden, "aux_head.net.5", 768, 2), "aux_head.net.6")
    state |= {"aux_head.linear.weight": torch.randn(5, 768), "aux_head.linear.bias": torch.randn(5)}
    return logits, state


def test_pt_darts_checkpoint_loads_and_gives_the_same_logits():
    torch.manual_seed(0)
    images = torch.randn(2, 3, 16, 16)
    logits, state = reference_pt_darts(images)
    arch = f"Genotype(normal={CELL}, normal_concat=[2, 3], reduce={CELL}, reduce_concat=[2, 3])"
    torch.save(state, "best.pth.tar")
    loaded_logits = load_network("best.pth.tar", arch)(images)[0]
    torch.testing.assert_close(loaded_logits, logits, rtol=1e-4, atol=1e-3)
    state["cells.0.dag.0.1.0.bn.weight"][0] = -1
    torch.save(state, "best.pth.tar")
    with pytest.raises(ModelError, match=r"pt\.darts, whose pool"):
        load_network("best.pth.tar", arch)


@pytest.mark.parametrize("change", ["double", "long", "half", "to_sparse"])
def test_user_operation_that_changes_dtype_or_layout_is_refused(change):
    class Changing(nn.Module):
        def forward(self, x):
            return getattr(x, change)()

    module = wrap_user_operation("odd", lambda *_: Changing(), Path("ops.py")).build(2, 1, True)
    with pytest.raises(ModelError, match=r"ops.py: odd, .* like its input"):
        module(torch.ones(2, 2, 4, 4))
