"""Keeps track of unreadable images, and decides when there are so many that a run must stop."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import ImageSource
from hvdarts.runfolder.log import Log
from hvdarts.utils.errors import printable

MAX_PERCENT_OF_SPLIT = 10  # The limit for a single split, unless --max-damaged is higher.
MAX_WARNINGS = 20  # Images named in warnings. damaged.tsv in the run folder lists them all.
_FIX = (
    "hvdarts check --data lists them all. Repair them, or raise --max-damaged; or remove them, "
    "and resume a run with --accept-changed-data."
)
_TEST_FIX = "Repair or remove them, or raise --max-damaged."


class DamagedImageTracker:
    """Collects the unreadable images that the ranks find, and warns about each of them once.

    If `path` is given, each such image's name and error are also appended to that file.
    """

    def __init__(
        self,
        sources: Mapping[str, ImageSource],
        max_percent: float,
        log: Log,
        path: Path | None = None,
    ) -> None:
        self.sources, self.max_percent, self.log, self.path = sources, max_percent, log, path
        self.pending: dict[tuple[str, int], str] = {}  # Found by this rank, and not yet shared.
        self.outage = ""  # Why this rank could not read the data at all.
        self.limit_error = ""  # The error if too many images are damaged; the same on all ranks.
        self.known: set[tuple[str, int]] = set()
        lines = path.read_text("utf-8", "replace").split("\n") if path and path.exists() else []
        self._listed = {line.rpartition("\t")[0] for line in lines}

    def record(self, split: str, damaged: Mapping[int, str], outage: str = "") -> None:
        """Remember the images of `split` that this rank could not read, to report them later.

        `damaged` maps an image's index to its error message. `outage` is the error message if the
        storage was unreachable altogether.
        """
        self.outage = self.outage or outage
        self.pending |= {
            (split, i): reason for i, reason in damaged.items() if (split, i) not in self.known
        }

    def synchronize(self, world: World) -> None:
        """Gather the unreadable images that each rank has found, and warn about the new ones.

        If there are more than --max-damaged allows, an error message is stored in
        `self.limit_error`. All ranks must call this.
        """
        for from_rank in world.gather(self.pending):
            for (split, index), reason in from_rank.items():
                self.known.add((split, index))
                self._report(split, self.sources[split].name(index), reason)
        self.pending = {}
        counts = Counter(split for split, _ in self.known)
        split_limit = max(self.max_percent, MAX_PERCENT_OF_SPLIT)
        total = sum(map(len, self.sources.values()))
        limits = [(len(self.known), total, "images", self.max_percent)]
        limits += [(n, len(self.sources[s]), f"{s} images", split_limit) for s, n in counts.items()]
        for damaged, images, description, max_percent in limits:
            if 100 * damaged > max_percent * images:
                self.limit_error = (
                    f"{damaged:,} of {images:,} {description} cannot be read, which is over "
                    f"{max_percent:g}% (--max-damaged {self.max_percent:g}). "
                    + (_TEST_FIX if "test" in self.sources else _FIX)
                )

    def stop_reason(self, world: World) -> str:
        """Return an error message if too many images are unreadable or the storage is unreachable.

        Otherwise return "". This is a collective: every rank must call it.
        """
        outage = next(filter(None, world.gather(self.outage)), None)
        if self.limit_error or not outage:
            return self.limit_error
        return (
            f"The data cannot be read, although we waited for it ({outage}). Check its storage, "
            "and run the same command again. If only that file is bad, remove it and add "
            "--accept-changed-data."
        )

    def _report(self, split: str, name: str, reason: str) -> None:
        """Warn about an unreadable image, and append its name and error to the file `self.path`."""
        name, reason = (printable(text).replace("\n", "\\n") for text in (name, reason))
        if f"{split}\t{name}" in self._listed:  # Already reported before the run was resumed.
            return
        if len(self.known) <= MAX_WARNINGS:
            self.log.warn(f"Leaving out the damaged {split} image {name}: {reason}")
        elif len(self.known) == MAX_WARNINGS + 1:
            self.log.warn("More images are damaged" + (f"; see {self.path}" if self.path else ""))
        if self.path:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(f"{split}\t{name}\t{reason}\n")
