"""Tests of kernel tuning, with fake timings in place of a GPU's."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

from triton.runtime.errors import OutOfResources

from hvdarts.models.kernels import tiles
from hvdarts.training.fusing import trial, tuning
from hvdarts.training.fusing.trial import KernelTrial, KernelWorkload
from tests.kernels.support import make_spec, record_launches

CPU = torch.device("cpu")
CELL = (((("sep_conv_3x3", 0), ("max_pool_3x3", 1), ("avg_pool_3x3", 0)),), (2,))
SPEC = make_spec(CELL, layers=1, init_channels=24, image_size=16)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Replace compiling and timing with fakes, and return the list that collects the compile jobs.

    The fake timings favour tiles with fewer rows, and 256 programs.
    """
    jobs = []
    for module in (tiles, trial):
        monkeypatch.setattr(module, "INTERPRETED", False)
    monkeypatch.setattr(tuning, "compute_capability", lambda device: 90)
    monkeypatch.setattr(tuning, "compile_all", lambda new, *_: [jobs.append(job) for job in new])
    monkeypatch.setattr(tuning, "time_launch", lambda _, t: t.rows + abs(t.programs - 256))
    return jobs


def tune(launches, share=0, shares=1):
    return tuning.TileTuner(CPU, 1, lambda: None).tune(launches, share, shares)


def test_ranks_divide_the_tuning_and_compile_the_best_tiles_for_every_image_size(compiled):
    launches = record_launches(SPEC) + record_launches(replace(SPEC, image_size=12))
    first, second = (tune(launches, rank, 2) for rank in (0, 1))
    assert sorted([*first, *second]) == sorted({launch.tuning_key for launch in launches})
    assert abs(len(first) - len(second)) <= 1
    code = [(job.kernel, job.arguments[:-2], job.keywords) for job in compiled]
    for launch in launches:
        best = (first | second)[launch.tuning_key]
        assert best.rows == min(option.rows for option in launch.candidates())
        assert best.programs == 256 or not launch.is_reduction
        job = launch.to_job(best)
        assert (job.kernel, job.arguments[:-2], job.keywords) in code


def test_tuner_falls_back_to_uncompiled_tiles_if_no_compiled_ones_fit_the_gpu(monkeypatch):
    launch = next(x for x in record_launches(SPEC) if x.kernel.__name__ == "pointwise_backward")
    smallest = launch.candidates()[-1]

    def time_launch(launch, tried):
        if tried[:4] != smallest[:4]:
            raise OutOfResources(2, 1, "shared memory")
        return 1

    monkeypatch.setattr(tuning, "time_launch", time_launch)
    monkeypatch.setattr(tuning, "compile_all", lambda jobs, *_: [j.deadline for j in jobs])
    assert tune([launch])[launch.tuning_key][:4] == smallest[:4] != launch.candidates()[0][:4]


def peak_bytes(action):
    """Return the peak CPU memory that torch allocates while `action` runs."""
    with torch.profiler.profile(profile_memory=True) as trace:
        action()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("recompute", [False, True])
def test_tuning_needs_no_more_memory_than_a_step(monkeypatch, recompute):
    # A kernel allocates no memory, so it need not run.
    monkeypatch.setattr(tuning.KernelLaunch, "run", lambda launch: None)
    spec = replace(SPEC, layers=5, image_size=32)
    kernel_trial = KernelTrial(
        KernelWorkload(spec=spec, batch=16, precision="bf16", gradient_checkpointing=recompute),
        CPU,
        lambda: None,
    )
    kernel_trial._run_pass(kernel_trial._fused, kernel_trial._images(32))  # Builds the network.
    step = peak_bytes(lambda: kernel_trial._run_pass(kernel_trial._fused, kernel_trial._images(32)))
    assert peak_bytes(lambda: kernel_trial.tune(0, 1, 1)) <= step
