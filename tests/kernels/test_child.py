"""Tests that a kernel trial which crashes or hangs in its child process does not end the job."""

import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from tests.support import TINY, checkpoint

CELL = "Genotype(normal=[('mine', 0), ('max_pool_3x3', 1)], reduce=[('mine', 0), ('mine', 1)])"
# In the trial process of rank 1, this operation aborts if its file is aborts.py, and else hangs.
OPERATIONS = """
import os, sys, time
from pathlib import Path
from torch import nn

class Mine(nn.AvgPool2d):
    def forward(self, x):
        in_trial = sys.modules["__main__"].__file__.endswith("child.py")
        if in_trial and os.environ["HOROVOD_RANK"] == "1":
            Path("children.txt").open("a").write(f"{os.getpid()} ")
            if Path(__file__).stem == "aborts":
                print("an illegal memory access", file=sys.stderr, flush=True)
                os.abort()
            time.sleep(3600)
        return super().forward(x)

OPS = {"mine": lambda C, stride, affine: Mine(3, stride, 1)}
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="it tests Triton's interpreter")
@pytest.mark.slow
def test_two_ranks_finish_on_torch_after_a_trial_aborts_or_hangs(two_ranks, photos):
    flags = ["train", *TINY, "--arch", CELL, "--layers", 1, "--data", photos, "--epochs", 1]
    for name in ("aborts", "hangs"):
        Path(f"{name}.py").write_text(OPERATIONS)
    aborts, hangs = ([*flags, "--operations", f"{name}.py"] for name in ("aborts", "hangs"))
    ends, output = two_ranks(
        [
            [*aborts, "--kernels", "torch", "--save", "plain"],
            ["as-on-a-gpu", *aborts, "--save", "aborted"],
            ["as-on-a-gpu", *hangs, "--save", "hung", "--timeout", 15],
        ]
    )
    assert ends == [None] * 3
    crash, hang = (line for line in output.splitlines() if "cannot be used" in line)
    assert "on rank 1, the trial crashed (Aborted)" in crash and "illegal memory access" in crash
    assert "on rank 1, the trial made no progress for 15 s" in hang and "--timeout" in hang
    for name in ("aborted", "hung"):
        assert (
            checkpoint(name)["epoch"] == 1 and "finished" in Path(name, "status.json").read_text()
        )
        actual, expected = (checkpoint(folder)["state_dict"] for folder in (name, "plain"))
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    first, second = map(int, Path("children.txt").read_text().split())
    for child in (first, second):
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)
    assert not list(Path().glob(".hvdarts-kernels-*"))
