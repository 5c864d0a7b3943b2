"""Tests of parsing genotypes from names, pasted text, logs, JSON and Python files."""

import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdarts import genotypes
from hvdarts.models.build import build_network
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.spec import NetworkSpec

SMALL = (
    "Genotype(normal=[('sep_conv_3x3', 0), ('skip_connect', 1)], normal_concat=range(2, 3), "
    "reduce=[('max_pool_3x3', 0), ('dil_conv_5x5', 1)], reduce_concat=range(2, 3))"
)
SMALL_FIELDS = {
    "normal": [("sep_conv_3x3", 0), ("skip_connect", 1)],
    "normal_concat": [2],
    "reduce": [("max_pool_3x3", 0), ("dil_conv_5x5", 1)],
    "reduce_concat": [2],
}


def from_file(text, name="cell.txt", pick=""):
    Path(name).unlink(missing_ok=True)  # On ext4, rewriting a file waits for the disk.
    Path(name).write_text(text)
    return resolve_arch(name + pick)


def test_names_ignore_case_and_a_published_wiring_gets_its_name():
    assert resolve_arch("pc_darts_IMAGE").name == "PC_DARTS_image"
    assert (resolve_arch("ResNet50").name, resolve_arch("ResNet50").cells) == ("resnet50", None)
    assert resolve_arch(str(genotypes.NASNet)).name == "NASNet"
    assert resolve_arch(SMALL).name.startswith("cell-")


def test_a_search_log_gives_its_last_genotype_and_says_so():
    arch = from_file(
        f"10/01 genotype = {genotypes.DARTS_V1}\nvalid 88 (top)\n10/02 genotype = {SMALL}\nepoch 50"
    )
    assert arch.cells.to_dict() == SMALL_FIELDS and "last of the 2" in arch.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_log_is_read_in_any_encoding(encoding):
    Path("log.txt").write_bytes(f"12:00 猫\ngenotype = {SMALL}\n".encode(encoding))
    assert resolve_arch("log.txt").cells.to_dict() == SMALL_FIELDS


def test_a_pdarts_log_lets_the_user_pick():
    log = f"12:00 {genotypes.DARTS_V1}\n12:01 Number of skip-connect: 1\n12:01 {SMALL}\n"
    with pytest.raises(ModelError, match=r":1 \(3 skip\), :2 \(1 skip\)"):
        from_file(log)
    assert from_file(log, pick=":1").name == "DARTS_V1"


def test_a_python_file_is_read_by_name_and_never_run():
    mine = SMALL.replace("], ", "],  # a comment (\n    ").replace("range(2, 3))", "INNER)")
    source = f"import os\nos.mkdir('ran')\nINNER = [2]\nMINE = {mine}\nBEST = MINE\n"
    assert from_file(source, "g.py").cells.to_dict() == SMALL_FIELDS
    source += f"DARTS = {genotypes.AmoebaNet}\n"
    assert from_file(source, "g.py", ":BEST").cells.to_dict() == SMALL_FIELDS
    assert from_file(source, "g.py", ":DARTS").name == "AmoebaNet"
    with pytest.raises(ModelError, match="MINE, BEST, DARTS"):
        from_file(source, "g.py")
    assert os.listdir() == ["g.py"]


@pytest.mark.parametrize("switch", [[0, 1], ["KIND_n2_p0", "KIND_n2_p1"], [True, True]])
def test_export_of_nnis_older_example_is_parsed(switch):
    export = {
        "normal_n2_p0": "sepconv3x3",
        "normal_n2_p1": 2,
        "reduce_n2_p0": [0],
        "reduce_n2_p1": "dilconv5x5",
    }
    for kind in ("normal", "reduce"):
        export[f"{kind}_n2_switch"] = json.loads(json.dumps(switch).replace("KIND", kind))
    assert from_file(json.dumps(export)).cells.to_dict() == SMALL_FIELDS
    export |= {
        "normal_n3_p0": [],
        "normal_n3_p1": "avgpool",
        "normal_n3_p2": "maxpool",
        "normal_n3_switch": [2],
    }
    assert from_file(json.dumps(export)).cells.normal.nodes[1] == (("max_pool_3x3", 2),)


