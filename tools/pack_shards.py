"""One tar file of a pack: which images it holds, whether it still does, and writing it."""

import hashlib
import io
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdarts.loaders.files.archives import RangeStore, checksum, quick_sum
from hvdarts.loaders.files.decode import TaggedPixels, damage
from hvdarts.loaders.files.source import Payload, Source
from hvdarts.loaders.sets.layouts.webdataset import list_shard
from hvdarts.loaders.sets.marks import content_marks
from hvdarts.tools.pack_images import Encoding
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import replacing

INDEX_BYTES = 45  # For each image, beside its name: a zero, a label, a range, a sum and a mark.


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Record(NamedTuple):
    """What went into a shard and what came out. Both go by content, since time stamps can lie."""

    source: str
    sha256: str


class Listing(NamedTuple):
    """A shard's part of the index."""

    spans: bytes
    sums: np.ndarray  # Of what is stored.
    marks: np.ndarray  # Of what it was made from.


def _digest(payload: Payload, label: int) -> bytes:
    if not isinstance(payload, bytes):
        orientation = payload.orientation if isinstance(payload, TaggedPixels) else 1
        payload = f"{payload.shape} {orientation}".encode() + payload.tobytes()
    return b"%d " % label + hashlib.sha256(payload).digest()


@dataclass(frozen=True)
class Shard:
    path: Path
    source: Source
    images: range
    encoding: Encoding

    @property
    def present_size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _payloads(self) -> Iterator[tuple[int, Payload]]:
        for i in self.images:
            try:
                payload = self.source.read(i)
            except OSError as error:  # A file that cannot be read now must not be lost for good.
                raise UsageError(
                    f"Cannot read {error.filename or self.source.name(i)}: {damage(error)}. "
                    "Repair or remove it, and run the command again."
                ) from None
            yield i, payload

    def fault(self) -> str | None:
        """Why its images cannot all be read, if they cannot."""
        try:
            for _ in self._payloads():
                pass
        except Exception as error:  # Archives and tables raise errors of their own.
            return str(error)
        return None

    def matches(self, record: Record | None) -> bool:
        """Whether both the file and its images in the source are as they were when recorded."""
        if record is None or not self.path.is_file() or checksum(self.path) != record.sha256:
            return False
        source = hashlib.sha256()
        for i, payload in self._payloads():
            source.update(_digest(payload, self.source.labels[i]))
        return source.hexdigest() == record.source

    def looks_written(self) -> bool:
        """Whether the file starts as `write` starts it."""
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return file.read(10) == b"%09d." % self.images.start

    def size(self) -> int:
        """The bytes that it will take, with its part of the index."""
        block = tarfile.BLOCKSIZE  # Two headers and a label take one each, and the end takes two.
        sizes = (self.encoding.stored_size(payload) for _, payload in self._payloads())
        members = sum(_padded(size, block) + 3 * block for size in sizes)
        index = sum(len(self.source.name(i)) + INDEX_BYTES for i in self.images)
        return _padded(members + 2 * block, tarfile.RECORDSIZE) + index

    def listing(self) -> Listing:
        spans = list_shard(self.path)[1]
        store = RangeStore.of([self.path], [spans])
        pieces = map(store.pieces, range(len(self.images)))
        sums = np.array([quick_sum(read(size, 0)) for size, read in pieces], np.int64)
        return Listing(spans, sums, content_marks(self.source, list(self.images)))

    def write(self) -> Record:
        source = hashlib.sha256()
        with replacing(self.path) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for i, payload in self._payloads():
                source.update(_digest(payload, self.source.labels[i]))
                label = ("cls", b"%d" % self.source.labels[i])
                for suffix, content in (self.encoding.stored(payload), label):
                    member = tarfile.TarInfo(f"{i:09}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        return Record(source.hexdigest(), checksum(self.path))


def plan_shards(
    sources: Mapping[str, Source], out: Path, images: int, encoding: Encoding
) -> dict[str, list[Shard]]:
    """Validation and test images keep their bytes, so that they score as the source's do."""
    return {
        split: [
            Shard(
                out / f"{split}-{n:05}.tar",
                source,
                range(start, min(start + images, len(source))),
                encoding if split == "train" else Encoding(),
            )
            for n, start in enumerate(range(0, len(source), images))
        ]
        for split, source in sources.items()
    }
