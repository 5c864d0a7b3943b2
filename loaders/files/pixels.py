"""Decoded images as a raw pack stores them: PPM files, whose pixels are mapped and not read."""

import math
import mmap
import re

import numpy as np

from hvdarts.loaders.files.archives import RangeStore
from hvdarts.loaders.files.decode import TaggedPixels
from hvdarts.loaders.files.source import Payload

_HEADER = re.compile(rb"P([56])\n# orientation ([1-8])\n(\d{1,9}) (\d{1,9})\n255\n")


def ppm_header(size: tuple[int, int], grey: bool, orientation: int) -> bytes:
    return b"P%d\n# orientation %d\n%d %d\n255\n" % (5 if grey else 6, orientation, *size)


class PixelStore(RangeStore):
    def read(self, row: int, name: str) -> Payload:
        """Each image gets a map of its own, which ends with its array.

        Maps of whole shards would leave every worker with page tables for all of the pack: a
        gigabyte each for ImageNet.
        """
        number, offset, size = self.ranges[row].tolist()
        if not size:
            return b""
        start = offset % mmap.ALLOCATIONGRANULARITY
        # One request to the disk for the image, and no reading ahead into its neighbours.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
        descriptor = self._open(number).fileno()
        mapped = mmap.mmap(descriptor, start + size, flags, mmap.PROT_READ, offset=offset - start)
        self.require_whole(row, memoryview(mapped)[start:])
        if header := _HEADER.match(mapped, start):
            kind, orientation, width, height = map(int, header.groups())
            shape = (height, width) if kind == 5 else (height, width, 3)
            if header.end() + math.prod(shape) == len(mapped):
                pixels = np.frombuffer(mapped, np.uint8, offset=header.end()).reshape(shape)
                return pixels if orientation == 1 else TaggedPixels.of(pixels, orientation)
        return mapped[start:]  # A damaged image keeps its bytes.
