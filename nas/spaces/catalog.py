"""Defines the published search spaces, and reads a user-defined space from a TOML file."""

import re
from pathlib import Path
from typing import Any

from hvdarts.nas.spaces.space import CELL_KINDS, NONE, SKIP, OperationNames, possible_edges
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import MAX_LIST_LENGTH
from hvdarts.utils.toml_files import load_toml

MAX_NODES = 12
MAX, AVG, SEP3, SEP5 = "max_pool_3x3", "avg_pool_3x3", "sep_conv_3x3", "sep_conv_5x5"
DIL3, DIL5 = "dil_conv_3x3", "dil_conv_5x5"
DARTS_CANDIDATES = (NONE, MAX, AVG, SKIP, SEP3, SEP5, DIL3, DIL5)
_S1 = (  # RobustDARTS's S1 (Zela et al. 2020). Each line holds the edges into one node.
    *((SKIP, DIL3), (SKIP, DIL5)),
    *((SKIP, DIL5), (SKIP, SEP3), (SKIP, DIL3)),
    *((MAX, SKIP), (SKIP, SEP3), (SKIP, SEP3), (SKIP, DIL3)),
    *((SKIP, SEP3), (MAX, SKIP), (SKIP, DIL3), (DIL3, DIL5), (DIL3, DIL5)),
    *((MAX, AVG), (MAX, DIL3)),
    *((MAX, AVG), (MAX, AVG), (SKIP, DIL5)),
    *((MAX, AVG), (MAX, SEP3), (SKIP, DIL3), (SKIP, DIL5)),
    *((MAX, AVG), (MAX, AVG), (SKIP, DIL5), (SKIP, DIL5), (SKIP, DIL5)),
)


def per_edge_options(edges: tuple[OperationNames, ...], nodes: int) -> dict[str, Any]:
    """Return the search options that describe a space whose edges have different candidates.

    `edges` holds each edge's operation names, first for the normal cell and then for the reduction
    cell. The result has the keys "candidates", "edges" and "nodes".
    """
    candidates = tuple(dict.fromkeys(name for edge in edges for name in edge))
    return {"candidates": candidates, "edges": tuple(map(" ".join, edges)), "nodes": nodes}


# The options that each named space sets. `darts` uses the recipe's candidates.
SPACES: dict[str, dict[str, Any]] = {
    "darts": {},
    "s1": per_edge_options(_S1, 4),
    "s2": {"candidates": (SKIP, SEP3)},
    "s3": {"candidates": (NONE, SKIP, SEP3)},
    "s4": {"candidates": ("noise", SEP3)},
    "nb201": {"candidates": (NONE, SKIP, "nor_conv_1x1", "nor_conv_3x3", AVG), "nodes": 3},
}


def _parse_names(value: Any, where: str) -> OperationNames:
    """Parse a TOML value into a tuple of operation names, refusing duplicates.

    `where` says which file and key the value came from, for error messages.
    """
    listed = [value] if isinstance(value, str) else value
    if not (isinstance(listed, list) and all(isinstance(item, str) for item in listed)):
        raise UsageError(f'{where} must be a list of operations, such as ["{SKIP}", "{SEP3}"].')
    names = tuple(name for item in listed for name in item.replace(",", " ").split())
    if len(set(names)) < len(names):
        raise UsageError(f"{where} names an operation twice. Name it once.")
    if not set(names) - {NONE}:
        raise UsageError(f"{where} has no operation that a cell can keep. Add one.")
    return names


def _parse_edge_table(table: Any, nodes: int, where: str) -> dict[tuple[int, int], OperationNames]:
    """Parse a search-space file's [normal] or [reduce] table into each edge's operation names."""
    if not isinstance(table, dict):
        raise UsageError(f'{where} must be a table of lines such as 0-2 = ["{SEP3}"].')
    candidates_by_edge: dict[tuple[int, int], OperationNames] = {}
    for key, value in table.items():
        ends = re.fullmatch(r"\s*(\d{1,3})\s*(?:-|_|->|→)\s*(\d{1,3})\s*", key)
        edge = (int(ends[2]) - 2, int(ends[1])) if ends else None
        if edge is None or edge not in possible_edges(nodes):
            raise UsageError(
                f"{where} has the key {key[:80]!r}, which is not an edge. Write FROM-TO, as in "
                f"0-2: the inputs are 0 and 1, and the nodes 2 to {nodes + 1}."
            )
        if edge in candidates_by_edge:
            raise UsageError(f"{where} lists the edge {key} twice. Remove one of them.")
        candidates_by_edge[edge] = _parse_names(value, f"{key} in {where}")
    return candidates_by_edge


def _read_space_file(path: Path, nodes: int) -> dict[str, Any]:
    """Read a search space from a TOML file, and return the option values that it sets."""
    content, keys = load_toml(path), ("nodes", "candidates", *CELL_KINDS)
    values = {key.lower(): value for key, value in content.items()}
    if len(values) < len(content):
        raise UsageError(f"{path} has a key twice, in different letter cases. Remove one.")
    for key in values.keys() - keys:
        hint = suggestion(key, keys) or f" It may have: {', '.join(keys)}."
        raise UsageError(f"{path} has the unknown key {key[:80]!r}.{hint}")
    counts = {str(count): count for count in range(1, MAX_NODES + 1)}
    nodes = counts.get(str(values.get("nodes", nodes)).strip(), 0)
    if not nodes:
        raise UsageError(f"nodes in {path} must be a whole number from 1 to {MAX_NODES}.")
    default_candidates = (
        _parse_names(values["candidates"], f"candidates in {path}")
        if "candidates" in values
        else ()
    )
    edges = []
    for kind in CELL_KINDS:
        listed = _parse_edge_table(values.get(kind, {}), nodes, f"[{kind}] of {path}")
        for node, source in possible_edges(nodes):
            edges.append(listed.get((node, source), default_candidates))
            if not edges[-1]:
                raise UsageError(
                    f"{path} gives the {kind} edge {source}-{node + 2} no candidates. List it, "
                    "or put candidates = [...] at the top for all edges that are not listed."
                )
    count = len(set().union(*set(edges)))
    if count > MAX_LIST_LENGTH:
        raise UsageError(
            f"{path} names {count:,} operations, over the limit of {MAX_LIST_LENGTH:,}. Give fewer."
        )
    return per_edge_options(tuple(edges), nodes) | {"space": path.name}


def space_options(space: str, nodes: int) -> dict[str, Any]:
    """Return the option values, such as candidates and nodes, that a --space argument implies.

    `space` is a built-in space's name or a TOML file's path. `nodes` is the default number of nodes
    for a file that does not give one.
    """
    if space.lower() in SPACES:
        return SPACES[space.lower()] | {"space": space.lower()}
    if not space.lower().endswith(".toml"):
        raise UsageError(f"--space cannot be {space!r}. Give {', '.join(SPACES)} or FILE.toml.")
    return _read_space_file(Path(space), nodes)
