"""Tests that a user's changes to the supernet's layers take effect on a GPU too."""

import pytest
import torch
from torch import nn

from hvdarts.nas.learning.layer_settings import LayerSettings
from hvdarts.training.cuda_graphs import CudaGraphs
from tests.nas.rig import Rig, stages_of
from tests.nas.test_method_resume import CANDIDATES, SIZES, write_method


def method_that_overrides(hook):
    return write_method(f"def {hook}(self, *args):\n    return super().{hook}(*args)")


@pytest.mark.parametrize(
    ("hook", "has_graphs"),
    [("mixing", True), ("after_epoch", True), ("before_step", False), ("adapt", False)],
)
def test_graphs_are_off_if_a_users_code_can_change_a_layer_within_an_epoch(hook, has_graphs):
    hooks = stages_of(method=method_that_overrides(hook), **SIZES).hooks
    assert (hooks.cuda_graph_obstacle is None) == has_graphs


def test_built_in_hooks_keep_the_graphs():
    stages = stages_of("msr-darts", **SIZES)
    assert stages.hooks.cuda_graph_obstacle is None
    assert not stages.hooks.can_change_layers_between_epochs


@pytest.mark.parametrize(
    ("hook", "captures"), [("mixing", 1), ("before_epoch", 2), ("after_epoch", 2)]
)
def test_graphs_are_captured_for_each_epoch_if_a_hook_can_change_layers(
    hook, captures, monkeypatch
):
    calls = []

    def capture(graphs, cases):
        calls.append(cases)
        graphs._graphs = dict.fromkeys(cases)

    monkeypatch.setattr(CudaGraphs, "_capture_and_compare", capture)
    rig = Rig(plain=False, method=method_that_overrides(hook), candidates=CANDIDATES, **SIZES)
    rig.learner.graphs.enabled = True
    for epoch in range(2):
        rig.learner.capture_graphs(epoch, {2})
    assert len(calls) == captures


def test_a_restored_buffer_is_put_on_the_device_of_the_layers_around_it():
    network = nn.Sequential(nn.Linear(1, 1, device="meta"), nn.Dropout())
    settings = LayerSettings(dict(network.named_modules(prefix="supernet")))
    settings.load_state_dict({"supernet.0:mask": torch.ones(2), "supernet.1:mask": torch.ones(2)})
    assert [layer.mask.device.type for layer in network] == ["meta", "meta"]
