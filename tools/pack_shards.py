"""Plans, writes and verifies shards: the tar files of images that `hvdarts pack` produces."""

import hashlib
import io
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdarts.loaders.files.archives import RangeStore, fast_checksum, file_sha256
from hvdarts.loaders.files.content_hashes import read_hashes
from hvdarts.loaders.files.decode import OrientedPixels, damage_reason
from hvdarts.loaders.files.source import ImagePayload, ImageSource
from hvdarts.loaders.sets.layouts.webdataset import list_shard
from hvdarts.tools.pack_images import PackEncoding
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import open_atomically

# What the index holds for an image besides its name: terminator, label, range, checksum and hashes.
INDEX_BYTES = 53


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class ShardHashes(NamedTuple):
    """Two SHA-256 hashes that tell `hvdarts pack` whether a tar file must be written again.

    `source` covers the original images and labels, and `sha256` covers the tar file itself. Hashes
    are used because modification times are unreliable.
    """

    source: str
    sha256: str


class ShardIndexEntries(NamedTuple):
    """The byte positions and hashes of the images in one tar file made by `hvdarts pack`."""

    spans: bytes  # Where each image lies in the tar file.
    sums: np.ndarray  # A checksum of each stored image.
    hashes: np.ndarray  # The partial hash and the content hash of each source image.


def _hash_input(payload: ImagePayload, label: int) -> bytes:
    """Return an image's label and SHA-256 digest as bytes, to feed into a hash of many images."""
    if not isinstance(payload, bytes):
        orientation = payload.orientation if isinstance(payload, OrientedPixels) else 1
        payload = f"{payload.shape} {orientation}".encode() + payload.tobytes()
    return b"%d " % label + hashlib.sha256(payload).digest()


@dataclass(frozen=True)
class Shard:
    """One tar file that `hvdarts pack` writes, and the range of input images that it holds."""

    path: Path
    source: ImageSource
    images: range
    encoding: PackEncoding

    @property
    def size_on_disk(self) -> int:
        """The current size of this tar file in bytes, or 0 if it does not exist."""
        return self.path.stat().st_size if self.path.exists() else 0

    def _payloads(self) -> Iterator[tuple[int, ImagePayload]]:
        """Yield the index and undecoded content of each input image that goes into this file."""
        for i in self.images:
            try:
                payload = self.source.read(i)
            except OSError as error:  # A file that cannot be read now must not be lost for good.
                raise UsageError(
                    f"Cannot read {error.filename or self.source.name(i)}: {damage_reason(error)}. "
                    "Repair or remove it, and run the command again."
                ) from None
            yield i, payload

    def first_read_error(self) -> str | None:
        """Try to read each image planned for this tar file; return the first error, or None."""
        try:
            for _ in self._payloads():
                pass
        except Exception as error:  # Archives and tables raise many kinds of error.
            return str(error)
        return None

    def matches(self, record: ShardHashes | None) -> bool:
        """Return whether this tar file and its source images still have the hashes in `record`.

        Return False if `record` is None.
        """
        if record is None or not self.path.is_file() or file_sha256(self.path) != record.sha256:
            return False
        source = hashlib.sha256()
        for i, payload in self._payloads():
            source.update(_hash_input(payload, self.source.labels[i]))
        return source.hexdigest() == record.source

    def size(self) -> int:
        """Predict the disk space in bytes of this tar file plus its images' index entries."""
        block = tarfile.BLOCKSIZE  # Two headers and a label take one each, and the end takes two.
        sizes = (self.encoding.stored_size(payload) for _, payload in self._payloads())
        members = sum(_padded(size, block) + 3 * block for size in sizes)
        index = sum(len(self.source.name(i)) + INDEX_BYTES for i in self.images)
        return _padded(members + 2 * block, tarfile.RECORDSIZE) + index

    def index_entries(self) -> ShardIndexEntries:
        """Read the written tar file, and return the position and hashes of each image in it."""
        spans = list_shard(self.path)[1]
        store = RangeStore.from_spans([self.path], [spans])
        pieces = map(store.byte_reader, range(len(self.images)))
        sums = np.array([fast_checksum(read(size, 0)) for size, read in pieces], np.int64)
        return ShardIndexEntries(spans, sums, read_hashes(self.source, np.array(self.images)))

    def write(self) -> ShardHashes:
        """Write this tar file atomically; return a hash of its source images and its own hash."""
        source = hashlib.sha256()
        with open_atomically(self.path) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for i, payload in self._payloads():
                source.update(_hash_input(payload, self.source.labels[i]))
                label = ("cls", b"%d" % self.source.labels[i])
                for suffix, content in (self.encoding.stored(payload), label):
                    member = tarfile.TarInfo(f"{i:09}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        return ShardHashes(source.hexdigest(), file_sha256(self.path))


def plan_shards(
    sources: Mapping[str, ImageSource], out: Path, images: int, encoding: PackEncoding
) -> dict[str, list[Shard]]:
    """Assign each split's images to tar files in `out`, and return the planned files by split.

    Nothing is written yet. A file holds at most `images` images. `encoding` applies only to
    training images, so that validation and test scores stay exactly as on the original files.
    """
    return {
        split: [
            Shard(
                out / f"{split}-{n:05}.tar",
                source,
                range(start, min(start + images, len(source))),
                encoding if split == "train" else PackEncoding(),
            )
            for n, start in enumerate(range(0, len(source), images))
        ]
        for split, source in sources.items()
    }
