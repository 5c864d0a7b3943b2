"""Converts the genotypes of DARTS, AutoDL, FairDARTS, NNI and NAS-Bench-301 to `Cells`."""

import re
from typing import Any

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.parsing.benchmarks import (
    nb301_config,
    nb301_edges,
    refuse_numbered_cell,
)
from hvdarts.models.genotype.parsing.literals import GENOTYPE_FIELDS
from hvdarts.models.genotype.wiring import MAX_EDGES, NB201_EXAMPLE, Cells, is_list

CELL_TYPES = ("normal", "reduce")
# NNI's older example numbers its operations in this order.
_NNI_OPERATIONS = {
    "maxpool": "max_pool_3x3",
    "avgpool": "avg_pool_3x3",
    "skipconnect": "skip_connect",
    "sepconv3x3": "sep_conv_3x3",
    "sepconv5x5": "sep_conv_5x5",
    "dilconv3x3": "dil_conv_3x3",
    "dilconv5x5": "dil_conv_5x5",
}
# AutoDL's names for operations that are identical to built-in ones.
AUTODL_OPERATIONS = {
    "dua_sepc_3x3": "sep_conv_3x3",
    "dua_sepc_5x5": "sep_conv_5x5",
    "dil_sepc_3x3": "dil_conv_3x3",
    "dil_sepc_5x5": "dil_conv_5x5",
}


def _unwrap_genotype(value: Any) -> Any:
    """Convert a genotype that was stored as a list to a dict. Return other values unchanged.

    The list may be `[normal, normal_concat, reduce, reduce_concat]`, or NNI's `[{...}]`.
    """
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, dict) and is_list(value.get("genotype")):
        value = value["genotype"]
    if is_list(value) and len(value) == len(GENOTYPE_FIELDS) and all(map(_has_edges, value[::2])):
        return dict(zip(GENOTYPE_FIELDS, value, strict=True))
    return value


def _has_edges(items: Any) -> bool:
    return is_list(items) and any(_is_edge(item) or _has_edges(item) for item in items)


def is_genotype(value: Any) -> bool:
    """Return whether parsed data looks like a genotype, with keys for a normal or a reduce cell."""
    value = _unwrap_genotype(value)
    return isinstance(value, dict) and any(key.startswith(CELL_TYPES) for key in value)


def cells_from_data(value: Any, notes: list[str]) -> Cells:
    """Convert a parsed genotype, in the format of any supported program, to validated `Cells`.

    If part of `value` is ignored, such as edge scores, a message that says so is appended to
    `notes`.
    """
    refuse_numbered_cell(value)
    value = _unwrap_genotype(value)
    config = nb301_config(value)
    fields: dict[str, Any]
    if config:
        fields = {kind: nb301_edges(config, kind) for kind in CELL_TYPES}
        notes += _unapplied_sizes(config, "init_channels", "layers")
    elif not (is_genotype(value) or (isinstance(value, dict) and "nb201" in value)):
        raise ModelError(
            "it holds no genotype. Give Genotype(normal=[...], reduce=[...], ...), or a "
            f"NAS-Bench-201 string of the form {NB201_EXAMPLE}"
        )
    elif any(key.startswith("normal/op_") for key in value):
        fields = {kind: _nni_space_edges(value, kind) for kind in CELL_TYPES}
        notes += _unapplied_sizes(value, "width", "depth")
    elif any(re.fullmatch(r"normal_n\d+_switch", key) for key in value):
        fields = {kind: _nni_example_nodes(value, kind) for kind in CELL_TYPES}
    else:
        fields = dict(value)
        for kind in CELL_TYPES:
            _parse_range_text(fields, f"{kind}_concat")
            concat, edges = fields.get(f"{kind}_concat"), fields.get(kind)
            if isinstance(concat, list):
                fields[f"{kind}_concat"] = list(map(_state_number, concat))
            if is_list(edges):
                fields[kind] = edges = _strip_scores(edges, notes)
            if is_list(edges) and edges and all(map(_is_fairdarts_edge, edges)):
                fields[kind], fields[f"{kind}_concat"] = _fairdarts_nodes(kind, edges, notes), None
        for key, edges in value.items():
            if key not in CELL_TYPES and _has_edges(edges):
                raise ModelError(
                    f"the genotype's {key[:40]} cannot be built: a network has only a normal and "
                    "a reduce cell. To train those two, remove it."
                )
            if key not in CELL_TYPES and is_list(edges) and any(map(is_list, edges)):
                notes.append(f"The genotype's {key[:40]} names no operations, and is not used.")
    return Cells.from_dict(fields)


def _unapplied_sizes(export: dict[str, Any], width_key: str, depth_key: str) -> list[str]:
    """Return a note for each of the network's width and depth that `export` states."""
    return [
        f"The export's {key} of {export[key]} is not applied; {flag} sets it."
        for key, flag in ((width_key, "--init-channels"), (depth_key, "--layers"))
        if type(export.get(key)) is int
    ]


def _state_number(value: Any) -> Any:
    """Convert a node index such as 2.0 or "2" to an int. Return any other value unchanged."""
    match = type(value) in (str, float) and re.fullmatch(r"(\d{1,3})(\.0)?", str(value))
    return int(match[1]) if match else value


def _is_edge(item: Any) -> bool:
    return is_list(item) and len(item) > 1 and type(item[0]) is str


