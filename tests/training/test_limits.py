"""Tests of train.py's --max-params and --max-latency."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdarts import train
from hvdarts.models import width
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import widest_in_time
from tests.support import checkpoint, error_message_of, train_in_process

SHAPE = ["--layers", 3, "--image-size", 32, "--max-steps", 1, "--num-workers", 0, "--no-cuda"]


def test_max_params_chooses_the_widest_network_and_refuses_a_wider_one(photos, capsys):
    flags = [*SHAPE, "--data", photos, "--no-auxiliary", "--max-params", "30K"]
    train_in_process(*flags, "--save", "run")
    saved = checkpoint("run")
    chosen = saved["network"]["init_channels"]
    learnt = (v for k, v in saved["state_dict"].items() if k.endswith(("weight", "bias")))
    count = sum(tensor.numel() for tensor in learnt)
    assert f"--init-channels {chosen}, with {count:,} parameters" in capsys.readouterr().out
    message = error_message_of(capsys, train.main, *flags, "--init-channels", chosen + 2)
    assert count <= 30_000 < int(re.search(r"has ([\d,]+) param", message)[1].replace(",", ""))
    train_in_process("--config", "run/config.toml", "--save", "again")
    assert checkpoint("again")["network"] == saved["network"]
    for network in (["--init-from", "run/checkpoint.pth.tar"], ["--arch", "resnet18"], []):
        refused = [*network, "--data", photos, "--image-size", 32, "--max-params", 100]
        assert "--max-params 100 is too little" in error_message_of(capsys, train.main, *refused)


def test_max_latency_prefers_whole_channel_blocks_and_is_not_timed_on_resume(photos, monkeypatch):
    def clock(network):
        channels = network.spec.init_channels
        return channels / 10 * (2 if channels % 8 else 1)

    monkeypatch.setattr(width, "measure_latency", clock)
    flags = [*SHAPE, "--data", photos, "--max-latency", 3, "--save", "run"]
    train_in_process(*flags)
    monkeypatch.delattr(width, "measure_latency")
    train_in_process(*flags, "--max-steps", 2)
    assert checkpoint("run")["network"]["init_channels"] == 24


def test_max_latency_skips_the_widths_that_an_operation_refuses(monkeypatch):
    def counts(channels):
        return None if channels % 10 else {"max_params": channels}

    monkeypatch.setattr(width, "_count_function", lambda spec: counts)
    monkeypatch.setattr(width, "build_network", lambda spec: spec)
    monkeypatch.setattr(width, "measure_latency", lambda spec: spec.init_channels / 10)
    assert width.fit_width(NetworkSpec(name=""), {"max_latency": 10}).width == 90


@given(st.floats(0, 3), st.floats(1e-3, 0.1), st.floats(0, 1e-2), st.floats(0.1, 100))
def test_width_search_agrees_with_trying_every_width(fixed, linear, quadratic, limit):
    def latency(channels):
        return fixed + linear * channels + quadratic * channels**2

    widths = range(8, 4097, 8)
    expected = max((w for w in widths if latency(w) <= limit), default=None)
    assert widest_in_time(widths, latency, limit) == expected


@pytest.mark.slow
def test_max_latency_with_real_timings(photos, capsys):
    flags = [*SHAPE, "--data", photos, "--max-latency"]
    message = error_message_of(capsys, train.main, *flags, 0.001, "--init-channels", 16)
    limit = 1.5 * float(re.search(r"has ([\d.]+) ms", message)[1])
    train_in_process(*flags, limit, "--save", "run")
    assert float(re.search(r"with ([\d.]+) ms", capsys.readouterr().out)[1]) <= limit
    assert checkpoint("run")["network"]["init_channels"] >= 16
