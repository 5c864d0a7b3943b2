import itertools
from types import SimpleNamespace

import torch
from torch import nn

from benchmarks.plain import PlainNetwork
from models import latency
from models.build import build_network
from models.cost import other_operations
from models.genotype.arch import resolve_arch
from models.spec import NetworkSpec
from tests.support import words
from tools import describe


def test_the_second_count_is_that_of_the_plain_networks_layers():
    cells, counts = resolve_arch("PC_DARTS_cifar").cells, []
    weights = {"BatchNorm2d": 2, "ReLU": 1, "MaxPool2d": 1, "AvgPool2d": 1, "Halve": 1}
    plain = PlainNetwork(cells).eval()  # Its Halve has a ReLU that is not a layer.
    for layer in plain.modules():
        weight = 49 if isinstance(layer, nn.Linear) else weights.get(type(layer).__name__, 0)
        layer.register_forward_pre_hook(lambda _, x, n=weight: counts.append(n * x[0].numel()))
    with torch.no_grad():
        plain(torch.zeros(1, 3, 224, 224))
    assert other_operations(build_network(NetworkSpec(name="", cells=cells)).eval()) == sum(counts)


def test_it_says_which_count_a_paper_has(capsys):
    assert describe.main(["PC_DARTS_image"]) == describe.main(["DARTS_V2"]) == 0
    output = capsys.readouterr().out
    assert "597M, which is this second count" in output and "574M, which neither" in output


def test_a_tiny_network_gets_its_count_and_its_latency(capsys, monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(step=0.125).__next__)
    monkeypatch.setattr(latency, "time", clock)
    shape = ["--layers", 1, "--init-channels", 2, "--image-size", 28, "--classes", 2]
    assert describe.main(words("DARTS_V2", *shape, "--latency")) == 0
    output = capsys.readouterr().out
    assert "K)" in output and "The paper has" not in output
    assert "Latency: 125.00 ms on the CPU with 1 thread(s), the median of 8 passes" in output
