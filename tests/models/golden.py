"""Inputs and expected outputs of the golden checkpoints, recorded from the authors' networks."""

import torch

from tests.support import SHARED, shared_json

EXPECTED = shared_json("golden/expected.json")
FILES = EXPECTED.get("files", {})
TARGETS = torch.tensor([3, 0, 7, 9])


def path_of(name):
    return SHARED / "golden" / name


def arch_of(name):
    """Return the --arch value for a golden checkpoint."""
    cell = FILES[name]["genotype"]
    return str(EXPECTED["genotypes"].get(cell, cell))


def input_for(name):
    """Return the batch of four synthetic images on which a golden checkpoint's logits were
    recorded.
    """
    size = 32 if FILES[name]["network"] == "cifar" else 224
    axes = (torch.arange(length, dtype=torch.float64) for length in (4, 3, size, size))
    n, c, h, w = torch.meshgrid(*axes, indexing="ij")
    x = torch.sin(0.11 * (n + 1) * h + 0.07 * (c + 1) * w + n + 2 * c)
    return (x + 0.5 * torch.cos(0.013 * (n + c + 1) * h * w)).float()


def assert_logits(logits, name, key, tolerance=1e-4):
    expected = torch.tensor(FILES[name][key])
    torch.testing.assert_close(logits.detach().cpu(), expected, atol=tolerance, rtol=0)
