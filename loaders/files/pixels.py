"""Reads already decoded images by memory-mapping the PPM files that `hvdarts pack --raw` writes."""

import math
import mmap
import re

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.decode import OrientedPixels
from hvdarts.loaders.files.source import ImagePayload

_HEADER = re.compile(rb"P([56])\n# orientation ([1-8])\n(\d{1,9}) (\d{1,9})\n255\n")


def ppm_header(size: tuple[int, int], grey: bool, orientation: int) -> bytes:
    """Return the header of a binary PPM or PGM file, with the EXIF orientation in a comment."""
    return b"P%d\n# orientation %d\n%d %d\n255\n" % (5 if grey else 6, orientation, *size)


class PixelStore(RangeStore):
    """Reads the uncompressed images that `hvdarts pack --raw` writes, as arrays of pixels."""

    def read(self, row: int, name: str) -> ImagePayload:
        """Memory-map image `row`. Return its pixels, or its bytes if it is not a PPM file."""
        number, offset, size = self.ranges[row].tolist()
        if not size:
            return b""
        start = offset % mmap.ALLOCATIONGRANULARITY
        # One request to the disk for the image, and no reading ahead into its neighbours.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
        descriptor = self._open(number).fileno()
        # Each image gets its own mapping, which is released with the array. Mapping whole tar files
        # would leave every worker with page tables for all the data: a gigabyte each for ImageNet.
        mapped = mmap.mmap(descriptor, start + size, flags, mmap.PROT_READ, offset=offset - start)
        self.verify_checksum(row, memoryview(mapped)[start:])
        header = _HEADER.match(mapped, start)
        if header:
            magic, orientation, width, height = map(int, header.groups())
            shape = (height, width) if magic == 5 else (height, width, 3)
            if header.end() + math.prod(shape) == len(mapped):
                pixels = np.frombuffer(mapped, np.uint8, offset=header.end()).reshape(shape)
                return (
                    pixels if orientation == 1 else OrientedPixels.from_array(pixels, orientation)
                )
        return mapped[start:]  # A pack stores an image that it could not decode as it was.
