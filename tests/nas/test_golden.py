"""Tests against reference values from the authors' own supernets, in float64."""

import pytest
import torch

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.supernet.network import Supernet
from tests.nas import golden
from tests.nas.golden import REFERENCE, assert_matches
from tests.nas.rig import Rig, stages_of

NETWORKS = ["darts", "pc_darts", "pc_darts_imagenet"]


@pytest.mark.parametrize("name", NETWORKS)
def test_parameter_counts_and_derived_cells_match_the_authors(name):
    flags, reference = golden.flags_of(name), REFERENCE[name]
    rig = Rig(plain=False, **flags)
    golden.fill_architecture(rig.architecture)
    assert sum(p.numel() for p in rig.supernet.parameters()) == reference["params"]
    assert rig.cells() == Cells.from_dict(reference["genotype"])
    flags |= {"init_channels": 16, "layers": 8, "classes": 1000 if "imagenet" in name else 10}
    with torch.device("meta"):
        full = Supernet(stages_of(**flags).spec(0, rig.spec.space))
    assert sum(p.numel() for p in full.parameters()) == reference["full_size_params"]


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_evaluation_gives_the_authors_logits(name):
    rig = Rig(**golden.flags_of(name))
    plain, learnt = rig.plain.eval(), (rig.architecture.alpha, rig.architecture.beta)
    images, edges = golden.batches(rig.spec)[0][0], rig.spec.space.edges
    assert_matches(plain(images, *learnt), REFERENCE[name]["eval_logits"])

    # The reference weights give a state's pools different running statistics on each edge, which
    # training never does. Our supernet keeps one set, so the plain one is given that same set.
    for cell in plain.cells:
        for edge, (_, source) in zip(cell._ops, edges, strict=True):
            first = cell._ops[edges.index((max(source - 1, 0), source))]
            edge._ops[1], edge._ops[2] = first._ops[1], first._ops[2]
    torch.testing.assert_close(rig.supernet.eval()(images, rig.mixing()), plain(images, *learnt))
    if "imagenet" in name:
        assert_matches(rig.supernet.train()(images, rig.mixing()), REFERENCE[name]["train_logits"])


@pytest.mark.parametrize(
    "name",
    [
        "pc_darts",
        pytest.param("darts", marks=pytest.mark.slow),
        pytest.param("darts_second_order", marks=pytest.mark.slow),
    ],
)
def test_steps_give_the_authors_gradients_losses_and_logits(name):
    rig, reference = Rig(**golden.flags_of(name)), REFERENCE[name]
    (training, validation), alphas = golden.batches(rig.spec), rig.learner.adam.flat
    for step in reference["steps"][:2]:
        assert_matches(rig.step(training, validation), step["loss"])
        assert rig.optimizer.gradient_norm == pytest.approx(step["grad_norm"], rel=1e-6)
        names = rig.architecture.state_dict()
        for parameter, gradient in zip(names, alphas.views(alphas.gradient), strict=True):
            assert_matches(
                gradient,
                [step["gradients"][f"{parameter}s_{cell}"] for cell in ("normal", "reduce")],
            )
    assert_matches(rig.architecture.alpha[0], reference["alphas_normal_after"])
    assert_matches(rig.supernet(training[0], rig.mixing()), reference["train_logits_after"])
