"""Tests of reading checkpoints and genotypes in the forms that other programs write."""

import argparse
import collections
import datetime
import json
import os
import re
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from hvdarts import genotypes
from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.files.loading import read_checkpoint
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec


def network_of(arch):
    cells = resolve_arch(arch).cells
    return build_network(NetworkSpec(name="", cells=cells, classes=3, init_channels=4, layers=4))


@pytest.fixture(scope="module")
def state():
    return network_of("DARTS_V2").state_dict()


def assert_loads_state(content, state, arch="DARTS_V2", pick="", **settings):
    """Save `content`, read it back as a checkpoint, and assert that exactly `state` was found in
    it.
    """
    torch.save(content, "c.pt", **settings)
    stored = read_checkpoint(f"c.pt{pick}", arch)
    torch.testing.assert_close(stored.state, dict(state), rtol=0, atol=0)
    return stored


def with_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class DictSubclass(dict):
    pass


class RunsCodeOnUnpickle:
    """A class whose unpickling would create the folder `ran`, if its code were run."""

    def __init__(self):
        self.values = [1.5]

    def __setstate__(self, state):
        os.mkdir("ran")


@pytest.mark.parametrize("zipped", [True, False])
def test_python_objects_beside_the_weights_load_without_running_code(state, zipped):
    content = {
        "state_dict": state,
        "args": argparse.Namespace(data=Path("/data"), device=torch.device("cpu")),
        "rng": np.random.get_state(),
        "generator": np.random.default_rng(0),
        "names": np.array(["a", None]),
        "best": np.float32(12.5),
        "epoch": np.int32(7),
        "genotype": genotypes.DARTS_V2._replace(normal_concat=range(2, 6)),
        "config": DictSubclass(
            a=types.SimpleNamespace(b=torchvision.transforms.InterpolationMode.BICUBIC)
        ),
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 2.0])),
        "callbacks": {RunsCodeOnUnpickle: RunsCodeOnUnpickle()},
        "time": datetime.datetime(2020, 1, 2),
    }
    stored = assert_loads_state(content, state, _use_new_zipfile_serialization=zipped)
    assert (stored.content["best"], stored.content["epoch"]) == (12.5, 7)
    assert os.listdir() == ["c.pt"]


@pytest.mark.parametrize(
    "call", [(exec, ("open('ran', 'w')",)), (subprocess.Popen, (["touch", "ran"],))]
)
def test_pickled_call_is_refused_and_named_in_the_error(state, call):
    class Call:
        def __reduce__(self):
            return call

    torch.save({"state_dict": state, "args": argparse.Namespace(x=Call())}, "c.pt")
    with pytest.raises(ModelError, match=rf"calls \w+\.{call[0].__name__}.*could run code"):
        read_checkpoint("c.pt", "DARTS_V2")
    assert os.listdir() == ["c.pt"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: s | {"total_ops": torch.zeros(1), "cells.0.total_params": torch.zeros(1)},
        lambda s: {"state_dict": with_prefix("model.", s) | {"criterion.weight": torch.ones(3)}},
        lambda s: {"net": with_prefix("learner._orig_mod.module.", s), "acc": 3},
        lambda s: with_prefix("module.", s) | {"n_averaged": torch.tensor(4)},
        lambda s: {"trainer": {"base-model": s}},
    ],
)
def test_weights_are_found_however_they_are_wrapped(state, wrap):
    assert assert_loads_state(wrap(state), state).notes == ()


def test_weights_are_read_from_a_module_that_was_pickled_whole():
    network = torchvision.models.squeezenet1_1(num_classes=3)
    assert_loads_state(network, network.state_dict(), "squeezenet1_1")
    assert_loads_state(
        with_prefix("model.", network.state_dict()), network.state_dict(), "squeezenet1_1"
    )


def test_key_suffix_picks_one_of_several_networks_in_a_file(state):
    other = {key: value + 1 for key, value in state.items()}
    both = {"state_dict_ema": other, "state_dict": state}
    assert ":state_dict_ema" in assert_loads_state(both, state).notes[0]
    assert_loads_state(both, other, pick=":state_dict_ema")
    assert_loads_state(with_prefix("ema.", other) | with_prefix("model.", state), state)
    with pytest.raises(ModelError, match=r"several networks.*from: a, b"):
        assert_loads_state(with_prefix("a.", state) | with_prefix("b.", other), state)


