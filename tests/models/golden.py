"""The golden checkpoints' input and expected results."""

import torch

from tests.support import SHARED, shared_json

EXPECTED = shared_json("golden/expected.json")
FILES = EXPECTED.get("files", {})
TARGETS = torch.tensor([3, 0, 7, 9])


def path_of(name):
    return SHARED / "golden" / name


def arch_of(name):
    cell = FILES[name]["genotype"]
    return str(EXPECTED["genotypes"].get(cell, cell))


def input_for(name):
    size = 32 if FILES[name]["network"] == "cifar" else 224
    axes = (torch.arange(length, dtype=torch.float64) for length in (4, 3, size, size))
    n, c, h, w = torch.meshgrid(*axes, indexing="ij")
    x = torch.sin(0.11 * (n + 1) * h + 0.07 * (c + 1) * w + n + 2 * c)
    return (x + 0.5 * torch.cos(0.013 * (n + c + 1) * h * w)).float()


def assert_logits(found, name, key, tolerance=1e-4):
    expected = torch.tensor(FILES[name][key])
    torch.testing.assert_close(found.detach().cpu(), expected, atol=tolerance, rtol=0)
