"""The options that only some methods read. Each method names its own in `takes`."""

from dataclasses import dataclass

from hvdarts.utils.options import option


@dataclass(frozen=True, kw_only=True)
class OwnOptions:
    beta_decay: float = option(
        0.0, "Rise in each epoch of β-DARTS's regulariser.", section="some methods only", least=0
    )
    stage_candidates: tuple[int, ...] = option(
        (), "drnas, pdarts: the candidates that an edge keeps in each later stage.", least=2
    )
    stage_partial_channels: tuple[int, ...] = option(
        (), "drnas: --partial-channels in each later stage.", least=1
    )
    skip_dropout: tuple[float, ...] = option(
        (), "pdarts: dropout after skip connections, in each stage.", least=0, below=1
    )
    derive: str = option(
        "sparse",
        "fair-darts: a node's two best edges over the threshold, an edge's two best candidates "
        "over it, or DARTS's rule.",
        choices=("sparse", "edge", "darts"),
    )
    threshold: float = option(0.85, "fair-darts: the least weight that is kept.", least=0, below=1)
    samples: int = option(100, "rsps and the proxies: random cells to score.", least=1, most=10**5)

    def remedies(self, partial_channels: int) -> list[str]:
        """Against a collapse: the recipes whose means this search has not used."""
        unused = {"beta-darts": not self.beta_decay, "pc-darts": partial_channels == 1}
        return [f"with --recipe {name}" for name in unused if unused[name]]

    def own_departures_of(self, unrolled: bool) -> list[tuple[str, str, str]]:
        both = bool(self.beta_decay and unrolled)
        return [("β-decay in", "second order", "first order only")] * both


DERIVING = ("derive", "threshold")  # They change only how the cell is derived.
