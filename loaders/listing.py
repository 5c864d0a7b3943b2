"""Finding image files."""

import os
from pathlib import Path

from loaders.index import Index
from loaders.source import Names

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
)


def is_clutter(name: str) -> bool:
    """What operating systems and notebooks leave in folders."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def list_folder(folder: Path) -> list[bytes]:
    """Two blocks of sorted names: the images, and the subfolders."""
    images, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            # Judging links by name alone saves a look-up for each file of a linked data set.
            if is_image(entry.name) and not entry.is_dir(follow_symlinks=False):
                images.append(entry.name)
            elif not is_clutter(entry.name) and entry.is_dir():
                folders.append(entry.name)
    return [Names.of(sorted(images)).block, Names.of(sorted(folders)).block]


def split_block(block: bytes) -> list[str]:
    return os.fsdecode(block).split("\0")[:-1]


def subfolders(folder: Path, index: Index) -> list[str]:
    return split_block(index.lookup(folder, list_folder)[1])


def images_below(folder: Path, prefix: str, index: Index, above: tuple[str, ...] = ()) -> bytes:
    """A block with the name of every image at any depth, each after `prefix`."""
    images, folders = index.lookup(folder, list_folder)
    start = os.fsencode(prefix)
    blocks = [start + images[:-1].replace(b"\0", b"\0" + start) + b"\0"] if images else []
    if folders:
        above = (*above, os.path.realpath(folder))
    for name in split_block(folders):
        if os.path.realpath(folder / name) not in above:  # A link back up would never end.
            blocks.append(images_below(folder / name, f"{prefix}{name}/", index, above))
    return b"".join(blocks)
