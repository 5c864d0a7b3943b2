"""Tests of latency timing, against a simulated clock and onnxruntime session."""

import itertools
import math
from types import SimpleNamespace

import pytest

from hvdarts.models import latency


def time_simulated_model(monkeypatch, milliseconds_at, tick=1e-9):
    """Time a model whose run costs `milliseconds_at(CPU seconds so far)`, with no wall clock."""
    used = [0.0]

    def run(outputs, inputs):
        used[0] += milliseconds_at(used[0]) / 1000

    session = SimpleNamespace(get_inputs=list, run=run)
    clock = SimpleNamespace(thread_time=lambda: math.floor(used[0] / tick) * tick)
    monkeypatch.setattr(latency, "onnx_session", lambda model, threads: session)
    monkeypatch.setattr(latency, "time", clock)
    return latency.measure_onnx_latency(b"", "the network")


@pytest.mark.parametrize("tick", [1e-9, 0.01], ids=["fine clock", "coarse clock"])
def test_latency_is_the_cpu_time_of_one_run(monkeypatch, tick):
    assert time_simulated_model(monkeypatch, lambda _: 0.7, tick) == pytest.approx(0.7, rel=0.01)


def test_slow_spells_do_not_change_the_latency(monkeypatch):
    def cost(seconds):
        return 2 if seconds % 1 > 0.5 else 6

    assert time_simulated_model(monkeypatch, cost) == pytest.approx(2)


def test_timings_that_do_not_repeat_are_refused(monkeypatch):
    costs = (100 * 1.1**call for call in itertools.count())
    with pytest.raises(latency.UnrepeatableTiming, match=r"the network does not repeat.*less busy"):
        time_simulated_model(monkeypatch, lambda _: next(costs))
