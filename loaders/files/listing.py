"""Finding image files."""

import os
from pathlib import Path

from hvdarts.loaders.files.index import Index
from hvdarts.loaders.files.source import Names
from hvdarts.models.errors import Caution
from hvdarts.utils.errors import some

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
    """Blocks of sorted names: the images, the subfolders, and the images that are no files."""
    images, folders, odd = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            named = is_image(entry.name)
            # Judging links by name alone saves a look-up for each file of a linked data set.
            if named and (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                images.append(entry.name)
            elif named and not entry.is_dir():
                images.append(entry.name)
                odd.append(entry.name)
            elif not is_clutter(entry.name) and entry.is_dir():
                folders.append(entry.name)
    return [Names.of(sorted(names)).block for names in (images, folders, odd)]


def split_block(block: bytes) -> list[str]:
    return os.fsdecode(block).split("\0")[:-1]


def subfolders(folder: Path, index: Index) -> list[str]:
    return split_block(index.lookup(folder, list_folder)[1])


def images_below(
    folder: Path,
    prefix: str,
    index: Index,
    left_out: list[Path] | None = None,
    above: tuple[str, ...] = (),
) -> bytes:
    """A block with the name of every image at any depth, each after `prefix`.

    Named pipes and devices go into `left_out` if that is given; otherwise reading them fails.
    """
    images, folders, *rest = index.lookup(folder, list_folder)
    if left_out is not None and (odd := set(split_block(b"".join(rest)))):
        left_out += [folder / name for name in odd]
        images = Names.of(name for name in split_block(images) if name not in odd).block
    start = os.fsencode(prefix)
    blocks = [start + images[:-1].replace(b"\0", b"\0" + start) + b"\0"] if images else []
    if folders:
        above = (*above, os.path.realpath(folder))
    for name in split_block(folders):
        if os.path.realpath(folder / name) not in above:  # A link back up would never end.
            blocks.append(images_below(folder / name, f"{prefix}{name}/", index, left_out, above))
    return b"".join(blocks)


def left_out_notes(left_out: list[Path]) -> list[str]:
    return [Caution(f"left out, as not regular files: {some(sorted(left_out))}")] * bool(left_out)


def has_images(folder: Path, index: Index, depth: int = 6) -> bool:
    images, folders = index.lookup(folder, list_folder)[:2]
    inner = split_block(folders) if depth else []
    return bool(images) or any(has_images(folder / name, index, depth - 1) for name in inner)
