"""Tests that the kernels compile for NVIDIA GPUs, on a machine that needs none."""

import json
import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

import hvdarts
from hvdarts.models.build import spec_with_every_operation
from hvdarts.models.kernels import device, tiles
from hvdarts.models.kernels.compiling import compile_all, subprocess_environment
from tests.kernels.support import colour_job, make_spec, record_launches

CELL = (((("sep_conv_3x3", 0), ("max_pool_3x3", 1), ("avg_pool_3x3", 0)),), (2,))


@pytest.fixture(autouse=True)
def compile_for_a_gpu(reset_kernel_state, monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "INTERPRETED", False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles(capability):
    launches = record_launches(make_spec(CELL, layers=2, init_channels=8, variant="pool_bn"))
    distinct = {
        (x.kernel.__name__, x.constants.get("K"), x.constants.get("S")): x for x in launches
    }
    jobs = [*(launch.to_job(launch.candidates()[0]) for launch in distinct.values()), colour_job()]
    assert compile_all(jobs, capability, 1) == [None] * len(jobs)
    written = sum(f.read_text().count("\n@kernel\n") for f in Path(device.__path__[0]).glob("*.py"))
    cubins = list(Path("cache").glob("*/*.cubin"))
    assert len({cubin.stem for cubin in cubins}) == written
    for cubin in cubins:  # Most GPUs run fp64 at a 64th of the speed of fp32.
        assert ".f64" not in cubin.with_suffix(".ptx").read_text(), cubin.stem


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [(80, torch.float16, 18), (90, torch.bfloat16, 72), (90, None, 5)],
)
def test_every_operation_compiles_at_odd_and_large_widths(capability, dtype, width):
    cells = spec_with_every_operation().cells.normal
    spec = make_spec((cells.nodes, tuple(range(2, 11))), init_channels=width, variant="pool_bn")
    distinct = {launch.tuning_key: launch for launch in record_launches(spec, dtype)}
    jobs = [launch.to_job(launch.candidates()[0]) for launch in distinct.values()]
    assert compile_all(jobs, capability, 2) == [None] * len(jobs)


@pytest.mark.slow
@pytest.mark.parametrize(("drop_path", "variant"), [(True, "pool_bn"), (False, "plain")])
def test_every_operation_compiles_on_the_oldest_triton(oldest_triton, drop_path, variant):
    cells = spec_with_every_operation().cells.normal
    spec = make_spec((cells.nodes, tuple(range(2, 11))), init_channels=36, variant=variant)
    distinct = {launch.tuning_key: launch for launch in record_launches(spec, drop_path=drop_path)}
    jobs = [*(launch.to_job(launch.candidates()[0]) for launch in distinct.values()), colour_job()]
    assert compile_all(jobs, 90, 2) == [None] * len(jobs)
    metadata = next(Path("cache").glob("*/jitter.json"))
    assert json.loads(metadata.read_text())["triton_version"] == oldest_triton


def test_compile_all_reports_why_each_failed_job_did_not_compile():
    late = colour_job()._replace(deadline=0)
    broken = colour_job()._replace(keywords={"COLUMNS": 22, "BM": 3})
    first, second = compile_all([late, broken], 90, 1)
    assert "deadline had passed" in first and "power of 2" in second


@pytest.mark.parametrize(
    ("package_file", "expected"),
    [
        ("/checkout/hvdarts.py", ["/checkout", "/user"]),
        ("/site-packages/hvdarts/__init__.py", ["/user"]),
    ],
)
def test_only_a_checkout_is_added_to_the_subprocess_path(monkeypatch, package_file, expected):
    monkeypatch.setattr(hvdarts, "__file__", package_file)
    monkeypatch.setenv("PYTHONPATH", "/user")
    assert subprocess_environment()["PYTHONPATH"].split(os.pathsep) == expected
