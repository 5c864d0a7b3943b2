import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from exchange.flat import FlatNetwork
from models.kernels.dense_maps import dense
from models.ops.operations import OPERATIONS, Operation
from nas.architecture import Learnt, build_architecture
from nas.passes import Wanted, run_pass
from nas.spaces.space import MSR_CANDIDATES, SupernetSpec
from nas.supernet.network import Supernet
from tests.nas import golden
from tests.nas.rig import Search, as_lean, lean_copy
from utils.errors import UsageError

SMALL = SupernetSpec(nodes=2, init_channels=4, layers=3, image_size=9)
METHODS = {
    "darts": SMALL,
    "pc-darts": replace(SMALL, partial_channels=2, edge_normalisation=True),
    "msr-darts": replace(SMALL, candidates=MSR_CANDIDATES, spectral_norm=True),
}


def own_operation(channels, stride, affine):
    """Its tanh tells the raw input from a rectified one."""
    conv = nn.Conv2d(channels, channels, 3, stride, 1)
    return nn.Sequential(nn.Tanh(), conv, nn.BatchNorm2d(channels, affine=affine))


@pytest.mark.parametrize(
    ("own", "changes"),
    [
        ("mine", {"candidates": (*SMALL.candidates, "mine"), "nodes": 3}),
        ("mine", {"candidates": ("mine",), "image_size": 8}),
        ("mine", {"candidates": ("max_pool_3x3", "mine"), "network": "imagenet", "image_size": 35}),
        ("mine", {"candidates": ("mine", "sep_conv_7x7", "none"), "partial_channels": 2}),
        ("sep_conv_3x3", {"partial_channels": 4, "edge_normalisation": True}),
    ],
)
def test_the_lean_supernet_is_the_plain_one_with_a_users_operation(own, changes):
    spec = replace(SMALL, **changes)
    plain, learnt = golden.plain_supernet(spec, {own: own_operation}), golden.architecture(spec)
    lean = lean_copy(plain, spec, OPERATIONS | {own: Operation(own_operation)})
    search, (images, labels) = Search(lean, learnt), golden.batches(spec)[0]

    loss = F.cross_entropy(plain(images, learnt.alpha, learnt.beta), labels)
    loss.backward()
    of_architecture = search.alphas.gradient.clone()
    search.gradients((images, labels), Wanted.BOTH)

    torch.testing.assert_close(search.loss, loss.detach())
    torch.testing.assert_close(search.alphas.gradient, of_architecture)
    found = {key: parameter.grad for key, parameter in lean.named_parameters()}
    published = {key: parameter.grad for key, parameter in plain.named_parameters()}
    torch.testing.assert_close(found, as_lean(published, spec, found))
    state = lean.state_dict()
    torch.testing.assert_close(dict(state), as_lean(plain.state_dict(), spec, state))


def test_every_built_in_operation_is_a_candidate_at_any_image_size():
    spec = replace(SMALL, candidates=tuple(OPERATIONS), partial_channels=2)
    supernet = Supernet(spec).eval()
    for size in ((1, 1), (6, 7), (13, 10)):
        assert supernet(torch.randn(2, 3, *size)).shape == (2, 10)


@pytest.mark.parametrize("method", METHODS)
def test_a_pass_reads_no_value_on_the_host(method):
    """Tensors on `meta` have none to read."""
    spec = METHODS[method]
    with torch.device("meta"):
        supernet, architecture = Supernet(spec), build_architecture(spec)
        for parameter in (*supernet.parameters(), *architecture.parameters()):
            parameter.grad = torch.zeros_like(parameter)
        inputs = (torch.empty(2, 3, 9, 9), torch.zeros(2, dtype=torch.int64), torch.ones(()))
    _, logits = run_pass(supernet, architecture, Wanted.BOTH, *inputs)
    assert logits.shape == (2, 10)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_stays_close_to_fp32(method, dtype, device):
    torch.manual_seed(0)
    spec = METHODS[method]
    supernet = Supernet(spec).placed(torch.device(device))
    architecture, flat = build_architecture(spec).to(device), FlatNetwork(supernet)
    images, labels = dense(torch.randn(8, 3, 9, 9, device=device)), torch.arange(8, device=device)
    run = partial(run_pass, supernet, architecture, Wanted.WEIGHTS, images, labels, torch.ones(()))
    _, exact = run()
    gradient = flat.gradient.clone()
    flat.gradient.zero_()
    _, logits = run(autocast=partial(torch.autocast, device, dtype))
    assert logits.dtype == dtype
    torch.testing.assert_close(logits.float(), exact, atol=0.05, rtol=0)
    assert F.cosine_similarity(flat.gradient, gradient, dim=0) > 0.9


def test_alpha_is_not_among_the_weights():
    supernet, learnt = Supernet(SMALL), Learnt(SMALL)
    search, (images, labels) = Search(supernet, learnt), golden.batches(SMALL)[0]
    alpha, weights = learnt.alpha.detach().clone(), search.flat.weights.clone()
    search.update_weights((images.float(), labels))
    assert torch.equal(learnt.alpha, alpha)
    assert not torch.equal(search.flat.weights, weights)


def test_an_edge_mixes_by_the_softmax_of_alpha_times_that_of_beta():
    spec = replace(SMALL, candidates=("none", "skip_connect"), edge_normalisation=True, layers=4)
    learnt = Learnt(spec)
    alpha = torch.tensor([[1.0, 3.0], [1.0, 1.0]]).log()[:, None].expand(2, 5, 2)
    beta = torch.tensor([1.0, 4.0, 1.0, 1.0, 2.0]).log().expand(2, 5)
    learnt.load_state_dict({"alpha": alpha, "beta": beta})
    shares = torch.tensor([0.2, 0.8, 0.25, 0.25, 0.5])[:, None]
    normal, reduce = shares * torch.tensor([0.25, 0.75]), shares * torch.tensor([0.5, 0.5])
    torch.testing.assert_close(learnt(), torch.stack([normal, reduce, reduce, normal]))
    # -(¼ ln ¼ + ¾ ln ¾) and ln 2; then ln(1 + 3) + ln(1 + 1).
    assert learnt.entropy().tolist() == pytest.approx([0.562335, 0.693147], abs=1e-6)
    assert learnt.beta_decay().item() == pytest.approx(2.079442)


def test_a_spec_survives_json():
    spec = METHODS["pc-darts"]
    assert SupernetSpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidates": ("none",)}, "--candidates has no operation"),
        ({"candidates": ("skip_connect",) * 2}, "--candidates names skip_connect more than once"),
        ({"candidates": ("sep_conv3x3",)}, "--candidates .* Did you mean sep_conv_3x3"),
        ({"layers": 2}, "--layers 2 .* at least 3"),
        ({"partial_channels": 3}, "--init-channels 4 .* multiple of 3"),
        ({"spectral_norm": True}, "--candidates names none, but MSR-DARTS"),
    ],
)
def test_a_supernet_that_cannot_be_built_names_the_flag(changes, message):
    with pytest.raises(UsageError, match=message):
        Supernet(replace(SMALL, **changes))
