"""Reference values from the authors' search code, and the weights and images that produced them."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch

from hvdarts.benchmarks.plain_supernet import PlainSupernet

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "fixtures/golden/search.json").read_text("utf-8")
)
PARTIAL = {"edge_normalisation": True, "arch_learning_rate": 6e-4}
SETTINGS = {
    "darts": {},
    "darts_second_order": {"unrolled": True},
    "pc_darts": PARTIAL | {"partial_channels": 4},
    "pc_darts_imagenet": PARTIAL | {"partial_channels": 2, "network": "imagenet"},
}


def seeded_normal(name, *shape):
    """Return standard normal values in float64 that depend only on `name` and the shape."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))


def flags_of(name):
    """Return the search options under which the reference values called `name` were recorded."""
    sizes = {key: REFERENCE[name][key] for key in ("init_channels", "layers", "image_size")}
    return sizes | SETTINGS[name]


def plain_supernet(spec, user_operations=None):
    """Build the plain reference supernet in float64, with the weights of the reference runs."""
    plain = PlainSupernet(spec, user_operations).double()
    for key, tensor in plain.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = seeded_normal(key, *tensor.shape)
        if tensor.ndim > 1:
            tensor.copy_(values / math.sqrt(tensor[0].numel()))
        elif key.endswith("running_var"):
            tensor.copy_(1 + 0.2 * values.abs())
        else:
            tensor.copy_(key.endswith("weight") + 0.1 * values)
    return plain


@torch.no_grad()
def fill_architecture(architecture):
    """Set α and β to the values that the authors' code got."""
    for name, tensor in architecture.named_parameters():
        for kind, row in zip(("normal", "reduce"), tensor, strict=False):
            row.copy_(seeded_normal(f"{name}s_{kind}", *row.shape))


def batches(spec):
    """Return a fixed training batch for the weights, and a fixed held-out batch for α."""
    shape = (4, 3, spec.image_size, spec.image_size)
    return (
        (seeded_normal("images", *shape), torch.tensor([3, 0, 7, 9])),
        (seeded_normal("val_images", *shape), torch.tensor([1, 4, 4, 8])),
    )


def assert_matches(actual, reference):
    expected = torch.tensor(reference, dtype=torch.float64)
    torch.testing.assert_close(actual.detach(), expected, atol=1e-6, rtol=1e-6)
