"""The options that choose how ranks combine their gradients or weights.

`--help-exchange` lists them. This module does not import torch.
"""

from dataclasses import dataclass

from hvdarts.utils.option_rules import Compare, Resume
from hvdarts.utils.options import option

_BY_EPOCH = {"by_epoch": True, "metavar": "[EPOCH:]X"}


@dataclass(frozen=True, kw_only=True)
class ExchangeOptions:
    """Other ways to exchange updates, for slow links, slow workers and faulty workers.

    On a fast, healthy cluster the default is best. docs/exchange.md says what to pick when.
    Some options take a schedule: `0.25 3:0.01` means 0.25 at first, and 0.01 after three epochs.
    """

    exchange: str = option(
        "sync", "When the workers exchange updates.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, section="schedule",
        choices=("sync", "local", "overlap", "pull", "server"),
    )  # fmt: skip
    local_steps: int = option(
        4, "Steps between two exchanges of local or overlap.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=1,
    )  # fmt: skip
    compensation: tuple[str, ...] = option(
        ("0.5",), "Fraction of a worker's latest local update that overlap keeps.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0, max=1, **_BY_EPOCH,
    )  # fmt: skip
    adaptive_steps: bool = option(
        False, "End a round of overlap as soon as the previous exchange has finished.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT,
    )  # fmt: skip
    pull_prob: float = option(
        0.5, "Probability that a worker of --exchange pull fetches the shared weights in a step.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, above=0, max=1,
    )  # fmt: skip
    consistency: str = option(
        "bsp",
        "Whether the parameter server is synchronous (bsp), asynchronous (asp) or "
        "stale-synchronous (ssp).",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, choices=("bsp", "asp", "ssp"),
    )  # fmt: skip
    staleness: int = option(
        3, "Steps that ssp lets a worker run ahead of the slowest worker.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0,
    )  # fmt: skip
    server_timeout: float = option(
        300.0, "Seconds to wait for a message to or from the parameter server.",
        Resume.MAY_CHANGE, Compare.NEVER, above=0, max=1e6,
    )  # fmt: skip

    codec: str = option(
        "dense", "How each message is compressed.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, section="codec",
        choices=("dense", "fp16", "topk", "change", "qsgd", "powersgd"),
    )  # fmt: skip
    topk_ratio: tuple[str, ...] = option(
        ("0.01",), "Fraction of the entries that topk sends.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, above=0, max=1, **_BY_EPOCH,
    )  # fmt: skip
    change_threshold: tuple[str, ...] = option(
        ("2",),
        "Smallest change that --codec change sends, as a multiple of a typical entry. "
        "Experimental.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0, **_BY_EPOCH,
    )  # fmt: skip
    change_topk: tuple[str, ...] = option(
        (), "Send this fraction of the changes instead of using a threshold.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, above=0, max=1, **_BY_EPOCH,
    )  # fmt: skip
    change_window: int = option(
        1, "Messages to average before looking for changes.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=1,
    )  # fmt: skip
    change_alpha: float = option(
        0.0, "Weight of the trend in unsent changes.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0, max=1,
    )  # fmt: skip
    change_beta: float = option(
        0.9, "Decay of the sum of unsent changes.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0, below=1,
    )  # fmt: skip
    change_sign: int = option(
        -1, "Sign of the sum of unsent changes.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, choices=(-1, 1),
    )  # fmt: skip
    quant_bits: int = option(
        8, "Bits for each entry of qsgd.", Resume.MAY_CHANGE, Compare.BY_EFFECT, choices=(2, 4, 8)
    )
    quant_bucket: int = option(
        512, "Entries that share a scale in qsgd.", Resume.MAY_CHANGE, Compare.BY_EFFECT, min=1
    )
    power_rank: int = option(
        4, "Rank of powersgd's factors.", Resume.MAY_CHANGE, Compare.BY_EFFECT, min=1
    )

    combiner: str = option(
        "mean", "How the workers' messages are aggregated.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, section="combiner",
        choices=("mean", "median", "trimmed", "faba", "krum"),
    )  # fmt: skip
    tolerate: int = option(
        1, "Number of faulty workers that the combiner must tolerate.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, min=0,
    )  # fmt: skip

    faulty: int = option(
        0, "The first N workers corrupt their messages.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, section="experiments", min=0,
    )  # fmt: skip
    fault: str = option(
        "gaussian", "How the faulty workers corrupt their messages.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, choices=("gaussian", "flatten", "collude"),
    )  # fmt: skip
    fault_scale: float = option(
        100.0, "Standard deviation of the gaussian fault.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, above=0,
    )  # fmt: skip
    straggler: tuple[str, ...] = option(
        (), "Slow a rank down: 1:3 makes rank 1 three times slower.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, metavar="RANK:FACTOR",
    )  # fmt: skip
    measure_exchange: bool = option(
        False, "Write exchange.jsonl for the default method too.", Resume.MAY_CHANGE, Compare.NEVER
    )
    reset_exchange_state: bool = option(
        False,
        "Resume with another number of workers or another method, and discard each worker's "
        "exchange state.",
        Resume.PER_LAUNCH, Compare.NEVER,
    )  # fmt: skip

    @property
    def is_plain_all_reduce(self) -> bool:
        """Whether these options select the default: an all-reduce that averages the gradient."""
        plain = (self.exchange, self.combiner, self.faulty) == ("sync", "mean", 0)
        return plain and self.codec in ("dense", "fp16")

    @property
    def is_measured(self) -> bool:
        """Whether the run records each step's timings and network traffic in exchange.jsonl."""
        return not self.is_plain_all_reduce or bool(self.straggler) or self.measure_exchange

    def count_workers(self, ranks: int) -> int:
        """Return how many of `ranks` train on data: all, or one fewer with a parameter server."""
        return ranks - (self.exchange == "server")
