"""Everything needed to build a supernet again, as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from config.search import CANDIDATES, NODES, NONE
from models.ops.operations import Operation
from utils.errors import UsageError, suggestion

DARTS_CANDIDATES, MSR_CANDIDATES = CANDIDATES, CANDIDATES[4:]


@dataclass(frozen=True, kw_only=True)
class SupernetSpec:
    candidates: tuple[str, ...] = DARTS_CANDIDATES
    nodes: int = NODES
    init_channels: int = 16
    layers: int = 8
    classes: int = 10
    network: str = "cifar"
    image_size: int = 32
    partial_channels: int = 1  # PC-DARTS's K: one channel in K passes through the candidates.
    edge_normalisation: bool = False  # PC-DARTS's β.
    spectral_norm: bool = False  # MSR-DARTS.

    def __post_init__(self) -> None:
        if repeated := [name for name in self.candidates if self.candidates.count(name) > 1]:
            raise UsageError(f"--candidates names {repeated[0]} more than once. Name it once.")
        if not set(self.candidates) - {NONE}:
            raise UsageError(
                "--candidates has no operation that a cell can keep. Add one other than none."
            )
        if self.layers < 3:
            raise UsageError(
                f"--layers {self.layers} leaves no normal cell beside the reduction cells. "
                "Use at least 3."
            )
        if self.init_channels % self.partial_channels:
            raise UsageError(
                f"--init-channels {self.init_channels} cannot be cut into --partial-channels "
                f"{self.partial_channels} equal parts. Use a multiple of {self.partial_channels}."
            )

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Each edge's node and the state that it reads. Node `i` is state `i + 2`."""
        return [(node, source) for node in range(self.nodes) for source in range(node + 2)]

    @property
    def reductions(self) -> list[bool]:
        """For each cell, whether it is a reduction cell."""
        return [i in (self.layers // 3, 2 * self.layers // 3) for i in range(self.layers)]

    def look_up(self, operations: Mapping[str, Operation]) -> dict[str, Operation]:
        """The candidates that compute something: all but `none`."""
        for name in self.candidates:
            if name != NONE and name not in operations:
                hint = suggestion(name, operations) or f" Choose from: {', '.join(operations)}."
                raise UsageError(
                    f"--candidates names {name}, which is an unknown operation.{hint} "
                    "An operation of your own needs --operations FILE.py."
                )
        return {name: operations[name] for name in self.candidates if name != NONE}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"candidates": list(self.candidates)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "SupernetSpec":
        return replace(cls(**values), candidates=tuple(values["candidates"]))
