"""Tests of the mult-add counts and the latency that `hvdarts describe` prints."""

import itertools
from types import SimpleNamespace

from hvdarts.models import latency
from hvdarts.tools import describe
from tests.support import as_args


def test_describe_prints_the_papers_mult_adds_beside_the_measured_count(capsys):
    assert describe.main(["PC_DARTS_image"]) == 0
    output = capsys.readouterr().out
    assert "(582M)" in output and "The paper has 597M" in output


def test_describe_prints_a_tiny_networks_count_in_thousands_and_its_latency(capsys, monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(step=0.125).__next__)
    monkeypatch.setattr(latency, "time", clock)
    shape = ["--layers", 1, "--init-channels", 2, "--image-size", 28, "--classes", 2]
    assert describe.main(as_args("DARTS_V2", *shape, "--latency")) == 0
    output = capsys.readouterr().out
    assert "K)" in output and "The paper has" not in output
    assert "Latency: 125.000 ms for one image in fp32, in onnxruntime on one CPU core" in output
