"""Compares our networks with the outputs of the authors' code, on weights generated from a formula.

These tests need no shared files, so they run in any clone.
"""

import json
import zlib

import numpy as np
import pytest
import torch

from hvdarts.inference.loss import SmoothedCrossEntropy
from hvdarts.models.build import build_network
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from tests.support import FIXTURES

NETWORKS = json.loads((FIXTURES / "golden/networks.json").read_text())


def normal(name, shape):
    """Return standard normal values that are seeded by `name`."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


def generated_weights(key, shape):
    """Return reproducible values of a plausible scale for the state-dict entry `key`."""
    z = normal(key, shape)
    if len(shape) > 1:
        return z / z[0].numel() ** 0.5
    if key.endswith("running_var"):
        return 1 + 0.2 * z.abs()
    return key.endswith("weight") + 0.1 * z


@pytest.mark.parametrize("name", NETWORKS)
def test_logits_loss_and_gradient_match_the_authors_code(name):
    expected = NETWORKS[name]
    shape = {key: expected[key] for key in ("network", "variant", "init_channels", "layers")}
    cells = resolve_arch(str(expected["genotype"])).cells
    network = build_network(NetworkSpec(name="", cells=cells, classes=10, auxiliary=True, **shape))
    state = network.double().to_device(torch.device("cpu")).state_dict()
    network.load_state_dict(
        {k: generated_weights(k, v.shape) if v.ndim else v for k, v in state.items()}
    )
    side = 32 if expected["network"] == "cifar" else 224
    images = normal("images", (4, 3, side, side))

    actual = {"params": sum(p.numel() for p in network.parameters())}
    actual["eval_logits"] = network.eval()(images)[0]
    outputs = network.train()(images)
    loss = SmoothedCrossEntropy(0.1, 0.4).without_mixing(outputs, torch.tensor([3, 0, 7, 9])) / 4
    loss.backward()
    actual |= {"train_logits": outputs[0], "loss": loss}
    actual["grad_norm"] = torch.cat([p.grad.flatten() for p in network.parameters()]).norm()
    for key, value in actual.items():
        value = value.detach().numpy() if torch.is_tensor(value) else value
        np.testing.assert_allclose(value, expected[key], rtol=1e-6, atol=1e-6, err_msg=key)
