"""Declares the options that only some search methods use.

Each method's class lists the names of the options that it uses in its `takes` attribute.
"""

from dataclasses import dataclass

from hvdarts.utils.option_rules import Compare, Resume, Trait
from hvdarts.utils.options import option


@dataclass(frozen=True, kw_only=True)
class MethodSpecificOptions:
    beta_decay: float = option(
        0.0, "How much the weight of β-DARTS's regulariser rises in each epoch.",
        section="some methods only", min=0,
    )  # fmt: skip
    stage_candidates: tuple[int, ...] = option(
        (), "drnas, pdarts: the number of candidates that an edge keeps in each later stage.",
        min=2,
    )  # fmt: skip
    stage_partial_channels: tuple[int, ...] = option(
        (), "drnas: --partial-channels in each later stage.", min=1
    )
    skip_dropout: tuple[float, ...] = option(
        (), "pdarts: dropout after skip connections, in each stage.", min=0, below=1
    )
    derive: str = option(
        "sparse",
        "fair-darts: keep a node's two best edges above the threshold (sparse), an edge's two "
        "best candidates above it (edge), or use DARTS's rule (darts).",
        Resume.REDERIVES_CELL, Compare.BY_VALUE, choices=("sparse", "edge", "darts"),
    )  # fmt: skip
    threshold: float = option(
        0.85, "fair-darts: the smallest architecture weight that is kept.",
        Resume.REDERIVES_CELL, Compare.BY_VALUE, min=0, below=1,
    )  # fmt: skip
    samples: int = option(
        100, "rsps and the zero-cost proxies: the number of random cells to score.",
        Trait.SCALES_WITH_EPOCHS, min=1, max=10**5,
    )  # fmt: skip

    def collapse_remedies(self, partial_channels: int) -> list[str]:
        """Return other search methods to suggest when a cell is mostly skip connections or pooling.

        Each suggestion is a phrase such as "with --recipe pc-darts". A method is left out if this
        search already uses its technique.
        """
        unused = {"beta-darts": not self.beta_decay, "pc-darts": partial_channels == 1}
        return [f"with --recipe {name}" for name in unused if unused[name]]

    def method_departures(self, unrolled: bool) -> list[tuple[str, str, str]]:
        """Return the method-specific settings in which this search differs from the method's paper.

        Each is (label, this search's value, the paper's value). Only one difference is detected:
        β-DARTS run with second-order gradients (`unrolled`), where its paper uses first order.
        """
        if self.beta_decay and unrolled:
            return [("β-decay in", "second order", "first order only")]
        return []
