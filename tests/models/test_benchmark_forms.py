"""Tests of the logs and other forms in which the users of NAS benchmarks hold a cell."""

import json
from pathlib import Path

import pytest

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.arch import resolve_arch

FIRST, SECOND, LAST = (
    f"|none~0|+|skip_connect~0|none~1|+|none~0|nor_conv_3x3~1|{name}~2|"
    for name in ("skip_connect", "avg_pool_3x3", "nor_conv_1x1")
)
ANSWER = "{}\ndatasets : ['cifar10-valid', 'cifar10'], extra-info : arch-index=1\ncifar10 FLOP=9\n"
# DARTS_V2's normal and reduction cells. The edges are numbered by node and then by input.
NB301_CELLS = {
    "normal": (
        ("0_1", "0_1", "0_2"),
        dict.fromkeys((0, 1, 2, 3, 6), "sep_conv_3x3")
        | {5: "skip_connect", 9: "skip_connect", 11: "dil_conv_3x3"},
    ),
    "reduce": (
        ("1_2", "0_2", "1_2"),
        dict.fromkeys((0, 1, 3, 5, 10), "max_pool_3x3") | dict.fromkeys((4, 7, 11), "skip_connect"),
    ),
}


def from_file(text):
    Path("cell.txt").write_text(text)
    return resolve_arch("cell.txt")


def nb301_config(**changes):
    entries = {"layers": 8}
    for kind, (inputs, edges) in NB301_CELLS.items():
        entries |= {f"inputs_node_{kind}_{node}": pair for node, pair in enumerate(inputs, 3)}
        entries |= {f"edge_{kind}_{number}": name for number, name in edges.items()}
    entries |= changes
    named = {f"NetworkSelectorDatasetInfo:darts:{key}": value for key, value in entries.items()}
    return {"OptimizerSelector:optimizer": "sgd"} | named


@pytest.mark.parametrize(
    "epoch",
    [
        "09:00 genotype = Structure(4 nodes with {0})\n09:01 train_acc 51\n",
        "09:00 genotype = Structure(4 nodes with {0})\n09:01 valid_acc 50\n09:01 " + ANSWER,
        "<<<--->>> The 001-250-th epoch : Structure(4 nodes with {0})\narch-parameters\n" + ANSWER,
        "Last : the gentotype is : Structure(4 nodes with {0}), with the accuracy of 80%.\n",
    ],
)
def test_log_of_a_nb201_search_gives_its_last_cell(epoch):
    arch = from_file("".join(epoch.replace("{}", "{0}").format(c) for c in (FIRST, SECOND, LAST)))
    assert arch.cells.text() == LAST and "Took the last" in arch.notes[0]


def test_drnas_log_gives_the_cell_that_it_looked_up_after_its_last_epoch():
    log = f"genotype = Structure(4 nodes with {FIRST})\nvalid_acc 50\n{ANSWER.format(LAST)}"
    assert from_file(log).cells.text() == LAST


def test_table_of_nb201_cells_lets_the_user_pick():
    with pytest.raises(ModelError, match=r"several candidates\. .*:1 \(2 skip\), :2 \(1 skip\)"):
        from_file(f"arch,accuracy\n{FIRST},90.1\n{LAST},88.3\n")


@pytest.mark.parametrize("key", [None, "optimized_hyperparamater_config"])
def test_nb301_configuration_and_result_are_read(key):
    config = nb301_config(edge_normal_13="max_pool_3x3")  # No node reads this edge.
    arch = from_file(json.dumps({key: config, "loss": float("nan")} if key else config))
    for kind, published in resolve_arch("DARTS_V2").cells.kinds.items():
        cell = arch.cells.kinds[kind]
        assert list(map(set, cell.nodes)) == list(map(set, published.nodes))
        assert cell.concat == (2, 3, 4, 5)
    assert arch.notes == ("The export's layers of 8 is not applied; --layers sets it.",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs_node_normal_3": "0_2"}, "no text for edge_normal_4"),
        ({"inputs_node_reduce_4": "0_4"}, "two states from 0 to 3"),
        ({"edge_reduce_0": 3}, "no text for edge_reduce_0"),
    ],
)
def test_faulty_nb301_configuration_is_refused_with_its_key(changes, message):
    with pytest.raises(ModelError, match=message):
        from_file(json.dumps(nb301_config(**changes)))


@pytest.mark.parametrize(
    "text", ["(2,0,3,1,4,2)", "[2, 0, 3, 1, 4, 2]", "array([2, 0, 3, 1, 4, 2])", "203142\n"]
)
def test_six_numbers_are_refused_with_the_string_of_each_reading(text):
    # NASLib's edges are 0→1, 0→2, 0→3, 1→2, 1→3 and 2→3. The string has 1→2 before 0→3.
    naslib = (
        "|nor_conv_3x3~0|+|skip_connect~0|none~1|+|nor_conv_1x1~0|avg_pool_3x3~1|nor_conv_3x3~2|"
    )
    plain = (
        "|nor_conv_1x1~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|avg_pool_3x3~1|nor_conv_1x1~2|"
    )
    with pytest.raises(ModelError) as error:
        from_file(text)
    assert f"NASLib's tuple, it is: {naslib}\n" in str(error.value)
    assert str(error.value).endswith(f"own order, it is: {plain}")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("11472", r"index into NAS-Bench-201.*api\.arch\(11472\)"),
        (str((((0, 4), (1, 2)) * 4,) * 2), "NASLib's compact form.*convert_compact_to_genotype"),
        ("15625", "holds no genotype"),
        ('{"module_adjacency": [[0, 1], [0, 0]]}', "holds no genotype"),
    ],
)
def test_other_numbered_forms_are_refused_with_the_way_to_the_cell(text, advice):
    for read in (from_file, resolve_arch):
        with pytest.raises(ModelError, match=advice):
            read(text)
