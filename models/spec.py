"""Defines `NetworkSpec`, the description of a network's architecture that checkpoints store."""

from dataclasses import dataclass
from typing import Any

from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.user_file import OperationsFile


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """Everything needed to build a network, such as its genotype, width and depth, as plain data.

    Checkpoints store the field names as keys, so the fields must not be renamed.
    """

    kind: str = "darts"  # Or "supernet"; or "torchvision" or "timm", with a classifier as `name`.
    name: str
    cells: Cells | None = None
    classes: int = 1000
    network: str = "imagenet"
    init_channels: int = 48
    layers: int = 14
    auxiliary: bool = False
    variant: str = "plain"
    image_size: int = 224
    operations: OperationsFile | None = None  # Set if the cells use user-defined operations.

    @property
    def is_baseline(self) -> bool:
        return self.kind in ("torchvision", "timm")

    @property
    def identity(self) -> str:
        """The network's name and the hash of its genotype, in the form "NAME #1a2b3c4d".

        A torchvision or timm model has no genotype, so only its name is returned.
        """
        return f"{self.name} #{self.cells.short_hash()}" if self.cells else self.name

    @property
    def code(self) -> dict[str, str]:
        """A dict {file name: SHA-256} for the Python files that define the user's operations."""
        return self.operations.code if self.operations else {}

    def to_content(self) -> dict[str, Any]:
        """Return this spec as a plain dict to merge into a checkpoint or export.

        The key "kind" holds the type of network, such as "darts". "network" holds the other fields.
        """
        values = vars(self) | {"cells": self.cells and self.cells.to_dict()}
        del values["operations"]
        if self.operations:
            values["operations"] = self.operations.to_dict()
        return {"kind": values.pop("kind"), "network": values}

    @property
    def summary(self) -> str:
        """A short description of the network, such as "imagenet, width 48, 14 cells"."""
        prefix = "NAS-Bench-201's, " if self.cells and self.cells.skeleton == "nb201" else ""
        return f"{prefix}{self.network}, width {self.init_channels}, {self.layers} cells"

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> "NetworkSpec":
        """Return the spec of the network in `content`, a loaded hvdarts checkpoint or export."""
        values = content["network"]
        cells = values["cells"] and Cells.from_dict(values["cells"])
        file = OperationsFile.from_dict(values["operations"]) if "operations" in values else None
        return cls(**values | {"kind": content["kind"], "cells": cells, "operations": file})
