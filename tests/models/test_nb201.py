"""Tests of NAS-Bench-201 cells and networks, the noise operation, and nodes with any number of
edges.
"""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from hvdarts import infer, train
from hvdarts.models import ModelError, load_network
from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.genotype.wiring import Cells, nb201_cells, pruned_wiring
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import fit_width
from hvdarts.tools import describe, export
from tests.support import as_args, assert_same_run, error_message_of, read_jsonl, train_in_process

NAMES = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
SHORT = dict(zip("0s13a", NAMES, strict=True))
BEST = (
    "|nor_conv_3x3~0|+|nor_conv_3x3~0|nor_conv_3x3~1|+"
    "|skip_connect~0|nor_conv_3x3~1|nor_conv_1x1~2|"
)
BENCHMARK = {"network": "cifar", "init_channels": 16, "layers": 15, "classes": 10, "image_size": 32}
SMALL = ["--init-channels", 4, "--layers", 3, "--global-batch-size", 21, "--num-workers", 0]


def cells_of(letters):
    """Build a NAS-Bench-201 cell from six characters, one key of `SHORT` for each edge."""
    return nb201_cells(SHORT[letter] for letter in letters)


def spec_of(cells, **changes):
    return NetworkSpec(name="", cells=cells, **BENCHMARK | changes)


@pytest.mark.parametrize(
    ("letters", "parameters"),
    [
        *(("333s31", 1_073_466), ("333333", 1_531_546), ("033s31", 830_426)),
        *(("310300", 587_386), ("ssssss", 73_306), ("000000", 73_306)),
    ],
)
def test_nb201_parameter_counts_match_the_benchmark(letters, parameters):
    cells = resolve_arch(cells_of(letters).text()).cells
    assert measure_cost(build_network(spec_of(cells))).parameters == parameters


def plain_logits(names, network, x):
    """Compute the logits of a NAS-Bench-201 network with torch.nn.functional, from `network`'s
    weights.
    """
    cells = [iter(cell.parameters()) for cell in network.cells]

    def norm(x, tensors):
        return F.batch_norm(x, None, None, next(tensors), next(tensors), training=True)

    def conv(x, tensors, stride=1):
        weight = next(tensors)
        return norm(F.conv2d(x, weight, None, stride, weight.shape[2] // 2), tensors)

    def edge(name, x, tensors):
        if name.startswith("nor_conv"):
            return conv(x.relu(), tensors)
        pooled = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
        return {"none": 0 * x, "skip_connect": x, "avg_pool_3x3": pooled}[name]

    x = conv(x, network.stem.parameters())
    for i, tensors in enumerate(cells):
        if i in (2, 4):
            block = network.blocks[str(i)].parameters()
            y = conv(conv(x.relu(), block, 2).relu(), block)
            x = y + F.conv2d(F.avg_pool2d(x, 2), next(block))
        states, left = [x], iter(names)
        for _ in range(3):
            states.append(sum(edge(next(left), state, tensors) for state in states))
        x = states[3]
    x = norm(x, network.last_norm.parameters()).relu().mean((2, 3))
    return F.linear(x, *network.classifier.parameters())


@pytest.mark.parametrize("letters", ["333s31", "sa1a03", "ssssss"])
def test_nb201_network_matches_a_plain_torch_implementation(letters):
    torch.manual_seed(0)
    network = build_network(spec_of(cells_of(letters), init_channels=4, layers=6)).double()
    images, tensors = torch.randn(3, 3, 12, 12).double(), list(network.parameters())
    both = network(images)[0], plain_logits([SHORT[x] for x in letters], network, images)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), tensors)) for y in both))
    torch.testing.assert_close(fold_batch_norm(network.eval())(images)[0], network(images)[0])


@pytest.mark.parametrize(("network", "layers"), [("imagenet", 1), ("cifar", 2), ("cifar", 4)])
def test_nb201_network_trains_with_any_stem_depth_and_training_aid(network, layers):
    changes = {"init_channels": 3, "auxiliary": True, "variant": "pool_bn"}
    built = build_network(spec_of(cells_of("3a1s03"), network=network, layers=layers, **changes))
    built.grad_checkpointing = True
    logits, auxiliary = built(torch.randn(2, 3, 29, 29), torch.ones(built.edges, 2))
    (logits.sum() + auxiliary.sum()).backward()
    assert all(parameter.grad is not None for parameter in built.parameters())


def test_mult_add_budget_picks_the_width_of_an_nb201_network():
    spec = spec_of(cells_of("333s31"), layers=3)
    exactly = measure_cost(build_network(spec)).mult_adds
    assert [fit_width(spec, {"max_mult_adds": exactly - n}).width for n in (0, 1)] == [16, 14]


