"""Against the figures of the authors' own supernets, in float64."""

from dataclasses import replace

import pytest
import torch

from models.genotype.wiring import Cells
from nas.derive import derive_cells
from nas.supernet.network import Supernet
from tests.nas import golden
from tests.nas.golden import FIGURES, assert_matches
from tests.nas.rig import Search, lean_copy

NETWORKS = ["darts", "pc_darts", "pc_darts_imagenet"]


@pytest.mark.parametrize("name", NETWORKS)
def test_sizes_and_derived_cells_are_the_authors(name):
    spec, figures = golden.spec_of(name), FIGURES[name]
    full = replace(spec, init_channels=16, layers=8, classes=1000 if "imagenet" in name else 10)
    for key, sized in (("params", spec), ("full_size_params", full)):
        with torch.device("meta"):
            assert sum(p.numel() for p in Supernet(sized).parameters()) == figures[key]
    cells = derive_cells(spec, golden.architecture(spec).scores())
    assert cells == Cells.from_dict(figures["genotype"])


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_evaluation_gives_the_authors_logits(name):
    spec = golden.spec_of(name)
    plain, learnt = golden.plain_supernet(spec).eval(), golden.architecture(spec)
    images = golden.batches(spec)[0][0]
    assert_matches(plain(images, learnt.alpha, learnt.beta), FIGURES[name]["eval_logits"])

    # The formula gives one state's pools other running statistics on each edge, which training
    # never does. The lean supernet keeps one set, so the plain one is given just those.
    for cell in plain.cells:
        for edge, (_, source) in zip(cell._ops, spec.edges, strict=True):
            first = cell._ops[spec.edges.index((max(source - 1, 0), source))]
            edge._ops[1], edge._ops[2] = first._ops[1], first._ops[2]
    expected = plain(images, learnt.alpha, learnt.beta)
    torch.testing.assert_close(lean_copy(plain, spec).eval()(images, learnt()), expected)


@torch.no_grad()
def test_the_imagenet_supernet_gives_the_authors_training_logits():
    spec = golden.spec_of("pc_darts_imagenet")
    supernet = lean_copy(golden.plain_supernet(spec), spec)
    logits = supernet(golden.batches(spec)[0][0], golden.architecture(spec)())
    assert_matches(logits, FIGURES["pc_darts_imagenet"]["train_logits"])


@pytest.mark.parametrize(
    ("name", "rate", "steps"),
    [
        ("darts_second_order", 3e-4, 1),
        ("pc_darts", 6e-4, 2),
        pytest.param("darts", 3e-4, 2, marks=pytest.mark.slow),
        pytest.param("darts_second_order", 3e-4, 2, marks=pytest.mark.slow),
    ],
)
def test_steps_give_the_authors_gradients_losses_and_logits(name, rate, steps):
    spec, figures = golden.spec_of(name), FIGURES[name]
    supernet, learnt = lean_copy(golden.plain_supernet(spec), spec), golden.architecture(spec)
    search, (training, validation) = Search(supernet, learnt, rate), golden.batches(spec)
    for step in figures["steps"][:steps]:
        gradient = search.architecture_gradient(training, validation, "second" in name)
        expected = step["gradients"]
        for kind, found in zip(learnt.state_dict(), search.alphas.views(gradient), strict=True):
            assert_matches(found, [expected[f"{kind}s_normal"], expected[f"{kind}s_reduce"]])
        search.update_architecture(gradient)
        assert_matches(search.update_weights(training), step["grad_norm"])
        assert_matches(search.loss, step["loss"])
    if steps == 2:
        assert_matches(learnt.alpha[0], figures["alphas_normal_after"])
        assert_matches(supernet(training[0], learnt()), figures["train_logits_after"])
