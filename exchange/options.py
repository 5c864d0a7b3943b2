"""The options behind --help-exchange. Imports no torch."""

from dataclasses import dataclass

from hvdarts.utils.options import option

_BY_EPOCH = {"by_epoch": True, "metavar": "[EPOCH:]X"}


@dataclass(frozen=True, kw_only=True)
class ExchangeOptions:
    """Other ways to exchange updates, for slow links, slow workers and bad workers.

    On a fast, healthy cluster the default is best. docs/exchange.md says what to pick when.
    `0.25 3:0.01` means 0.25 at first, and 0.01 once three epochs are done.
    """

    exchange: str = option(
        "sync",
        "When to exchange.",
        section="schedule",
        choices=("sync", "local", "overlap", "pull", "server"),
    )
    local_steps: int = option(4, "Steps in a round of local or overlap.", least=1)
    compensation: tuple[str, ...] = option(
        ("0.5",), "Share of its own last round that overlap keeps.", least=0, most=1, **_BY_EPOCH
    )
    adaptive_steps: bool = option(False, "End a round of overlap as soon as the link is free.")
    pull_prob: float = option(0.5, "Chance that a worker pulls, each step.", above=0, most=1)
    consistency: str = option("bsp", "The server's rule.", choices=("bsp", "asp", "ssp"))
    staleness: int = option(3, "Steps that ssp lets a worker lead the slowest.", least=0)
    server_timeout: float = option(300.0, "Seconds to wait for a message.", above=0, most=1e6)

    codec: str = option(
        "dense",
        "What is sent.",
        section="codec",
        choices=("dense", "fp16", "topk", "change", "qsgd", "powersgd"),
    )
    topk_ratio: tuple[str, ...] = option(
        ("0.01",), "Share of the entries that topk sends.", above=0, most=1, **_BY_EPOCH
    )
    change_threshold: tuple[str, ...] = option(
        ("2",), "Least change to send, in typical entries. Experimental.", least=0, **_BY_EPOCH
    )
    change_topk: tuple[str, ...] = option(
        (), "Send this share of the changes, with no threshold.", above=0, most=1, **_BY_EPOCH
    )
    change_window: int = option(1, "Messages to average before looking for changes.", least=1)
    change_alpha: float = option(0.0, "Weight of the trend in unsent changes.", least=0, most=1)
    change_beta: float = option(0.9, "Decay of the sum of unsent changes.", least=0, below=1)
    change_sign: int = option(-1, "Sign of that sum.", choices=(-1, 1))
    quant_bits: int = option(8, "Bits for each entry of qsgd.", choices=(2, 4, 8))
    quant_bucket: int = option(512, "Entries that share a scale in qsgd.", least=1)
    power_rank: int = option(4, "Rank of powersgd's factors.", least=1)

    combiner: str = option(
        "mean",
        "How messages are merged.",
        section="combiner",
        choices=("mean", "median", "trimmed", "faba", "krum"),
    )
    tolerate: int = option(1, "Workers that may be bad.", least=0)

    faulty: int = option(0, "The first N workers corrupt messages.", section="experiments", least=0)
    fault: str = option("gaussian", "How they do it.", choices=("gaussian", "flatten", "collude"))
    fault_scale: float = option(100.0, "Standard deviation of the gaussian fault.", above=0)
    straggler: tuple[str, ...] = option((), "Slow a rank down, as in 1:3.", metavar="RANK:FACTOR")
    measure_exchange: bool = option(False, "Write exchange.jsonl for the default method too.")
    reset_exchange_state: bool = option(
        False, "Resume with other workers or another method, discarding per-worker state."
    )

    @property
    def plain_all_reduce(self) -> bool:
        """Whether this is the default path, through Horovod's DistributedOptimizer."""
        plain = (self.exchange, self.combiner, self.faulty) == ("sync", "mean", 0)
        return plain and self.codec in ("dense", "fp16")

    @property
    def instrumented(self) -> bool:
        return not self.plain_all_reduce or bool(self.straggler) or self.measure_exchange

    def workers_among(self, ranks: int) -> int:
        return ranks - (self.exchange == "server")
