"""Images that cannot be read: each is named once and counted, and too many stop the job."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from exchange.world import World
from loaders.source import Source
from runfolder.log import Log
from runtime.exits import SharedError
from utils.errors import printable

MOST_NAMED = 20  # On the terminal. The list in the run folder has them all.


class DamageLedger:
    def __init__(
        self, sources: Mapping[str, Source], most_percent: float, log: Log, path: Path | None = None
    ) -> None:
        self.sources, self.most_percent, self.log, self.path = sources, most_percent, log, path
        self.pending: dict[tuple[str, int], str] = {}  # Met by this rank, and not yet shared.
        self.known: set[tuple[str, int]] = set()
        lines = path.read_text("utf-8", "replace").split("\n") if path and path.exists() else []
        self._listed = {line.rpartition("\t")[0] for line in lines}

    def note(self, split: str, damaged: Mapping[int, str]) -> None:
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
        total = sum(map(len, self.sources.values()))
        if 100 * len(self.known) > self.most_percent * total:
            raise SharedError(
                f"{len(self.known):,} of {total:,} images cannot be read, which is over "
                f"--max-damaged {self.most_percent:g} (percent). Repair or remove them "
                "(hvdarts check --data lists them all), or raise that limit."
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