def test_fairdarts_nodes_without_edges_are_dropped():
    edges = [
        ("sep_conv_3x3", 2, 1),
        ("dil_conv_3x3", 4, 0),
        ("skip_connect", 4, 3),
        ("none", 5, 4),
        ("none", 5, 2),
        ("none", 5, 0),
    ]
    arch = resolve_arch(f"Genotype({edges}, range(2, 6), {edges[:1]}, range(2, 6))")
    assert arch.cells.normal.nodes == (
        (("sep_conv_3x3", 1),),
        (("dil_conv_3x3", 0),),
        (("none", 3), ("none", 2), ("none", 0)),
    )
    assert (arch.cells.normal.concat, arch.cells.reduce.concat) == ((2, 3, 4), (2,))
    assert "('skip_connect', 4, 3)" in arch.notes[0] and "dropped" in arch.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL.replace("sep_conv", "sep_cnv"), "normal edge 0.*Did you mean sep_conv_3x3"),
        (SMALL.replace("5x5', 1", "5x5', 2"), "reduce edge 1.*reads state 2"),
        (SMALL.replace("range(2, 3))", "[2, 3])"), "reduce_concat"),
        (SMALL.replace(", ('skip_connect', 1)", ""), "each node takes two"),
        (SMALL.replace("range(2, 3))", "__import__('os').mkdir('ran'))"), "never run"),
        (SMALL[:-20], "cut short"),
        (SMALL[:-1] + ", up=[('sep_conv_3x3', 0)])", "up cannot be built"),
        (f"Genotype{(*SMALL_FIELDS.values(), [('none', 0)])}", "field 5 cannot be built"),
        (f"stage 1 epoch 0 {SMALL}\n" + f"stage 2 epoch 0 {SMALL}\n" * 2, "such as :3"),
        ("[" * 100 + "]" * 100, "nesting"),
        ("[" * 10**5, "nested"),
        ("{" + " \n" * 10**6, "limit"),
        ("x" * 2**21 + SMALL, "limit"),
        ("a = [1, 1]\n" + "a = [a, a, a, a, a, a]\n" * 9 + "G = Genotype(a, a, a, a)", "limit"),
        ("{'normal': [" + "range(999), " * 101 + "]}", "100,000 values"),
        (f"s = '{'a' * 10**5}'\nG = Genotype([[{'s, ' * 101}]])", "100,000 values"),
        (f"G = {SMALL}\nf'{'{a}' * 5001}'", "5,000 braces"),
        (str({"normal": [("none", 2 + i, i + 2) for i in range(257)]}), "256 edges"),
    ],
    ids=lambda text: text[-24:],
)
def test_invalid_genotype_is_refused_with_the_reason(text, message):
    with pytest.raises(ModelError, match=message):
        from_file(text)
    assert os.listdir() == ["cell.txt"]


@st.composite
def valid_cells(draw):
    states = range(2, 2 + draw(st.integers(1, 5)))
    edges = [
        (draw(st.sampled_from(list(OPERATIONS))), draw(st.integers(0, s - 1)))
        for s in states
        for _ in "ab"
    ]
    return edges, sorted(draw(st.sets(st.sampled_from(states), min_size=1)))


def forms(fields):
    """Return a genotype's text in every supported form, with whether that form keeps the concat
    lists.
    """
    kinds = {kind: fields[kind] for kind in ("normal", "reduce")}

    def call(**changes):
        return (
            f"Genotype({', '.join(f'{key}={value}' for key, value in (fields | changes).items())})"
        )

    def nni(wrap):
        pairs = ((kind, j, edge) for kind, edges in kinds.items() for j, edge in enumerate(edges))
        return {"width": 16} | {
            f"{kind}/{part}_{j // 2 + 2}_{j % 2}": value
            for kind, j, (name, source) in pairs
            for part, value in (("op", name), ("input", wrap(source)))
        }

    nested = {
        kind: list(zip(edges[::2], edges[1::2], strict=True)) for kind, edges in kinds.items()
    }
    fair = {
        kind: [(name, j // 2 + 2, source) for j, (name, source) in enumerate(edges)]
        for kind, edges in kinds.items()
    }
    with_concat = [
        call(),
        f"01:02 genotype = {call()}\r\n",
        f"X = {call()}",
        json.dumps(fields),
        json.dumps(list(fields.values())),
        json.dumps({"genotype": list(fields.values())}),
        call(**nested, connectN=None),
    ]
    return [(text, True) for text in with_concat] + [
        (text, False) for text in (json.dumps(nni(int)), str([nni(lambda n: [n])]), call(**fair))
    ]


@settings(max_examples=40)
@given(valid_cells(), valid_cells(), st.sampled_from(["imagenet", "cifar"]))
def test_any_valid_genotype_survives_every_form_and_runs(normal, reduce, network):
    fields = dict(zip(SMALL_FIELDS, (*normal, *reduce), strict=True))
    every_node = {
        f"{kind}_concat": list(range(2, 2 + len(fields[kind]) // 2))
        for kind in ("normal", "reduce")
    }
    for text, has_concat in forms(fields):
        for arch in (resolve_arch(text), from_file(text)):
            assert arch.cells.to_dict() == (fields if has_concat else fields | every_node)
            assert resolve_arch(arch.text()).cells == arch.cells
    spec = NetworkSpec(
        name="",
        cells=resolve_arch(str(fields)).cells,
        network=network,
        init_channels=2,
        layers=4,
        classes=3,
    )
    built = build_network(spec).to_device(torch.device("cpu"))
    logits = built(torch.randn(2, 3, 29, 29), torch.ones(built.edges, 2))[0]
    logits.sum().backward()
    assert logits.shape == (2, 3) and logits.isfinite().all()


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 4)
    | st.floats()
    | st.sampled_from(["none", "maxpool", "", "²"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=1), inner)
    ),
    max_leaves=8,
)
KEYS = st.sampled_from(
    [*SMALL_FIELDS, "normal/op_2_0", "normal/input_2_0", "normal_n2_switch", "normal_n2_p0"]
)
EDITED = st.builds(
    lambda i, n, text: SMALL[:i] + text + SMALL[i + n :],
    st.integers(0, len(SMALL)),
    st.integers(0, 30),
    st.text(max_size=4),
)


@settings(max_examples=600)
@given(
    st.text()
    | EDITED
    | st.dictionaries(KEYS, VALUES, max_size=3).map(lambda fields: str(SMALL_FIELDS | fields))
)
def test_arbitrary_text_parses_or_raises_only_model_error(text):
    for read in (resolve_arch, from_file, lambda text: from_file(f"A = {text}", "g.py")):
        try:
            assert read(text).cells.normal.nodes
        except ModelError as error:
            assert str(error).startswith("--arch")