def test_fairdarts_keys_are_converted_to_flat_edge_numbers():
    edges = [("sep_conv_3x3", 2, 1), ("sep_conv_3x3", 2, 0), ("max_pool_3x3", 4, 0)]
    edges += [("dil_conv_3x3", 4, 2), ("dil_conv_3x3", 4, 2)]
    arch = f"Genotype(normal={edges}, reduce={edges})"
    state, keys = network_of(arch).state_dict(), ["2.1.0", "2.0.0", "", "4.2.0", "4.2.1"]
    fairdarts_state = {
        re.sub(r"_ops\.(\d)", lambda match: f"_ops.{keys[int(match[1])]}", key): value
        for key, value in state.items()
    }
    assert_loads_state(fairdarts_state, state, arch)
    with pytest.raises(ModelError, match="does not fit"):
        read_checkpoint("c.pt", arch.replace("4, 2)", "4, 1)"))


def fields(operation="sep_conv_3x3", wrap=lambda edges: edges):
    """Return the fields of a one-node genotype, with `wrap` applied to its edges."""
    edges = wrap([(operation, 0), ("skip_connect", 1)])
    return {"normal": edges, "normal_concat": [2], "reduce": edges, "reduce_concat": [2]}


def genotype_text(operation="sep_conv_3x3", **settings):
    """Return the `Genotype(...)` text of a one-node genotype."""
    return str(genotypes.Genotype(**fields(operation, **settings)))


def scored(edges):
    return [(*edge, score) for edge, score in zip(edges, (0.7, 1), strict=True)]


def from_file(text, pick=""):
    Path("cell.log").write_text(text)
    return resolve_arch(f"cell.log{pick}")


NESTED = fields(wrap=lambda edges: [scored(edges)])
PARTS = ("sep_conv_3x3", "dil_conv_5x5", "max_pool_3x3")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (genotype_text(wrap=scored), "(0.7, 1) are not used"),
        (genotype_text(wrap=scored).replace("0.7", "tensor(-0.7, device='cuda:0')"), "(-0.7, 1)"),
        (json.dumps(NESTED), "not used"),
        (f"starts\nepoch 1 gives {NESTED}\nends", "not used"),
        (f"[12:00] epoch 1: {fields('none')}\n[12:01] epoch 2: {fields()}", "last of the 2"),
        (json.dumps({"top1": 97.1, "genotype": fields()}, indent=1), ""),
        (json.dumps({str(n): genotype_text() for n in range(3)}), "last of the 3"),
        (genotype_text("dua_sepc_3x3"), ""),
    ],
    ids=range(8),
)
def test_genotype_is_parsed_from_scored_nested_and_aliased_forms(text, note):
    arch = from_file(text)
    assert arch.cells.to_dict() == fields() and note in "".join(arch.notes)


def test_genotype_with_extra_cells_or_stages_is_refused():
    with pytest.raises(ModelError, match="normal2 cannot be built"):
        from_file(json.dumps(fields() | {"normal2": [["none", 0]]}))
    with pytest.raises(ModelError, match="several stages"):
        from_file(
            "".join(f"stage {n} genotype = {genotype_text(PARTS[2 - n])}\n" for n in (1, 1, 2, 2))
        )


@pytest.mark.parametrize(
    "text",
    [
        "".join(
            f"part {n} of 3: genotype = {genotype_text(op)}\n" for n, op in enumerate(PARTS, 1)
        ),
        "".join(f"Stage: {n}\ngenotype = {genotype_text(op)}\n" for n, op in enumerate(PARTS)),
        json.dumps({str(n): genotype_text(op) for n, op in enumerate(PARTS)}, indent=1),
        json.dumps({f"cell_{n}": fields(op) for n, op in enumerate(PARTS)}),
        f"genotype = [{', '.join(map(genotype_text, PARTS))}]",
    ],
    ids=range(5),
)
def test_log_with_one_cell_per_network_part_lists_the_choices(text):
    with pytest.raises(ModelError, match=r"parts of one network.*:1, :2, :3\."):
        from_file(text)
    assert from_file(text, ":2").cells.to_dict() == fields("dil_conv_5x5")
