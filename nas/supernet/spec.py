"""Everything needed to build a supernet again, as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from hvdarts.models.ops.operations import Operation
from hvdarts.nas.spaces.catalog import DARTS
from hvdarts.nas.spaces.space import NONE, Names, Space
from hvdarts.utils.errors import UsageError, suggestion


@dataclass(frozen=True, kw_only=True)
class SupernetSpec:
    space: Space = Space.alike(DARTS)
    init_channels: int = 16
    layers: int = 8
    classes: int = 10
    network: str = "cifar"
    image_size: int = 32
    partial_channels: int = 1  # One channel in this many passes through the candidates.
    extras: Names = ()  # Operations on every edge that are mixed in, but never chosen.
    pool_bn: bool = True  # In DARTS's skeleton: a BatchNorm follows each pool,
    last_norm: bool = False  # and one with a ReLU follows the last cell.

    def __post_init__(self) -> None:
        if self.layers < 3:
            raise UsageError(
                f"--layers {self.layers} leaves no normal cell beside the reduction cells. "
                "Use at least 3."
            )

    @property
    def columns(self) -> Names:
        """Of the weights that a supernet is given."""
        return (*self.space.candidates, *self.extras)

    @property
    def kinds(self) -> list[int]:
        """For each cell: 0 if it is normal, and 1 if it is a reduction cell."""
        reductions = (self.layers // 3, 2 * self.layers // 3) * (self.space.skeleton == "darts")
        return [int(i in reductions) for i in range(self.layers)]

    def columns_on(self, kind: int, edge: int) -> list[int]:
        """In the order of the edge's own candidates; then the extras."""
        own = map(self.space.candidates.index, self.space.offered[kind][edge])
        return [*own, *range(len(self.space.candidates), len(self.columns))]

    def look_up(self, operations: Mapping[str, Operation]) -> dict[int, Operation]:
        """By column, those that compute something: all but `none`."""
        for name in self.columns:
            if name != NONE and name not in operations:
                hint = suggestion(name, operations) or f" Choose from: {', '.join(operations)}."
                raise UsageError(
                    f"--candidates or --space names {name}, which is an unknown operation.{hint} "
                    "An operation of your own needs --operations FILE.py."
                )
        return {i: operations[name] for i, name in enumerate(self.columns) if name != NONE}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "SupernetSpec":
        return replace(cls(**values), space=Space(**values["space"]))
