"""Everything needed to build a network again, as plain values."""

from dataclasses import dataclass, fields, replace
from typing import Any

from .wiring import Cells

VARIANTS = ("plain", "aux_bn", "pool_bn")


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    name: str
    cells: Cells | None  # None: `name` is one of torchvision's classifiers.
    classes: int = 1000
    network: str = "imagenet"
    init_channels: int = 48
    layers: int = 14
    auxiliary: bool = False
    variant: str = "plain"
    image_size: int = 224

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"cells": self.cells and self.cells.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "NetworkSpec":
        return replace(cls(**values), cells=values["cells"] and Cells.from_dict(values["cells"]))
