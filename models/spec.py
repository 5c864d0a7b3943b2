"""Everything needed to build a network again, as plain values."""

from dataclasses import dataclass
from typing import Any

from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.user_file import OperationsFile


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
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
    operations: OperationsFile | None = None  # The user's own, where the cells have any.

    @property
    def is_baseline(self) -> bool:
        return self.kind in ("torchvision", "timm")

    @property
    def identity(self) -> str:
        return f"{self.name} #{self.cells.digest()}" if self.cells else self.name

    @property
    def code(self) -> dict[str, str]:
        return self.operations.code if self.operations else {}

    def to_content(self) -> dict[str, Any]:
        """Its share of a checkpoint or an export."""
        values = vars(self) | {"cells": self.cells and self.cells.to_dict()}
        del values["operations"]
        if self.operations:
            values["operations"] = self.operations.to_dict()
        return {"kind": values.pop("kind"), "network": values}

    @property
    def outline(self) -> str:
        nb201 = "NAS-Bench-201's, " * bool(self.cells and self.cells.skeleton == "nb201")
        return f"{nb201}{self.network}, width {self.init_channels}, {self.layers} cells"

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> "NetworkSpec":
        values = content["network"]
        cells = values["cells"] and Cells.from_dict(values["cells"])
        file = OperationsFile.from_dict(values["operations"]) if "operations" in values else None
        return cls(**values | {"kind": content["kind"], "cells": cells, "operations": file})
