"""Compiling for GPUs that are not here, and the cache of what was compiled and tuned."""

import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from exchange.world import World
from models.build import with_every_operation
from models.kernels import device, tiles
from models.kernels.compiling import Job, compile_all
from models.kernels.fused import FusedNetwork
from tests.kernels.cases import DEVICE, network_of, spec_of
from training.fusing import tuning

CELL = (((("sep_conv_3x3", 0), ("max_pool_3x3", 1), ("avg_pool_3x3", 0)),), (2,))


@pytest.fixture(autouse=True)
def as_for_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "INTERPRETED", False)
    monkeypatch.setattr(tuning, "TUNED", {})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))


def launches_of(spec, dtype=torch.bfloat16):
    network, found = network_of(spec), []
    images = torch.randn(2, 3, spec.image_size, spec.image_size, device=DEVICE)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        logits, _ = FusedNetwork(network)(images, images.new_ones(network.edges, 2), found)
    logits.sum().backward()
    return found


def colour_job():
    pointers = [{"dtype": name, "address": 16} for name in ["uint8"] + ["float32"] * 4]
    named = {"COLUMNS": 22, "BM": 2048, "num_warps": 16}
    return Job(f"{device.__name__}.colour", "jitter", [*pointers, 100], named)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    launches = launches_of(spec_of(CELL, layers=2, init_channels=8, variant="pool_bn"))
    kinds = {(x.kernel.__name__, x.fixed.get("K"), x.fixed.get("S")): x for x in launches}
    jobs = [*(launch.job(launch.candidates()[0]) for launch in kinds.values()), colour_job()]
    assert compile_all(jobs, capability, 1) == [None] * len(jobs)
    written = sum(f.read_text().count("\n@kernel\n") for f in Path(device.__path__[0]).glob("*.py"))
    assert len({cubin.stem for cubin in Path("cache").glob("*/*.cubin")}) == written


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [(80, torch.float16, 18), (90, torch.bfloat16, 72), (90, None, 5)],
)
def test_every_operation_compiles_at_odd_and_large_widths(capability, dtype, width):
    cells = with_every_operation().cells.normal
    spec = spec_of((cells.nodes, tuple(range(2, 11))), init_channels=width, variant="pool_bn")
    kinds = {launch.kind: launch for launch in launches_of(spec, dtype)}
    jobs = [launch.job(launch.candidates()[0]) for launch in kinds.values()]
    assert compile_all(jobs, capability, 2) == [None] * len(jobs)


def test_a_kernel_that_cannot_be_compiled_gives_its_cause():
    late, broken = (
        colour_job()._replace(deadline=0),
        colour_job()._replace(named={"COLUMNS": 22, "BM": 3}),
    )
    first, second = compile_all([late, broken], 90, 1)
    assert "no time" in first and "power of 2" in second


def test_ranks_share_the_tuning_and_a_second_start_has_none(monkeypatch):
    compiled, launches = [], launches_of(spec_of(CELL, layers=1, init_channels=24))
    monkeypatch.setattr(tuning, "gpu", lambda: ("some GPU", 90))
    monkeypatch.setattr(tuning, "compile_all", lambda jobs, *_: [compiled.append(j) for j in jobs])
    monkeypatch.setattr(tuning, "seconds_of", lambda _, t: t.rows + abs(t.programs - 256))
    cache = Path()
    worlds = [type("Rank", (World,), {"rank": r, "size": 2})() for r in (0, 1)]  # On two machines.
    tuners = [tuning.Tuner(launches, cache, world, lambda: None) for world in worlds]
    unknown = sorted(tuners[0].unknown())
    first, second = (tuner.tune_share(unknown) for tuner in tuners)
    assert sorted([*first, *second]) == unknown and abs(len(first) - len(second)) <= 1
    for launch in launches:
        best = (first | second)[launch.kind]
        assert best.rows == min(option.rows for option in launch.candidates())
        assert best.programs == 256 or not launch.adds_up
    compiled.clear()
    tuners[0].adopt(first | second, set(first))
    assert len(compiled) == len(second) and first | second == tuning.TUNED
    assert not tuning.Tuner(launches, cache, worlds[0], lambda: None).unknown()


def test_the_cache_lies_beside_the_run_and_is_this_users_alone(monkeypatch):
    def place(run_folder):
        monkeypatch.delenv("TRITON_CACHE_DIR")
        return tuning.use_cache(run_folder)

    monkeypatch.setenv("HOME", "/proc/no-home")
    name = f".hvdarts-kernels-{os.getuid()}"
    assert place(Path("runs/a")) == place(Path("runs/b")) == Path("runs", name).resolve()
    Path("runs", name).chmod(0o777)
    assert place(Path("runs/a")) == Path("runs/a", name).resolve()
    assert Path.cwd() not in place(None).parents
