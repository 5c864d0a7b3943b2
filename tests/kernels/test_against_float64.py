"""Compares the fused kernels with torch in float64, on a GPU or in Triton's interpreter."""

import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")

import triton
import triton.language as tl

from hvdarts.loaders.batches.augment import Augmenter, sample_augmentation_plans
from hvdarts.loaders.batches.settings import Augmentation, Preprocessing
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.kernels import edges, launching
from hvdarts.models.kernels.device.feature_maps import as_float32
from hvdarts.models.kernels.fused import FusedNetwork
from hvdarts.models.kernels.tiles import TileConfig
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.spec import NetworkSpec
from tests.kernels.support import (
    DEVICE,
    assert_matches_float64,
    make_network,
    make_spec,
    random_cell,
)

DETERMINISTIC_OPERATIONS = [
    name for name, operation in OPERATIONS.items() if not operation.may_be_stochastic
]
QUICK_OPERATIONS = [
    name
    for name in DETERMINISTIC_OPERATIONS
    if not ("7" in name or "nor" in name or name == "sep_conv_5x5")
]
ONE_OF_EACH = ((("sep_conv_3x3", 0), ("max_pool_3x3", 1), ("skip_connect", 1)),), (2,)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16))]
)
def test_random_cells_match_float64(seed):
    names = QUICK_OPERATIONS if seed < 3 else DETERMINISTIC_OPERATIONS
    shape = {"network": ["cifar", "imagenet"][seed % 2], "image_size": [7, 70][seed % 2]}
    shape |= {"variant": ["plain", "aux_bn", "pool_bn"][seed % 3], "auxiliary": seed % 3 == 1}
    cells = (random_cell(seed, names, reduction) for reduction in (False, True))
    network = make_network(make_spec(*cells, init_channels=3 + seed, **shape), seed)
    assert_matches_float64(network, FusedNetwork(network), drop_path=seed != 1)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["DARTS_V2", "MSRDARTS", "PC_DARTS_image"])
def test_published_cells_match_float64(arch):
    shape = {"classes": 4, "init_channels": 6, "layers": 3, "image_size": 70, "auxiliary": True}
    network = make_network(NetworkSpec(name=arch, cells=resolve_arch(arch).cells, **shape))
    assert_matches_float64(network, FusedNetwork(network))


@pytest.mark.parametrize(
    ("normal", "shared"),
    [
        (((((("avg_pool_3x3", 0), ("skip_connect", 1)),)), (2, 0)), [True, False]),
        (((((("max_pool_3x3", 1),),)), (2,)), [True, False]),  # Nothing reads state 0.
        (((((("skip_connect", 0),),)), (2,)), [False, False]),  # Nothing reads state 1.
    ],
)
def test_neighbouring_cells_share_a_preprocessing_launch_when_possible(normal, shared):
    reduce = ((("skip_connect", 0), ("max_pool_3x3", 1)),), (2,)
    network = make_network(make_spec(normal, reduce, layers=6, image_size=5))
    network.grad_checkpointing, fused = normal[1] == (2, 0), FusedNetwork(network)
    assert [cell.next_preprocess is not None for cell in fused.cells[:2]] == shared
    assert_matches_float64(network, fused)


def test_node_with_more_edges_than_one_launch_sums_matches_float64():
    wide = (("dil_conv_3x3", 0), *[("avg_pool_3x3", 1)] * 4, *[("skip_connect", 0)] * 5)
    network = make_network(make_spec(((wide,), (2,)), layers=1, variant="pool_bn"))
    assert_matches_float64(network, FusedNetwork(network))


@pytest.mark.parametrize(("width", "size"), [(9, 5), (4, 10)])
def test_small_tiles_and_wide_outputs_match_float64(monkeypatch, width, size):
    """Force small tiles, so that each feature map needs many programs, as it does on a GPU.

    A width of 9 doubles to 18 in the reduction cell, which is more than one tile's 16 channels.
    """

    def candidates(kernel, *_):
        return [
            TileConfig(2 if kernel == "finish_norm" else 32, 16, programs=8 if width == 9 else 2)
        ]

    monkeypatch.setattr(launching, "candidates", candidates)
    monkeypatch.setattr(launching, "tile_outputs", lambda outputs: 16)
    monkeypatch.setattr(edges, "MAX_FUSED_NORM_WIDTH", 16)
    network = make_network(make_spec(ONE_OF_EACH, layers=1, init_channels=width, image_size=size))
    assert_matches_float64(network, FusedNetwork(network))


@triton.jit
def widen(X, Y):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + i, as_float32(tl.load(X + i)))


def test_widening_bf16_by_a_shift_is_exact_for_every_finite_value():
    """The interpreter cannot train in bf16, so no other test reaches this code without a GPU."""
    values = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.bfloat16)
    widened = torch.empty(2**16, device=DEVICE)
    widen[(64,)](values, widened)
    finite = values.isfinite()
    assert torch.equal(widened[finite], values.float()[finite])
    assert not widened[~finite].isfinite().any()


