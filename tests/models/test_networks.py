"""Tests of the networks' sizes, state-dict keys, outputs and gradients against published values."""

from dataclasses import replace

import pytest
import torch
import torchvision

from hvdarts import genotypes
from hvdarts.inference.loss import SmoothedCrossEntropy
from hvdarts.models import load_network
from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.errors import ModelError
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.kernels import convolutions
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import fit_width
from hvdarts.runtime.machine import exact_fp32
from tests.models import golden
from tests.support import needs_shared, shared_json

CELLS = shared_json("genotypes.json").get("cells", {})
CIFAR = {"network": "cifar", "init_channels": 36, "layers": 20, "classes": 10, "image_size": 32}


def spec(arch, **changes):
    resolved = resolve_arch(arch)
    return NetworkSpec(kind=resolved.kind, name=arch, cells=resolved.cells, **changes)


@needs_shared
@pytest.mark.parametrize("name", CELLS)
def test_published_cells_have_their_published_sizes(name):
    published = CELLS[name]
    for alias in published["repo_names"]:
        assert resolve_arch(alias).name == name
    assert getattr(genotypes, name).normal == [tuple(edge) for edge in published["normal"]]
    assert getattr(genotypes, name).reduce == [tuple(edge) for edge in published["reduce"]]
    assert genotypes.PAPERS[name].title == published["paper"]["title"]
    assert genotypes.PAPERS[name].imagenet_top1_error == published["paper_imagenet_top1_error"]
    cost = measure_cost(build_network(spec(name, auxiliary=True)))
    assert cost.parameters == published["imagenet_params"]
    assert cost.parameters + cost.auxiliary_parameters == published["imagenet_params_aux"]
    assert cost.mult_adds == published["imagenet_mult_adds"]
    cifar = build_network(spec(name, **CIFAR))
    assert sum(parameter.numel() for parameter in cifar.parameters()) == published["cifar_params"]


@needs_shared
@pytest.mark.parametrize(
    ("file", "arch", "changes"),
    [
        ("amoebanet_imagenet", "AmoebaNet", {}),
        ("darts_v2_cifar", "DARTS_V2", CIFAR),
        ("darts_v2_imagenet", "DARTS_V2", {}),
        ("drnas_imagenet_pool_bn", "DrNAS_imagenet", {"variant": "pool_bn"}),
        ("nasnet_imagenet", "NASNet", {}),
        ("pdarts_imagenet_aux_bn", "PDARTS", {"variant": "aux_bn"}),
    ],
)
def test_state_dicts_have_the_published_keys_in_order(file, arch, changes):
    state = build_network(spec(arch, auxiliary=True, **changes)).state_dict()
    assert [[key, list(value.shape)] for key, value in state.items()] == shared_json(
        f"state-dicts/{file}.json"
    )


@needs_shared
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", golden.FILES)
def test_golden_checkpoints_give_their_recorded_logits_loss_and_gradient(name, device):
    expected = golden.FILES[name]
    network = load_network(golden.path_of(name), arch=golden.arch_of(name)).to_device(
        torch.device(device)
    )
    images = golden.input_for(name).to(device, memory_format=torch.channels_last)
    for key in ("network", "init_channels", "layers", "auxiliary", "variant"):
        assert getattr(network.spec, key) == expected[key]
    assert sum(parameter.numel() for parameter in network.parameters()) == expected["params"]
    with exact_fp32():
        golden.assert_logits(network(images)[0], name, "eval_logits")
        golden.assert_logits(fold_batch_norm(network)(images)[0], name, "eval_logits")
        outputs = network.train()(images)
        loss = SmoothedCrossEntropy(0.1, 0.4).without_mixing(outputs, golden.TARGETS.to(device)) / 4
        loss.backward()
    golden.assert_logits(outputs[0], name, "train_logits")
    if expected["auxiliary"]:
        golden.assert_logits(outputs[1], name, "train_aux_logits")
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-4)
    norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
    assert norm.item() == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("network", ["imagenet", "cifar"])
@pytest.mark.parametrize("size", [28, 29, 33, 50, 97])
def test_network_trains_at_any_image_size_and_an_odd_width(network, size):
    built = build_network(
        spec(
            "PC_DARTS_image", network=network, init_channels=3, layers=4, classes=2, auxiliary=True
        )
    )
    logits, auxiliary = built(torch.randn(2, 3, size, size))
    (logits.sum() + auxiliary.sum()).backward()
    assert logits.shape == auxiliary.shape == (2, 2)
    assert all(parameter.grad is not None for parameter in built.parameters())


def test_drop_path_scales_every_edge_but_the_identity():
    text = (
        "Genotype([('skip_connect', 0), ('max_pool_3x3', 1)], [2], [('none', 0), ('none', 1)], [2])"
    )
    cell = build_network(spec(text, network="cifar", init_channels=2, layers=3)).cells[0].eval()
    x = torch.rand(2, 6, 5, 5)
    skip, pool = cell.preprocess0(x), torch.nn.functional.max_pool2d(cell.preprocess1(x), 3, 1, 1)
    output = cell(x, x, torch.tensor([[0.0, 0.0], [0.0, 2.0]]))
    torch.testing.assert_close(output, torch.stack([skip[0], skip[1] + 2 * pool[1]]))


@pytest.mark.parametrize("name", ["resnet18", "alexnet", "mobilenet_v2"])
def test_baselines_match_torchvision_with_and_without_folding(name):
    ours = build_network(spec(name, classes=7))
    theirs = torchvision.models.get_model(name, num_classes=7)
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(ours.eval()(images)[0], theirs.eval()(images))
    torch.testing.assert_close(fold_batch_norm(ours)(images)[0], theirs(images), atol=1e-4, rtol=0)
    assert not any(
        isinstance(layer, torch.nn.BatchNorm2d) for layer in fold_batch_norm(ours).modules()
    )


def test_too_small_an_image_for_a_baseline_names_the_image_size_flag():
    with pytest.raises(ModelError, match="--image-size"):
        measure_cost(build_network(spec("alexnet", image_size=28)))


def test_the_budget_gives_the_widest_network_that_fits():
    base = spec("DARTS_V2")
    width = fit_width(base, {"max_mult_adds": 600e6}).width
    counts = [
        measure_cost(build_network(replace(base, init_channels=w))).mult_adds
        for w in (width, width + 2)
    ]
    assert counts[0] <= 600e6 < counts[1]
    with pytest.raises(ModelError, match="too little"):
        fit_width(base, {"max_mult_adds": 1000})


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (1, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_custom_convolutions_match_torch_outputs_and_gradients(size, dilation, stride, monkeypatch):
    monkeypatch.setattr(convolutions, "_MATMUL_IS_FASTER", True)
    torch.manual_seed(0)
    for channels, height, width in [(1, 1, 1), (3, 2, 5), (4, 7, 7), (16, 8, 6), (19, 13, 14)]:
        layer = convolutions.Depthwise(channels, size, stride, dilation)
        layer = convolutions.Pointwise(channels, 5) if size == 1 else layer
        x = torch.randn(3, channels, height, width).contiguous(memory_format=torch.channels_last)
        exact = x.double().requires_grad_(), layer.weight.detach().double().requires_grad_()
        geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
        actual, expected = layer(x.requires_grad_()), torch.conv2d(*exact, None, *geometry)
        upstream = torch.randn_like(actual)
        torch.testing.assert_close(
            (actual, *torch.autograd.grad(actual, (x, layer.weight), upstream)),
            (expected, *torch.autograd.grad(expected, exact, upstream.double())),
            check_dtype=False,
            atol=1e-4,
            rtol=1e-4,
        )
