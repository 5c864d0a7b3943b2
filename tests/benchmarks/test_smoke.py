"""Smoke tests that the benchmarks still work with the code that they measure. Nothing is timed."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from hvdarts.benchmarks import loading, ours, plain, steps
from tests.support import ROOT, run, write_photos

CPU = torch.device("cpu")
FILES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("benchmarks/**/[a-z]*.py"))


@pytest.mark.parametrize("file", FILES)
def test_benchmark_module_imports_and_has_a_docstring(file):
    if Path(file).stem in ("kernel_cost", "kernel_start", "machine_code"):
        pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")
    assert importlib.import_module("hvdarts." + file.removesuffix(".py").replace("/", ".")).__doc__


@pytest.mark.slow
def test_forked_contender_can_use_torch_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    code = f"""import sys; sys.path.insert(0, {str(ROOT)!r})
from hvdarts.benchmarks.run import call_in_child, torch
print(call_in_child(lambda: torch.ones(1000, 1000).sum().item()))"""
    assert run([sys.executable, "-c", code], seconds=90).split()[-1] == "1000000.0"


def test_benchmark_step_updates_weights_and_baseline_has_as_many_parameters():
    task = ours.make_task("DARTS_V2", 2, image_size=32, cuda=False)
    before, step = task.optimizer.weights.clone(), ours.make_step(task, 2)
    assert [step(), step()] == [2, 2] and not torch.equal(before, task.optimizer.weights)
    baseline = steps.plain_network("DARTS_V2", CPU)
    assert sum(p.numel() for p in baseline.parameters()) == len(before)
    plain.step(baseline, plain.make_optimizer(baseline), *ours.random_batch(2, 224, CPU))


def test_each_benchmark_loader_returns_a_full_batch(tmp_path):
    folder = write_photos(tmp_path / "photos", counts=(11, 1))
    for make in (loading.plain_loader, loading.our_loader):
        assert make(folder, jitter=True)() == loading.BATCH
    assert loading.device_augmenter(folder, True, CPU, 4)() == 4