def _strip_scores(items: Any, notes: list[str]) -> list[Any]:
    """Turn a genotype's (operation, input, score) edges into (operation, input) pairs.

    `items` is a flat list of edges, or a list of edges for each node. If scores are removed, a note
    for the user is appended to `notes`.
    """
    inner = (edge for item in items if is_list(item) for edge in (item, *item))
    triples = [edge for edge in inner if _is_edge(edge) and len(edge) == 3]
    scores = [edge[2] for edge in triples]
    # A float in third place distinguishes a score from FairDARTS's (operation, to, from).
    scored = float in map(type, scores) and all(type(score) in (int, float) for score in scores)
    scored = scored and not all(type(e[1]) is float and e[2] % 1 == 0 for e in triples)
    if scored:
        shown = ", ".join(f"{score:.4g}" for score in scores[:4])
        if len(scores) > 4:
            shown += ", …"
        notes.append(f"The numbers on the edges ({shown}) are not used: edges count equally.")

    def plain(item: Any) -> Any:
        if not _is_edge(item):
            return [plain(edge) for edge in item] if type(item) in (list, tuple) else item
        rest = () if scored and len(item) == 3 else item[2:]
        return (item[0], _state_number(item[1]), *rest)

    return [plain(item) for item in items]


def _parse_range_text(fields: dict[str, Any], key: str) -> None:
    """If `fields[key]` is a string such as "range(2, 6)", replace it with that `range` object.

    JSON has no ranges, so some programs store them as text.
    """
    text = fields.get(key)
    match = isinstance(text, str) and re.fullmatch(r"range\((\d{1,3}), ?(\d{1,3})\)", text)
    if match:
        fields[key] = range(int(match[1]), int(match[2]))


def _is_fairdarts_edge(edge: Any) -> bool:
    return is_list(edge) and [type(part) for part in edge] == [str, int, int]


def _fairdarts_nodes(kind: str, edges: Any, notes: list[str]) -> list[list[tuple[str, int]]]:
    """Convert FairDARTS's (operation, to, from) edges to a list of (operation, input) per node.

    Nodes without incoming edges are dropped, and the remaining nodes are renumbered. An edge that
    reads a dropped node is dropped too, with a message appended to `notes`.
    """
    if len(edges) > MAX_EDGES:
        raise ModelError(f"{kind} is over the limit of {MAX_EDGES} edges. Use fewer.")
    states, nodes = {0: 0, 1: 1}, []
    for target in sorted({to for _, to, _ in edges}):
        node = []
        for name, _, source in (edge for edge in edges if edge[1] == target):
            if target < 2 or not 0 <= source < target:
                raise ModelError(
                    f"{kind} edge {(name, target, source)} must lead from an earlier state to a "
                    "node numbered 2 or more."
                )
            if source in states:
                node.append((name, states[source]))
            else:
                notes.append(
                    f"The {kind} edge {(name, target, source)} reads node {source}, which has no "
                    "edges, so it is dropped, as FairDARTS's code drops it."
                )
        if node:
            states[target] = len(states)
            nodes.append(node)
    return nodes


def _nni_entry(export: dict[str, Any], key: str) -> Any:
    if key not in export:
        raise ModelError(f"the NNI export has no {key!r}. Export the whole architecture again.")
    return export[key]


def _nni_choices(choice: Any) -> list[Any]:
    """Return the values that were selected in one entry of an architecture exported by NNI.

    NNI writes an entry as a single value, a list of values, or a boolean mask. For a mask, return
    the indices at which it is true.
    """
    items = list(choice) if is_list(choice) else [choice]
    if all(type(item) is bool for item in items):
        return [i for i, item in enumerate(items) if item]
    return items


def _nni_single_choice(export: dict[str, Any], key: str) -> Any:
    """Return the value that was selected under `key` in an architecture exported by NNI.

    Raise a ModelError unless exactly one value was selected.
    """
    choices = _nni_choices(_nni_entry(export, key))
    if len(choices) != 1:
        raise ModelError(f"{key!r} must hold one choice, not {len(choices)}.")
    return choices[0]


def _node_numbers(export: dict[str, Any], pattern: str) -> range:
    """Return the range of a cell's node numbers in an architecture exported by NNI.

    The regular expression `pattern` extracts a node number from each key of `export`. If the
    highest number is 5, the result is `range(2, 6)`.
    """
    numbers = [int(match[1]) for key in export if (match := re.fullmatch(pattern, key))]
    return range(2, max(numbers, default=2) + 1)


def _nni_space_edges(export: dict[str, Any], kind: str) -> list[tuple[Any, Any]]:
    """Return one cell's (operation, input) edges from a DARTS architecture exported by NNI.

    `kind` is "normal" or "reduce". `export` has keys such as "normal/op_2_0".
    """
    return [
        (
            _nni_single_choice(export, f"{kind}/op_{node}_{i}"),
            _nni_single_choice(export, f"{kind}/input_{node}_{i}"),
        )
        for node in _node_numbers(export, kind + r"/(?:op|input)_(\d{1,3})_\d")
        for i in (0, 1)
    ]


def _nni_example_nodes(export: dict[str, Any], kind: str) -> list[list[tuple[Any, Any]]]:
    """Return the (operation, input) edges of each node of a cell, from NNI's older export format.

    `kind` is "normal" or "reduce". `export` has keys such as "normal_n2_switch".
    """
    nodes = []
    for node in _node_numbers(export, kind + r"_n(\d{1,3})_\w+"):
        edges, prefix = [], f"{kind}_n{node}_p"
        for source in _nni_choices(_nni_entry(export, f"{kind}_n{node}_switch")):
            number = str(source).removeprefix(prefix)
            name = _nni_single_choice(export, prefix + number)
            if type(name) is int and 0 <= name < len(_NNI_OPERATIONS):
                name = list(_NNI_OPERATIONS)[name]
            is_index = number.isdecimal() and len(number) < 4
            edges.append(
                (_NNI_OPERATIONS.get(str(name), name), int(number) if is_index else number)
            )
        nodes.append(edges)
    return nodes