def test_batch_norm_is_accurate_when_the_mean_is_100_times_the_std():
    network = make_network(make_spec(ONE_OF_EACH, layers=1))
    with torch.no_grad():
        network.stem[0].weight[:, :, [0, 2]] = network.stem[0].weight[..., [0, 2]] = 0
        network.stem[1].bias += 100  # So that the 1×1s after it make such channels too.
    ratios = []
    for norm in (network.stem[1], network.cells[0].preprocess1.op[1]):
        norm.register_forward_pre_hook(
            lambda _, y: ratios.append((y[0].mean((0, 2, 3)).abs() / y[0].std((0, 2, 3))).max())
        )
    images = (100 + torch.randn(3, 9, 9, 3, device=DEVICE)).permute(0, 3, 1, 2)
    assert_matches_float64(network, FusedNetwork(network), images)
    assert min(ratios) > 100


def test_checkpointing_with_frozen_layers_and_user_dropout_matches_float64():
    Path("ops.py").write_text(
        "import torch\n"
        "class Noisy(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * torch.rand(len(x), 1, 1, 1).to(x)\n"
        "OPS = {'noisy': lambda C, stride, affine: Noisy(C, C, 3, stride, 1)}\n"
    )
    cell = ((("dil_conv_3x3", 0), ("noisy", 1)), (("noisy", 2), ("none", 0))), (2, 3)
    network = make_network(make_spec(cell, layers=1, operations=read_operations("ops.py")))
    network.grad_checkpointing = True
    network.cells[0].preprocess0.requires_grad_(False)
    network.cells[0]._ops[1].bias.requires_grad_(False)
    fused = FusedNetwork(network)
    assert_matches_float64(network, fused)
    assert network.cells[0].preprocess1.op[1].num_batches_tracked == 1
    network.cells[0].preprocess0.eval()
    assert_matches_float64(network, fused)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda fused: pickle.loads(pickle.dumps(fused))],
    ids=["copy", "pickle"],
)
def test_copied_fused_network_runs_on_its_copied_modules(clone):
    network = make_network(make_spec(ONE_OF_EACH, layers=1))
    fused = FusedNetwork(network, progress=lambda: None)
    fused(torch.randn(2, 3, 7, 7, device=DEVICE))[0].sum().backward()
    copied = clone(fused)
    assert copied.network is not network
    assert_matches_float64(copied.network, copied)


class FakeSideStream:
    """A fake CUDA stream that queues its launches until the main stream waits for them."""

    current, all, rng = None, [], random.Random(0)

    def __init__(self):
        self.queue = []

    def __enter__(self):
        FakeSideStream.current = self

    def __exit__(self, *_):
        FakeSideStream.current = None

    def record_event(self):
        event = torch.futures.Future()
        self.queue.append((None, lambda: event.set_result(0)))
        return event

    def wait_event(self, event):
        self.queue.append((event, lambda: None))

    def is_runnable(self):
        return self.queue and (self.queue[0][0] is None or self.queue[0][0].done())


class FakeMainStream:
    """A fake main CUDA stream. When it waits, it runs the side streams in a random valid order."""

    def record_event(self):
        event = torch.futures.Future()
        event.set_result(0)
        return event

    def wait_event(self, event):
        while not event.done():
            stream = FakeSideStream.rng.choice(
                [side for side in FakeSideStream.all if side.is_runnable()]
            )
            while stream.is_runnable():  # Runs as far ahead of the other streams as it can.
                stream.queue.pop(0)[1]()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real streams")
def test_side_streams_wait_for_all_their_inputs(monkeypatch):
    run, new, used = launching.KernelLaunch.run, launching.FeatureMap.new, set()

    def queued(launch):
        used.add(FakeSideStream.current)
        FakeSideStream.current.queue.append(
            (None, lambda: run(launch))
        ) if FakeSideStream.current else run(launch)

    def poisoned(*arguments, **keywords):
        feature_map = new(*arguments, **keywords)
        feature_map.pixels.fill_(100)
        return feature_map

    monkeypatch.setattr(launching.KernelLaunch, "run", queued)
    monkeypatch.setattr(launching.FeatureMap, "new", poisoned)
    monkeypatch.setattr(torch.cuda, "current_stream", FakeMainStream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    first = (("dil_conv_3x3", 0), ("avg_pool_3x3", 1)), (("dil_conv_3x3", 2), ("skip_connect", 0))
    cell = (*first, (("skip_connect", 2), ("max_pool_3x3", 3))), (3, 4)
    network = make_network(make_spec(cell, layers=2, variant="pool_bn"))
    network.grad_checkpointing, fused = True, FusedNetwork(network)
    fused.streams = FakeSideStream.all = [FakeSideStream() for _ in range(4)]
    assert_matches_float64(network, fused)
    assert len(used) > 3 and not any(stream.queue for stream in FakeSideStream.all)


@pytest.mark.parametrize("jitter", [(0.4, 0.4, 0.4, 0.2), (1.5, 0.9, 0, 0.5), (0, 0, 0, 0)])
def test_colour_kernel_matches_the_torch_augmenter(jitter):
    settings = Augmentation(jitter=jitter, cutout=5)
    images = torch.randint(256, (12, 47, 47, 3), dtype=torch.uint8)
    images[0], images[1] = images[0, ..., :1], 255 * (images[1] > 127)  # Greys, and pure colours.
    plans = sample_augmentation_plans(settings, 0, np.arange(12), 47)
    plain = Augmenter(Preprocessing(), torch.device("cpu"), settings)(images, plans)
    fused = Augmenter(Preprocessing(), DEVICE, settings, fused=True)(images.to(DEVICE), plans)
    torch.testing.assert_close(fused.cpu(), plain, atol=1e-4, rtol=0)