@given(st.lists(st.sampled_from(NAMES), min_size=6, max_size=6))
def test_nb201_cell_round_trips_through_text_and_json(names):
    cells = nb201_cells(names)
    assert cells.text() == "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|".format(*names)
    for text in (cells.text(), json.dumps(cells.to_dict())):
        assert resolve_arch(text).cells == cells


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{BEST}\r\n",
        BEST.replace("|+|", "| +\n |").replace("~", " ~ "),
        f"The 01-th epoch : Structure(4 nodes with {cells_of('ssssss').text()})\n"
        f"The 02-th epoch : Structure(4 nodes with {BEST})\ndone",
        json.dumps({"arch": BEST, "weights": {"normal": [1]}}),
    ],
)
def test_nb201_cell_is_read_from_text_logs_and_json_files(content):
    Path("cell.txt").write_text(content, "utf-16")
    assert resolve_arch("cell.txt").cells == cells_of("333s31")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BEST.rpartition("+")[0], "not a complete NAS-Bench-201 cell"),
        (BEST.replace("1x1~2", "1x1~1"), "not a complete NAS-Bench-201 cell"),
        (f"{BEST}+|none~0|", "not a complete NAS-Bench-201 cell"),
        (BEST.replace("nor_conv_1x1", "nor_conv_1x2"), "Did you mean nor_conv_1x1"),
        (f"{BEST}\n{cells_of('ssssss').text()}", "several candidates"),
        ("|none|", r"no \|a~0"),
    ],
)
def test_malformed_or_ambiguous_nb201_string_is_refused(text, cause):
    with pytest.raises(ModelError, match=cause):
        resolve_arch(text)


def test_describe_counts_an_nb201_network_and_draws_its_one_cell(capsys):
    assert describe.main([BEST, "--output", "cell.svg"]) == 0
    output, picture = capsys.readouterr().out, Path("cell.svg").read_text()
    assert "Parameters: 1,073,466\n" in output and BEST in output and "Reduction" not in output
    assert picture.count("nor_conv_3x3") == 4 and "c[k-2]" not in picture


def test_searched_nb201_cell_is_trained_scored_exported_and_loaded(photos, capsys):
    Path("search").mkdir()
    Path("search/genotype.json").write_text(json.dumps({"nb201": BEST, "version": 1}))
    flags = ["--recipe", "nb201", "--arch", "search", "--data", photos, *SMALL, "--peak-lr", 0.05]
    train_in_process(*flags, "--epochs", 8, "--save", "run")
    assert read_jsonl("run")[-1]["val_top1"] > 90 and resolve_arch("run").cells == cells_of(
        "333s31"
    )
    file, images = "run/checkpoint.pth.tar", torch.randn(2, 3, 32, 32)
    assert infer.main(as_args("--checkpoint", file, "--data", photos, "--num-workers", 0)) == 0
    assert (
        f"top-1 {read_jsonl('run')[-1]['val_top1']:.2f}%"
        in capsys.readouterr().out.rpartition("\nFin")[2]
    )
    assert export.main([file, "--output", "net.safetensors"]) == 0
    assert torch.equal(load_network("net.safetensors")(images)[0], load_network(file)(images)[0])
    fused = (*flags, "--kernels", "fused", "--save", "other")
    assert "support only DARTS cells" in error_message_of(capsys, train.main, *fused)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_nb201_network_exports_at_an_odd_image_size(suffix):
    network = build_network(spec_of(cells_of("3a1s03"), layers=3, image_size=29)).eval()
    exported = export.WRITERS[suffix](network, "{}", Path(f"net{suffix}"))
    assert export.largest_difference(network, exported) < 1e-4


@pytest.mark.parametrize("stride", [1, 2])
def test_noise_is_fresh_standard_normal_and_without_gradient(stride):
    noise = OPERATIONS["noise"].build(8, stride, True).eval()
    x = torch.full((50, 8, 9, 9), 7.0, requires_grad=True)
    first, second = noise(x), noise(x)
    assert first.shape == nn.MaxPool2d(3, stride, 1)(x).shape and not first.requires_grad
    assert abs(first.mean()) < 0.05 and abs(first.std() - 1) < 0.05
    assert abs((first * second).mean()) < 0.05


def test_a_cell_with_noise_resumes_exactly_and_always_scores_the_same(photos, capsys):
    cell = "Genotype([('noise', 0), ('sep_conv_3x3', 1)], [2], [('noise', 0), ('noise', 1)], [2])"
    flags = ["--recipe", "cifar10", "--arch", cell, "--data", photos, *SMALL, "--epochs", 2]
    flags += ["--grad-checkpointing", "--self-test"]
    train_in_process(*flags, "--save", "whole")
    train_in_process(*flags, "--save", "broken", "--max-steps", 3)
    train_in_process(*flags, "--save", "broken")
    assert_same_run("broken", "whole")
    capsys.readouterr()
    file = "whole/checkpoint.pth.tar"
    assert infer.main(as_args("--checkpoint", file, "--data", photos, "--num-workers", 0)) == 0
    assert f"loss {read_jsonl('whole')[-1]['val_loss']:.4f}" in capsys.readouterr().out
    assert export.main([file, "--output", "net.safetensors"]) == 0


def test_a_cell_may_have_any_number_of_edges_and_several_from_one_source():
    skip, conv = "skip_connect", "sep_conv_3x3"
    wiring = pruned_wiring([[], [(skip, 0), (conv, 0), (skip, 2)], [(conv, 2)], [(skip, 3)]])
    assert (wiring.nodes, wiring.concat) == ((((skip, 0), (conv, 0)), ((skip, 2),)), (2, 3))
    cells = Cells(wiring, pruned_wiring([[(skip, 1), (skip, 1), (conv, 0)]]))
    assert resolve_arch(cells.text()).cells == Cells.from_dict(cells.to_dict()) == cells
    network = build_network(spec_of(cells, init_channels=2, layers=3))
    cell, x = network.cells[0].eval(), torch.rand(2, 6, 5, 5)
    node = cell.preprocess0(x) + cell._ops[1](cell.preprocess0(x).relu())
    torch.testing.assert_close(cell(x, x), torch.cat([node, node], 1))
    assert network(torch.randn(2, 3, 8, 8))[0].shape == (2, 10)
