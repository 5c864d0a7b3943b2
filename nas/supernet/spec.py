"""Describes a supernet in plain values, so that it can be stored in a checkpoint and rebuilt."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from hvdarts.models.ops.operations import Operation
from hvdarts.nas.spaces.catalog import DARTS_CANDIDATES
from hvdarts.nas.spaces.space import NONE, OperationNames, SearchSpace
from hvdarts.utils.errors import UsageError, suggestion


@dataclass(frozen=True, kw_only=True)
class SupernetSpec:
    """The search space and the sizes from which a supernet is built."""

    space: SearchSpace = SearchSpace.uniform(DARTS_CANDIDATES)
    init_channels: int = 16
    layers: int = 8
    classes: int = 10
    network: str = "cifar"
    image_size: int = 32
    partial_channels: int = 1  # One channel in this many passes through the candidates.
    extras: OperationNames = ()  # Operations on every edge that are mixed in, but never chosen.
    pool_bn: bool = True  # In a DARTS space, a BatchNorm follows each pooling candidate.
    last_norm: bool = False  # A BatchNorm and a ReLU follow the last cell.

    def __post_init__(self) -> None:
        if self.layers < 3:
            raise UsageError(
                f"--layers {self.layers} leaves no normal cell beside the reduction cells. "
                "Use at least 3."
            )

    @property
    def columns(self) -> OperationNames:
        """Return the operations' names, in the order of the mixing weights' last dimension."""
        return (*self.space.candidates, *self.extras)

    @property
    def kinds(self) -> list[int]:
        """Return 0 for each normal cell of the supernet, and 1 for each reduction cell."""
        is_darts = self.space.skeleton == "darts"
        reductions = (self.layers // 3, 2 * self.layers // 3) if is_darts else ()
        return [int(i in reductions) for i in range(self.layers)]

    def edge_columns(self, kind: int, edge: int) -> list[int]:
        """Return the indices, in the mixing weights' last dimension, of one edge's operations.

        `kind` is 0 for a normal cell and 1 for a reduction cell. The edge's candidates come first,
        followed by any auxiliary operations that are never selected, such as the skip of DARTS−.
        """
        offered = map(self.space.candidates.index, self.space.offered[kind][edge])
        return [*offered, *range(len(self.space.candidates), len(self.columns))]

    def resolve_operations(self, operations: Mapping[str, Operation]) -> dict[int, Operation]:
        """Return the `operations` that this supernet uses, keyed by index in the mixing weights.

        The `none` operation is left out, since it computes nothing. Raise a UsageError if the
        search space names an operation that is not in `operations`.
        """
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
        return replace(cls(**values), space=SearchSpace(**values["space"]))
