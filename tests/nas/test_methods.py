"""Tests each search method's step against a plain float64 version, and its rule for the cell."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hvdarts.nas.learning.backward import GradientTarget
from hvdarts.nas.learning.stages import inherit_state, prune_space
from hvdarts.nas.method import Draws, Progress, Stage
from hvdarts.nas.spaces.rules import random_scores
from hvdarts.nas.supernet.network import SearchCell
from tests.nas import golden
from tests.nas.rig import LR, SMALL, START, Rig, convert_plain_state, stages_of

NOW = Progress(epoch=3, epochs=10)
FEW = ("none", "max_pool_3x3", "skip_connect", "dil_conv_3x3")
TINY = SMALL | {"candidates": FEW, "image_size": 6}


def softmax(alpha, purpose):
    return alpha.softmax(2)


def dirichlet(alpha, purpose):
    return torch.distributions.Dirichlet(torch.where(alpha > 0, alpha + 1, alpha.exp())).rsample()


def gumbel(alpha, purpose):
    noise = -torch.empty_like(alpha).exponential_().log()
    soft = ((alpha.log_softmax(2) + noise) / (10 - 9.9 * 3 / 9)).softmax(2)
    hard = F.one_hot(soft.argmax(2), alpha.shape[2])
    return hard * (1 - soft.detach() + soft)  # Only the sampled candidate gets a gradient.


def perturbed(alpha, purpose):
    if purpose == "alpha":
        return alpha.softmax(2)
    radius = 0.03 + 0.27 * 3 / 10
    weights = (alpha.softmax(2) + torch.empty_like(alpha).uniform_(-radius, radius)).clamp(0, 1)
    return weights / weights.sum(2, keepdim=True)


def with_bypass(alpha, purpose):
    return torch.cat([alpha.softmax(2), alpha.new_full((2, 5, 1), 0.7)], 2)


def projected(alpha, purpose):
    weights = alpha.softmax(2).clone()
    weights[0, 1], weights[1, 3] = torch.tensor([0, 0, 0, 1]), 0
    return weights


def zero_one(alpha):
    return -10 * (alpha.sigmoid() - 0.5).square().sum() / alpha.numel()


def beta_decay(alpha):
    return 0.5 * 3 * sum(kind.exp().sum(1).log().mean() for kind in alpha)


# For each recipe: a plain version of its mixing weights, and how its step differs from DARTS's.
PLAIN = {
    "darts": (softmax, {}),
    "beta-darts": (softmax, {"penalty": beta_decay}),
    "drnas": (dirichlet, {"rate": 6e-4}),
    "pdarts": (softmax, {"rate": 6e-4, "arch_clip": 5}),
    "darts-pt": (projected, {}),
    "gdas": (gumbel, {"weights_first": True, "nesterov": True, "decay": 5e-4}),
    "fair-darts": (lambda alpha, _: alpha.sigmoid(), {"penalty": zero_one, "rate": 3e-3, "b": 0.9}),
    "sdarts": (perturbed, {}),
    "darts-minus": (with_bypass, {}),
    "rsps": (None, {"clip": 0.25}),
}


class PlainDropout(nn.Module):
    def forward(self, x):
        rate = 0.4 * math.exp(-0.2 * 3)  # In the second stage, three epochs after α's first.
        return x * (torch.rand_like(x) >= rate) / (1 - rate)


@pytest.mark.parametrize("recipe", PLAIN)
def test_two_steps_match_a_plain_implementation(recipe, monkeypatch):
    (mix, differences), stage = PLAIN[recipe], int(recipe == "pdarts")
    flags = TINY | {"partial_channels": 2 if recipe == "drnas" else 1}
    space = stages_of(recipe, **TINY).options.first_space
    rig = Rig(
        recipe, stage, prune_space(space, random_scores(space, 0), 3) if stage else space, **flags
    )
    plain, learns = rig.plain, recipe != "rsps"
    if recipe == "pdarts":  # Give both supernets the same dropout mask for each shape.
        monkeypatch.setattr(
            torch, "rand_like", lambda x, **_: golden.seeded_normal("u", *x.shape).sigmoid()
        )
        for edge in (edge for cell in plain.cells for edge in cell._ops if edge.stride == 1):
            if "skip_connect" in edge.names:
                edge._ops[edge.names.index("skip_connect")] = PlainDropout()
    if recipe == "darts-pt":
        rig.method.decided[0, 1, 3] = rig.method.struck[1, 3] = True
    alpha = nn.Parameter(rig.architecture.current_alpha().detach().double())
    adam = torch.optim.Adam(
        [alpha],
        differences.get("rate", 3e-4),
        (differences.get("b", 0.5), 0.999),
        weight_decay=1e-3,
    )
    settings = {
        "weight_decay": differences.get("decay", 3e-4),
        "nesterov": differences.get("nesterov", False),
    }
    sgd = torch.optim.SGD(plain.parameters(), LR, 0.9, **settings)
    batches = dict(zip(("weights", "alpha"), golden.batches(rig.spec), strict=True))

    def half_step(purpose, progress):
        torch.manual_seed(rig.architecture.seed(purpose, progress))
        weights = mix(alpha, purpose) if mix else rig.method._sample_cell()
        images, labels = batches[purpose]
        plain.zero_grad(), adam.zero_grad()
        loss = F.cross_entropy(plain.forward_with_weights(images, weights), labels)
        (loss + differences.get("penalty", lambda _: 0)(alpha)).backward()
        if purpose == "alpha":
            nn.utils.clip_grad_norm_([alpha], differences.get("arch_clip", math.inf))
            return adam.step() or alpha.grad.clone()
        nn.utils.clip_grad_norm_(plain.parameters(), differences.get("clip", 5))
        sgd.step()
        return loss.detach()

    order = ["alpha", "weights"] if learns else ["weights"]
    if "weights_first" in differences:
        order.reverse()
    for step in (1, 2):
        progress = replace(NOW, step=step, stage=stage)
        losses = {purpose: half_step(purpose, progress) for purpose in order}
        torch.testing.assert_close(rig.step(*batches.values(), progress), losses["weights"])
    if learns:
        torch.testing.assert_close(rig.architecture.alpha, alpha, atol=1e-9, rtol=0)
        torch.testing.assert_close(rig.learner.adam.gradient.view_as(alpha), losses["alpha"])
    parameters = dict(rig.supernet.named_parameters())
    torch.testing.assert_close(
        parameters, convert_plain_state(dict(plain.named_parameters()), rig.spec, parameters)
    )


def test_pdarts_and_drnas_stages_match_their_papers():
    pdarts, drnas = (stages_of(recipe) for recipe in ("pdarts", "drnas"))
    assert pdarts.all == [
        Stage(25, *fields) for fields in ((None, True, 5), (5, True, 11), (3, True, 17))
    ]
    assert list(map(pdarts.lr_decay_epochs, range(3))) == [range(25), range(25, 50), range(50, 75)]
    assert drnas.all == [Stage(25), Stage(25, keep=4, partial_channels=4)]
    assert drnas.lr_decay_epochs(1) == range(50) and drnas.progress(30, 7) == Progress(5, 25, 1, 7)
    assert stages_of("drnas", space="nb201").all == [Stage(100)]

    rig = Rig("pdarts", plain=False, **TINY, arch_start_epoch=10)
    for epoch, rate in ((0, 0.7 * 24 / 25), (9, 0.7 * 15 / 25), (10, 0.7), (15, 0.7 / math.e)):
        rig.run_callback("before_step", Progress(epoch, 25, stage=2))
        assert rig.method.dropout.rate.item() == pytest.approx(rate)


def test_later_stage_inherits_alpha_and_optimizer_moments_of_the_kept_candidates():
    flags = TINY | {"partial_channels": 4, "stage_candidates": (2,), "stage_partial_channels": (2,)}
    old = Rig("drnas", **flags)
    old.step(*golden.batches(old.spec))
    space = prune_space(old.spec.space, old.architecture.scores(START), 2)
    new = Rig("drnas", 1, space, **flags)
    state = inherit_state(old.learner, new.supernet, new.architecture, seed=0)
    alpha, moments = old.architecture.alpha.detach(), old.learner.adam.state_dict()["state"][0]
    slots = alpha.topk(2).indices.sort().values
    assert list(space.offered[1][4]) == [FEW[slot] for slot in slots[1, 4]]
    assert torch.equal(state.task["architecture"]["alpha"], alpha.gather(2, slots))
    inherited = state.task["optimizer"]["state"][0]
    assert (
        torch.equal(inherited["exp_avg"], moments["exp_avg"].gather(2, slots))
        and inherited["step"] == 1
    )

    # After the first step, a weight's momentum equals its change divided by the learning rate.
    # The same must hold for the channels that widening has copied.
    start = Rig("drnas", **flags)
    before = inherit_state(start.learner, new.supernet, new.architecture, seed=0).state_dict
    for i, (name, _) in enumerate(new.supernet.named_parameters()):
        moved = (before[name] - state.state_dict[name]) / LR
        torch.testing.assert_close(state.optimizer["state"][i]["momentum_buffer"], moved)


POOL, SKIP, CONV = FEW[1:]
SCORES = [
    [0.99, 0.10, 0.90, 0.86],
    [0.00, 0.20, 0.20, 0.10],
    [0.00, 0.95, 0.10, 0.92],
    [0.00, 0.10, 0.50, 0.10],
    [0.00, 0.10, 0.10, 0.50],
]


@pytest.mark.parametrize(
    ("recipe", "flags", "nodes"),
    [
        ("darts", {}, [[(SKIP, 0), (POOL, 1)], [(POOL, 0), (SKIP, 1)]]),
        ("pdarts", {}, [[(SKIP, 0), (SKIP, 1)], [(POOL, 0), (CONV, 2)]]),
        ("gdas", {}, [[(SKIP, 0), (CONV, 0)], [(POOL, 0), (CONV, 0)]]),
        ("gdas", {"max_skips": 0}, [[(CONV, 0), (POOL, 1)], [(POOL, 0), (CONV, 0)]]),
        ("fair-darts", {}, [[(SKIP, 0)], [(POOL, 0)]]),
        ("fair-darts", {"derive": "edge"}, [[(SKIP, 0), (CONV, 0)], [(POOL, 0), (CONV, 0)]]),
        ("fair-darts", {"threshold": 0.91}, [[(POOL, 0)]]),
        ("fair-darts", {"threshold": 0.98}, [[(SKIP, 0), (POOL, 1)], [(POOL, 0), (SKIP, 1)]]),
    ],
)
def test_each_method_derives_the_expected_cell_from_fixed_scores(recipe, flags, nodes):
    cells = Rig(recipe, plain=False, **TINY | flags).cells(torch.tensor([SCORES] * 2))
    assert list(map(list, cells.normal.nodes)) == nodes
    assert cells.normal.concat == tuple(range(2, 2 + len(nodes)))


class Oracle:
    """A fake supernet evaluator, whose top-1 sums each mixing weight times a fixed worth."""

    def __init__(self, alpha, worth):
        self.alpha, self.worth, self.passes = alpha, worth, 0

    def top1(self, mixings, batches=None, training=False):
        self.passes += len(mixings)
        return torch.stack([(mixing * self.worth).sum() for mixing in mixings])


def test_darts_pt_decides_every_fifth_epoch_and_keeps_the_most_useful_operations():
    torch.manual_seed(0)
    rig = Rig("darts-pt", plain=False, dtype=torch.float32, init_channels=2, layers=3)
    judge, decided = Oracle(torch.zeros(2, 14, 7), torch.rand(2, 14, 7)), []
    for epoch in range(81):
        rig.method.before_epoch(judge, Draws(0), Progress(epoch, 81))
        decided.append(int(rig.method.decisions))
    assert decided == [epoch // 5 + 1 for epoch in range(81)] and judge.passes == 240
    worth, best = judge.worth.max(2)
    for kind, cell in enumerate(rig.cells().kinds.values()):
        for node, first in enumerate((0, 2, 5, 9)):
            sources = sorted(worth[kind, first : first + node + 2].topk(2).indices.tolist())
            names = [rig.spec.space.candidates[best[kind, first + i]] for i in sources]
            assert list(cell.nodes[node]) == list(zip(names, sources, strict=True))


def test_darts_pt_in_nb201_decides_in_the_authors_epochs():
    rig = Rig(
        "darts-pt", plain=False, dtype=torch.float32, space="nb201", init_channels=2, layers=3
    )
    judge, epochs = Oracle(torch.zeros(1, 6, 5), torch.rand(1, 6, 5)), []
    for epoch in range(rig.options.epochs):
        rig.method.before_epoch(judge, Draws(0), Progress(epoch, rig.options.epochs))
        epochs += [epoch for _ in range(int(rig.method.decisions) - len(epochs))]
    assert epochs == [0, 5, 10, 15, 20, 24] and rig.options.epochs == 25


def plain_nb201_cell(cell, adds_idle_weights):
    """Return a plain `forward` for `cell`, which runs one operation of one edge at a time."""

    def operation(source, edge, column, x):
        edges, position = cell.leaving[source], cell.edge_indices[source].index(edge)
        key = str(column)
        if column == 0:  # none
            return 0 * x
        x = x.relu() if key in edges.after_relu else x
        return edges.shared[key](x) if key in edges.shared else edges.separate[key][position](x)

    def forward(x, mixing):
        weights, nodes, edge = mixing[0], [x], 0
        for _ in range(3):
            total = 0
            for source, node in enumerate(nodes):
                for column, weight in enumerate(weights[edge]):
                    if weight == 1:
                        total = total + weight * operation(source, edge, column, node)
                    elif adds_idle_weights:
                        total = total + weight
                edge += 1
            nodes = [*nodes, total]
        return nodes[-1]

    return forward


@pytest.mark.parametrize("version", [2, 1])
def test_gdas_in_nb201_gives_idle_candidates_a_gradient_unless_the_search_is_older(version):
    torch.manual_seed(0)
    sizes = {"init_channels": 2, "layers": 3, "image_size": 8}
    rig = Rig("gdas", plain=False, space="nb201", recipe_version=version, **sizes)
    images, labels = batch = golden.batches(rig.spec)[0]
    actual = rig.gradients(batch, GradientTarget.ARCHITECTURE).architecture.clone()
    for cell in rig.supernet.cells:
        if isinstance(cell, SearchCell):
            cell.forward = plain_nb201_cell(cell, adds_idle_weights=version == 2)
    alpha = rig.architecture.alpha.detach().clone().requires_grad_()
    torch.manual_seed(rig.architecture.seed("alpha", START))
    soft = ((alpha.log_softmax(2) - torch.empty_like(alpha).exponential_().log()) / 10).softmax(2)
    hard = F.one_hot(soft.argmax(2), 5) + (soft - soft.detach())
    F.cross_entropy(rig.supernet(images, hard.expand(3, 6, 5)), labels).backward()
    assert alpha.grad.abs().max() > 1e-5
    torch.testing.assert_close(actual.view_as(alpha), alpha.grad, atol=1e-12, rtol=0)


def test_rsps_samples_cells_uniformly_and_keeps_the_best_scoring_one():
    torch.manual_seed(0)
    rig = Rig("rsps", plain=False, dtype=torch.float32, **TINY, samples=300)
    samples = torch.stack([rig.method._sample_cell() for _ in range(3000)])
    assert (samples[:, :, :2].sum((2, 3)) == 2).all() and (samples[:, :, 2:].sum((2, 3)) == 2).all()
    assert samples.sum(3).max() == 1
    even = torch.tensor([1, 1, 2 / 3, 2 / 3, 2 / 3]).view(1, 5, 1).expand(2, 5, 4) / 4
    torch.testing.assert_close(samples.mean(0), even, atol=0.035, rtol=0)

    judge = Oracle(None, torch.rand(2, 5, 4) * torch.tensor([0, 1, 1, 1]))
    rig.method.after_epoch(judge, Draws(0), Progress(0, 2))
    assert judge.passes == 0
    torch.manual_seed(1)
    rig.method.after_epoch(judge, Draws(0), Progress(1, 2))
    torch.manual_seed(1)
    cells = [rig.method._sample_cell() for _ in range(300)]
    assert torch.equal(rig.method.best, max(cells, key=lambda cell: (cell * judge.worth).sum()))
    assert torch.equal(rig.architecture.choose(rig.architecture.scores(START)), rig.method.best > 0)
