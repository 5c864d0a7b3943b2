"""Images that cannot be read: each is named once and counted, and too many stop the job."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import Source
from hvdarts.runfolder.log import Log
from hvdarts.utils.errors import printable

MOST_OF_A_SPLIT = 10  # Percent, unless --max-damaged is higher.
MOST_NAMED = 20  # On the terminal. The list in the run folder has them all.
_FIX = (
    "hvdarts check --data lists them all. Repair them, or raise --max-damaged; or remove them, "
    "and resume a run with --accept-changed-data."
)
_TEST_FIX = "Repair or remove them, or raise --max-damaged."


class DamageLedger:
    def __init__(
        self, sources: Mapping[str, Source], most_percent: float, log: Log, path: Path | None = None
    ) -> None:
        self.sources, self.most_percent, self.log, self.path = sources, most_percent, log, path
        self.pending: dict[tuple[str, int], str] = {}  # Met by this rank, and not yet shared.
        self.outage = ""  # Why this rank could not read the data at all.
        self.excess = ""  # Why too many are damaged; the same on all ranks.
        self.known: set[tuple[str, int]] = set()
        lines = path.read_text("utf-8", "replace").split("\n") if path and path.exists() else []
        self._listed = {line.rpartition("\t")[0] for line in lines}

    def note(self, split: str, damaged: Mapping[int, str], outage: str = "") -> None:
        self.outage = self.outage or outage
        self.pending |= {
            (split, i): why for i, why in damaged.items() if (split, i) not in self.known
        }

    def share(self, world: World) -> None:
        """A collective: pool what the ranks have met."""
        for found in world.gather(self.pending):
            for (split, index), why in found.items():
                self.known.add((split, index))
                self._name(split, self.sources[split].name(index), why)
        self.pending = {}
        counts, of_split = (
            Counter(split for split, _ in self.known),
            max(self.most_percent, MOST_OF_A_SPLIT),
        )
        total = sum(map(len, self.sources.values()))
        shares = [(len(self.known), total, "images", self.most_percent)]
        shares += [(n, len(self.sources[s]), f"{s} images", of_split) for s, n in counts.items()]
        for damaged, images, what, most in shares:
            if 100 * damaged > most * images:
                self.excess = (
                    f"{damaged:,} of {images:,} {what} cannot be read, which is over {most:g}% "
                    f"(--max-damaged {self.most_percent:g}). "
                    + (_TEST_FIX if "test" in self.sources else _FIX)
                )

    def halt(self, world: World) -> str:
        """A collective: why the job cannot go on with this data, if it cannot."""
        outage = next(filter(None, world.gather(self.outage)), None)
        return self.excess or (
            f"The data cannot be read, although we waited for it ({outage}). Check its storage, "
            "and run the same command again. If only that file is bad, remove it and add "
            "--accept-changed-data."
            if outage
            else ""
        )

    def _name(self, split: str, name: str, why: str) -> None:
        name, why = (printable(text).replace("\n", "\\n") for text in (name, why))
        if f"{split}\t{name}" in self._listed:
            return
        if len(self.known) <= MOST_NAMED:
            self.log.warn(f"Leaving out the damaged {split} image {name}: {why}")
        elif len(self.known) == MOST_NAMED + 1:
            self.log.warn("More images are damaged" + (f"; see {self.path}" if self.path else ""))
        if self.path:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(f"{split}\t{name}\t{why}\n")
