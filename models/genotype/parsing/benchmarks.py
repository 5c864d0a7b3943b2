"""Handles the forms in which NAS benchmarks and their libraries write a cell.

NAS-Bench-301's configurations name their operations, and are read. Forms that number the operations
or the cells are refused with advice, because the numbering differs between programs.
"""

import re
from typing import Any

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import NB201_EXAMPLE, Edge, is_list, nb201_cells

# Pasted text or a file that holds only numbers, with no brackets around them.
NUMBERS_PATTERN = re.compile(r"\s*+[0-9]{1,9}+(?:[ ,]{1,9}+[0-9]{1,9}+){0,5}\s*+")
NB301_PREFIX = "NetworkSelectorDatasetInfo:darts:"
_NB301_RESULT_KEY = "optimized_hyperparamater_config"  # The benchmark's own spelling.
_NB201_CELL_COUNT = 5**6
NB201_OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
_NASLIB_OPERATIONS = ("skip_connect", "none", "nor_conv_3x3", "nor_conv_1x1", "avg_pool_3x3")
# NASLib orders the edges by source. This is where it has each edge of the benchmark's string.
_NASLIB_POSITIONS = (0, 1, 3, 2, 4, 5)


def nb301_config(value: Any) -> dict[str, Any]:
    """Return the network's entries of a NAS-Bench-301 configuration or result, without the prefix.

    Return an empty dict if the parsed data `value` is neither.
    """
    config = value.get(_NB301_RESULT_KEY, value) if isinstance(value, dict) else None
    if not isinstance(config, dict):
        return {}
    return {
        key.removeprefix(NB301_PREFIX): entry
        for key, entry in config.items()
        if key.startswith(NB301_PREFIX)
    }


def _nb301_entry(config: dict[str, Any], key: str) -> str:
    if not isinstance(config.get(key), str):
        raise ModelError(
            f"the NAS-Bench-301 configuration has no text for {key}. Give the whole configuration."
        )
    return config[key]


def nb301_edges(config: dict[str, Any], kind: str) -> list[Edge]:
    """Return the (operation, input) edges of the "normal" or "reduce" cell of `config`.

    NAS-Bench-301 numbers all 14 possible edges by node and then by input. A key such as
    "inputs_node_normal_4": "0_2" says which two a node uses.
    """
    edges, first_edge = [], 0
    for node in range(2, 6):
        key = f"inputs_node_{kind}_{node}"
        inputs = "0_1" if node == 2 else _nb301_entry(config, key)
        if not re.fullmatch(f"[0-{node - 1}]_[0-{node - 1}]", inputs):
            raise ModelError(
                f"NAS-Bench-301's {key} is {inputs[:40]!r}, but it must name two states from 0 to "
                f"{node - 1}, as in '0_1'."
            )
        for source in map(int, inputs.split("_")):
            edges.append((_nb301_entry(config, f"edge_{kind}_{first_edge + source}"), source))
        first_edge += node
    return edges


def _are_integers(items: Any, count: int) -> bool:
    return is_list(items) and len(items) == count and all(type(item) is int for item in items)


def _is_compact_cell(cell: Any) -> bool:
    return is_list(cell) and len(cell) == 8 and all(_are_integers(edge, 2) for edge in cell)


def numbers_in(text: str) -> list[int]:
    """Return the numbers in a match of `NUMBERS_PATTERN`. Six digits in a row count as six."""
    numbers = re.findall("[0-9]+", text)
    return list(map(int, numbers[0] if list(map(len, numbers)) == [6] else numbers))


def refuse_numbered_cell(value: Any) -> None:
    """Raise a ModelError that says how to go on, if `value` gives a benchmark's cell in numbers."""
    if _are_integers(value, 1) and 0 <= value[0] < _NB201_CELL_COUNT:
        raise ModelError(
            f"{value[0]} seems to be an index into NAS-Bench-201, whose table hvdarts does not "
            f"have. Give the string that api.arch({value[0]}) returns in the benchmark's or "
            f"NATS-Bench's API, which has the form {NB201_EXAMPLE}"
        )
    if _are_integers(value, 6) and all(0 <= number < 5 for number in value):
        naslib = nb201_cells(_NASLIB_OPERATIONS[value[i]] for i in _NASLIB_POSITIONS)
        benchmark = nb201_cells(NB201_OPERATIONS[number] for number in value)
        raise ModelError(
            "these six numbers seem to be a NAS-Bench-201 cell, but programs number its operations "
            "and edges differently. Give the cell's string, in quotes.\n"
            f"  As NASLib's tuple, it is: {naslib.text()}\n"
            f"  In the benchmark's own order, it is: {benchmark.text()}"
        )
    if is_list(value) and len(value) == 2 and all(map(_is_compact_cell, value)):
        raise ModelError(
            "these pairs seem to be NASLib's compact form of a NAS-Bench-301 cell, whose numbers "
            "for the operations differ between programs. Give the Genotype(...) that your "
            "program's convert_compact_to_genotype returns."
        )
