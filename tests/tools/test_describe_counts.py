"""Tests of the mult-add counts and the latency that `hvdarts describe` prints."""

import itertools
from types import SimpleNamespace

from hvdarts.models import latency
from hvdarts.tools import describe
from tests.support import as_args, checkpoint


def test_describe_prints_the_papers_mult_adds_beside_the_measured_count(capsys):
    assert describe.main(["PC_DARTS_image"]) == 0
    output = capsys.readouterr().out
    assert "(582M)" in output and "The paper has 597M" in output


def test_describe_prints_a_tiny_networks_count_in_thousands_and_its_latency(capsys, monkeypatch):
    clock = SimpleNamespace(thread_time=itertools.count(step=0.125).__next__)
    monkeypatch.setattr(latency, "time", clock)
    shape = ["--layers", 1, "--init-channels", 2, "--image-size", 28, "--classes", 2]
    assert describe.main(as_args("DARTS_V2", *shape, "--latency")) == 0
    output = capsys.readouterr().out
    assert "K)" in output and "The paper has" not in output
    assert "Latency: 125.000 ms for one image in fp32, in onnxruntime on one CPU core" in output
    assert "with untrained weights" in output


def test_describe_times_a_runs_best_weights_unless_flags_reshape_the_network(
    trained, capsys, monkeypatch
):
    timed = []
    monkeypatch.setattr(describe, "measure_latency", lambda network: timed.append(network) or 1.0)
    best = checkpoint(trained.parent, "model_best.pth.tar")["state_dict"]
    for flags in ([], ["--image-size", 40]):
        assert describe.main(as_args(trained.parent, "--latency", *flags)) == 0
        assert "with its own weights" in capsys.readouterr().out
        assert all(value.equal(timed[-1].state_dict()[key]) for key, value in best.items())
    assert timed[-1].spec.image_size == 40
    assert describe.main(as_args(trained.parent, "--latency", "--init-channels", 6)) == 0
    assert "with untrained weights" in capsys.readouterr().out
