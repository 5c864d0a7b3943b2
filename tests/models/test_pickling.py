"""Networks and errors survive pickle, torch.save and deepcopy."""

import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hvdarts.models import ModelError, load_network
from hvdarts.models.build import build_network, spec_with_every_operation
from hvdarts.models.files.storage import DamagedCheckpoint
from hvdarts.models.folding import fold_batch_norm
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec
from tests.support import FIXTURES

NB201 = "|noise~0|+|nor_conv_3x3~0|none~1|+|skip_connect~0|avg_pool_3x3~1|nor_conv_1x1~2|"


def copies_of(network):
    saved = io.BytesIO()
    torch.save(network, saved)
    yield torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    yield pickle.loads(pickle.dumps(network))
    yield copy.deepcopy(network)


def assert_copies_give_the_same_logits(network):
    images = torch.randn(2, 3, 32, 32)

    def logits(model):
        torch.manual_seed(0)  # For the noise operation.
        return model(images)[0]

    for original in (network.eval(), fold_batch_norm(network)):
        expected = logits(original)
        for copied in copies_of(original):
            assert torch.equal(logits(copied), expected)


def small_spec(arch, operations=None):
    resolved = resolve_arch(arch, operations)
    return NetworkSpec(
        kind=resolved.kind,
        name=resolved.name,
        cells=resolved.cells,
        operations=resolved.operations,
        classes=3,
        init_channels=2,
        layers=3,
    )


@pytest.mark.parametrize(("stem", "variant"), [("imagenet", "plain"), ("cifar", "pool_bn")])
def test_network_with_every_operation_can_be_pickled(stem, variant):
    spec = replace(spec_with_every_operation(), init_channels=2, network=stem, variant=variant)
    assert_copies_give_the_same_logits(build_network(spec))


@pytest.mark.parametrize("arch", [NB201, "shufflenet_v2_x0_5", "timm/test_efficientnet"])
def test_nb201_network_and_baselines_can_be_pickled(arch):
    if arch.startswith("timm/"):
        pytest.importorskip("timm")
    assert_copies_give_the_same_logits(build_network(small_spec(arch)))


def test_network_with_user_defined_operations_can_be_pickled():
    edges = [("careless", 0), ("noisy", 1), ("blur", 0), ("skip_connect", 2)]
    arch = f"Genotype(normal={edges}, reduce={edges})"
    spec = small_spec(arch, Path(__file__).with_name("own_ops.py"))
    assert_copies_give_the_same_logits(build_network(spec))


def test_loaded_network_keeps_its_classes_and_preprocessing_when_pickled():
    network = load_network(FIXTURES / "format-2/model.safetensors")
    for copied in copies_of(network):
        assert (copied.classes, copied.preprocess) == (network.classes, network.preprocess)


def test_built_in_operations_can_be_pickled():
    for operation in OPERATIONS.values():
        used = operation.for_edge(2, pool_bn=True)
        copied = pickle.loads(pickle.dumps(used))
        assert repr(copied.build(2, 2, True)) == repr(used.build(2, 2, True))


@pytest.mark.parametrize("error", [ModelError("no such cell"), DamagedCheckpoint(Path("c.pt"))])
def test_model_errors_keep_their_type_and_text_when_pickled(error):
    copied = pickle.loads(pickle.dumps(error))
    assert (type(copied), str(copied)) == (type(error), str(error))
